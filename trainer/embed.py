"""Embed the pictures of a data set, a row for each sample, into a folder of Parquet files."""

from infra import cli


def main(argv: list[str]) -> None:
    from trainer.evaluation.workers import WorkerOptions
    from trainer.inference.embeddings import embed

    parser = cli.Parser("trainer.embed", __doc__)
    parser.add_flags(embed)
    parser.add_flags(WorkerOptions)
    embed(**parser.given(argv))


if __name__ == "__main__":
    cli.run(main)
