"""A model that learns a step at a time. A step never waits for the device; only `measure` and `check` do."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from infra.errors import Failure
from trainer.config import Config
from trainer.data.batches import Batch, MicroBatch
from trainer.losses import Loss, make_loss, normalize
from trainer.model.dual_encoder import DualEncoder
from trainer.model.folder import load_weights
from trainer.training import optimizer as optim
from trainer.training.allocator import reuse_freed_memory
from trainer.training.distributed import World
from trainer.training.grad_cache import GradCache, StepOutput

MEASURED_SAMPLES = 1024  # of a batch, for the logged cosines


class Diverged(Failure):
    """The loss or its gradient is no longer a number."""


class Trainer:
    def __init__(self, model: DualEncoder, config: Config, steps: int, world: World) -> None:
        self.model, self.config, self.steps = model, config, steps
        if model.device.type == "cpu":
            reuse_freed_memory()
        self.loss = make_loss(config.loss.name, **config.loss.arguments()).to(model.device)
        self.grad_cache = GradCache(model, self.loss, config, world)
        self.optimizer = optim.make_optimizer(
            config.optim,
            encoders=[*model.image.parameters(), *model.text.parameters()],
            heads=[*model.image_head.parameters(), *model.text_head.parameters(), *self.loss.parameters()],
        )
        self.first_bad_step = torch.zeros((), dtype=torch.int64, device=model.device)
        self.last: tuple[int, Batch, StepOutput, Tensor] | None = None

    def train_step(self, step: int, batch: Batch) -> None:
        scaler, parameters = self.grad_cache.scaler, self.grad_cache.parameters
        self.optimizer.zero_grad()
        outcome = self.grad_cache(step, batch)
        scaler.unscale_(self.optimizer)
        norm = nn.utils.get_total_norm([p.grad for p in parameters if p.grad is not None])
        if self.config.optim.clip:
            nn.utils.clip_grads_with_norm_(parameters, self.config.optim.clip, norm)
        optim.set_rate(self.optimizer, optim.schedule(self.config.optim, step, self.steps))
        scaler.step(self.optimizer)
        scaler.update()

        # In fp16 an infinite gradient only means that the scaler skipped the step.
        finite = (outcome.losses["loss"] + (0 if scaler.is_enabled() else norm)).isfinite()
        self.first_bad_step.masked_fill_(~finite & (self.first_bad_step == 0), step)
        self.last = step, batch, outcome, norm

    def check(self) -> None:
        if step := int(self.first_bad_step):
            raise Diverged(
                f"The loss or its gradient was not finite at step {step}. No checkpoint was written after that. "
                "Start a new run with a lower optim.lr or optim.head_lr, or with precision fp32."
            )

    def measure(self) -> dict[str, float]:
        """The last step, for the log."""
        assert self.last
        step, batch, outcome, norm = self.last
        values = outcome.losses | {"gradient_norm": norm} | self._cosines(outcome)
        if cut := [part.tokens.cut for part in batch.micro_batches if isinstance(part, MicroBatch)]:
            values["texts_cut"] = torch.stack(cut).sum() / len(batch.labels)
        numbers = dict(zip(values, torch.stack([value.float() for value in values.values()]).tolist(), strict=True))
        numbers["lr"] = self.config.optim.lr * optim.schedule(self.config.optim, step, self.steps)
        return numbers | (self.loss.in_effect(len(outcome.labels)) if isinstance(self.loss, Loss) else {})

    def _cosines(self, outcome: StepOutput) -> dict[str, Tensor]:
        image, text = (normalize(side[:MEASURED_SAMPLES]) for side in outcome.embeddings)
        labels = outcome.labels[:MEASURED_SAMPLES]
        if isinstance(self.loss, Loss):
            labels = self.loss.matching_labels(labels, len(labels), labels.device)
        cosines, positive = image @ text.T, labels[:, None] == labels
        negatives = (~positive).sum().clamp(min=1)
        return {
            "cosine/positive": (cosines * positive).sum() / positive.sum(),
            "cosine/negative": (cosines * ~positive).sum() / negatives,
            "cosine/negatives_above_zero": ((cosines > 0) & ~positive).sum() / negatives,
        }

    def state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """All that a checkpoint needs besides the model: tensors, and plain values."""
        moments = optim.state_of(self.optimizer, self._named_parameters())
        tensors = {f"optimiser/{name}": tensor for name, tensor in moments.items()}
        tensors |= {f"loss/{name}": tensor for name, tensor in self.loss.state_dict().items()}
        return tensors, {"scaler": self.grad_cache.scaler.state_dict()}

    def restore(self, tensors: Mapping[str, Tensor], values: Mapping[str, Any]) -> None:
        def under(prefix: str) -> dict[str, Tensor]:
            return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}

        load_weights(self.loss, under("loss/"), "the checkpoint")
        optim.restore(self.optimizer, self._named_parameters(), under("optimiser/"))
        if values["scaler"]:
            self.grad_cache.scaler.load_state_dict(values["scaler"])

    def _named_parameters(self) -> dict[str, nn.Parameter]:
        return dict([*self.model.named_parameters(), *self.loss.named_parameters("loss")])
