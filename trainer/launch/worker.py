"""What each training process runs: it puts together the trainer, its batches and the callbacks, and calls `fit`."""

from collections.abc import Callable, Generator
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from infra.storage import Location
from trainer.config import Config
from trainer.data.batches import Batch, RawBatches
from trainer.data.loader import default_loaders, load, load_in_threads
from trainer.data.triplets import Triplets
from trainer.encoding.features import FeatureCache
from trainer.evaluation.classifiers.predictor import fit_predictor, training_features
from trainer.evaluation.validation import Validation
from trainer.launch.heads import solve_on_rank_0, starting_callbacks
from trainer.launch.job import Job
from trainer.model.dual_encoder import DualEncoder
from trainer.model.encoder import Side
from trainer.runs import lineage
from trainer.runs.best import BestModel
from trainer.runs.checkpoints import Checkpointer
from trainer.runs.log import Line
from trainer.runs.logger import Logger
from trainer.runs.model_card import write_card
from trainer.runs.results import FinalModel
from trainer.runs.writer import BackgroundWriter
from trainer.training.cached import CachedBatches, can_cache
from trainer.training.distributed import World
from trainer.training.frozen import cache_activations, with_text_features
from trainer.training.loop import Callback, TrainState, fit
from trainer.training.micro_batch import choose_micro_batch
from trainer.training.sharded import make_trainer
from trainer.training.shared_features import SharedFeatures
from trainer.training.step import Trainer

# Whose features are kept, by model.freeze.
FROZEN: dict[str, bool | Side] = {"none": False, "image": "image", "text": "text", "both": True}


def run_worker(
    job: Job,
    device: torch.device,
    world: World,
    should_stop: Callable[[], bool],
    on_line: Callable[[Line], None] = lambda line: None,
    model: DualEncoder | None = None,
) -> dict[str, Any] | None:
    """Train from the last checkpoint to the end. Rank 0 returns the results. `model` saves building it again."""
    config, first = job.config, world.rank == 0
    with ExitStack() as stack:
        if config.cpus_per_worker:
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(max(int(config.cpus_per_worker), 1))
        with world.sync_failures():  # before anyone looks for a checkpoint, no earlier worker can add one
            lease = job.run.take_lease() if first else ""
            if first and model is None:
                start, model = job.resume()
                job.checkpoints.remove_after(start)  # damaged ones, which the other ranks would choose
        with world.sync_failures():
            start = job.saved_step()
            model = (model or job.model_at(start)).to(device)
        cache_callbacks = cache_activations(model, config, job.mix)
        stack.callback(setattr, model, "activations", None)
        head_callbacks = [] if start else starting_callbacks(model, config, partial(_solve_heads, job, model, world))
        with world.sync_failures():
            job.mix.take(start)  # late in a long epoch this takes seconds, which each loader would spend again
            triplets = Triplets(job.mix, world.local_rows(config.batch_size))
            micro_batch = _micro_batch(job, model, triplets, world, start)
            trainer = _trainer(job, model, start, world)
            features = _features(config, model, world, trainer.precision)
            batches = stack.enter_context(closing(_batches(job, features, triplets, micro_batch, start)))
            writer = stack.enter_context(closing(BackgroundWriter(job.run, lease)))
            callbacks: list[Callback] = [Validation(job.validator, trainer, features)]
            reference = training_features(job.mix, features) if can_cache(config, job.mix) else None
            callbacks += _callbacks(job, trainer, writer, start, on_line, reference) if first else []
            callbacks += head_callbacks + cache_callbacks + trainer.callbacks()
        fit(trainer.train_step, batches, TrainState(start, job.steps), callbacks, world, should_stop)
    return job.run.results() if first else None


def _solve_heads(job: Job, model: DualEncoder, world: World) -> None:
    config = job.config
    if world.size > 1 and can_cache(config, job.mix):  # all fill the cache, from which rank 0 then solves
        with world.sync_failures():
            CachedBatches(Triplets(job.mix, slice(None)), _features(config, model, world))
    solve_on_rank_0(_features(config, model, World()), job.mix, config, world)


