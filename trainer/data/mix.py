"""The data sets of a run, and each one's place in a batch."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from infra.errors import UserError
from pipeline.dataset.reader import DataSet
from pipeline.formats.attributes import by_attribute
from trainer.config import Config, DataConfig, InputsConfig
from trainer.data.exclusions import Exclusion
from trainer.data.pinned import PinnedDataSets
from trainer.data.sampler import Sampler
from trainer.data.suited_keys import run_prompts
from trainer.data.train_rows import TrainRows
from trainer.losses import LOSSES
from trainer.model.prompts import Prompts

DEFAULT_EPOCHS = 5


@dataclass(frozen=True)
class Member:
    """One data set of a mix."""

    name: str
    dataset: DataSet
    train: TrainRows
    sampler: Sampler
    templates: list[str]
    prompt_share: float  # how often a sample with both texts and classes gets a prompt
    class_keys: dict[str, str]  # by class id: what the class is known by across the run's data sets

    @property
    def rows(self) -> np.ndarray:
        """All the rows of `train` at once, which only a small data set can afford."""
        return np.concatenate(list(self.train))


class Mix:
    """The data sets of `config`, as `pinned` gives them. By default, they are taken as they are now."""

    def __init__(self, config: Config, pinned: PinnedDataSets | None = None) -> None:
        if not config.data:
            raise UserError("There is nothing to train on. Give --data with a folder that `unireco shard` wrote.")
        self.batch_size, self.seed, self.inputs = config.batch_size, config.seed, config.inputs
        pinned = pinned or PinnedDataSets()
        datasets = [pinned.open(entry.path, config.fold) for entry in config.data]
        self.exclusion = pinned.exclusion(config)
        trainable = [_trainable(dataset, config.max_samples, self.exclusion) for dataset in datasets]
        has_texts = [bool(rows.tally.texts.any()) for rows in trainable]
        slots = _slots(_shares(config.data, [len(rows) for rows in trainable], has_texts), config.batch_size)

        self.members = []
        for number, (entry, dataset, rows, count) in enumerate(
            zip(config.data, datasets, trainable, slots, strict=True)
        ):
            if count > len(rows):
                cure = "Lower batch_size or its share." if len(slots) > 1 else "Lower batch_size."
                raise UserError(
                    f"A batch takes {count} samples of {entry.name}, which has only {len(rows)} to train on. {cure}"
                )
            sampler = Sampler(rows.sizes, rows.of_shard, count, seed=(config.seed, 0, number))
            templates = Prompts(run_prompts(config, entry, dataset)).templates if dataset.classes else []
            prompt_share = config.inputs.prompt_share if entry.prompt_share is None else entry.prompt_share
            keys = _class_keys(dataset, config.inputs)
            self.members.append(Member(str(entry.name), dataset, rows, sampler, templates, prompt_share, keys))

        if config.inputs.follow_data:
            _require_names(self.members)
        _require_negatives(self.members, config.inputs, config.loss.name)

        # Each set is spread evenly through the batch, so that every worker has some of each.
        self.interleaving = np.argsort(np.concatenate([(np.arange(n) + 0.5) / n for n in slots]), kind="stable")
        samples = sum(len(rows) for rows in trainable)
        self.steps = config.steps or max(int((config.epochs or DEFAULT_EPOCHS) * (samples // config.batch_size)), 1)

    @property
    def is_remote(self) -> bool:
        return any(member.dataset.location.is_remote for member in self.members)

    @property
    def classes(self) -> dict[str, str]:
        """The name of each class of the data sets, by its id or, if another class has that id, by its name."""
        found: dict[str, tuple[str, str]] = {}
        ids: set[str] = set()
        for member in self.members:
            for class_id, (name, *_) in member.dataset.classes.items():
                if (key := member.class_keys[class_id]) not in found:
                    found[key] = key if class_id in ids else class_id, name
                    ids.add(class_id)
        return dict(sorted(found.values()))

    @property
    def attributes(self) -> dict[str, list[str]]:
        """The ids among `classes` of each attribute of the data sets."""
        return by_attribute((name for member in self.members for name in member.dataset.attributes), self.classes)

    def take(self, index: int) -> np.ndarray:
        """Batch number `index`, as a line (member, epoch, row) for each of its samples."""
        lines = []
        for number, member in enumerate(self.members):
            epoch, rows = member.sampler.take(index)
            lines.append(np.stack(np.broadcast_arrays(number, epoch, rows), axis=1))
        return np.concatenate(lines)[self.interleaving]


def _trainable(dataset: DataSet, limit: int | None, exclusion: Exclusion | None) -> TrainRows:
    rows = TrainRows(dataset, limit, exclusion["rows"][dataset.fingerprint] if exclusion else [])
    if rows.left_out and not len(rows):
        raise UserError(f"exclude names every training sample of {dataset.location}. List only those to leave out.")
    if not len(rows):
        raise UserError(f"{dataset.location} has no training sample with a text or a class. Leave it out of --data.")
    return rows


def _class_keys(dataset: DataSet, inputs: InputsConfig) -> dict[str, str]:
    """A class is known by its id, in any letter case. A number means nothing outside its set, so its name counts."""
    keys = {class_id: class_id.casefold() for class_id in dataset.classes}
    if inputs.follow_data:
        numbered = {
            class_id: names[0].casefold() for class_id, names in dataset.classes.items() if _is_number(class_id)
        }
        uses = Counter((keys | numbered).values())
        # Two of a set's classes may have one name, as ImageNet's bird and machine are both a crane.
        keys |= {number: name if uses[name] == 1 else f"{name} ({number})" for number, name in numbered.items()}
    return keys


def _require_names(members: Sequence[Member]) -> None:
    """Refuse data sets that call different classes by one bare number, since their prompts would be the same."""
    owners: dict[str, Member] = {}
    for member in members:
        tally = member.train.tally
        if tally.class_only.any() or (member.prompt_share and tally.both.any()):
            for number in filter(_is_number, member.class_keys.values()):
                if (other := owners.setdefault(number, member)).dataset.fingerprint != member.dataset.fingerprint:
                    raise UserError(
                        f"{other.name} and {member.name} both have a class {number} with no name, and a number does "
                        "not say whether they mean the same. Shard them with --class_names or --class_map. If their "
                        "numbers do agree, give --inputs.follow_data false."
                    )


def _is_number(name: str) -> bool:
    return re.fullmatch(r"-?\d+(\.0)?", name) is not None


def _require_negatives(members: Sequence[Member], inputs: InputsConfig, loss_name: str) -> None:
    """Refuse a run in which every sample has the same classes, and nothing else to tell it from the others."""
    loss = LOSSES.get(loss_name)
    by_classes = inputs.positives == "classes" and loss is not None and loss.label_aware
    seen = set()
    for member in members:
        if member.prompt_share < 1 and not by_classes and member.train.tally.texts.any():
            return
        for rows in member.train:
            for classes in member.dataset.take("classes", rows).to_pylist():
                seen.add(frozenset(member.class_keys[class_id] for class_id in classes or []))
                if not classes or len(seen) > 1:
                    return
    raise UserError(
        f"Every training sample is of the class {' and '.join(sorted(seen.pop()))}, so no pair is a negative and there "
        "is nothing to learn. Add a data set with other classes or with texts."
    )


def _shares(entries: Sequence[DataConfig], sizes: Sequence[int], has_texts: Sequence[bool]) -> np.ndarray:
    """What the given shares leave goes half to the sets with texts and half to those without, by size."""
    shares = np.array([entry.share or 0.0 for entry in entries])
    free, left = shares == 0, 1 - shares.sum()
    if not (left > 1e-6 if free.any() else math.isclose(left, 0, abs_tol=0.011)):
        rule = "stay below 1, to leave room for the sets without one" if free.any() else "add up to 1"
        raise UserError(f"The data sets' shares add up to {shares.sum():g}. They must {rule}.")
    kinds = [kind for kind in (free & np.array(has_texts), free & ~np.array(has_texts)) if kind.any()]
    for kind in kinds:
        weights = np.array(sizes)[kind]
        shares[kind] = left / len(kinds) * weights / weights.sum()
    return shares / shares.sum()


def _slots(shares: np.ndarray, batch_size: int) -> list[int]:
    """Whole numbers, at least one each, that add up to the batch and lie nearest to the shares."""
    if len(shares) > batch_size:
        raise UserError(f"A batch of {batch_size} cannot hold {len(shares)} data sets. Raise batch_size.")
    exact = shares * batch_size
    slots = np.maximum(exact.astype(int), 1)
    while slots.sum() < batch_size:
        slots[np.argmax(exact - slots)] += 1
    while slots.sum() > batch_size:
        slots[np.argmax(np.where(slots > 1, slots - exact, -np.inf))] -= 1
    return slots.tolist()
