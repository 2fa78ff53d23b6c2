"""CheXpert, with the reports of CheXpert Plus, and the 8×200 and 5×200 benchmarks. A sample is an image."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from infra.errors import UserError
from infra.storage import Location
from pipeline.formats.record import NOT_DOWNLOADED, OTHER_VIEW, Contents, Document, QueryRecord, Record, Rejection
from pipeline.formats.sentences import read_prose
from pipeline.formats.tables import Row, TableFile, open_table, read_rows
from pipeline.sources.base import PathOption, Source
from pipeline.sources.chest import CLASSES, LabelColumns, Views, choose_views
from pipeline.sources.files import folder_of, list_files, matching, not_found
from pipeline.sources.image_tree import ImageTree
from pipeline.sources.kept_columns import PATIENT_TRAITS, KeepOption, KeptColumns, fill_blanks, require_kept

# Only this end of a path is the same in every release, and it is unique.
PATH = re.compile(r"(?:^|/)(?P<id>(?:(?P<folder>[^/]+)/)?(?P<key>(?P<patient>patient\d+)/study\d+/[^/.]+)\.\w+)$")
PATH_COLUMNS = ("Path", "path_to_image")
PLUS_SECTIONS = ("section_findings", "section_impression")
TABLES = {
    "train": (r"train\.csv", r"train_visualCheXbert\.csv", r"train_cheXbert\.csv"),
    "valid": (r"valid\.csv", r"val_labels\.csv"),
    "test": (r"test_labels\.csv", r"test\.csv"),
    "plus": (r"df_chexpert_plus.*\.csv",),
    "plus labels": (r"impression_fixed\.json",),
}
LAYOUT = "It should hold train/patient00001/study1/view1_frontal.jpg and so on."


@dataclass
class CheXpert(Source):
    """The folder with CheXpert's tables and images. The test set and Plus are used if they are below it.

    Args:
        images: The folder below which the images are. Default: INPUT.
        train_labels: A table to use in place of train.csv, such as train_cheXbert.csv.
        reports: CheXpert Plus's df_chexpert_plus_*.csv. Default: look in INPUT.
        views: The images to keep. Only `all` keeps those of unknown view.
        keep_columns: Columns to carry into each sample and the index. The index has view, sex and age unasked.
    """

    NAME = "chexpert"

    images: PathOption = None
    train_labels: PathOption = None
    reports: PathOption = None
    views: Views = "all"
    keep_columns: KeepOption = None

    def read(self, origin: Location) -> Contents:
        names = list_files(origin)
        found = {kind: [name for p in patterns for name in matching(names, p)] for kind, patterns in TABLES.items()}
        tables = {kind: origin / matches[0] for kind, matches in found.items() if matches}
        tables |= {kind: file for kind, file in (("train", self.train_labels), ("plus", self.reports)) if file}
        if not tables:
            raise not_found("train.csv, valid.csv or df_chexpert_plus_*.csv", origin, "Give their folder as INPUT.")
        films = _Films(self.images or origin, None if self.images else names)
        notes = [f"Tables: {', '.join(file.name for file in tables.values())}."]
        if "test" not in tables:
            notes.append("There is no test_labels.csv, so `valid` is the test split, and val is drawn from train.")
        notes.append("To score on 8×200 or 5×200, which come from train, give that data set as --exclude_patients.")
        labelled = set(tables) != {"plus"}
        return Contents(self._records(tables, films), CLASSES if labelled else {}, notes=notes)

    def _records(self, tables: dict[str, Location], films: "_Films") -> Iterator[Record | Rejection]:
        splits = {"train": "train", "valid": "val" if "test" in tables else "test", "test": "test"}
        records: dict[str, Record] = {}
        opened = {kind: _open(file, self.encoding) for kind, file in tables.items()}
        require_kept(list(opened.values()), self.keep_columns)
        # A later table adds what an earlier one lacks: images, labels or reports.
        for kind in ("train", "valid", "test", "plus", "plus labels"):
            for record in _read_table(opened[kind], films, kind == "plus", self.keep_columns) if kind in tables else ():
                if isinstance(record, Rejection):
                    yield record
                    continue
                record.split = splits.get(kind) or splits["valid" if record.id.startswith("val") else "train"]
                known = records.setdefault(_parse(record.id)["key"], record)
                known.document = known.document or record.document
                fill_blanks(known, record)
                if known.classes is None:
                    known.classes, known.uncertain = record.classes, record.uncertain

        for record in records.values():
            if not choose_views(record.images, self.views):
                yield Rejection(record.id, OTHER_VIEW, f"its view is {record.images[0].view}")
            elif record.group not in films.patients:
                yield Rejection(record.id, NOT_DOWNLOADED, "no image of its patient is there")
            else:
                yield record


@dataclass
class CheXpert8x200(Source):
    """ConVIRT's folder with image-retrieval/ and text-retrieval/, or GLoRIA's 5×200 table. All of it is test.

    Args:
        images: CheXpert's folder. Default: INPUT.
        keep_columns: Columns to carry into each sample and the index. The index has view, sex and age unasked.
    """

    NAME = "chexpert-8x200"

    images: PathOption = None
    keep_columns: KeepOption = None

    def read(self, origin: Location) -> Contents:
        root = folder_of(origin)
        names = [] if origin.is_file() else list_files(root)
        candidates = [origin] if origin.is_file() else [root / name for name in matching(names, r"candidate\.csv")]
        if not candidates:
            raise not_found("candidate.csv", root, "Give the folder with image-retrieval/ and text-retrieval/.")
        films = _Films(self.images or root, None)

        table = _open(candidates[0], self.encoding)
        require_kept([table], self.keep_columns)
        records = list(_read_table(table, films, False, self.keep_columns))
        queries = [
            query
            for name in matching(names, r"query\.csv")
            for query in _read_queries(root / name, films, self.encoding)
        ]
        used = {query.class_id for query in queries}
        for record in records:
            if isinstance(record, Record):
                record.split = "test"
                used.update([*(record.classes or []), *(record.uncertain or [])])
        return Contents(records, {name: CLASSES[name] for name in CLASSES if name in used}, queries)


class _Films(ImageTree):
    def __init__(self, folder: Location, names: list[str] | None) -> None:
        super().__init__(folder, names)
        self.patients = {key.partition("/")[0] for key in self.names if key}
        if not self.patients:
            raise not_found("CheXpert images", folder, f"{LAYOUT} Give that folder as --images.")

    def are_copies(self, names: list[str]) -> bool:
        return True  # the small, the full and the Plus release of one film

    def key(self, name: str) -> str:
        """Without the extension, since Plus lists its PNG files as .jpg."""
        return path["key"] if (path := PATH.search(name)) else ""


def _parse(written: str) -> re.Match:
    if (path := PATH.search(written.replace("\\", "/"))) is None:
        raise UserError(f"{written[:100]!r} is not a path such as train/patient00001/study1/view1_frontal.jpg.")
    return path


def _open(file: Location, encoding: str) -> TableFile:
    return open_table(file, [*PATH_COLUMNS, *CLASSES], encoding)


def _read_table(table: TableFile, films: _Films, is_plus: bool, keep: list[str] | None) -> Iterator[Record | Rejection]:
    kept = KeptColumns(table, keep, PATIENT_TRAITS)
    path_column, side, direction = table.require(*PATH_COLUMNS), table.find("Frontal/Lateral"), table.find("AP/PA")
    sections = [table.require(name) for name in PLUS_SECTIONS] if is_plus else []
    labels = None if is_plus else LabelColumns(table)

    def record(row: Row) -> Record:
        path = _parse(row.text(path_column))
        view = row.text(direction) or row.text(side) or path["key"].rpartition("_")[2].capitalize()
        report = "\n\n".join(map(row.text, sections)).strip()
        classes, uncertain = labels.read(row) if labels else (None, None)
        document = Document(read_prose, text=report) if report else None
        return Record(path["id"], [films.find(path["id"], view)], [], document, classes, uncertain, path["patient"])

    columns = [path_column, side, direction, *sections, *kept.columns, *(labels.columns.values() if labels else [])]
    for row in table.rows(columns):
        where = f"{table.file.name}:{row.number}"
        try:
            yield Rejection(where, *row.fault) if row.fault else kept.fill(record(row), row)
        except UserError as fault:
            yield Rejection(where, "malformed row", str(fault))


def _read_queries(file: Location, films: _Films, encoding: str) -> Iterator[QueryRecord]:
    labels = {label.casefold(): label for label in CLASSES}
    for row in read_rows(file, ["Variable"], ["Text", "Path"], encoding):
        if (label := labels.get(row["Variable"].casefold())) is None:
            raise UserError(f"{file} has a query for {row['Variable']!r}, which is no CheXpert label. Fix it.")
        if row["Text"]:
            yield QueryRecord(label, text=row["Text"])
        else:
            path = _parse(row["Path"])
            yield QueryRecord(label, image=films.find(path["id"]), group=path["patient"])
