"""Training on augmented images and their labels, for fine-tuning and for the paper's probe."""

import itertools
import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, fields
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from infra import console
from infra.errors import UserError, unknown
from pipeline.dataset.reader import DataSet
from trainer.config import OptimConfig
from trainer.data.augment import AUGMENTATIONS
from trainer.data.features import FeatureCache
from trainer.data.pictures import decode
from trainer.data.prompts import is_chest
from trainer.evaluation.classifiers import linear
from trainer.evaluation.labels import Labelled
from trainer.evaluation.tasks.transfer import Learned, Transfer, features_of
from trainer.model.dual_encoder import DualEncoder
from trainer.model.tensors import snapshot
from trainer.training import optimizer as optim

EPOCHS, FEWEST_STEPS = 10, 50
VALIDATIONS = 5
WEIGHT_DECAY = 1e-6


@dataclass
class Schedule:
    """Adam, with the warm-up, cosine and clipping of the main loop."""

    lr: float
    augment: str
    head_lr: float | None = None
    epochs: float | None = None
    steps: int | None = None
    batch_size: int = 64

    def __post_init__(self) -> None:
        if self.augment not in AUGMENTATIONS:
            raise unknown("--augment", self.augment, AUGMENTATIONS)
        for name, bound in (("lr", 0), ("head_lr", 0), ("epochs", 0), ("steps", 0), ("batch_size", 1)):
            if (value := getattr(self, name)) is not None and not bound < value < math.inf:
                raise UserError(f"--{name} must be above {bound}, not {value}.")
        if self.epochs and self.steps:
            raise UserError("Both --steps and --epochs are set. Give one of them.")

    @classmethod
    def take(cls, options: dict[str, Any], dataset: DataSet, lr: float) -> Self:
        """The schedule that a task's options ask for. Its keys are removed from them."""
        given = {key.name: options.pop(key.name) for key in fields(cls) if key.name in options}
        usual: dict[str, Any] = {"lr": lr, "augment": "convirt" if is_chest(dataset) else "crop"}
        return cls(**usual | given)

    def shape(self, samples: int) -> tuple[int, int]:
        """The number of steps, and the samples in each. Batch norm needs two."""
        size = max(min(self.batch_size, samples), 2)
        steps = math.ceil((self.epochs or EPOCHS) * samples / size)
        return self.steps or (steps if self.epochs else max(steps, FEWEST_STEPS)), size


def train_classifier(task: Transfer, features: FeatureCache, labelled: Labelled, schedule: Schedule) -> Learned:
    """Train a linear layer, and the backbone unless its `features` are kept. Predict with the best on val."""
    model = features.model
    classifier = linear.new_classifier(model.image_width, len(task.labels.classes)).to(model.device)
    trained = classifier if features.keep else nn.ModuleList([model.image, classifier])

    def loss(outputs: Tensor, targets: Tensor) -> Tensor:
        return linear.classification_loss(classifier(outputs), targets)

    best: dict[str, Any] = {"val": -math.inf}
    for step, steps in train(task, model, labelled, schedule, classifier, loss, frozen=features.keep):
        if step * VALIDATIONS // steps > (step - 1) * VALIDATIONS // steps:
            score = task.judge(classifier, features_of(features, task.val, task.val_labels.places))
            if score >= best["val"]:
                best, weights = {"step": step, "steps": steps, "val": score}, snapshot(trained.state_dict())
    trained.load_state_dict(weights)
    return linear.predict(classifier, features_of(features, task.split, task.places)), best


def train(
    task: Transfer,
    model: DualEncoder,
    labelled: Labelled,
    schedule: Schedule,
    head: nn.Module,
    loss: Callable[[Tensor, Tensor], Tensor],
    *,
    frozen: bool = False,
    views: int = 1,
) -> Iterator[tuple[int, int]]:
    """Minimise `loss(backbone outputs, targets)`, and yield (step, steps) after each step."""
    steps, size = schedule.shape(len(labelled.places))
    settings = OptimConfig("adam", schedule.lr, schedule.head_lr, WEIGHT_DECAY)
    optimizer = optim.make_optimizer(settings, [] if frozen else model.image.parameters(), head.parameters())
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    in_bf16 = model.device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)

    rng = np.random.default_rng(task.seed)
    order = itertools.chain.from_iterable(rng.permutation(len(labelled.places)) for _ in itertools.count())
    rows, targets = task.train.rows[labelled.places], torch.from_numpy(labelled.targets)
    task.train.dataset.prefetch(rows)
    model.train(not frozen)
    with console.progress(f"Training on {len(rows):,} samples", steps) as report, ThreadPoolExecutor() as threads:
        for step in range(1, steps + 1):
            batch = list(itertools.islice(order, size))
            jpegs = [task.train.dataset.read(row).images[0] for row in rows[batch]]
            pixels = _augmented(jpegs * views, schedule.augment, rng, model, threads)
            with torch.set_grad_enabled(not frozen), torch.autocast(model.device.type, torch.bfloat16, in_bf16):
                outputs = model.image_features(pixels)
            optimizer.zero_grad()
            loss(outputs.float(), targets[batch * views].to(model.device, non_blocking=True)).backward()
            nn.utils.clip_grad_norm_(parameters, settings.clip or math.inf)
            optim.set_rate(optimizer, optim.schedule(settings, step, steps))
            optimizer.step()
            report(step)
            yield step, steps
    model.eval()


def _augmented(
    jpegs: list[bytes], name: str, rng: np.random.Generator, model: DualEncoder, threads: ThreadPoolExecutor
) -> Tensor:
    augmentation = AUGMENTATIONS[name]
    draws = augmentation.draw(rng, len(jpegs))
    croppers = [partial(augmentation.box, own) for own in draws]
    pixels = decode(jpegs, model.architecture.preprocess, model.device, croppers, threads.map)
    return augmentation.finish(pixels.to(model.device), torch.from_numpy(draws).to(model.device))
