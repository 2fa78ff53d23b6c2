"""MIMIC-CXR and MIMIC-CXR-JPG. A sample is a study."""

import io
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import Literal

from infra import console
from infra.errors import UserError
from infra.storage import Location
from pipeline.formats.fetch import open_stream
from pipeline.formats.limits import MAX_TEXT_CHARACTERS
from pipeline.formats.record import (
    NO_SPLIT,
    NOT_DOWNLOADED,
    OTHER_VIEW,
    Contents,
    Document,
    ImageRef,
    Record,
    Rejection,
)
from pipeline.formats.reports import read_report
from pipeline.formats.tables import open_table
from pipeline.formats.text import codec
from pipeline.sharding.splits import most_held_out, split_named
from pipeline.sources.base import PathOption, Source
from pipeline.sources.chest import CLASSES, LabelColumns, Views, choose_views
from pipeline.sources.files import base_name, extension, is_image_name, list_files, matching, not_found, stem
from pipeline.sources.kept_columns import PATIENT_TRAITS, KeepOption, KeptColumns, require_kept

IMAGE_PATH = re.compile(r"(?:^|/)p(?P<patient>\d{8})/s(?P<study>\d{8})/[^/]+$")
REPORT_PATH = re.compile(r"(?:^|/)s(?P<study>\d{8})\.txt$")
LAYOUT = "INPUT should hold files/p10/p10000032/s50414267/*.jpg or *.dcm."

Labels = tuple[list[str], list[str]]


@dataclass
class _Study:
    patient: str
    split: str | None
    dicom_ids: list[str] = field(default_factory=list)


@dataclass
class MimicCxr(Source):
    """The folder that holds MIMIC-CXR's files/ of JPG or DICOM images, whole or in part.

    Args:
        reports: mimic-cxr-reports.zip, or a folder of reports. Default: look in INPUT.
        tables: The folder with the split, metadata and label tables. Default: INPUT.
        labels: The labeller whose table to use.
        views: The images to keep. Only `all` keeps those of unknown view.
        no_reports: Make a data set of labels alone.
        keep_columns: Columns of the metadata table to carry into each sample and the index, from the row of a
            study's first image. The index has view unasked, and sex and age if the table has them.
    """

    NAME = "mimic-cxr"

    reports: PathOption = None
    tables: PathOption = None
    labels: Literal["chexpert", "negbio", "none"] = "chexpert"
    views: Views = "all"
    no_reports: bool = False
    keep_columns: KeepOption = None

    def default_dicom(self, origin: Location) -> str:
        """The JPG release was equalised, so a model that learns from it must equalise DICOM files too."""
        return "window" if _is_jpg_release(origin) is False else "equalize"

    def read(self, origin: Location) -> Contents:
        listing = cache(list_files)
        root = origin.parent if origin.name == "files" and not origin.is_file() else origin
        images = _images(listing(root))
        if not images:
            raise not_found("images", root, LAYOUT)

        folder = self.tables or root
        found = {
            kind: matching(listing(folder), rf"(.*[-_])?{kind}\.csv(\.gz)?")
            for kind in ("split", "metadata", self.labels)
        }
        tables = {kind: folder / names[0] for kind, names in found.items() if names}
        self._require_tables(folder, tables)
        studies = _read_studies(tables.get("split"), images, self.encoding)
        if not any(dicom_id in images for study in studies.values() for dicom_id in study.dicom_ids):
            raise not_found("MIMIC-CXR images", root, LAYOUT)

        views, keep = _read_metadata(tables.get("metadata"), self.keep_columns, self.encoding)
        labels = _read_labels(tables[self.labels], self.encoding) if self.labels in tables else {}
        reports = {} if self.no_reports else _read_reports(self.reports or root, listing, self.encoding)

        def records() -> Iterator[Record | Rejection]:
            for study_id, study in studies.items():
                references = [_image(root, images, study_id, study, name, views.get(name)) for name in study.dicom_ids]
                record = Record(study_id, choose_views(references, self.views), group=study.patient, split=study.split)
                record.document = reports.get(study_id)
                record.classes, record.uncertain = labels.get(study_id, (None, [] if labels else None))
                keep(record)
                yield self._left_out(record, study, images) or record

        used = ", ".join(table.name for table in tables.values()) or "none"
        notes = [f"Found {len(images):,} images and {len(reports):,} reports. Tables: {used}."]
        return Contents(records(), CLASSES if labels else {}, notes=notes)

    def _require_tables(self, folder: Location, tables: dict[str, Location]) -> None:
        if self.tables and not tables:
            raise not_found("mimic-cxr-2.0.0-split.csv or any other table", folder, "Check --table_folder.")
        if self.views != "all" and "metadata" not in tables:
            raise not_found(
                "mimic-cxr-2.0.0-metadata.csv", folder, "--view_position needs it: give its folder as --table_folder."
            )
        if (self.labels == "negbio" or self.no_reports) and self.labels not in tables:
            raise not_found(f"mimic-cxr-2.0.0-{self.labels}.csv", folder, "Give its folder as --table_folder.")
        if "split" not in tables:
            console.warn(
                "There is no mimic-cxr-2.0.0-split.csv, so the splits are drawn by patient and are not the official "
                "ones. It comes with MIMIC-CXR-JPG: give its folder as --table_folder."
            )

    def _left_out(self, record: Record, study: _Study, images: dict[str, str]) -> Rejection | None:
        if study.split is None:
            return Rejection(record.id, NO_SPLIT, "the split table does not list it")
        if not record.images:
            return Rejection(record.id, OTHER_VIEW, f"it has no {self.views} view")
        if not any(stem(image.name) in images for image in record.images):
            return Rejection(record.id, NOT_DOWNLOADED, "none of its images is in INPUT")
        return None


