"""Which image, text and label each sample of a batch gives."""

import hashlib
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from pipeline.dataset.reader import Sample
from pipeline.formats.attributes import attribute_of
from trainer.data.mix import Member, Mix
from trainer.model.prompts import prompt

STEPS_AHEAD = 50  # how far ahead remote shards are asked for


class Triplet(NamedTuple):
    member: int
    row: int
    image: int  # which of the sample's images
    jpeg: bytes
    text: str
    label: int


class Triplets:
    """One worker's slice of every batch."""

    def __init__(self, mix: Mix, mine: slice) -> None:
        self.mix, self.mine = mix, mine

    def draw(
        self,
        index: int,
        read: Callable[[int, int], Sample] | None = None,
        parts: Callable[[str], list[str]] | None = None,
    ) -> list[Triplet]:
        """The triplets of batch number `index`.

        Args:
            index: The batch's number.
            read: `read(member, row)` can stand in for the shards.
            parts: Divides a text that is too long for the model. Each time the text is due, its next part is drawn.
        """
        inputs, seed = self.mix.inputs, self.mix.seed
        chances = np.random.default_rng([seed, 1, index]).random((self.mix.batch_size, 2))[self.mine].tolist()
        triplets = []
        for (number, epoch, row), chance in zip(self.mix.take(index)[self.mine].tolist(), chances, strict=True):
            member = self.mix.members[number]
            sample = read(number, row) if read else member.dataset.read(row)
            views = len(sample.images) if inputs.views == "all" else 1
            start = _hash(seed, number, row)
            image, caption = _cycle(start, epoch, views, len(sample.texts) or 1)
            classes = classes_in_batch(member, sample.classes or [], index)
            prompted = bool(classes) and (not sample.texts or chance[0] < member.prompt_share)
            if prompted:
                text = class_prompt(member, classes, member.templates[int(chance[1] * len(member.templates))])
            else:
                text = sample.texts[caption]
            if prompted or (classes and inputs.positives == "classes"):
                label = _hash("classes", *sorted(member.class_keys[class_id] for class_id in classes))
            else:
                label = _hash("caption", text)
            if parts and inputs.follow_data and not prompted:
                pieces = parts(text)
                text = pieces[(start + epoch) // len(sample.texts) % len(pieces)]
            triplets.append(Triplet(number, row, image, sample.images[image], text, label))
        return triplets

    def prefetch(self, index: int) -> None:
        """Start to fetch the remote shards that this batch and one a little later need."""
        remote = [(n, member) for n, member in enumerate(self.mix.members) if member.dataset.location.is_remote]
        for ahead in (index, min(index + STEPS_AHEAD, self.mix.steps - 1)) if remote else ():
            lines = self.mix.take(ahead)[self.mine]
            for number, member in remote:
                member.dataset.prefetch(lines[lines[:, 0] == number, 2])


def classes_in_batch(member: Member, classes: list[str], index: int) -> list[str]:
    """Those of a sample's classes that batch number `index` is about: all, unless the data set has attributes.

    Attributes take turns, a batch each. So a blue shirt never meets "blue" as a negative of "shirt", and there is a
    prompt for each class, not for each combination. A sample that lacks the batch's attribute gives its next one.
    """
    if not member.dataset.attributes:
        return classes
    names = sorted(map(str.casefold, member.dataset.attributes))
    return sorted(classes, key=lambda each: (names.index(attribute_of(each).casefold()) - index) % len(names))[:1]


def class_prompt(member: Member, classes: Sequence[str], template: str) -> str:
    return prompt(template, [member.dataset.classes[class_id][0] for class_id in classes])


def _cycle(start: int, epoch: int, images: int, texts: int) -> tuple[int, int]:
    """Both advance by one each epoch. After each full round the images slip by one, so that all pairs come up."""
    slip = epoch // math.lcm(images, texts)
    return (start // texts + epoch + slip) % images, (start + epoch) % texts


def _hash(*parts: object) -> int:
    """The same number from 0 to 2**63 in every process."""
    return int.from_bytes(hashlib.blake2b("\0".join(map(str, parts)).encode(), digest_size=8).digest()) >> 1
