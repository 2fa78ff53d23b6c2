"""A Config that has been checked against its data, with nothing left to default. It is what a worker is given."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import datetime

import torch

from infra import console, plugins
from infra.errors import Damaged
from infra.home import home, output
from infra.storage import Location
from trainer.config import Config
from trainer.data.batches import RawBatches
from trainer.data.mix import Mix
from trainer.data.prompts import prompts_for
from trainer.data.triplets import Triplets
from trainer.evaluation.validation import Validator
from trainer.model.build import build_model, freeze
from trainer.model.dual_encoder import DualEncoder
from trainer.model.folder import load_model
from trainer.runs.checkpoints import Checkpoints
from trainer.runs.folder import RunFolder
from trainer.training.head_init import check_cca

VALIDATIONS = 4


class Job:
    """Making one refuses bad input, and writes nothing."""

    def __init__(self, config: Config, keep_checkpoints: bool = True) -> None:
        self.keep_checkpoints = keep_checkpoints
        self.mix = Mix(config)
        self.steps = self.mix.steps
        self.run = RunFolder(output(config.out or home() / "runs" / _new_name(config)))
        self.checkpoints = Checkpoints(self.run.checkpoints)
        self.config = config.changed(
            {
                "data": [
                    replace(
                        entry, prompts=prompts_for(member.dataset, entry.prompts).lines if member.templates else None
                    )
                    for entry, member in zip(config.data, self.mix.members, strict=True)
                ],
                "steps": self.steps,
                "out": str(self.run.location),
                "optim.head_lr": config.optim.lr if config.optim.head_lr is None else config.optim.head_lr,
                "val.every": -(-self.steps // VALIDATIONS) if config.val.every is None else config.val.every,
            }
        )
        self.validator = Validator(self.config)
        self.fingerprints = {member.name: member.dataset.fingerprint for member in self.mix.members}
        self.samples = {member.name: len(member.rows) for member in self.mix.members}
        self.run.check(self.config, self.fingerprints, self.samples)

    def prepare(self) -> None:
        """Download what the model needs, and see that it and a first batch can be made."""
        _, model = self.resume()
        RawBatches(Triplets(self.mix, self.config, slice(None)), model)[0]

    def saved_step(self) -> int:
        return self.checkpoints.latest()

    def resume(self) -> tuple[int, DualEncoder]:
        """The step of the newest sound checkpoint and its model; without any checkpoint, 0 and a new model.

        Raises:
            Damaged: There are checkpoints, and each is damaged.
        """
        damages = []
        for step in reversed(self.checkpoints.steps()):
            try:
                self.checkpoints.read_state(step)
                model = self.model_at(step)
            except Damaged as damage:
                damages.append(damage)
                continue
            for each in damages:
                console.warn(f"{each.file} is damaged ({each.cause}), so the run goes back to step {step:,}.")
            return step, model
        if damages:
            cure = f"No checkpoint is sound. Restore one from a copy, or delete {self.run.checkpoints} to start again."
            raise Damaged(damages[0].file, damages[0].cause, cure)
        return 0, self.model_at(0)

    def load_saved(self, folder: Location) -> DualEncoder:
        """A model that this run saved. It may import the user's code only if the run's own keys name some."""
        settings = self.config.model
        return load_model(folder, trust_code=plugins.is_plugin(settings.image) or plugins.is_plugin(settings.text))

    def model_at(self, step: int) -> DualEncoder:
        """The model to train: a new one at step 0, and after that the checkpoint's, which needs no hub."""
        settings = self.config.model
        with _seeded(self.config.seed):
            if step:
                model = self.load_saved(self.checkpoints.at(step))
            else:
                model = build_model(settings, self.config.inputs, self.mix.dicom)
        if settings.head_init == "cca":
            check_cca(model, self.mix)
        freeze(model, settings)
        return model.train()


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def _new_name(config: Config) -> str:
    loss = config.loss.name.rpartition(":")[2]
    name = f"{'+'.join(str(entry.name) for entry in config.data)[:60]}-{loss}-{datetime.now():%Y%m%d-%H%M%S}"
    taken = {child.name for child in (home() / "runs").children()}
    return next(free for free in (name, *(f"{name}-{n}" for n in range(2, len(taken) + 3))) if free not in taken)
