"""The tables that Label Studio and Shopify export, which are known by their columns."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import islice
from statistics import median
from typing import NamedTuple

from pipeline.formats.tables import NotText, Row, TableFile, fold
from pipeline.sources.addresses import path_behind
from pipeline.sources.files import is_image_name
from pipeline.sources.table.columns import USUAL_NAMES, Roles, expected_names
from pipeline.sources.table.label_studio import LabelStudioTasks
from pipeline.sources.table.values import as_list, texts_in

LABEL_STUDIO = "Label Studio"
# The columns that Label Studio adds to a task's data and its results.
BOOKKEEPING = {"id", "annotator", "annotation_id", "created_at", "updated_at", "lead_time", "agreement", "history"}
# Shopify's columns, each under its earlier name and its present one. A product has a row for each image and variant.
SHOPIFY: dict[str, list[tuple[str, ...]]] = {
    "id": [("Handle", "URL handle")],
    "image": [("Image Src", "Product image URL"), ("Variant Image", "Variant image URL")],
    "text": [("Title",), ("Body (HTML)", "Description")],
}
ROWS_TO_LOOK_AT = 200
WORDS_IN_A_LABEL = 3


class Export(NamedTuple):
    """A table, the tool that wrote it if that is known, and the columns that the tool uses for some roles."""

    table: TableFile
    tool: str | None
    roles: Roles

    def columns(self, given: Mapping[str, Sequence[str] | None]) -> dict[str, Sequence[str] | None]:
        """The columns that are `given`, and the tool's own for the roles that are not set."""
        taken = {fold(name) for names in given.values() for name in names or []}
        own = {role: [name for name in names if fold(name) not in taken] for role, names in self.roles.items()}
        return {role: (own.get(role) or None) if names is None else names for role, names in given.items()}


def recognise(table: TableFile) -> Export:
    if LabelStudioTasks.are_in(table):
        tasks = LabelStudioTasks(table)
        return Export(tasks, LABEL_STUDIO, tasks.roles | {"image": _image_column(tasks)})
    choice = table.find("choice")  # as its template for classification calls the labels
    if table.find("annotation_id") and table.find("annotator"):
        image = _image_column(table)
        roles = {"label": [choice]} if choice else _only_result(table, image)
        return Export(table, LABEL_STUDIO, roles | {"image": image})
    if choice and not table.find(*USUAL_NAMES["label"]):  # people often delete the other columns
        return Export(table, None, {"label": [choice]})
    if table.find(*SHOPIFY["id"][0]) and table.find(*SHOPIFY["image"][0]):
        roles = {role: [found for names in own if (found := table.find(*names))] for role, own in SHOPIFY.items()}
        return Export(table, "Shopify", roles)
    return Export(table, None, {})


def _image_column(table: TableFile) -> list[str]:
    """A project may call it anything, so unless it has a usual name it is the first that names an image."""
    if table.find(*USUAL_NAMES["image"][:2]):
        return []
    for row in _first_rows(table):
        for column, cell in row.cells.items():
            if isinstance(cell, str) and (is_image_name(cell) or path_behind(cell)):
                return [column]
    return []


def _only_result(table: TableFile, image: list[str]) -> Roles:
    """If just one column can be the annotation, its role. A CSV does not say whether a cell was chosen or typed."""
    known = set(map(fold, ["", *expected_names({}), *BOOKKEEPING, *image]))
    others = [name for name in table.columns if fold(name) not in known]
    if len(others) != 1 or table.find(*USUAL_NAMES["text"], *USUAL_NAMES["label"]):
        return {}
    words = []
    for cell in (row.cells.get(others[0]) for row in _first_rows(table)):
        if objects := [item for item in as_list(cell) or [] if isinstance(item, dict)]:
            return {"text" if "text" in objects[0] else "label": others}
        with suppress(NotText):
            words += [len(text.split()) for text in texts_in(cell) if text]
    return {"text" if words and median(words) > WORDS_IN_A_LABEL else "label": others}


def _first_rows(table: TableFile) -> list[Row]:
    return list(islice(table.rows(table.columns), ROWS_TO_LOOK_AT))
