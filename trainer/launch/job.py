"""A Config that has been checked against its data, with nothing left to default. It is what a worker is given."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime

from infra import console
from infra.errors import Damaged
from infra.home import home, output
from infra.storage import Location
from pipeline.dataset.reader import DataSet
from trainer.config import Config, DataConfig
from trainer.data.batches import RawBatches
from trainer.data.mix import Mix
from trainer.data.pinned import PinnedDataSets
from trainer.data.suited_keys import dicom_of, run_prompts, with_data_keys
from trainer.data.triplets import Triplets
from trainer.evaluation.validation import Validator
from trainer.model.build import build_model, freeze, names_code, seeded
from trainer.model.dual_encoder import DualEncoder
from trainer.model.folder import WEIGHTS, is_model_folder, load_weights, read_config, read_model
from trainer.model.prompts import TEMPLATES
from trainer.model.run_keys import with_model_keys
from trainer.model.tensors import read_tensors
from trainer.runs.checkpoints import Checkpoints
from trainer.runs.folder import RunFolder
from trainer.training.head_init import check_cca

VALIDATIONS = 4


class Job:
    """Making one refuses bad input, and writes nothing but the cache.

    Args:
        config: The run.
        keep_checkpoints: Whether the finished run keeps them.
        pinned: Its sweep's data, from `PinnedDataSets.unopened`. A run that has begun knows its own.
    """

    def __init__(self, config: Config, keep_checkpoints: bool = True, pinned: PinnedDataSets | None = None) -> None:
        self.keep_checkpoints = keep_checkpoints
        if config.out:
            named = RunFolder(output(config.out))
            pinned = named.pinned() if named.check() else pinned
            config = Config.of_layers(named.resumed(config.layers))
        self.pinned = pinned or PinnedDataSets()
        datasets = [self.pinned.open(entry.path, config.fold) for entry in config.data]
        self.dicom = dicom_of(datasets)
        config, self.warnings, self.prompts = settle(config, datasets)
        if config.val.data and not config.inputs.follow_data:  # or validation would take the model's prompts
            config = config.changed({"val.data": [self._with_prompts(config, entry) for entry in config.val.data]})
        self.mix = Mix(config, self.pinned)
        self.steps = self.mix.steps
        self.run = RunFolder(output(config.out or new_run_folder(config, config.loss.name.rpartition(":")[2])))
        self.checkpoints = Checkpoints(self.run.checkpoints)
        self.config = with_schedule(config, self.steps).changed({"out": str(self.run.location)})
        self.validator = Validator(self.config, self.pinned)
        self.fingerprints = {member.name: member.dataset.fingerprint for member in self.mix.members}
        self.samples = {member.name: len(member.train) for member in self.mix.members}
        self.run.require_same_run(self.config, self.fingerprints, self.samples)

    def _with_prompts(self, config: Config, entry: DataConfig) -> DataConfig:
        dataset = self.pinned.open(entry.path, config.fold)
        return replace(entry, prompts=run_prompts(config, entry, dataset)) if dataset.classes else entry

    def begin(self) -> None:
        """Start an attempt in the run folder."""
        self.run.begin_attempt(self.config, self.fingerprints, self.samples, self.pinned)

    def prepare(self) -> None:
        """Download what the model needs, and see that it and a first batch can be made."""
        _, model = self.resume()
        RawBatches(Triplets(self.mix, slice(None)), model, self.config.samples_at_once(), self.config.compile)[0]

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
        architecture = read_config(folder, trust_code=True).architecture
        imports_code = "python" in (architecture.image.library, architecture.text.library)
        # Without such a tower, trust only lets the auto_map of an early run through, which is then left out.
        return read_model(folder, trust_code=names_code(self.config.model) or not imports_code)

    def model_at(self, step: int) -> DualEncoder:
        """The model to train: a new one at step 0, and after that the checkpoint's, which needs no hub."""
        settings = self.config.model
        with seeded(self.config.seed):
            if step:
                model = self.load_saved(self.checkpoints.at(step))
            else:
                model = build_model(settings, self.config.inputs, self.dicom)
            freeze(model, settings)
        own = model.defaults
        prompts = own.prompts if step and own.prompts else self.prompts  # an earlier release's checkpoint has none
        labelled = self.mix if self.mix.classes else own
        model.defaults = replace(own, prompts=prompts, classes=labelled.classes, attributes=labelled.attributes)
        if step and settings.lora:  # loading merged the adapters, and training needs them apart
            load_weights(model, read_tensors(self.checkpoints.at(step) / WEIGHTS), self.checkpoints.at(step))
        if settings.head_init == "cca":
            check_cca(model, self.mix)
        return model.train()


def settle(config: Config, datasets: Sequence[DataSet]) -> tuple[Config, list[str], list[str] | None]:
    """The config with the keys that its model and data decide, warnings for the user, and the model's prompts."""
    config, warnings = with_model_keys(config, dicom_of(datasets))
    config = with_data_keys(config, datasets)
    own = _prompts_of_init(config)
    prompts = [run_prompts(config, *each, own) for each in zip(config.data, datasets, strict=True)]
    entries = zip(config.data, datasets, prompts, strict=True)
    data = [replace(entry, prompts=lines if dataset.classes else None) for entry, dataset, lines in entries]
    return config.changed({"data": data}), warnings, _shared_prompts(datasets, prompts)


def with_schedule(config: Config, steps: int) -> Config:
    """The config with its length in steps, the heads' rate, and the steps between validations."""
    return config.changed(
        {
            "steps": steps,
            "optim.head_lr": config.optim.lr if config.optim.head_lr is None else config.optim.head_lr,
            "val.every": -(-steps // VALIDATIONS) if config.val.every is None else config.val.every,
        }
    )


def _prompts_of_init(config: Config) -> list[str] | None:
    if not (config.model.init and is_model_folder(folder := Location(config.model.init))):
        return None
    return read_config(folder, trust_code=True).defaults.prompts  # only config.json is read


def _shared_prompts(datasets: Sequence[DataSet], prompts: Sequence[list[str]]) -> list[str] | None:
    """The prompts for the model to keep: those that all its labelled data sets have, or all its sets if none is.

    It keeps none if they differ, or are only the photo prompts. Each data set that it is scored on then has its own.
    """
    labelled = [lines for dataset, lines in zip(datasets, prompts, strict=True) if dataset.classes] or prompts
    agree = all(lines == labelled[0] for lines in labelled)
    return labelled[0] if labelled and agree and labelled[0] != TEMPLATES["photo"] else None


def new_run_folder(config: Config, kind: str) -> Location:
    """A free place in UNIRECO_HOME, named after the data, the kind of run and the time."""
    name = f"{'+'.join(str(entry.name) for entry in config.data)[:60]}-{kind}-{datetime.now():%Y%m%d-%H%M%S}"
    taken = {child.name for child in (home() / "runs").children()}
    names = (name, *(f"{name}-{n}" for n in range(2, len(taken) + 3)))
    return home() / "runs" / next(free for free in names if free not in taken)
