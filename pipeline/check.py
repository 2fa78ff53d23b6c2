"""Verify a data set's checksums, say what it holds, and write a page to look at."""

from infra import cli
from pipeline.checking.verify import check_dataset


def main(argv: list[str]) -> None:
    parser = cli.Parser("pipeline.check", __doc__)
    parser.add_argument("dataset", metavar="DATASET", help="the OUT of pipeline.shard")
    parser.add_argument("--out", metavar="PAGE.html", help="where to write the page; unset: check.html in DATASET")
    flags = parser.parse_args(argv)
    check_dataset(flags.dataset, flags.out)


if __name__ == "__main__":
    cli.run(main)
