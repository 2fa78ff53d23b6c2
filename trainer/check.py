"""Verify a data set, and write a page that shows what it holds and what is wrong with it."""

from functools import partial
from typing import Any

from infra import cli
from infra.parser import Parser
from pipeline.checking.verify import check_and_report, check_dataset
from pipeline.dataset.reader import DataSet
from trainer.config.encoding import COMMON_FLAGS, EncodingOptions


def check(path: str, out: str | None = None, *, model: str | None = None, **options: Any) -> None:
    """`check_dataset`, with what only a model can find.

    Args:
        model: Also find near copies and doubtful labels and captions, with this model: a model folder, a timm name or
            anything that model.init takes, such as google/siglip2-base-patch16-224.
        options: The fields of EncodingOptions.
    """
    if model is None:
        check_dataset(path, out)
        return

    from trainer.checking.finder import add_problems
    from trainer.encoding.workers import ModelHandle

    dataset, handle = DataSet(path), ModelHandle(model, EncodingOptions(**options).local_by_default(), backbone={})
    _ = handle.model  # a wrong name is refused before all the shards are read
    check_and_report(dataset, out, partial(add_problems, dataset, handle))


def add_flags(parser: Parser) -> None:
    parser.add_flags(check_dataset)
    parser.add_flags(check, skip=("path", "out"))
    parser.add_flags(EncodingOptions, common=COMMON_FLAGS)


main = cli.Command("check", __doc__, add_flags, check)

if __name__ == "__main__":
    cli.run(main)
