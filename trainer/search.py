"""Find the samples of a data set whose pictures are nearest to a text or an image."""

from infra import cli


def main(argv: list[str]) -> None:
    from trainer.inference.nearest import search

    parser = cli.Parser("trainer.search", __doc__)
    parser.add_flags(search)
    search(**parser.given(argv))


if __name__ == "__main__":
    cli.run(main)
