"""Embed the pictures of a data set, a row for each sample, into a folder of Parquet files."""

from typing import Any

from infra import cli, home
from infra.parser import Parser
from pipeline.dataset.reader import DataSet
from trainer.config.encoding import COMMON_FLAGS, EncodingOptions
from trainer.evaluation.task import Split, Views


def embed(model: str, dataset: str, out: str, *, split: str = "all", views: Views = "first", **options: Any) -> None:
    """Write a data set's embeddings.

    Args:
        model: A model folder, or anything that model.init takes.
        dataset: A folder that `unireco shard` wrote.
        out: A new folder for the embeddings. The same command carries on in it, and brings it up to date.
        split: train, val, test or all.
        views: Embed a sample's first image, or take the mean of all its images.
        options: The fields of EncodingOptions.
    """
    folder, samples, how = home.output(out), Split.of(DataSet(dataset), split, views=views), EncodingOptions(**options)

    from trainer.encoding.workers import ModelHandle
    from trainer.inference.embeddings import write_embeddings

    write_embeddings(ModelHandle(model, how), samples, folder)


def add_flags(parser: Parser) -> None:
    parser.add_flags(embed)
    parser.add_flags(EncodingOptions, common=COMMON_FLAGS)


main = cli.Command("embed", __doc__, add_flags, embed)

if __name__ == "__main__":
    cli.run(main)
