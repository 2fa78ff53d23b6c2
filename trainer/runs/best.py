"""best/: the model at the validation with the highest `val.metric`."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from trainer.model.dual_encoder import DualEncoder
from trainer.model.folder import save_model, snapshot
from trainer.runs.folder import remove_saved
from trainer.runs.log import LogWriter
from trainer.runs.writer import BackgroundWriter
from trainer.training.loop import Callback, TrainState


@dataclass
class Best:
    step: int = 0
    score: float = -math.inf
    unsaved: dict[str, Tensor] | None = None  # its weights, until the next checkpoint takes them along


class BestModel(Callback):
    """Follows the best score, and keeps its weights. If the last step is the best, model/ is it and best/ goes."""

    def __init__(
        self, model: DualEncoder, metric: str, writer: BackgroundWriter, log: LogWriter, card: Callable[[int], str]
    ) -> None:
        self.model, self.metric, self.writer, self.card = model, metric, writer, card
        self.best = Best()
        for line in log.earlier(metric):
            if line["step"] and line.get(metric, -math.inf) > self.best.score:
                self.best = Best(line["step"], line[metric])

    def on_step_end(self, state: TrainState) -> None:
        if state.scores and (score := state.scores[self.metric]) > self.best.score:
            self.best = Best(state.step, score, None if state.is_last else snapshot(self.model.state_dict()))

    def on_train_end(self, state: TrainState) -> None:
        self.on_step_end(state)  # for a run that was resumed after its last step
        remove = partial(remove_saved, self.writer.run.best)
        self.writer.write(remove if self.best.step in (0, state.steps) else self.pending_write())

    def pending_write(self) -> Callable[[], None]:
        """A write that brings best/ up to this step, even if it runs after a later one."""
        return partial(self._save, self.best)

    def summary(self) -> dict[str, object] | None:
        return {"metric": self.metric, "step": self.best.step, "score": self.best.score} if self.best.step else None

    def _save(self, best: Best) -> None:
        if best.unsaved is not None:
            save_model(self.model, self.writer.run.best, best.unsaved, self.card(best.step))
            best.unsaved = None
