"""Turn raw data into a data set of WebDataset shards. `SOURCE --help` lists a source's own flags."""

from infra import cli
from pipeline.formats.images import DICOM_RECIPES
from pipeline.sharding.make import make_dataset
from pipeline.sources import SOURCES


def main(argv: list[str]) -> None:
    source = cli.chosen(argv, "source", SOURCES)
    parser = cli.Parser("pipeline.shard", cli.summary(SOURCES[source]) if source else __doc__)
    parser.add_flags(make_dataset, skip=["quiet"], choices={"source": SOURCES, "dicom": DICOM_RECIPES})
    if source:
        parser.add_flags(SOURCES[source])
    make_dataset(**parser.given(argv))


if __name__ == "__main__":
    cli.run(main)
