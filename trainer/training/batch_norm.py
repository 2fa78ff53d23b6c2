"""Batch norm whose statistics are those of all workers' samples.

It runs the kernels of torch.nn.SyncBatchNorm. That module also drops the workers that have no samples, which makes the
host wait for the GPU three times in each layer (pytorch/pytorch issue 78656). Ours always have some.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from trainer.model.dual_encoder import batch_norms
from trainer.training.distributed import World


def live_batch_norms(model: nn.Module) -> list[nn.Module]:
    """The batch norms that take statistics from the batch: those that are not frozen."""
    return [norm for norm in batch_norms(model) if norm.training]


def share_statistics(norm: nn.Module, world: World) -> None:
    """Make a batch norm on a GPU train on the statistics of all workers. It keeps its class and its state's names."""
    norm.forward = partial(torch.compiler.disable(_forward), norm, world)


def _forward(norm: Any, world: World, x: Tensor) -> Tensor:
    if not norm.training:
        return type(norm).forward(norm, x)
    momentum = norm.momentum
    if norm.track_running_stats:
        norm.num_batches_tracked.add_(1)
        if momentum is None:  # a plain average
            momentum = 1 / int(norm.num_batches_tracked)
    x = _Normalize.apply(_dense(x), norm.weight, norm.bias, norm, momentum or 0.0, world)
    for layer in norm.children():  # timm's BatchNormAct2d holds a dropout and an activation
        x = layer(x)
    return x


def _dense(x: Tensor) -> Tensor:
    return x if x.is_contiguous(memory_format=torch.channels_last) else x.contiguous()


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Any, bias: Any, norm: Any, momentum: float, world: World) -> Tensor:
        channels = x.shape[1]
        mean, invstd = torch.batch_norm_stats(x, norm.eps)
        mine = torch.cat([mean, invstd, mean.new_full([1], x.numel() // channels)])
        means, invstds, counts = world.all_gather(mine[None]).split(channels, dim=1)
        mean, invstd = torch.batch_norm_gather_stats_with_counts(
            x, means, invstds, norm.running_mean, norm.running_var, momentum, norm.eps, counts.view(-1)
        )
        context.save_for_backward(x, weight, mean, invstd, counts.int())
        context.world = world
        return torch.batch_norm_elemt(x, weight, bias, mean, invstd, norm.eps)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, mean, invstd, counts), dy = context.saved_tensors, _dense(gradients[0])
        for_x, for_weight, for_bias = context.needs_input_grad[:3]
        # The weight's and the bias's gradients are this worker's alone. They are summed with all the others.
        *sums, dweight, dbias = torch.batch_norm_backward_reduce(
            dy, x, mean, invstd, weight, for_x, for_weight, for_bias
        )
        dx = None
        if for_x:
            totals = torch.stack(sums)
            context.world.all_reduce([totals])
            dx = torch.batch_norm_backward_elemt(dy, x, mean, invstd, weight, totals[0], totals[1], counts)
        return dx, dweight if for_weight else None, dbias if for_bias else None, None, None, None
