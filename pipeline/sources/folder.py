"""Folders of images: by class, with sidecar captions, or with Hugging Face's metadata files."""

import importlib.util
import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import Literal

from infra.errors import UserError
from infra.storage import Location
from pipeline.formats.dicom import HEAD_BYTES, is_dicom
from pipeline.formats.fetch import read_ahead
from pipeline.formats.record import NO_SPLIT, Contents, Document, ImageRef, Reading, Record, Rejection
from pipeline.formats.tables import open_table, read_rows
from pipeline.sharding.splits import split_named
from pipeline.sources.base import PathOption, Source
from pipeline.sources.files import base_name, extension, is_image_name, list_files, matching, not_found
from pipeline.sources.table import Table

KAGGLE_IMAGENET = "ILSVRC/Data/CLS-LOC"
NO_CLASS_NAMES = {"images", "image", "imgs", "img", "photos", "pictures", "data", "files", "dicom"}


@dataclass
class Folder(Source):
    """Images in [SPLIT/][CLASS/]NAME, with captions in NAME.txt, or described by a metadata.csv, .jsonl or .parquet.

    Args:
        folders: What the folders' names are.
        class_names: Lines of `FOLDER name, another name`. Default: LOC_synset_mapping.txt.
        text_column: The metadata file's column of texts.
        label_column: The metadata file's column of labels.
    """

    folders: Literal["classes", "groups", "nothing"] = "classes"
    class_names: PathOption = None
    text_column: str | None = None
    label_column: str | None = None

    def read(self, origin: Location) -> Contents:
        root = origin / KAGGLE_IMAGENET if (origin / KAGGLE_IMAGENET).is_dir() else origin
        names = list_files(root)
        images = _images(root, names)
        if not images:
            raise not_found("images", root, "For a table or tars, use the source `table` or `webdataset`.")
        splits = _split_folders(images)
        metadata = [
            name for name in matching(names, r"metadata\.(csv|jsonl|parquet)") if _describes_images(root / name)
        ]
        if metadata:
            return self._read_metadata(root, metadata, images, splits)
        if self.text_column or self.label_column:
            raise not_found("metadata file with a file_name column", root, "For any other table, use `table`.")

        folders = {name: _folder_below_split(name, splits) for name in images}
        found = set(folders.values())
        if self.folders == "nothing" or (len(found) == 1 and str(*found).lower() in NO_CLASS_NAMES):
            folders = dict.fromkeys(images)
        if self.folders == "classes" and (solution := _beside(root, "LOC_val_solution.csv")):
            folders |= _imagenet_val_classes(solution, images)
        labelled = (folders[name] for name in images if not splits or name.partition("/")[0] in splits)
        classes = self._name_classes(root, sorted(set(filter(None, labelled)))) if self.folders == "classes" else {}
        return Contents(self._records(root, names, folders, splits), classes)

    def _records(
        self, root: Location, names: list[str], folders: dict[str, str | None], splits: dict[str, str]
    ) -> Iterator[Record | Rejection]:
        sidecars = {name[: -len(".txt")]: name for name in names if extension(name) == "txt"}
        for name, folder in folders.items():
            record = Record(name, [ImageRef(name, (root / name).uri)], split=splits.get(name.partition("/")[0]))
            if splits and record.split is None:
                yield Rejection(name, NO_SPLIT, f"it is in none of the folders {', '.join(splits)}")
                continue
            if sidecar := sidecars.get(name) or sidecars.get(posixpath.splitext(name)[0]):
                record.document = Document(caption_lines, (root / sidecar).uri)
            if folder and self.folders == "classes":
                record.classes = [folder]
            elif folder:
                record.group = folder
            yield record

    def _read_metadata(self, root: Location, tables: list[str], images: list[str], splits: dict[str, str]) -> Contents:
        table = Table(image_column="file_name", text_column=self.text_column, label_column=self.label_column)
        contents = table.read_files({root / name: None for name in tables}, root)
        records = list(contents.records)
        for record in records:
            if isinstance(record, Record):
                record.split = splits.get(record.id.partition("/")[0], record.split)
        described = {record.id for record in records}
        records += [
            Record(name, [ImageRef(name, (root / name).uri)], split=splits.get(name.partition("/")[0]))
            for name in images
            if name not in described
        ]
        contents.records = records
        return contents

    def _name_classes(self, root: Location, ids: list[str]) -> dict[str, list[str]]:
        synsets = [name for name in ids if re.fullmatch(r"n\d{8}", name)]
        file = self.class_names or _beside(root, "LOC_synset_mapping.txt") or (_timm_synsets() if synsets else None)
        if file and not file.is_file():
            raise UserError(f"There is no file {file}. Check --class_names.")
        known = {}
        for line in file.read_text().splitlines() if file else []:
            if cut := re.fullmatch(r"([^\t]+)\t(.+)", line.strip()) or re.fullmatch(r"(\S+) (.+)", line.strip()):
                known[cut[1].casefold()] = [name.strip() for name in cut[2].split(",") if name.strip()]
        if unnamed := [name for name in synsets if not known.get(name)]:
            raise UserError(
                f"{len(unnamed)} folders are WordNet ids with no name, such as {unnamed[0]}. "
                "Give --class_names a file with lines like `n01440764 tench, Tinca tinca`."
            )
        return {name: known.get(name.casefold()) or [name.replace("_", " ")] for name in ids}


