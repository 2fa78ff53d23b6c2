"""Turn raw data into a data set of WebDataset shards."""

from dataclasses import fields

from infra import cli, flags
from infra.parser import Parser
from pipeline.formats.images import DICOM_RECIPES
from pipeline.sharding.make import make_dataset
from pipeline.sources import SOURCES, source_class

COMMON = ("local", "val", "test", "append", "update", "dry_run")
RARE_OPTIONS = {"encoding", "id_column", "label_separators", "ignore_labels", "split_lists", "sheet", "keep_columns"}
# Elsewhere --views is first or all, and --tables is a pattern. Python and the stored settings have the fields' names.
RENAMED = {"views": "view_position"}
RENAMED_BY_SOURCE = {"mimic-cxr": {"tables": "table_folder"}}


def add_flags(parser: Parser) -> None:
    summaries = {name: flags.summary(source).partition("\n\n")[0] for name, source in SOURCES.items()}
    parser.add_subcommands("source", summaries, _add_source_flags)


def _add_source_flags(parser: Parser, name: str) -> None:
    source = source_class(name)
    parser.description = flags.summary(source)
    common = {option.name for option in fields(source)} - RARE_OPTIONS
    parser.add_flags(source, common=common, renamed=RENAMED | RENAMED_BY_SOURCE.get(name, {}))
    parser.add_flags(make_dataset, common=COMMON, skip=["source", "quiet"], choices={"dicom": DICOM_RECIPES})


main = cli.Command("shard", __doc__, add_flags, make_dataset)

if __name__ == "__main__":
    cli.run(main)
