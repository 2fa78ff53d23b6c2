"""The features of a run's texts, and of its images if it trains only the heads. A frozen tower then runs only once."""

from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from infra.devices import to_device
from pipeline.dataset.reader import Sample
from trainer.config import Config
from trainer.data.batches import Batch, FeatureMicroBatch, MicroBatch
from trainer.data.mix import Mix
from trainer.data.triplets import Triplets, class_prompt
from trainer.encoding.features import FeatureCache

MAX_FEATURES = 2_000_000  # they are held in memory: 6 GB at a width of 768


def count_features(mix: Mix) -> int:
    """How many images and texts there are to train on."""
    return sum(int(member.train.tally.images.sum() + member.train.tally.texts.sum()) for member in mix.members)


def fits_in_memory(mix: Mix) -> bool:
    return count_features(mix) <= MAX_FEATURES


def can_cache(config: Config, mix: Mix) -> bool:
    return config.model.freeze == "both" and config.inputs.augment == "none" and fits_in_memory(mix)


class HostFeatures(NamedTuple):
    """A batch of features before it moves to the device."""

    image: Tensor
    text: Tensor
    labels: Tensor

    def to(self, device: torch.device) -> Batch:
        image, text, labels = (to_device(tensor, device) for tensor in self)
        return Batch([FeatureMicroBatch(image, text)], labels)


class CachedTexts:
    """The features of every text that a run can draw. Making one reads all samples, and encodes what the store lacks.

    Args:
        mix: The run's data.
        features: Of its model.
        earlier: The same for fewer of the samples, which are then not read or divided again.

    Attributes:
        samples: By member and row, without their images' bytes.
        numbers: Each text's row of `features`.
    """

    def __init__(self, mix: Mix, features: FeatureCache, earlier: Self | None = None) -> None:
        self.samples: dict[tuple[int, int], Sample] = dict(earlier.samples) if earlier else {}
        self.numbers: dict[str, int] = {}
        self.parts: dict[str, list[str]] = dict(earlier.parts) if earlier else {}  # of texts too long for the model
        groups: list[Tensor] = []
        tokenize = features.model.tokenize
        for number, member in enumerate(mix.members):
            captions, new, class_sets = set(), set(), set[tuple[str, ...]]()
            for row in member.rows.tolist():
                if (sample := self.samples.get((number, row))) is None:
                    sample = member.dataset.read(row)
                    self.samples[number, row] = replace(sample, images=[b""] * len(sample.images))
                    new.update(sample.texts)
                captions.update(sample.texts)
                if sample.classes and (not sample.texts or member.prompt_share):
                    class_sets.update(zip(sample.classes) if member.dataset.attributes else [tuple(sample.classes)])
            if mix.inputs.follow_data:
                self.parts |= {text: parts for text in new if (parts := tokenize.parts(text)) != [text]}
                captions = {part for text in captions for part in self.parts_of(text)}
            prompts = {class_prompt(member, ids, template) for ids in class_sets for template in member.templates}
            for group in filter(None, (sorted(captions), sorted(prompts))):
                self.numbers |= {text: place for place, text in enumerate(group, sum(map(len, groups)))}
                groups.append(features.texts(group))
        self.features = torch.cat(groups)

    def parts_of(self, text: str) -> list[str]:
        return self.parts.get(text, [text])

    def add_to(self, batch: Batch) -> Batch:
        """A batch of `RawBatches`, with the features of its texts."""
        parts, device = [], batch.labels.device
        for part in batch.micro_batches:
            assert isinstance(part, MicroBatch)
            features = self.features[[self.numbers[text] for text in part.texts]]
            features = features.pin_memory() if device.type == "cuda" else features  # or the host would wait
            parts.append(part._replace(text_features=to_device(features, device)))
        return Batch(parts, batch.labels)


class CachedBatches:
    """The batches of `RawBatches`, as features. Making one encodes every image and text, or reads the cache."""

    is_remote = False

    def __init__(self, triplets: Triplets, features: FeatureCache, earlier: CachedTexts | None = None) -> None:
        self.triplets = triplets
        self.first_image: dict[tuple[int, int], int] = {}
        images: list[Tensor] = []
        every = triplets.mix.inputs.views == "all"
        for number, member in enumerate(triplets.mix.members):
            counts = (member.dataset.column("images")[member.rows] if every else np.ones(len(member.rows))).astype(int)
            firsts = (sum(map(len, images)) + np.cumsum(counts) - counts).tolist()
            self.first_image |= {(number, row): first for row, first in zip(member.rows.tolist(), firsts, strict=True)}
            images.append(features.images(member.dataset, member.rows, every=every))
        self.all_texts = CachedTexts(triplets.mix, features, earlier)
        self.images, self.texts = torch.cat(images), self.all_texts.features

    def __getitem__(self, index: int) -> HostFeatures:
        images, texts, labels = self.numbers(index)
        return HostFeatures(self.images.index_select(0, images), self.texts.index_select(0, texts), labels)

    def numbers(self, index: int) -> tuple[Tensor, Tensor, Tensor]:
        """A batch as its rows of `images`, its rows of `texts`, and its labels."""
        known = self.all_texts
        triplets = self.triplets.draw(index, lambda member, row: known.samples[member, row], known.parts_of)
        images = torch.tensor([self.first_image[t.member, t.row] + t.image for t in triplets])
        texts = torch.tensor([known.numbers[t.text] for t in triplets])
        return images, texts, torch.tensor([t.label for t in triplets])
