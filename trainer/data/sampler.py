"""Which samples of one data set each step takes."""

import math
from collections.abc import Sequence

import numpy as np

MAX_LANES = 32
WINDOW_SHARDS = 2


class Sampler:
    """A new shuffle of `rows` for each epoch, in which a worker's slice of a batch touches few shards at a time.

    The shards are shuffled and laid end to end from a random offset. That line is cut into lanes, and each lane
    is shuffled in windows of a few shards. A step takes the next samples of each lane, in lane order.
    """

    def __init__(self, rows: np.ndarray, shards: np.ndarray, slots: int, seed: Sequence[int]) -> None:
        self.slots, self.seed = slots, tuple(seed)
        self.steps_per_epoch = len(rows) // slots
        self._shards = np.split(rows, np.flatnonzero(np.diff(shards)) + 1)
        self._widths = [len(lane) for lane in np.array_split(np.arange(slots), min(MAX_LANES, slots))]  # in slots
        self._epochs: dict[int, np.ndarray] = {}

    def take(self, index: int) -> tuple[int, np.ndarray]:
        """The epoch of batch number `index`, counted from 0, and its rows."""
        epoch, place = divmod(index, self.steps_per_epoch)
        if epoch not in self._epochs:
            # Two are kept, because fetching ahead looks into the next one.
            self._epochs = {near: lanes for near, lanes in self._epochs.items() if abs(near - epoch) == 1}
            self._epochs[epoch] = self._lanes(epoch)
        return epoch, self._epochs[epoch][place]

    def _lanes(self, epoch: int) -> np.ndarray:
        """The epoch's rows as [step, slot]."""
        rng = np.random.default_rng([*self.seed, epoch])
        line = np.concatenate([self._shards[shard] for shard in rng.permutation(len(self._shards))])
        window = WINDOW_SHARDS * math.ceil(len(line) / len(self._shards))
        line = np.roll(line, -rng.integers(len(line)))[: self.steps_per_epoch * self.slots]
        lanes = np.split(line, np.cumsum(self._widths[:-1], dtype=int) * self.steps_per_epoch)
        for start in range(0, len(lanes[0]), window):
            for lane in lanes:
                rng.shuffle(lane[start : start + window])
        return np.hstack([lane.reshape(self.steps_per_epoch, -1) for lane in lanes])
