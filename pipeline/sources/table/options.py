"""The flags of the source `table`."""

from dataclasses import dataclass
from typing import Annotated

from infra.storage import Location
from pipeline.sources.base import PathOption, Source
from pipeline.sources.kept_columns import KeepOption
from pipeline.sources.split_lists import SplitListsOption

Names = Annotated[str | list[str] | None, "COLUMN"]


@dataclass
class TableOptions(Source):
    """Which tables to read, and what their columns hold.

    Args:
        images: The folder below which the images are. Default: the table's.
        image_column: An image's path, URI, name or id, a list of them, or Parquet's embedded bytes.
        text_column: Texts, or lists of texts; '' for none. Findings and impression are joined into one report.
        label_column: Labels; '' for none. Several columns of names, such as type and colour, are attributes. Several
            of yes and no are classes named by their headers.
        group_column: The patient, or whatever must stay in one split; '' for none.
        split_column: train, val or test; '' for none.
        id_column: Rows with the same id become one sample. Default: the image.
        label_separators: The characters that separate the labels in a cell; '' for none.
        ignore_labels: Labels that mean nothing, such as todo.
        split_lists: Files that each list the images of one split, such as train_val_list.txt and test_list.txt.
        tables: If INPUT is a folder, the tables to read, such as '*_captions.csv'. Default: all.
        sheet: The sheet of a workbook. Default: those named after splits, or else the one with the best header.
        keep_columns: Columns to carry into each sample and the index, such as a site to score by.
    """

    images: PathOption = None
    image_column: Names = None
    text_column: Names = None
    label_column: Names = None
    group_column: str | None = None
    split_column: str | None = None
    id_column: str | None = None
    label_separators: str = "|;,"
    ignore_labels: Annotated[list[str] | None, "LABEL"] = None
    split_lists: SplitListsOption = None
    tables: Annotated[list[str] | None, "PATTERN"] = None
    sheet: str | None = None
    keep_columns: KeepOption = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.split_lists = [Location(file).uri for file in self.split_lists or []] or None
