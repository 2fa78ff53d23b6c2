"""Which prompts suit a data set."""

from collections.abc import Sequence

from pipeline.dataset.reader import DataSet
from trainer.data.preview import first_samples, is_grey
from trainer.model.prompts import Prompts, speak_of_chests

CHEST_SOURCES = ("mimic-cxr", "chexpert", "chexpert-8x200", "open-i")
SAMPLES = 64  # whose texts are searched for a radiologist's words


def prompts_for(dataset: DataSet, choice: str | Sequence[str] | None, own: Sequence[str] | None = None) -> Prompts:
    """The prompts that `choice` names, as in `Prompts.of`. Without one, the model's `own` or else the data set's."""
    if choice is not None:
        return Prompts.of(choice)
    return Prompts.of(own or default_prompts(dataset))


def default_prompts(dataset: DataSet) -> str:
    """Reports teach a model both "effusion" and "no effusion", so films that have reports are asked in such pairs."""
    if not is_chest(dataset):
        return "photo"
    return "chest-reports" if dataset.tally("all").texts.any() else "chest"


def prompts_by_source(dataset: DataSet) -> str:
    """The default without `inputs.follow_data`."""
    return "chest" if _has_chest_source(dataset) else "photo"


def is_chest(dataset: DataSet) -> bool:
    """Whether it holds chest films: its source says so, or its pictures are grey and its words a radiologist's."""
    if _has_chest_source(dataset):
        return True
    if not speak_of_chests([names[0] for names in dataset.classes.values()]):
        samples = first_samples(dataset, SAMPLES) if dataset.tally("all").texts.any() else []
        if not speak_of_chests([" ".join(sample.texts) for sample in samples if sample.texts]):
            return False
    return is_grey(dataset)


def _has_chest_source(dataset: DataSet) -> bool:
    return dataset.manifest["settings"]["source"] in CHEST_SOURCES
