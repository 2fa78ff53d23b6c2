"""The source `folder`: images by class, with captions beside them, or with Hugging Face's metadata files."""

import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, replace
from itertools import compress
from posixpath import dirname
from typing import Annotated, Any, Literal

from infra.errors import UserError
from infra.storage import Location
from infra.wording import counted
from pipeline.formats.dicom import HEAD_BYTES, is_dicom
from pipeline.formats.fetch import read_ahead
from pipeline.formats.names import name_key, tidy_name
from pipeline.formats.record import NO_SPLIT, Contents, ImageRef, Record, Rejection
from pipeline.formats.tables import open_table
from pipeline.formats.text import UTF8
from pipeline.sources.base import PathOption, Source
from pipeline.sources.class_names import ClassNames, names_by_id
from pipeline.sources.files import base_name, extension, is_image_name, list_files, matching, not_found
from pipeline.sources.folder import imagenet, roboflow
from pipeline.sources.folder.layout import (
    Layout,
    are_parts,
    are_patients,
    doubtful_masks,
    mask_folders,
    may_be_shards,
    read_layout,
    shared_subfolders,
)
from pipeline.sources.folder.sidecars import find_sidecars, sidecar_document
from pipeline.sources.kept_columns import KeepOption
from pipeline.sources.split_lists import SplitListsOption, in_listed_splits
from pipeline.sources.table import Table
from pipeline.sources.table.options import Names
from pipeline.sources.table.reading import TableReading
from pipeline.sources.unused import unused_files

FILE_COLUMNS = ("file_name", "file_names")
FILE_COLUMN = re.compile(r"file[_ -]names?", re.IGNORECASE)
FOLDER_NAMES = "the folders' names"
CURES = {
    "image": "they are masks, in a folder beside the images'",
    "list of class names": "--class_names takes such a file",
    "sidecar": "if they hold captions, --sidecars EXTENSION takes them",
}


