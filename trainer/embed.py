"""Embed the first image of each sample of a data set, into a folder of Parquet files."""

from infra import cli


def main(argv: list[str]) -> None:
    from trainer.inference.embeddings import embed

    parser = cli.Parser("trainer.embed", __doc__)
    parser.add_flags(embed)
    embed(**parser.given(argv))


if __name__ == "__main__":
    cli.run(main)
