"""Which prompts suit a data set."""

from collections.abc import Sequence

from pipeline.dataset.reader import DataSet
from trainer.model.prompts import Prompts

CHEST_SOURCES = ("mimic-cxr", "chexpert", "chexpert-8x200", "open-i")


def prompts_for(dataset: DataSet, choice: str | Sequence[str] | None) -> Prompts:
    """The prompts that `choice` names, as in `Prompts.of`, or the data set's default if it is None."""
    return Prompts.of(default_prompts(dataset) if choice is None else choice)


def default_prompts(dataset: DataSet) -> str:
    return "chest" if is_chest(dataset) else "photo"


def is_chest(dataset: DataSet) -> bool:
    return dataset.manifest["settings"]["source"] in CHEST_SOURCES
