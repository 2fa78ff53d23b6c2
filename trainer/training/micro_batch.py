"""`micro_batch auto`: the largest micro-batch that fits the GPU, found by trying."""

import gc
import math
from bisect import bisect_left
from dataclasses import replace

import torch
from torch.nn import functional as F

from infra.devices import is_out_of_memory
from infra.errors import Failure
from trainer.config import Config
from trainer.data.batches import Batch, MicroBatch, RawBatches
from trainer.data.triplets import Triplets
from trainer.losses import make_loss
from trainer.model.dual_encoder import DualEncoder
from trainer.model.tokens import Tokens, round_rows
from trainer.training.batch_norm import live_batch_norms
from trainer.training.distributed import World
from trainer.training.grad_cache import GradCache
from trainer.training.optimizer import STATE_SIZES

SPARE_SHARE = 0.1  # of the free memory: for fragmentation, NCCL's buffers and cuDNN's workspaces


def choose_micro_batch(model: DualEncoder, triplets: Triplets, config: Config, index: int, world: World) -> int:
    """The size that divides a worker's slice into the fewest parts that fit on every worker's device.

    On a CPU that is the whole slice. The weights, the running statistics and the random state stay as they were.

    Args:
        model: On its device, and not yet given to a Trainer.
        triplets: This worker's.
        config: The run's settings, with which the steps are tried.
        index: The batch to try with.
        world: Every worker calls this, and all get the same answer.

    Raises:
        Failure: Not even the smallest micro-batch fits.
    """
    whole = len(range(config.batch_size)[triplets.mine])
    if model.device.type != "cuda":
        return whole
    sizes = sorted({math.ceil(whole / parts) for parts in range(1, whole + 1)}, reverse=True)
    if live_batch_norms(model.train()):  # batch norm needs two samples in every part, also in the last
        sizes = [size for size in sizes if size == whole or (size > 1 and whole % size != 1)]

    buffers = [buffer.clone() for buffer in model.buffers()]
    with torch.random.fork_rng(devices=[model.device]):
        fits = _Probe(model, triplets, config, index, world.size).fits
        first = 0 if fits(whole) else bisect_left(sizes, True, lo=1, key=fits)
    for buffer, before in zip(model.buffers(), buffers, strict=True):
        buffer.copy_(before)
    if first == len(sizes):
        raise Failure(
            f"Not even a micro_batch of {sizes[-1]} fits the GPU's memory. Set activation_checkpointing, freeze more "
            "layers, or lower inputs.image_size."
        )
    return min(world.all_gather_values(sizes[first]))


def free_memory(device: torch.device) -> float:
    """The bytes that this process can still take. A sweep's trial may have only a share of the card."""
    free, total = torch.cuda.mem_get_info(device)
    share = torch.cuda.get_per_process_memory_fraction() * total
    return min(free, share - torch.cuda.memory_reserved(device))


class _Probe:
    """Trial steps on one worker. They exchange nothing, since any worker may run out of memory in the middle of one."""

    def __init__(self, model: DualEncoder, triplets: Triplets, config: Config, index: int, workers: int) -> None:
        config, self.model = replace(config, micro_batch=None, compile=False), model
        self.batch = RawBatches(triplets, model, config.samples_at_once())[index]
        self.texts = [each.text for each in triplets.draw(index)]
        loss = make_loss(config.loss.name, **config.loss.arguments()).to(model.device)
        self.grad_cache = GradCache(model, loss, config, World())

        # What a real step holds besides: the optimizer's state, and a copy of the gradients to sum over the workers.
        # Sharded, it holds a share of that state. The whole weights and gradients here stand for FSDP's buffers too.
        copies: float = STATE_SIZES[config.optim.name]
        if config.shards_among(workers):
            copies /= workers
        elif workers > 1:
            copies += 1
        torch.cuda.empty_cache()
        self.reserved = int(SPARE_SHARE * free_memory(model.device))
        self.reserved += int(copies * sum(parameter.nbytes for parameter in self.grad_cache.parameters))

    def fits(self, size: int) -> bool:
        try:
            self._step(size)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            return False
        else:
            return True
        finally:
            for parameter in self.grad_cache.parameters:
                parameter.grad = None
            gc.collect()
            torch.cuda.empty_cache()

    def _step(self, size: int) -> None:
        device = self.model.device
        held = [torch.empty(self.reserved, dtype=torch.uint8, device=device)]
        batch = self.batch.to(device)
        (pixels, draws), labels = batch.micro_batches[0][:2], batch.labels
        held.append(self.batch.to(device).micro_batches[0][0])  # the next batch arrives while this one is still there
        part = MicroBatch(pixels[:size], draws[:size], self._most_tokens(size).to(device))
        # From the second part on, the gradients are held beside the activations. A third would show nothing new.
        count = 1 if size == len(labels) else 2
        self.grad_cache(0, Batch([part] * count, labels[:size].repeat(count)))

    def _most_tokens(self, size: int) -> Tokens:
        """The part of the batch that has the most text, with room for the longer texts of later batches."""
        starts = range(0, len(self.texts) - size + 1, size)
        parts = (self.model.tokenize(self.texts[start : start + size], few_shapes=True) for start in starts)
        tokens = max(parts, key=lambda part: len(part.source))
        rows = round_rows(round_rows(len(tokens.source) + 1, size) + 1, size)
        return tokens._replace(source=F.pad(tokens.source, (0, 0, 0, rows - len(tokens.source)), value=-1))