@dataclass
class Folder(Source):
    """Images in [SPLIT/][CLASS/]NAME, with captions in NAME.txt, or with a metadata file or _classes.csv.

    Args:
        folders: What the folders' names are. Unset, they are classes, unless they look like shards or patients.
        class_names: Lines of `FOLDER name, another name`, or JSON. Default: LOC_synset_mapping.txt.
        text_column: The metadata file's columns of texts.
        label_column: The metadata file's columns of labels.
        split_lists: Files that each list the images of one split, such as train.txt and test.txt.
        sidecars: The extension of the caption files; '' for none. Default: txt, caption or json.
        keep_columns: The metadata file's columns to carry into each sample and the index.
    """

    NAME = "folder"

    folders: Literal["classes", "groups", "nothing"] | None = None
    class_names: PathOption = None
    text_column: Names = None
    label_column: Names = None
    split_lists: SplitListsOption = None
    sidecars: Annotated[str | None, "EXTENSION"] = None
    keep_columns: KeepOption = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.split_lists = [Location(file).uri for file in self.split_lists or []] or None

    def options(self) -> dict[str, Any]:
        return super().options() | {"folders": self.folders or "classes"}  # as the first release stores it

    @classmethod
    def stored_options(cls, manifest: dict) -> dict[str, Any]:
        """Its settings have "classes" also where that was left to `_meaning`."""
        options = super().stored_options(manifest)
        if options.get("folders") == "classes":
            options["folders"] = manifest.get("meanings", {}).get(FOLDER_NAMES)
        return options

    def read(self, origin: Location) -> Contents:
        root = origin / imagenet.KAGGLE_ROOT if (origin / imagenet.KAGGLE_ROOT).is_dir() else origin
        names = list_files(root, datasets=False)
        images = images_among(root, names)
        if not images:
            raise not_found("images", root, "For a table or tars, use the source `table` or `webdataset`.")
        masks = mask_folders(set(map(dirname, images)))
        images = [name for name in images if dirname(name) not in masks]
        layout = read_layout(Counter(map(dirname, images)))

        metadata = self._metadata_files(root, names)
        if not metadata and (self.text_column or self.label_column or self.keep_columns):
            raise not_found("metadata file with a file_name column", root, "For any other table, use `table`.")
        used = set(images)
        may_be_listed = self.find_exports and not (metadata or self.sidecars) and self.folders in (None, "classes")
        listed = roboflow.read_classes(root, names if may_be_listed else [], self.encoding)
        if metadata:
            contents = self._read_metadata(root, metadata, images, layout, used)
        elif listed.files:
            contents = self._read_listed(root, listed, images, layout, used)
        else:
            contents = self._read_folders(root, names, images, layout, used)
        if self.split_lists:
            contents.records = in_listed_splits(contents.records, self.split_lists, self.encoding)
            used.update(uri.removeprefix(f"{root.uri}/") for uri in self.split_lists)
        cures = CURES | ({"sidecar": "the metadata file gives the texts"} if metadata else {})
        unused = [*contents.unused, *unused_files(names, used, cures)]
        return replace(contents, notes=[*_describe(layout), *contents.notes], unused=unused)

    def _read_folders(self, root: Location, names: list[str], images: list[str], layout: Layout, used: set) -> Contents:
        """Classes from the folders, and captions from sidecars. The files that are read are added to `used`."""
        sidecars = find_sidecars(root, names, images, self.sidecars, self.encoding)
        used.update(sidecars.values())
        folders = sorted({tidy_name(label) for label in layout.labels.values() if label})
        meaning, notes = self._meaning(folders, bool(sidecars), is_download=bool(matching(names, r"\d+_stats\.json")))
        labels = {name: layout.labels[dirname(name)] if meaning != "nothing" else None for name in images}
        if self.find_exports and meaning == "classes":
            unlabelled = [name for name in folders if name_key(name) in roboflow.NOT_LABELLED]
            labels = {name: None if tidy_name(label or "") in unlabelled else label for name, label in labels.items()}
            notes += [f"{name}/ is no class: labelling tools keep unlabelled images there." for name in unlabelled]
        if sidecars:
            notes.append(f"Captions: {counted(sidecars.values(), 'file')}.")

        named = ClassNames({}, [])
        if meaning == "classes":
            file, listed = imagenet.val_classes(root, names, images)
            labels |= listed
            if file:
                used.add(file.uri.removeprefix(f"{root.uri}/"))
                notes.append(f"{len(listed):,} images have their classes from {file.name}.")
            named = self._name_classes(root, sorted(set(filter(None, labels.values()))), used)
            if len(shared := shared_subfolders(layout)) > 1:
                notes.append(f"Each holds {counted(shared, 'folder')}. If those are the classes, give one as INPUT.")
            if named.classes and (loose := [name for name in images if not labels[name] and _has_split(name, layout)]):
                notes.append(f"Not labelled, since no class's folder holds them: {counted(loose, 'image')}.")
        elif self.class_names:
            raise UserError(f"--class_names names classes, and --folders is {meaning}. Drop one of them.")

        def record(name: str) -> Record | Rejection:
            if not _has_split(name, layout):
                return Rejection(name, NO_SPLIT, f"it is in none of the folders {', '.join(layout.split_folders)}")
            record, label = _bare_record(root, name, layout), labels[name]
            record.document = sidecar_document(root / sidecars[name], self.encoding) if name in sidecars else None
            record.classes = [label] if label and meaning == "classes" else None
            if label and meaning == "groups":
                record.group = tidy_name(label) if self.find_exports else label
            return record

        return Contents(
            map(record, images),
            named.classes,
            notes=notes,
            unused=named.unused,
            meanings={FOLDER_NAMES: meaning} if folders else {},
            filed_by_class=meaning == "classes",
        )

    def _read_listed(
        self, root: Location, listed: roboflow.ListedClasses, images: list[str], layout: Layout, used: set
    ) -> Contents:
        """Classes from Roboflow's tables, which are added to `used`."""
        used.update(listed.files)
        records = [_bare_record(root, name, layout) for name in dict.fromkeys([*images, *listed.of_image])]
        for record in records:
            record.classes = listed.of_image.get(record.id)
        named = self._name_classes(root, listed.ids, used)
        notes = [f"Classes from {counted(listed.files, 'file')}."]
        return Contents(records, named.classes, notes=notes, unused=[*listed.unused, *named.unused])

    def _meaning(self, folders: list[str], has_captions: bool, is_download: bool) -> tuple[str, list[str]]:
        """What the folders' names are, and a line for the user if that was assumed."""
        if self.folders or self.class_names or not folders:
            return self.folders or "classes", []
        found, otherwise = counted(folders, "folder"), "If they are classes, give --folders classes and a new OUT."
        if are_patients(folders):
            return "groups", [f"Taken as patients, each kept in one split: {found}. {otherwise}"]
        if are_parts(folders) or (may_be_shards(folders) and (has_captions or is_download)):
            return "nothing", [f"Taken as shards, and not as classes: {found}. {otherwise}"]
        if len(folders) == 1 and has_captions:
            return "nothing", [f"Not taken as a class, since it would be the only one: {found}. {otherwise}"]
        return "classes", [f"Taken as classes: {found}. If they are not, give --folders groups or --folders nothing."]

    def _name_classes(self, root: Location, ids: list[str], used: set) -> ClassNames:
        if self.class_names and not ids:
            raise UserError(f"--class_names names classes, and {root} has none: no folder or column gives any.")
        file = self.class_names or imagenet.kaggle_file(root, "LOC_synset_mapping.txt")
        if file and ids:
            used.add(file.uri.removeprefix(f"{root.uri}/"))
            named = names_by_id(file, self.encoding, ids)
            return named if self.class_names else named._replace(unused=[])
        classes: dict[str, list[str]] = {class_id: [] for class_id in ids}
        if (synsets := list(filter(imagenet.is_synset, ids))) and (file := imagenet.timm_synsets()):
            classes |= names_by_id(file, UTF8, synsets).classes
        return ClassNames(classes, [])

    def _metadata_files(self, root: Location, names: list[str]) -> dict[str, str]:
        """Hugging Face's metadata files, each with its column of images."""
        tables = matching(names, r"metadata\.(csv|jsonl|parquet)")
        columns = {name: open_table(root / name, FILE_COLUMNS, self.encoding).columns for name in tables}
        found = {name: [each for each in own if FILE_COLUMN.fullmatch(each)] for name, own in columns.items()}
        return {name: own[0] for name, own in found.items() if own}

    def _read_metadata(self, root: Location, tables: dict, images: list[str], layout: Layout, used: set) -> Contents:
        """Texts and labels from the metadata files. The files that are read are added to `used`."""
        if self.sidecars:
            raise UserError(f"{root / next(iter(tables))} gives the texts, so there is no use for --sidecars. Drop it.")
        table = Table(self.encoding, None, next(iter(tables.values())), self.text_column, self.label_column)
        table.keep_columns = self.keep_columns
        table.follow(self)
        contents = TableReading(table, root).read({name: layout.splits.get(dirname(name)) for name in tables})
        used.update(tables)

        records = list(contents.records)
        samples = [record for record in records if isinstance(record, Record)]
        described = {image.name for record in samples for image in record.images} | {record.id for record in records}
        bare = [_bare_record(root, name, layout) for name in images if name not in described]
        for record in samples + bare:
            record.split = layout.splits.get(dirname(record.id)) or record.split
            if self.folders == "groups":
                record.group = record.group or layout.labels.get(dirname(record.id))

        notes, named = list(contents.notes), ClassNames(contents.classes, [])
        if self.class_names:
            ids = sorted({*contents.classes, *(label for record in samples for label in record.classes or [])})
            named = self._name_classes(root, ids, used)
        folders = sorted(set(filter(None, layout.labels.values())))
        if len(folders) > 1 and self.folders in (None, "classes") and not any(record.classes for record in samples):
            notes.append(
                f"With a metadata file, only a column gives classes, and not the {counted(folders, 'folder')}."
            )
        unused = [*contents.unused, *named.unused]
        return replace(contents, records=records + bare, classes=named.classes, notes=notes, unused=unused)


