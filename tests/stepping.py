"""Single training steps, in a module that spawned workers can import."""

import itertools
import math
from unittest.mock import patch

import sharing
import torch
from torch import distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from infra.errors import Failure
from trainer.data.batches import RawBatches
from trainer.data.triplets import Triplets
from trainer.encoding.features import FeatureCache
from trainer.launch.heads import solve_on_rank_0
from trainer.launch.job import Job
from trainer.launch.worker import run_worker
from trainer.training import gradient_buckets
from trainer.training.distributed import World
from trainer.training.sharded import make_trainer

# Label 7 is in both halves and in three of the four quarters.
LABELS = torch.tensor([7, 1, 2, 7, 3, 3, 7, 4])
# With no dropout and no batch statistics, nothing may depend on how a batch is divided.
PLAIN = {
    "model.image": "test_vit",
    "model.image_options.depth": 2,
    "model.text_options.hidden_dropout_prob": 0.0,
    "model.text_options.attention_probs_dropout_prob": 0.0,
    "inputs.augment": "convirt",
}


class OwnLoss(nn.Module):
    """A user's loss with a weight of its own."""

    def __init__(self):
        super().__init__()
        self.bias = nn.Parameter(torch.tensor(-1.0))

    def forward(self, image, text, labels=None):
        logits = image @ text.T + self.bias
        return nn.functional.binary_cross_entropy_with_logits(logits, (labels[:, None] == labels).float())


class SkippingLoss(OwnLoss):
    """Only rank 1 uses the weight, as can happen with layer drop or a mixture of experts."""

    def forward(self, image, text, labels=None):
        return (image * text).mean() + (self.bias if dist.get_rank() else 0)


def prepare(config, world=None, device="cpu"):
    """A new trainer, and this rank's slice of the first batch."""
    job, world = Job(config), world or World()
    model, mine = job.model_at(0).to(device), world.local_rows(len(LABELS))
    if config.model.head_init == "cca":
        solve_on_rank_0(FeatureCache(model, keep=False), job.mix, job.config, world)
    batches = RawBatches(Triplets(job.mix, mine), model, job.config.samples_at_once(), job.config.compile)
    batch = batches[0].to(model.device)
    return make_trainer(model, job.config, job.steps, world), batch._replace(labels=LABELS[mine].to(device))


def raw_step(trainer, batch, step=1):
    """The losses, the gradients before clipping and Adam, and the running statistics."""
    trainer.optimizer.zero_grad()
    losses = trainer.grad_cache(step, batch).losses
    named = [*trainer.model.named_parameters(), *trainer.loss.named_parameters("loss")]
    return {
        "losses": {name: value.cpu() for name, value in losses.items()},
        "gradients": {name: _whole(p.grad).cpu().clone() for name, p in named if p.requires_grad},
        "statistics": {name: b.cpu().clone() for name, b in trainer.model.named_buffers() if ".bn" in name},
    }


def _whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def assert_same(one, other, tolerance=1e-4):
    """Each gradient is held to its own size, so a wrong scale in a small one shows."""
    torch.testing.assert_close(one["losses"], other["losses"], rtol=tolerance, atol=0)
    assert one["gradients"].keys() == other["gradients"].keys()
    noise = 1e-3 * max(gradient.norm() for gradient in other["gradients"].values())  # some are zero but for rounding
    for name, gradient in other["gradients"].items():
        assert (one["gradients"][name] - gradient).norm() <= tolerance * (gradient.norm() + noise), name


def raw_steps(world, configs, device="cpu", diverging=None, validated=None):
    """This rank's `raw_step` for each named config, and its error when `diverging` meets a NaN on rank 1."""
    results = {name: raw_step(*prepare(config, world, device)) for name, config in configs.items()}
    results |= {"validated": sharing.validate(world, *validated)} if validated else {}
    return results | ({"error": _diverge(Job(diverging), world)} if diverging else {})


def overlap(world, config):
    """A step in which rank 1 skips a layer, with buckets and without, and how many began in the backward pass."""
    steps = {}
    for name, size in (("in buckets", gradient_buckets.BUCKET_BYTES), ("at the end", math.inf)):
        with patch.object(gradient_buckets, "BUCKET_BYTES", size):
            trainer, batch = prepare(config, world)
        image, started = trainer.model.image.encoder, []
        if world.rank == 1:
            image.blocks[-1].forward = lambda states, **_: states
        with patch.object(world, "start_all_reduce", wraps=world.start_all_reduce) as exchanges:
            image.patch_embed.proj.weight.register_hook(lambda _, seen=started: seen.append(exchanges.call_count))
            steps[name] = raw_step(trainer, batch) | {"started": started}
    return steps


def _diverge(job, world):
    model, steps = job.model_at(0), itertools.count(1)
    with world.sync_failures():
        pass  # both have seen the run folder empty
    if world.rank == 0:
        job.begin()
    else:
        model.image_head.register_forward_hook(lambda _, __, out: out * torch.nan if next(steps) == 3 else out)
    try:
        run_worker(job, torch.device("cpu"), world, lambda: False, model=model)
    except Failure as error:
        return str(error)
