"""A model folder of our own: of an imported model, or of a checkpoint."""

from pathlib import Path

from infra.storage import Location
from trainer.model.dual_encoder import DualEncoder
from trainer.model.folder import CARD, save_model
from trainer.runs import lineage
from trainer.runs.model_card import UNIRECO, Usage, model_card

LAST = "config.json"


def use(folder: str) -> str:
    return f"trainer.load_model({folder!r})"


def write(model: DualEncoder, folder: Path) -> None:
    save_model(model, Location(folder), predictor=model.predictor)


def write_history(model: DualEncoder, name: str, folder: Path, usage: Usage = UNIRECO) -> None:
    """Add the lineage of the model `name`, which the leak check reads, and its card if a run has trained it."""
    history = lineage.of_model(name)
    history.save_in_model(Location(folder))
    if history.trainings:
        (folder / CARD).write_text(model_card(model.architecture, history, usage), "utf-8")
