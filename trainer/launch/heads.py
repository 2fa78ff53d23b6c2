"""Heads that are solved before the first step: by CCA, and then by a probe."""

from collections.abc import Callable

from trainer.config import Config
from trainer.data.mix import Mix
from trainer.data.triplets import Triplets
from trainer.encoding.features import FeatureCache
from trainer.evaluation.classifiers.head_probe import add_probe
from trainer.model.dual_encoder import DualEncoder
from trainer.training.cached import CachedBatches
from trainer.training.distributed import World
from trainer.training.head_init import ReplaceHeads, heads_of, set_heads, solve_by_cca
from trainer.training.loop import Callback


def solve_heads(features: FeatureCache, batches: CachedBatches, config: Config) -> None:
    """Set the heads of `features.model` from the training samples, as `model.head_init` and `model.probe` ask."""
    if config.model.head_init == "cca":
        solve_by_cca(features.model, batches, config)
    if config.model.probe:
        add_probe(features, batches, config)


def solve_on_rank_0(features: FeatureCache, mix: Mix, config: Config, world: World) -> None:
    """`solve_heads`, for a run. Every rank calls this, and gets rank 0's weights."""
    with world.sync_failures():
        if world.rank == 0:
            solve_heads(features, CachedBatches(Triplets(mix, slice(None)), features), config)
    # Solving on each rank would not do: rounding differs between machines, and can flip a singular vector's sign.
    heads = features.model.image_head, features.model.text_head
    tensors = [parameter.data for head in heads for parameter in head.parameters()]
    for tensor in tensors if world.rank else ():
        tensor.zero_()
    world.all_reduce(tensors)


def starting_callbacks(model: DualEncoder, config: Config, solve: Callable[[], None]) -> list[Callback]:
    """Call `solve`, if the run solves its heads.

    The heads of model.init are the ones to beat, so it keeps them until they are scored. A callback then replaces them.
    """
    if not config.model.solves_heads():
        return []
    own = heads_of(model)
    solve()
    if not config.model.init:
        return []
    solved = heads_of(model)
    set_heads(model, own)
    return [ReplaceHeads(model, solved)]
