"""Batches of features, for a run that trains only the heads. The towers then run once, and not once an epoch."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from infra.devices import to_device
from pipeline.dataset.reader import Sample
from trainer.config import Config
from trainer.data.batches import Batch, FeatureMicroBatch
from trainer.data.mix import Mix
from trainer.data.triplets import Triplets, class_prompt
from trainer.encoding.features import FeatureCache

MAX_FEATURES = 2_000_000  # they are held in memory: 6 GB at a width of 768


def count_features(mix: Mix) -> int:
    """How many images and texts there are to train on."""
    return sum(int(member.train.tally.images.sum() + member.train.tally.texts.sum()) for member in mix.members)


def can_cache(config: Config, mix: Mix) -> bool:
    return config.model.freeze == "both" and config.inputs.augment == "none" and count_features(mix) <= MAX_FEATURES


class HostFeatures(NamedTuple):
    """A batch of features before it moves to the device."""

    image: Tensor
    text: Tensor
    labels: Tensor

    def to(self, device: torch.device) -> Batch:
        image, text, labels = (to_device(tensor, device) for tensor in self)
        return Batch([FeatureMicroBatch(image, text)], labels)


class CachedBatches:
    """The batches of `RawBatches`, as features. Making one encodes every image and text, or reads the cache."""

    is_remote = False

    def __init__(self, triplets: Triplets, features: FeatureCache) -> None:
        self.triplets = triplets
        self.samples: dict[tuple[int, int], Sample] = {}
        self.first_image: dict[tuple[int, int], int] = {}
        self.text_number: dict[str, int] = {}
        self.parts: dict[str, list[str]] = {}  # of the texts that are too long for the model
        images: list[torch.Tensor] = []
        texts: list[torch.Tensor] = []
        every, tokenize = triplets.mix.inputs.views == "all", features.model.tokenize
        for number, member in enumerate(triplets.mix.members):
            counts = (member.dataset.column("images")[member.rows] if every else np.ones(len(member.rows))).astype(int)
            firsts = sum(map(len, images)) + np.cumsum(counts) - counts
            images.append(features.images(member.dataset, member.rows, every=every))
            captions, class_sets = set(), set()
            for row, first in zip(member.rows.tolist(), firsts.tolist(), strict=True):
                sample = member.dataset.read(row)
                self.samples[number, row] = replace(sample, images=[b""] * len(sample.images))
                self.first_image[number, row] = first
                captions.update(sample.texts)
                if sample.classes and (not sample.texts or member.prompt_share):
                    class_sets.update(zip(sample.classes) if member.dataset.attributes else [tuple(sample.classes)])
            if triplets.mix.inputs.follow_data:
                self.parts |= {text: parts for text in captions if (parts := tokenize.parts(text)) != [text]}
                captions = {part for text in captions for part in self._parts_of(text)}
            prompts = {class_prompt(member, ids, template) for ids in class_sets for template in member.templates}
            for group in filter(None, (sorted(captions), sorted(prompts))):
                self.text_number |= {text: place for place, text in enumerate(group, sum(map(len, texts)))}
                texts.append(features.texts(group))
        self.images, self.texts = torch.cat(images), torch.cat(texts)

    def __getitem__(self, index: int) -> HostFeatures:
        images, texts, labels = self.numbers(index)
        return HostFeatures(self.images.index_select(0, images), self.texts.index_select(0, texts), labels)

    def numbers(self, index: int) -> tuple[Tensor, Tensor, Tensor]:
        """A batch as its rows of `images`, its rows of `texts`, and its labels."""
        triplets = self.triplets.draw(index, lambda member, row: self.samples[member, row], self._parts_of)
        images = torch.tensor([self.first_image[t.member, t.row] + t.image for t in triplets])
        texts = torch.tensor([self.text_number[t.text] for t in triplets])
        return images, texts, torch.tensor([t.label for t in triplets])

    def _parts_of(self, text: str) -> list[str]:
        return self.parts.get(text, [text])
