"""Verify a data set's checksums, say what it holds, and write a page to look at."""

from infra import cli
from pipeline.checking.verify import check_dataset


def main(argv: list[str]) -> None:
    parser = cli.Parser("pipeline.check", __doc__)
    parser.add_flags(check_dataset)
    check_dataset(**parser.given(argv))


if __name__ == "__main__":
    cli.run(main)