def caption_lines(text: str) -> Reading:
    captions = [line for line in re.split(r"[\r\n]+", text) if line.strip()]
    return Reading(captions[0] if captions else "", captions)


def _images(root: Location, names: list[str]) -> list[str]:
    """By extension or, as DICOM files often have none or a number, by their first bytes."""

    def starts_as_dicom(name: str) -> bool:
        return is_dicom((root / name).read_range(0, HEAD_BYTES))

    doubtful = [name for name in names if re.fullmatch(r"\d*|ima", extension(name)) and base_name(name) != "DICOMDIR"]
    dicoms = set(compress(doubtful, read_ahead(starts_as_dicom, doubtful, remote=root.is_remote)))
    return [name for name in names if is_image_name(name) or name in dicoms]


def _split_folders(images: list[str]) -> dict[str, str]:
    """The top folders that are splits. Among classes, `train` is a vehicle and `test` may be anything."""
    tops = sorted({name.partition("/")[0] for name in images if "/" in name})
    splits = {top: split for top in tops if (split := split_named(top))}
    nested = any(name.count("/") > 1 for name in images if name.partition("/")[0] in splits)
    return splits if len(splits) == len(tops) or len(splits) > 1 or nested else {}


def _folder_below_split(name: str, splits: dict[str, str]) -> str | None:
    folders = name.split("/")[bool(splits) : -1]
    return folders[0] if folders else None


def _describes_images(file: Location) -> bool:
    return "file_name" in (column.lower() for column in open_table(file, ["file_name"]).columns)


def _beside(root: Location, name: str) -> Location | None:
    """One of the files that Kaggle's ImageNet keeps at its top."""
    top = Location(root.uri.removesuffix(f"/{KAGGLE_IMAGENET}"))
    return top / name if (top / name).is_file() else None


def _imagenet_val_classes(solution: Location, images: list[str]) -> dict[str, str]:
    rows = read_rows(solution, ["ImageId", "PredictionString"])
    classes = {row["ImageId"]: row["PredictionString"].partition(" ")[0] for row in rows}
    stems = {name: posixpath.splitext(base_name(name))[0] for name in images}
    return {name: classes[stem] for name, stem in stems.items() if stem in classes}


def _timm_synsets() -> Location | None:
    """timm carries the names of ImageNet's synsets. Importing it would take seconds."""
    timm = importlib.util.find_spec("timm")
    file = Path(timm.origin).parent / "data/_info/imagenet_synset_to_lemma.txt" if timm and timm.origin else None
    return Location(file) if file and file.is_file() else None