def _images(names: list[str]) -> dict[str, str]:
    """Each image's relative name by its dicom_id. Where both releases are there, the JPG is quicker to read."""
    found = [name for name in names if is_image_name(name) or (not extension(name) and IMAGE_PATH.search(name))]
    return {stem(name): name for name in sorted(found, key=lambda name: extension(name) == "jpg")}


def _is_jpg_release(folder: Location) -> bool | None:
    """Whether the first study below has JPGs, or None if there is no study. The whole tree takes minutes to list."""
    children = [child for child in folder.children() if not child.name.startswith(".")] if folder.is_dir() else []
    if images := _images([child.uri for child in children if IMAGE_PATH.search(child.uri)]):
        return any(extension(name) == "jpg" for name in images.values())
    return next((found for found in map(_is_jpg_release, children) if found is not None), None)


def _image(
    root: Location, images: dict[str, str], study_id: str, study: _Study, dicom_id: str, view: str | None
) -> ImageRef:
    name = images.get(dicom_id) or f"files/p{study.patient[:2]}/p{study.patient}/s{study_id}/{dicom_id}.jpg"
    return ImageRef(base_name(name), (root / name).uri, view or None)


def _read_studies(split_table: Location | None, images: dict[str, str], encoding: str) -> dict[str, _Study]:
    """The studies of the split table, and any others that are in the tree."""
    studies: dict[str, _Study] = {}
    if split_table:
        names = ("dicom_id", "study_id", "subject_id", "split")
        table = open_table(split_table, names, encoding)
        columns = [table.require(name) for name in names]
        for row in table.sound_rows(columns):
            dicom_id, study_id, patient, word = map(row.id, columns)
            if (split := split_named(word)) is None:
                raise UserError(f"{split_table}, line {row.number}: it names no split. Download it again.")
            study = studies.setdefault(study_id, _Study(patient, split))
            study.split = most_held_out(split, study.split or split)
            study.dicom_ids.append(dicom_id)

    listed = set(studies)
    for dicom_id, name in images.items():
        if (path := IMAGE_PATH.search(name)) and path["study"] not in listed:
            study = studies.setdefault(path["study"], _Study(path["patient"], None if split_table else "train"))
            study.dicom_ids.append(dicom_id)
    return studies


def _read_metadata(
    file: Location | None, asked: list[str] | None, encoding: str
) -> tuple[dict[str, str], Callable[[Record], None]]:
    """Each image's view by its dicom_id, and a function that gives a study the kept columns of its first image."""
    if file is None:
        require_kept([], asked)
        return {}, lambda record: None
    table = open_table(file, ["dicom_id", "ViewPosition"], encoding)
    require_kept([table], asked)
    dicom_id, view = table.require("dicom_id"), table.require("ViewPosition")
    kept, views, rows = KeptColumns(table, asked, PATIENT_TRAITS), {}, {}
    for row in table.sound_rows([dicom_id, view, *kept.columns]):
        views[row.text(dicom_id)] = row.text(view)
        if kept.columns:
            rows[row.text(dicom_id)] = row

    def keep(record: Record) -> None:
        if record.images and (first := rows.get(stem(record.images[0].name))):
            kept.fill(record, first)

    return views, keep


def _read_labels(file: Location, encoding: str) -> dict[str, Labels]:
    table = open_table(file, ["study_id", *CLASSES], encoding)
    study_id, labels = table.require("study_id"), LabelColumns(table)
    return {row.id(study_id): labels.read(row) for row in table.sound_rows([study_id, *labels.columns.values()])}


def _read_reports(where: Location, listing: Callable[[Location], list[str]], encoding: str) -> dict[str, Document]:
    if where.is_file():
        reports = _unzip_reports(where, encoding)
    else:
        paths = {path["study"]: name for name in listing(where) if (path := REPORT_PATH.search(name))}
        zips = matching(listing(where), r".*reports.*\.zip")
        reports = _unzip_reports(where / zips[0], encoding) if zips else {}
        reports |= {
            study: Document(read_report, (where / name).uri, encoding=encoding)
            for study, name in paths.items()
            if study not in reports
        }
    if not reports:
        cure = "MIMIC-CXR-JPG has none. Give --reports mimic-cxr-reports.zip from MIMIC-CXR, or --no_reports."
        raise not_found("reports", where, cure)
    return reports


def _unzip_reports(file: Location, encoding: str) -> dict[str, Document]:
    reports = {}
    try:
        with open_stream(file) as stream, zipfile.ZipFile(stream) as archive:
            for member in archive.infolist():
                if path := REPORT_PATH.search(member.filename):
                    with io.TextIOWrapper(archive.open(member), encoding=codec(encoding)) as report:
                        # One character more than the limit is enough for the gate to refuse it.
                        reports[path["study"]] = Document(read_report, text=report.read(MAX_TEXT_CHARACTERS + 1))
    except (zipfile.BadZipFile, zlib.error, EOFError, UnicodeError) as error:
        raise UserError(f"{file} is not a sound zip of reports ({error}). Download it again.") from None
    return reports