def images_among(root: Location, names: Collection[str]) -> list[str]:
    """The images, known by their extension or, as DICOM files often have none or a number, by their first bytes."""

    def starts_as_dicom(name: str) -> bool:
        return is_dicom((root / name).read_range(0, HEAD_BYTES))

    doubtful = [name for name in names if re.fullmatch(r"\d*|ima", extension(name)) and base_name(name) != "DICOMDIR"]
    dicoms = set(compress(doubtful, read_ahead(starts_as_dicom, doubtful, remote=root.is_remote)))
    return [name for name in names if is_image_name(name) or name in dicoms]


def _has_split(name: str, layout: Layout) -> bool:
    """Whether an image is in a split's folder, or needs none."""
    return not layout.splits or layout.splits[dirname(name)] is not None


def _bare_record(root: Location, name: str, layout: Layout) -> Record:
    return Record(name, [ImageRef(name, (root / name).uri)], split=layout.splits.get(dirname(name)))


def _describe(layout: Layout) -> list[str]:
    lines = [f"Looked through: {counted(layout.wrappers, 'wrapping folder')}."] if layout.wrappers else []
    if masks := doubtful_masks(layout):
        cure = "If they are masks, move them out, or name the pictures' folder beside them `images`."
        lines.append(f"Taken as pictures: {counted(masks, 'folder')}. {cure}")
    if splits := ", ".join(f"{name}/ is {split}" for name, split in layout.split_folders.items()):
        lines.append(f"Splits: {splits}.")
    return lines
