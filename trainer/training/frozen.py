"""In a run that trains part of its towers, the frozen parts run once for each picture or text, not once an epoch."""

from collections.abc import Generator
from contextlib import closing

from infra.cores import usable_cores, usable_memory
from trainer.config import Config
from trainer.data.batches import Batch
from trainer.data.mix import Mix
from trainer.encoding.features import FeatureCache
from trainer.model.activations import ActivationCache
from trainer.model.dual_encoder import DualEncoder
from trainer.training.cached import CachedTexts, can_cache, fits_in_memory
from trainer.training.loop import Callback, TrainState
from trainer.training.micro_batch import free_memory

HOST_SHARE = 0.25  # of the machine's memory, which its workers divide as they do its cores
CARD_SHARE = 0.5  # of what training leaves free on a GPU


def cache_activations(model: DualEncoder, config: Config, mix: Mix) -> list[Callback]:
    """Give the model an `ActivationCache`, if this run can use one. Returns the callbacks that it needs."""
    # torch.compile and FSDP both need the tower's layers to stay in their places.
    is_wrapped = config.compile or config.shards_among(config.workers)
    if is_wrapped or config.inputs.augment != "none" or can_cache(config, mix) or not fits_in_memory(mix):
        return []
    if not (cache := ActivationCache(model.image)).lower:
        return []
    model.activations = cache
    if model.device.type == "cuda":
        return [_MakeRoomOnCard(model)]
    cores = usable_cores()
    cache.room = int(HOST_SHARE * usable_memory() * min(config.cpus_per_worker or cores, cores) / cores)
    return []


class _MakeRoomOnCard(Callback):
    """The cache gets its room once a step has shown what training takes, so that it never crowds out a micro-batch."""

    def __init__(self, model: DualEncoder) -> None:
        self.model, self.is_done = model, False

    def on_step_end(self, state: TrainState) -> None:
        if self.model.activations and not self.is_done:
            self.model.activations.room = max(int(CARD_SHARE * free_memory(self.model.device)), 0)
            self.is_done = True


def with_text_features(
    batches: Generator[Batch, None, None], features: FeatureCache, config: Config, mix: Mix
) -> Generator[Batch, None, None]:
    """The batches, with their texts' features from the store if the text tower is frozen. Every rank calls this."""
    is_frozen = features.keep in (True, "text") and features.precision == config.precision
    # A run shorter than an epoch would encode more texts beforehand than it reads.
    reads_all = all(mix.steps >= member.sampler.steps_per_epoch for member in mix.members)
    if not (is_frozen and reads_all and fits_in_memory(mix)):
        return batches
    return _add_texts(batches, CachedTexts(mix, features))


def _add_texts(batches: Generator[Batch, None, None], texts: CachedTexts) -> Generator[Batch, None, None]:
    with closing(batches):
        yield from map(texts.add_to, batches)
