"""Turn raw data into a data set of WebDataset shards. `SOURCE --help` lists a source's own flags."""

from dataclasses import fields

from infra import cli
from infra.errors import unknown
from pipeline.formats.images import DICOM_RECIPES
from pipeline.sharding.make import make_dataset
from pipeline.sources import SOURCES


def main(argv: list[str]) -> None:
    source = next((SOURCES[word] for word in argv if word in SOURCES), None)
    if source is None and argv and not argv[0].startswith("-"):
        raise unknown("source", argv[0], SOURCES)

    parser = cli.Parser("pipeline.shard", source.__doc__ if source else __doc__)
    add = parser.add_argument
    add("source", metavar="SOURCE", choices=list(SOURCES), help=f"one of {', '.join(SOURCES)}")
    add("input", metavar="INPUT", help="the raw data: a path, or an s3:// or gs:// URI")
    add("out", metavar="OUT", help="a new folder for the data set; the same command carries on in it")
    add("--size", type=int, default=256, help="the most pixels on an image's short side")
    add("--shard_size", type=int, help="samples in a shard; unset: 100 to 1,000, by the size of the data")
    for split in ("val", "test"):
        drawn = f"if the source has no {split} split: a share, a count or 0; unset: a tenth, at most 5,000"
        add(f"--{split}", type=int | float | None, metavar="AMOUNT", help=drawn)
    add("--max_rejected", type=float, default=0.5, help="fail if more than this share of the samples is rejected")
    add("--keep_bare", action="store_true", help="keep images with neither text nor class, for embed and search")
    add("--dicom", choices=DICOM_RECIPES, help="DICOM to pixels; unset: equalize for mimic-cxr, otherwise window")
    add("--exclude_patients", nargs="+", metavar="DATASET", help="leave out the groups that these data sets hold")
    add("--local", action="store_true", help="run in this process, without Ray")
    for option in fields(source) if source else ():
        add(f"--{option.name}", default=option.default, **option.metadata["flag"])
    make_dataset(**parser.parse_args(argv).as_dict())


if __name__ == "__main__":
    cli.run(main)
