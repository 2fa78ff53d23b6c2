"""best/: the model at the validation with the highest `val.metric`."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from torch import Tensor

from infra import upgrade
from infra.checksums import read_sealed, write_sealed
from infra.errors import Damaged
from infra.storage import Location
from trainer.losses import Loss
from trainer.model.architecture import Defaults
from trainer.model.folder import CARD, ModelFolder, save_model
from trainer.runs.folder import remove_saved
from trainer.runs.writer import BackgroundWriter
from trainer.training.loop import Callback, TrainState
from trainer.training.step import Trainer

RECORD = "best.json"

CardWriter = Callable[[Location, int, dict[str, float]], None]


@dataclass
class Best:
    """The best validation so far. `unsaved` holds its model until the next checkpoint writes it."""

    metric: str
    step: int
    score: float
    scores: dict[str, float] = field(default_factory=dict)  # all of that validation
    unsaved: tuple[dict[str, Tensor], Defaults] | None = None

    def summary(self) -> dict[str, Any]:
        return {"metric": self.metric, "step": self.step, "score": self.score}


class BestModel(Callback):
    """Follows the best score, and keeps its model. At the end best/ stays only if model/ holds another step.

    Args:
        trainer: Holds the model.
        metric: The score that decides.
        writer: Of the run folder.
        card: Writes the card into a model folder, given the step and its scores.
        validate: Gives the validation scores of a model folder.
    """

    def __init__(
        self,
        trainer: Trainer,
        metric: str,
        writer: BackgroundWriter,
        card: CardWriter,
        validate: Callable[[Location], dict[str, float]],
    ) -> None:
        self.trainer, self.metric, self.writer, self.card, self.validate = trainer, metric, writer, card, validate
        self.folder = writer.run.best
        self.best: Best | None = None

    def on_train_start(self, state: TrainState) -> None:
        """A score at step 0 counts as any other. A resumed run scores best/ again: the val keys may have changed."""
        if not state.step:
            self.on_step_end(state)
            return
        if not ModelFolder(self.folder).is_finished():
            return
        try:
            stored, scores = self._stored(), self.validate(self.folder)
        except Damaged as damage:
            cure = f"Restore it from a copy, or delete {self.folder} to carry on without it."
            raise Damaged(damage.file, damage.cause, cure) from None
        if scores:
            self.best = Best(self.metric, stored["step"], scores[self.metric], scores)
        elif "score" in stored:  # validation has been turned off
            self.best = Best(**stored)

    def on_step_end(self, state: TrainState) -> None:
        if state.scores and (not self.best or state.scores[self.metric] > self.best.score):
            unsaved = None if state.is_last else (self.trainer.weights(), learned_defaults(self.trainer, state.step))
            self.best = Best(self.metric, state.step, state.scores[self.metric], state.scores, unsaved)

    def on_train_end(self, state: TrainState) -> None:
        self.on_step_end(state)  # for a run that was resumed after its last step
        if self.trainer.config.keep == "last":
            self.writer.write(self.pending_write() if self.earlier(state) else partial(remove_saved, self.folder))

    def earlier(self, state: TrainState) -> Best | None:
        """The best validation, if it came before the last step."""
        return self.best if self.best and self.best.step < state.steps else None

    def pending_write(self) -> Callable[[], None]:
        """A write that brings best/ up to this step, even if it runs after a later one."""
        return partial(self._save, self.best)

    def summary(self) -> dict[str, Any] | None:
        return self.best.summary() if self.best else None

    def _save(self, best: Best | None) -> None:
        if not best:
            return
        if best.unsaved:
            ModelFolder(self.folder).reopen()  # so that a kill cannot leave this record beside the old weights
        write_sealed(self.folder / RECORD, best.summary())
        if best.unsaved:
            weights, defaults = best.unsaved
            self.card(self.folder, best.step, best.scores)
            save_model(self.trainer.model, self.folder, weights, defaults=defaults)
            best.unsaved = None

    def _stored(self) -> dict[str, Any]:
        record, card = self.folder / RECORD, self.folder / CARD
        if not record.exists() and card.is_file() and (step := upgrade.best_step(card.read_text())) is not None:
            return {"step": step}
        return {key: value for key, value in read_sealed(record).items() if key in ("metric", "step", "score")}


def learned_defaults(trainer: Trainer, step: int) -> Defaults:
    """The model's defaults, with the τ and bias that go with its present weights. At step 0 those are its own."""
    if not step:
        return trainer.model.defaults
    learned = trainer.loss.in_effect(trainer.config.batch_size) if isinstance(trainer.loss, Loss) else {}
    return replace(trainer.model.defaults, tau=learned.get("tau"), bias=learned.get("bias"))
