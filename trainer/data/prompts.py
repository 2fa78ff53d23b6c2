"""Which prompts suit a data set."""

from pipeline.dataset.reader import DataSet
from trainer.model.prompts import Prompts

CHEST_SOURCES = ("mimic-cxr", "chexpert", "chexpert-8x200", "open-i")


def prompts_for(dataset: DataSet, choice: str | list[str] | None) -> Prompts:
    """The prompts that `choice` names, as in `Prompts.of`. None is "chest" for a chest source, and else "photo"."""
    if choice is None:
        choice = "chest" if is_chest(dataset) else "photo"
    return Prompts.of(choice)


def is_chest(dataset: DataSet) -> bool:
    return dataset.manifest["settings"]["source"] in CHEST_SOURCES
