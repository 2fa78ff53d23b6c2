"""What probe and finetune share: learn from a fraction of the labels, choose on val, and score."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, Literal

import numpy as np

from infra import console
from infra.errors import UserError
from infra.wording import some_of
from trainer.data.prompts import is_chest
from trainer.evaluation.classifiers.draws import draw_stratified
from trainer.evaluation.scores import Scores, mean_of, prefixed
from trainer.evaluation.task import SPACES, Space, Split, Unsupported
from trainer.evaluation.tasks.classification import Classification, Fitted
from trainer.model.classifier import Classifier

if TYPE_CHECKING:
    from torch import Tensor, nn

    from trainer.encoding.features import FeatureCache
    from trainer.evaluation.classifiers.training import Schedule, TrainingSet
    from trainer.evaluation.saved_work import SavedWork
    from trainer.model.dual_encoder import DualEncoder

MAX_DRAWS = 100

Learned = tuple[Fitted, dict[str, Any]]  # a classifier, and what validation chose for it


@dataclass(kw_only=True)
class Transfer(Classification):
    """A task that learns a classifier from each fraction of the train split's groups.

    Args:
        features: Classify the model's embedding, or its image backbone's output with the head dropped.
        fractions: Percentages of the training groups.
        draws: Score each fraction as the mean over this many stratified draws.
        seed: Decides which groups are drawn, and the batches.
        epochs: Passes over the drawn labels. Default: 10, and at least 50 steps.
        steps: The length of each training, instead of --epochs.
        batch_size: Images in a step. Default: 64.
        lr: The learning rate. Default: 0.01 for probe, 0.0001 for finetune.
        augment: Random changes to the pictures. Default: convirt for a chest source, otherwise crop.
    """

    takes_backbone = True

    features: Space = "embedding"
    fractions: Annotated[Sequence[float], "PERCENT"] = (1, 10, 100)
    draws: Annotated[int, "N"] = 1
    seed: int = 0
    epochs: float | None = None
    steps: int | None = None
    batch_size: int | None = None
    lr: float | None = None
    augment: Literal["none", "crop", "convirt"] | None = None

    def __post_init__(self) -> None:
        split, self.fractions = self.split, _checked(self.fractions)
        if self.seed < 0:
            raise UserError(f"--seed must be at least 0, not {self.seed}.")
        if not 1 <= self.draws <= MAX_DRAWS:
            raise UserError(f"--draws must be from 1 to {MAX_DRAWS}, not {self.draws}.")
        if split.name in ("train", "all"):
            raise Unsupported(f"This task learns from the train split, so it cannot score {split.name}. Score test.")
        self.train = Split.of(split.dataset, "train", "This task learns from it: shard the data with one.", split.views)
        val = self.val
        super().__post_init__()
        self.train_labels, self.val_labels = self.labels.of(self.train), self.labels.of(val)
        self.train_groups = self.train.groups(self.train_labels.places)
        self.drawn = {f"labels_{share:g}": self._draw(share) for share in self.fractions}

    @abstractmethod
    def learn(self, cache: FeatureCache, data: TrainingSet) -> Learned:
        """Learn a classifier from the samples of `data`."""

    def drop_texts(self) -> None:
        self.features = "backbone"  # a bare backbone has no head

    @property
    def prefixes(self) -> list[str]:
        return list(self.drawn)

    def schedule_flags(self) -> dict[str, Any]:
        """The flags of a Schedule that were given."""
        from trainer.evaluation.classifiers.training import Schedule

        values = {key.name: getattr(self, key.name, None) for key in fields(Schedule)}
        return {name: value for name, value in values.items() if value is not None}

    def make_schedule(self, lr: float) -> Schedule:
        from trainer.evaluation.classifiers.training import Schedule

        usual: dict[str, Any] = {"lr": lr, "augment": "convirt" if is_chest(self.split.dataset) else "crop"}
        return Schedule(**usual | self.schedule_flags())

    def describe(self) -> dict[str, Any]:
        fractions = {
            name: {"samples": len(first), "groups": len({self.train_groups[at] for at in first})}
            for name, (first, *_) in self.drawn.items()
        }
        rule = {"features": SPACES[self.features], "fractions": fractions, "seed": self.seed}
        rule["draws"] = f"the mean of {self.draws}, each stratified by a group's rarest class"
        return rule | self.labels.describe(self.targets)

    def run(self, cache: FeatureCache, saved: SavedWork) -> Scores:
        from trainer.evaluation.classifiers.training import TrainingSet

        measures, selection = {}, {}
        for name, draws in self.drawn.items():
            each, choices = [], []
            for number, drawn in enumerate(draws, 1):
                samples, targets = self.train.part(self.train_labels.places[drawn]), self.train_labels.targets[drawn]
                data = TrainingSet(
                    f"{name}-draw{number}" if len(draws) > 1 else name, samples, targets, self.seed, saved
                )
                is_last = name == self.prefixes[-1] and number == len(draws)  # its classifier is the one stored
                fitted, own, choice = self._take(cache, data, is_last)
                each.append(self.labels.measure(own, self.targets))
                choices.append(choice | {"not_learned": self.labels.undefined(targets)})
            measures[name], selection[name] = mean_of(each), choices[-1]
            if len(draws) > 1:
                scored = [measure(np.ones(len(self.places)))[self.labels.metric] for measure in each]
                selection[name] = {
                    "draws": [choice | {"score": score} for choice, score in zip(choices, scored, strict=True)],
                    "not_learned": sorted({missed for choice in choices for missed in choice["not_learned"]}),
                }
        return Scores(self.split.groups(self.places), prefixed(measures), {"selection": selection}, (fitted, own))

    def fit_linear(self, cache: FeatureCache, vectors: Tensor, targets: np.ndarray) -> Learned:
        """Logistic regression on the training samples' `vectors`, at the penalty that is best on val."""
        import torch

        from trainer.evaluation.classifiers import linear

        val, device = self._val_vectors(cache), cache.model.device
        if self.labels.attributes:
            layer, choice = self._fit_attributes(vectors.to(device), targets, val)
            return Fitted(self._classifier(layer), cache), choice
        layer, choice = linear.best_fit(
            vectors.to(device),
            torch.from_numpy(targets).to(device),
            len(self.labels.classes),
            lambda candidate: self._judge(candidate, val),
        )
        return Fitted(self._classifier(layer), cache), choice

    def _fit_attributes(self, vectors: Tensor, targets: np.ndarray, val: Tensor) -> tuple[nn.Linear, dict[str, Any]]:
        """A layer in which each attribute has its own regression, at its own penalty."""
        import torch

        from trainer.evaluation.classifiers import linear

        def hits(candidate: nn.Linear, truth: np.ndarray) -> float:
            guesses = candidate(val.to(vectors.device)).argmax(1).cpu().numpy()
            return float(truth[np.arange(len(truth)), guesses].sum())

        layer, penalties = linear.new_classifier(vectors.shape[1], len(self.labels.classes)), {}
        for name, columns in self.labels.attributes.items():
            places, numbers = np.nonzero(targets[:, columns] == 1)
            if len(places):
                judge = partial(hits, truth=self.val_labels.targets[:, columns] == 1)
                own, choice = linear.best_fit(
                    vectors[places], torch.from_numpy(numbers).to(vectors.device), len(columns), judge
                )
                layer.weight.data[columns], layer.bias.data[columns] = own.weight.data.cpu(), own.bias.data.cpu()
                penalties[name] = choice["penalty"]
        return layer, {"penalty": penalties, "val": self._judge(layer, val)}

    def train_linear(self, cache: FeatureCache, data: TrainingSet, schedule: Schedule) -> Learned:
        """Train a linear layer, and the backbone unless `cache` keeps its features. The best step on val is kept."""
        from trainer.evaluation.classifiers import linear
        from trainer.evaluation.classifiers.training import train

        model, width = cache.model, self.width(cache.model)
        layer = linear.new_classifier(width, len(self.labels.classes)).to(model.device)

        def loss(outputs: Tensor, targets: Tensor) -> Tensor:
            inputs = self.inputs(model, outputs)
            logits = layer(inputs.detach() if cache.keep else inputs)
            return linear.classification_loss(logits, targets, self.labels.attributes.values())

        def validate() -> float:
            return self._judge(layer, self._val_vectors(cache) * self._gain(model))

        choice = train(cache, layer, loss, data, schedule, validate=validate)
        return Fitted(self._classifier(layer, self._gain(model)), cache), choice

    def width(self, model: DualEncoder) -> int:
        """The size of the vectors that the classifier reads."""
        return model.architecture.dim if self.features == "embedding" else model.image_width

    def inputs(self, model: DualEncoder, outputs: Tensor) -> Tensor:
        """What new layers are trained on, from the backbone's outputs. Gradients pass through."""
        from trainer.losses import normalize

        return normalize(model.image_head(outputs)) * self._gain(model) if self.features == "embedding" else outputs

    def _gain(self, model: DualEncoder) -> float:
        """Scales a unit embedding's entries to about one, like a backbone's, so that one learning rate suits both."""
        return math.sqrt(self.width(model)) if self.features == "embedding" else 1.0

    def notes(self, results: dict[str, Any]) -> list[str]:
        notes, undefined = [f"The classifier reads {SPACES[self.features]}."], self.labels.undefined(self.targets)
        for name, choice in results["selection"].items():
            share = _share_of_labels(name)
            if scored := [each["score"] for each in choice.get("draws", [])]:
                ends = f"from {min(scored):.1f} to {max(scored):.1f}"
                notes.append(f"The score with {share} is the mean of {len(scored)} draws, {ends}.")
            if missed := sorted(set(choice["not_learned"]).difference(undefined)):
                who = "a draw" if scored else "the draw"
                notes.append(f"Scored, although {who} of {share} has nothing to learn them from: {some_of(missed)}.")
        if len(self.drawn) > 1 or self.draws > 1:
            last = _share_of_labels(self.prefixes[-1])
            if len(self.drawn[self.prefixes[-1]]) > 1:
                last = f"the last draw of {last}"
            notes.append(f"The stored classifier, its predictions and its curves are those of {last}.")
        if self.draws == 1 and self.fractions[0] < 100:
            notes.append("Each fraction is one draw, whose luck its interval does not show. --draws 5 averages five.")
        return notes + super().notes(results)

    def warnings(self) -> list[str]:
        on_val = "The classifier is chosen on the val split, so its scores there are too high. Report test."
        return [on_val] if self.split.name == "val" else []

    def _draw(self, share: float) -> list[np.ndarray]:
        """The draws of one fraction, as places among the labelled training samples. All the labels are one draw."""
        if share == 100:
            return [np.arange(len(self.train_groups))]
        targets = self.train_labels.targets
        return [draw_stratified(self.train_groups, targets, share, (self.seed, at)) for at in range(self.draws)]

    def _take(self, cache: FeatureCache, data: TrainingSet, is_last: bool) -> tuple[Fitted | None, np.ndarray, dict]:
        """Learn from `data`, unless that was done before.

        Returns:
            Its classifier if it `is_last`, its scores on the split, and what val chose.
        """
        import torch

        record, tensors = data.saved.load(data.name)
        if "choice" in record:
            console.say(f"{data.name} was done before.")
            return None, tensors["scores"].numpy(), record["choice"]
        fitted, choice = self.learn(cache, data)
        own = fitted.scores(self.split, self.places)
        if "steps" in choice and not is_last:
            data.saved.save(data.name, {"choice": choice}, {"scores": torch.from_numpy(own)})
        return fitted if is_last else None, own, choice

    def _val_vectors(self, cache: FeatureCache) -> Tensor:
        return self.val.vectors(cache.model, self.val.encode(cache), self.features)[self.val_labels.places]

    def _classifier(self, layer: nn.Linear, gain: float = 1.0) -> Classifier:
        weight, bias = layer.weight.detach().cpu(), layer.bias.detach().cpu()
        return Classifier(self.labels.classes, self.features, weight * gain, bias)

    def _judge(self, layer: nn.Linear, val: Tensor) -> float:
        measure = self.labels.measure(self._classifier(layer).scores(val), self.val_labels.targets)
        return float(measure(np.ones(len(val)))[self.labels.metric])


def _checked(fractions: Sequence[float]) -> list[float]:
    if not fractions or not all(0 < share <= 100 for share in fractions):
        raise UserError(f"--fractions takes percentages above 0 and up to 100, such as 1 10 100, not {fractions}.")
    if max(fractions) <= 1:
        console.warn(f"--fractions takes percentages, so this uses at most {max(fractions):g}% of the labels.")
    return sorted(set(fractions))


def _share_of_labels(prefix: str) -> str:
    return f"{prefix.removeprefix('labels_')}% of the labels"