def _trainer(job: Job, model: DualEncoder, start: int, world: World) -> Trainer:
    torch.backends.cudnn.benchmark = True  # picture batches have one shape
    torch.default_generator.manual_seed(job.config.seed)  # for a user's loss with weights of its own
    if not start:
        return make_trainer(model, job.config, job.steps, world)
    tensors, values = job.checkpoints.read_state(start)
    # What auto meant on the first machine, so that a run does not change its arithmetic half way.
    config = replace(job.config, precision=values.get("precision", job.config.precision))
    trainer = make_trainer(model, config, job.steps, world)
    trainer.restore(tensors, values)
    return trainer


def _micro_batch(job: Job, model: DualEncoder, triplets: Triplets, world: World, start: int) -> int:
    """How many samples this rank encodes at once. With `micro_batch auto`, the ranks try sizes together."""
    config = job.config
    if config.micro_batch == "auto" and start < job.steps and not can_cache(config, job.mix):
        return choose_micro_batch(model, triplets, config, start, world)
    return config.samples_at_once()


def _batches(
    job: Job, features: FeatureCache, triplets: Triplets, micro_batch: int, start: int
) -> Generator[Batch, None, None]:
    """This rank's batches after step `start`, on the model's device."""
    config, model = job.config, features.model
    indices, device = range(start, job.steps), model.device
    if can_cache(config, job.mix):
        return load(CachedBatches(triplets, features), indices, 0, device)
    raw = RawBatches(triplets, model, micro_batch, config.compile)
    if (loaders := _loaders(config, device)) or device.type == "cuda":
        pixels = config.batch_size // config.workers * model.architecture.preprocess.size**2
        batches = load(raw, indices, loaders, device, batch_bytes=3 * pixels)
    else:
        batches = load_in_threads(raw, indices, 1, device)
    return with_text_features(batches, features, config, job.mix)


def _loaders(config: Config, device: torch.device) -> int:
    return default_loaders(device, config.cpus_per_worker) if config.loaders is None else config.loaders


def _features(config: Config, model: DualEncoder, world: World, fastest: str | None = None) -> FeatureCache:
    """Features whose encoding the ranks of `world` share. With `World()`, this rank is on its own."""
    precision = "fp32" if config.fp32_features and model.device.type == "cpu" else config.precision
    frozen = False if config.shards_among(config.workers) else FROZEN[config.model.freeze]
    loaders = _loaders(config, model.device)
    return SharedFeatures(model, world, keep=frozen, loaders=loaders, precision=precision, fastest=fastest)


def _validate_saved(job: Job, device: torch.device, folder: Location) -> dict[str, float]:
    return job.validator.score(_features(job.config, job.load_saved(folder).to(device), World()))


def _write_card(job: Job, model: DualEncoder, folder: Location, step: int, scores: dict[str, float]) -> None:
    write_card(folder, model.architecture, lineage.of_run(job.run, step, scores))


def _callbacks(
    job: Job,
    trainer: Trainer,
    writer: BackgroundWriter,
    start: int,
    on_line: Callable[[Line], None],
    reference: torch.Tensor | None,
) -> list[Callback]:
    """Those that write the run folder, which only rank 0 does. `reference` is as in `fit_predictor`."""
    config, model = job.config, trainer.model
    card = partial(_write_card, job, model)
    logger = Logger(trainer, writer, start, on_line)
    best = BestModel(trainer, config.val.metric, writer, card, partial(_validate_saved, job, model.device))
    checkpointer = Checkpointer(
        trainer, writer, logger.log, best, save_last=job.keep_checkpoints and config.keep == "last"
    )
    leaked, predictor = sum(job.validator.leaked.values()), partial(fit_predictor, job.mix, reference)
    return [best, logger, checkpointer, FinalModel(trainer, best, writer, card, leaked, predictor)]
