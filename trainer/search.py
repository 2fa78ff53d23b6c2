"""Find the samples of a data set whose pictures are nearest to a text or an image."""

from itertools import chain
from typing import Annotated, Any

from infra import cli, home
from infra.errors import UserError
from infra.parser import Parser
from trainer.config.encoding import COMMON_FLAGS, EncodingOptions
from trainer.evaluation.task import Views


def search(
    model: str,
    dataset: str,
    *,
    text: str | None = None,
    image: str | None = None,
    top: int = 10,
    where: Annotated[list[list[str]] | None, "COLUMN=VALUE"] = None,
    split: str = "all",
    views: Views = "first",
    out: Annotated[str | None, "PAGE.html"] = None,
    embeddings: Annotated[str | None, "DIR"] = None,
    hubness: bool = False,
    top_maps: int | None = None,
    **options: Any,
) -> None:
    """List the nearest samples, with their columns and texts. Standard output gets only the hits, for piping.

    Args:
        model: A model folder, or anything that model.init takes.
        dataset: A folder that `unireco shard` wrote.
        text: The words to look for.
        image: Instead of --text, a picture or a DICOM file to look for.
        top: How many samples to list.
        where: Only samples with these values of a kept column, an attribute or class. Several values of one column
            are alternatives.
        split: train, val, test or all.
        views: Compare with a sample's first image, or with the mean of all its images.
        out: Also write the pictures to this self-contained page.
        embeddings: What `unireco embed` wrote for this model and data. Default: compute them.
        hubness: With --text, lower the score of pictures that lie near to many texts of the train split.
        top_maps: How many of the best hits get a heat map of --text on the page. Each costs 25 embeddings.
            Default: 10, but none for X-rays or from a model with an image_grid.
        options: The fields of EncodingOptions.
    """
    if (text is None) == (image is None):
        raise UserError("Give either --text WORDS or --image FILE.")
    if text is not None and not text.strip():
        raise UserError("--text is empty. Give the words to look for.")
    if top < 1:
        raise UserError(f"--top must be at least 1, not {top}.")
    if top_maps is not None and top_maps < 0:
        raise UserError(f"--top_maps must be at least 0, not {top_maps}.")
    if hubness and text is None:
        raise UserError("--hubness corrects a search by --text. Leave it out with --image.")
    file, values = home.output(out) if out else None, _values_by_column(where or [])

    from trainer.inference.nearest import Page, SearchQuery, search_samples
    from trainer.inference.searcher import Searcher

    searcher = Searcher(model, dataset, split=split, views=views, embeddings=embeddings, preload=False, **options)
    search_samples(searcher, SearchQuery(text, image, top, values, hubness), Page(file, top_maps) if file else None)


def _values_by_column(where: list[list[str]]) -> dict[str, list[str]]:
    values: dict[str, list[str]] = {}
    for condition in chain.from_iterable(where):
        column, equals, value = condition.partition("=")
        if not (column and equals):
            raise UserError(f"--where takes COLUMN=VALUE, such as colour=Blue, and not {condition!r}.")
        values.setdefault(column.strip(), []).append(value)
    return values


def add_flags(parser: Parser) -> None:
    parser.add_flags(search)
    parser.add_flags(EncodingOptions, common=COMMON_FLAGS)


main = cli.Command("search", __doc__, add_flags, search)

if __name__ == "__main__":
    cli.run(main)
