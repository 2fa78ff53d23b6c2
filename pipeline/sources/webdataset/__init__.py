"""The source `webdataset`: other people's tars, such as img2dataset's and CLIP_benchmark's, and unireco's own."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated

from infra import console
from infra.errors import UserError
from infra.settings import added
from infra.storage import Location
from pipeline.dataset.integrity import verify_own_tars
from pipeline.dataset.manifest import INDEX, MANIFEST
from pipeline.dataset.reader import DataSet
from pipeline.formats.fetch import read_ahead
from pipeline.formats.record import Contents, Record, Rejection
from pipeline.sources.base import PathOption, Source, first_of_each_split
from pipeline.sources.class_names import names_by_number, numbered_classes
from pipeline.sources.files import folder_of, list_files, matching, not_found, split_of_file
from pipeline.sources.kept_columns import KeepOption
from pipeline.sources.unused import unused_files
from pipeline.sources.webdataset.labels import name_labels
from pipeline.sources.webdataset.members import is_image_field
from pipeline.sources.webdataset.samples import TarContents, TarReader

FIELDS_TO_LIST = 12
# What img2dataset, CLIP_benchmark and open_clip keep beside their tars, and that says nothing new.
BOOKKEEPING = r"\d+\.parquet|sizes\.json|nshards\.txt|dataset_type\.txt|classnames\.txt|zeroshot_.*\.txt|__len__"
CURES = {"image": "the source `folder` reads images", "list of class names": "--class_names takes such a file"}


@dataclass
class WebDataset(Source):
    """A folder of tars, one tar, or a quoted list such as 'data/{00000..00099}.tar', joined by :: if several.

    Args:
        class_names: A name a line, for the classes 0, 1, 2 and so on. Default: classnames.txt in INPUT.
        text_field: The member that holds the text, such as caption.txt, or a key of the JSON; '' for none.
        label_field: The member that holds the labels, such as labels.npy, or a key of the JSON; '' for none.
        keep_columns: Keys of the JSON to carry into each sample and the index.
    """

    class_names: PathOption = None
    text_field: Annotated[str | None, "FIELD"] = added(None)
    label_field: Annotated[str | None, "FIELD"] = added(None)
    keep_columns: KeepOption = added(None)

    def inputs(self, origin: Location) -> list[Location]:
        from braceexpand import braceexpand

        try:
            patterns = [] if origin.exists() else origin.uri.split("::")
            return [Location(name) for pattern in patterns for name in braceexpand(pattern, escape=False)] or [origin]
        except ValueError:
            raise UserError(f"{origin} has a brace that is not closed. Write it as '{{00000..00099}}.tar'.") from None

    def read(self, origin: Location) -> Contents:
        return self._read(origin, whole=True)

    def read_part(self, origin: Location) -> Contents:
        return self._read(origin, whole=False)

    def _read(self, origin: Location, whole: bool) -> Contents:
        given = self.inputs(origin)
        root = folder_of(given[0])
        files = list_files(origin) if origin.is_dir() else []
        tars = {name: origin / name for name in sorted(matching(files, r".*\.(tar|tar\.gz|tgz)"))}
        if not origin.is_dir():
            tars = {tar.uri.removeprefix(f"{root.uri}/"): tar for tar in given}
        elif not tars:
            raise not_found(".tar files", origin, "img2dataset writes them with --output_format webdataset.")
        splits = {name: split_of_file("/".join(name.split("/")[-2:])) for name in tars}
        if not origin.is_dir() and len(set(splits.values())) == 1:
            splits = dict.fromkeys(tars)  # the user picked these, whatever they are called

        names_file = self.class_names or root / "classnames.txt"
        names = names_by_number(names_file, self.encoding) if self.class_names or names_file.is_file() else []
        kind = (root / "dataset_type.txt").read_text().strip() if (root / "dataset_type.txt").is_file() else None
        numbers_classes = bool(names) or kind == "multilabel"
        reader = TarReader(
            self.text_field,
            self.label_field,
            numbers_classes,
            kind == "retrieval",
            self.encoding,
            self.keep_columns or [],
        )
        chosen = list(tars) if whole else first_of_each_split(splits)
        whole = len(chosen) == len(tars)
        verify_own_tars([tars[name] for name in chosen])
        found: dict[str, TarContents] = {}
        with console.progress("Listing tars", len(chosen)) as report:
            listed = read_ahead(lambda name: reader.read(name, tars[name], splits[name]), chosen, remote=root.is_remote)
            for name, contents in zip(chosen, listed, strict=True):
                found[name] = contents
                report(len(found))
        self._require_fields(found)

        classes = numbered_classes(names)
        labelled = [record for contents in found.values() for record in contents.labelled]
        naming = name_labels(labelled, list(classes), names_file, whole)
        notes = [*dict.fromkeys(filter(None, map(_describe, found.values()))), *naming.notes]
        part = [] if whole else [f"Read {len(chosen):,} of the {len(tars):,} tars."]
        unused = [*_unused_members(found), *naming.unused]
        if _is_ours(root):
            return Contents(_records(found, naming.faults), DataSet(root).classes, notes=part)
        used = {*tars, *matching(files, BOOKKEEPING), names_file.uri.removeprefix(f"{root.uri}/")}
        unused += unused_files(files, used, CURES)
        return Contents(_records(found, naming.faults), classes, notes=notes + part, unused=unused)

    def _require_fields(self, found: dict[str, TarContents]) -> None:
        """Refuse a field that the user names and no sample has."""
        name, first = next(iter(found.items()))
        shown = f"{name} starts with {', '.join(first.first_members)}."
        samples = [record for contents in found.values() for record in contents.records if isinstance(record, Record)]
        for flag, field, is_read in (
            ("--text_field", self.text_field, any(record.texts for record in samples)),
            ("--label_field", self.label_field, any(record.classes is not None for record in samples)),
            *(("--keep_columns", key, any(each.extra.get(key) for each in samples)) for key in self.keep_columns or []),
        ):
            if field and samples and not is_read:
                raise UserError(f"No sample has a member or a JSON key {field!r}. {shown} Check {flag}.")


def _is_ours(root: Location) -> bool:
    return (root / MANIFEST).is_file() and (root / INDEX).is_file()


def _records(found: dict[str, TarContents], faults: dict[int, str]) -> Iterator[Record | Rejection]:
    counts = Counter(record.id for contents in found.values() for record in contents.records)
    for name, contents in found.items():
        for record in contents.records:
            if id(record) in faults:
                record = Rejection(record.id, "malformed row", faults[id(record)])
            elif isinstance(record, Record) and counts[record.id] > 1:
                record.id = f"{name}/{record.id}"  # keys need only be unique within a tar
            yield record


def _describe(contents: TarContents) -> str | None:
    used = [f"{role} from .{field}" for role, field in zip(("text", "labels"), contents.fields, strict=False) if field]
    return f"Members: {', '.join(used)}." if used else None


def _unused_members(found: dict[str, TarContents]) -> list[str]:
    """Lines for the user on the fields that were not read and, if nothing was, on what the members are."""
    counts = sum((contents.unused for contents in found.values()), Counter())
    keys = [field.removeprefix("json:") for field in counts if field.startswith("json:")]
    cure = "--text_field or --label_field takes one"
    one_picture = "a sample's pictures are one member, or numbered ones such as .0.jpg and .1.jpg"
    lines = [
        f"The member .{field} of {count:,} sample{'s' * (count > 1)}: {one_picture if is_image_field(field) else cure}."
        for field, count in counts.most_common()
        if not field.startswith("json:")
    ][:FIELDS_TO_LIST]
    records = (record for contents in found.values() for record in contents.records)
    if not any(isinstance(record, Record) and (record.texts or record.classes is not None) for record in records):
        name, first = next(iter(found.items()))
        lines += [f"The JSON keys {', '.join(keys[:FIELDS_TO_LIST])}: {cure}."] if keys else []
        lines += [
            f"{name} starts with {', '.join(first.first_members)}. A sample's members share their path up to the first "
            "dot, as 1.jpg and 1.txt do. If the folders are classes, unpack it and use the source `folder`."
        ] * bool(first.first_members)
    return lines
