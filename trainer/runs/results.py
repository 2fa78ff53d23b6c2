"""The end of a run: model/, and then results.json, which marks the run complete."""

import platform
from collections.abc import Callable
from contextlib import suppress
from importlib import metadata
from typing import Any

from trainer.model.folder import WEIGHTS, ModelFolder, read_config, save_model
from trainer.model.predictor import Predictor
from trainer.model.tensors import read_tensors
from trainer.runs.best import BestModel, CardWriter, learned_defaults
from trainer.runs.log import LogReader
from trainer.runs.writer import BackgroundWriter
from trainer.training.loop import Callback, TrainState
from trainer.training.step import Trainer

PACKAGES = ("unireco", "torch", "timm", "transformers", "ray")


class FinalModel(Callback):
    """Writes the model that `keep` names, and the results. It is the last callback, so all else is on disk by then.

    `leaked` is the number of val samples that were not scored, since the model has trained on them. `predictor`
    fits one to the step whose validation scores it is given.
    """

    def __init__(
        self,
        trainer: Trainer,
        best: BestModel,
        writer: BackgroundWriter,
        card: CardWriter,
        leaked: int,
        predictor: Callable[[dict[str, float]], Predictor | None],
    ) -> None:
        self.trainer, self.best, self.writer, self.card, self.leaked = trainer, best, writer, card, leaked
        self.predictor = predictor

    def on_train_end(self, state: TrainState) -> None:
        run, model = self.writer.run, self.trainer.model
        self.writer.wait()
        self.writer.check_lease()
        results: dict[str, Any] = {"steps": state.steps, "best": self.best.summary(), "leaked": self.leaked}
        ModelFolder(run.model).reopen()
        if self.trainer.config.keep == "best" and (best := self.best.earlier(state)):
            results |= {"kept_step": best.step, "metrics": best.scores, "last": state.scores}
            merge = best.unsaved is not None  # best/ has any LoRA adapters merged already
            if best.unsaved:
                weights, defaults = best.unsaved
            else:
                weights, defaults = read_tensors(run.best / WEIGHTS), read_config(run.best, trust_code=True).defaults
        else:
            results |= {"kept_step": state.steps, "metrics": state.scores}
            weights, defaults, merge = self.trainer.weights(), learned_defaults(self.trainer, state.steps), True
        self.card(run.model, results["kept_step"], results["metrics"])
        save_model(
            model, run.model, weights, merge=merge, defaults=defaults, predictor=self.predictor(results["metrics"])
        )

        first = LogReader(run.log_file).lines()[0]
        if first["step"] == 0 and first.keys() - {"step"} == state.scores.keys() and "val_changed" not in run.record:
            results["before"] = {name: first[name] for name in state.scores}
        self.writer.write(lambda: run.finish(results | {"versions": _versions()}))


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions
