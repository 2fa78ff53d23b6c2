"""The checkpoints of an evaluation that trains, from which an interrupted one carries on."""

import json
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from infra import console
from infra.errors import Damaged
from infra.storage import Location
from trainer.model.tensors import read_tensors, snapshot, write_tensors

LEAST_SECONDS = 20.0  # between two checkpoints
MOST_SHARE = 0.05  # of the time that writing them may take
RECORD = "record"


class SavedWork:
    """Named checkpoints, each a JSON record and tensors in one file.

    Args:
        folder: Where they go. With None, nothing is kept.
        begin: Called before each write, to mark the output folder as ours.
    """

    def __init__(self, folder: Location | None = None, begin: Callable[[], None] = lambda: None) -> None:
        self.folder, self.begin = folder, begin
        self.due = time.monotonic() + LEAST_SECONDS

    def is_due(self) -> bool:
        return time.monotonic() >= self.due

    def save(self, name: str, record: dict[str, Any], tensors: Mapping[str, Tensor]) -> None:
        if self.folder is None:
            return
        began = time.monotonic()
        self.begin()
        # As a tensor, so that the record is written at once with the rest, and under the same checksum.
        text = torch.tensor(list(json.dumps(record).encode()), dtype=torch.uint8)
        write_tensors(self.folder / f"{name}.safetensors", snapshot(tensors) | {RECORD: text})
        self.due = time.monotonic() + max(LEAST_SECONDS, (time.monotonic() - began) / MOST_SHARE)

    def load(self, name: str) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """The record and the tensors. Both are empty if there is no such checkpoint, or it is damaged."""
        if self.folder is None or not (file := self.folder / f"{name}.safetensors").is_file():
            return {}, {}
        try:
            tensors = read_tensors(file)
        except Damaged as damage:
            console.warn(f"{file} is damaged ({damage.cause}), so that training starts again.")
            return {}, {}
        return json.loads(bytes(tensors.pop(RECORD).tolist())), tensors
