"""The gradient of one global batch, the same however the batch is divided among workers and micro-batches.

1. Each worker encodes its parts, and keeps the graph of only the last.
2. The embeddings are gathered. Each worker computes its rows of the loss, and their gradient for all embeddings.
3. Those gradients are summed. Each worker takes its own back through the towers, encoding the other parts again.
4. The parameters' gradients are summed, most of them while the last backward pass goes on.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from infra.devices import reliable_kernels
from infra.errors import UserError
from trainer.config import Config
from trainer.data.augment import AUGMENTATIONS
from trainer.data.batches import Batch, FeatureMicroBatch, MicroBatch
from trainer.losses import Loss
from trainer.model.devices import autocast, choose_dtype
from trainer.model.dual_encoder import DualEncoder, ModelOutput
from trainer.training.batch_norm import live_batch_norms, share_statistics
from trainer.training.distributed import World
from trainer.training.gradient_buckets import GradientBuckets, gradient_of


class StepOutput(NamedTuple):
    """The losses, embeddings and labels of the global batch, still on the device."""

    losses: dict[str, Tensor]  # "loss", and its parts as "loss/NAME"
    embeddings: ModelOutput
    labels: Tensor


class GradCache:
    """Computes a batch's gradient in parts, after Gao et al. 2021 (arXiv:2101.06983).

    Calling it leaves the gradient, times the scaler's scale, in each parameter's `grad`.
    """

    exchanges_in_passes = False  # whether the towers' own layers talk to the other workers

    def __init__(self, model: DualEncoder, loss: nn.Module, config: Config, world: World) -> None:
        self.model, self.loss, self.config, self.world = model.train(), loss, config, world
        device = model.device
        self.dtype = choose_dtype(config.precision, device)
        if device.type == "mps":  # there, channels-last gives batch norm wrong gradients (pytorch/pytorch issue 175189)
            model.to(memory_format=torch.contiguous_format)
        self.scaler = torch.amp.GradScaler(device.type, enabled=self.dtype == torch.float16)
        self.parameters = [p for module in (model, loss) for p in module.parameters() if p.requires_grad]

        if config.activation_checkpointing:
            _checkpoint_activations(model)
        norms = live_batch_norms(model)
        shares = config.sync_batch_norm and device.type == "cuda" and world.size > 1  # a CPU lacks the kernels
        shared = live_batch_norms(model.image) if shares else []
        for norm in shared:
            share_statistics(norm, world)
            self.exchanges_in_passes = True
        self.statistics = [buffer for norm in norms for buffer in norm.buffers()]
        self.own_statistics = [
            b for norm in norms if norm not in shared for b in norm.buffers() if b.is_floating_point()
        ]

        self.augment: Callable = AUGMENTATIONS[config.inputs.augment].finish
        self.forward: Callable[..., ModelOutput] = model
        # A CUDA graph cannot hold the layers' exchanges, and buckets could start between them in any order.
        self.uses_cuda_graphs = config.compile and device.type == "cuda" and not self.exchanges_in_passes
        overlaps = world.size > 1 and not self.exchanges_in_passes
        self.buckets = GradientBuckets([p for p in model.parameters() if p.requires_grad] if overlaps else [], world)
        if config.compile:
            self.forward = torch.compile(model, mode="reduce-overhead" if self.uses_cuda_graphs else None)

    @reliable_kernels()
    def __call__(self, step: int, batch: Batch) -> StepOutput:
        *others, last = enumerate(batch.micro_batches)
        with self._statistics_unchanged() if others else nullcontext():
            # Not under no_grad, where other kernels may be chosen, and they would draw other dropout masks.
            encoded = [self._encode(step, *part).detach() for part in others]
        encoded.append(self._encode(step, *last))

        embeddings = self.world.all_gather(torch.cat(encoded).detach()).requires_grad_()
        labels = self.world.all_gather(batch.labels)
        mine = self.world.local_rows(len(labels))
        losses = self._local_losses(embeddings, labels, mine)
        self.scaler.scale(losses["loss"]).backward()
        assert embeddings.grad is not None
        self.world.all_reduce([embeddings.grad])

        gradients = embeddings.grad[mine].split([len(part) for part in encoded])
        self._backward(encoded[-1], gradients[-1], is_last=not others)
        copied: set[Tensor] = set()
        for number, part in others:
            if self.uses_cuda_graphs:
                self._copy_gradients(copied)
            self._backward(self._encode(step, number, part), gradients[number], is_last=number == len(others) - 1)

        losses = {name: value.detach() for name, value in losses.items()}
        self._synchronise(list(losses.values()))
        return StepOutput(losses, ModelOutput(*embeddings.detach().unbind(1)), labels)

    def _encode(self, step: int, number: int, part: MicroBatch | FeatureMicroBatch) -> Tensor:
        """The model's two outputs side by side, as [n, 2, dim], so that each exchange carries both."""
        if isinstance(part, FeatureMicroBatch):
            return torch.stack(self.model.forward_heads(part.image, part.text), dim=1)
        self._seed(step, number)
        if self.config.compile:
            torch.compiler.cudagraph_mark_step_begin()
            # Otherwise the second count of packed rows would compile the text tower again.
            torch._dynamo.maybe_mark_dynamic(part.tokens.source, 0)
        pixels = self.augment(part.pixels, part.draws)
        with autocast(pixels.device, self.dtype), self.model.reusing_activations(part.picture_names):
            output = self.forward(pixels, part.tokens if part.text_features is None else part.text_features)
        return torch.stack(output, dim=1)

    def _seed(self, step: int, part: int) -> None:
        """Seed dropout by the step and the part, so that it is the same in a second pass and after a resume."""
        seed = int(np.random.SeedSequence([self.config.seed, 3, step, self.world.rank, part]).generate_state(1)[0])
        torch.default_generator.manual_seed(seed)
        if self.model.device.type != "cpu":
            torch.get_device_module(self.model.device).manual_seed(seed)

    def _local_losses(self, embeddings: Tensor, labels: Tensor, mine: slice) -> dict[str, Tensor]:
        image, text = embeddings.unbind(1)
        if type(self.loss).forward is not Loss.forward:  # a user's own loss cannot be divided by rows
            return {"loss": self.loss(image, text, labels) / self.world.size}
        parts = self.loss.parts(image, text, labels, mine)  # type: ignore[operator]
        return {"loss": torch.stack([*parts.values()]).sum()} | {f"loss/{name}": value for name, value in parts.items()}

    def _backward(self, encoded: Tensor, gradient: Tensor, *, is_last: bool) -> None:
        with (
            self._statistics_unchanged() if self.config.activation_checkpointing else nullcontext(),
            self.buckets.summing() if is_last else nullcontext(),
        ):
            encoded.backward(gradient)

    def _copy_gradients(self, copied: set[Tensor]) -> None:
        """Move new gradients out of the CUDA graph's memory, which the next micro-batch overwrites."""
        for parameter in self.parameters:
            if parameter.grad is not None and parameter not in copied:
                parameter.grad = parameter.grad.clone()
                copied.add(parameter)

    def _synchronise(self, losses: list[Tensor]) -> None:
        """Sum the other gradients and the losses, and average the running statistics: every rank holds one model."""
        if self.world.size == 1:
            return
        if self.own_statistics:
            torch._foreach_div_(self.own_statistics, self.world.size)
        gradients = [gradient_of(each) for each in self.parameters if each not in self.buckets.parameters]
        self.world.all_reduce([*gradients, *self.own_statistics, *losses])

    @contextmanager
    def _statistics_unchanged(self) -> Iterator[None]:
        """Around a pass that is made twice, so that running statistics see each sample once."""
        before = [buffer.clone() for buffer in self.statistics]
        yield
        for buffer, value in zip(self.statistics, before, strict=True):
            buffer.copy_(value)


def _checkpoint_activations(model: DualEncoder) -> None:
    for kind in ("image", "text"):
        try:
            getattr(model, kind).set_grad_checkpointing()
        except (AssertionError, AttributeError, NotImplementedError, ValueError):
            raise UserError(f"This {kind} tower cannot checkpoint activations. Use micro_batch instead.") from None
