"""race.json: what `auto` has measured and decided so far. A command that was killed goes on from it."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from typing import Any, TypeVar

from infra.checksums import read_record, write_record
from infra.errors import Stopped
from trainer.config import MACHINE_KEYS, Config, Layers, flatten
from trainer.config.layers import as_layer
from trainer.runs.folder import RunFolder
from trainer.runs.log import Line

RUNNING, COMPLETE, STOPPED, FAILED = "running", "complete", "stopped early", "failed"
MINUTES = 20
KEYS = {"asked": dict, "seconds": float, "decisions": dict, "candidates": list}

Value = TypeVar("Value")


@dataclass
class Candidate:
    """One model that was scored on val: a start as it was downloaded, or a trial.

    Attributes:
        start: The name of its start.
        kind: "untrained", "probe", "heads" or "layers".
        keys: Its training keys, below those that the user holds.
        slot: Its stage of the plan, and its place among that stage's proposals.
        settings: What sets it apart, in words.
        samples: How many it trains on.
        lines: Its validations.
        score: The best of those by `val.metric`.
    """

    start: str
    kind: str
    keys: dict[str, Any]
    slot: tuple[str, int]
    settings: str = ""
    samples: int = 0
    status: str = RUNNING
    lines: list[Line] = field(default_factory=list)
    score: float | None = None
    seconds: float = 0.0

    def __str__(self) -> str:
        return f"{self.start}, {self.settings or self.kind}"

    def line(self) -> str:
        """Its score and its name, for the user."""
        score = "" if self.score is None else f"{self.score:.1f}"
        return f"{score:>7}  {self}" + ("" if self.status == COMPLETE else f" ({self.status})")


class RaceRecord:
    """The decisions, the candidates and the clock of one run.

    Args:
        run: Its folder.
        config: What the user asked for.
    """

    def __init__(self, run: RunFolder, config: Config) -> None:
        self.run, self.max_minutes, self.limit = run, config.max_minutes, 60 * (config.minutes or MINUTES)
        self.asked = _asked(config)
        self.decisions: dict[str, Any] = {}
        self.candidates: list[Candidate] = []
        self._opened = self._began = time.monotonic()

    def read(self) -> None:
        """Take over what an earlier command has stored. Raises UserError if it began with other keys."""
        if self.run.race_file.is_file():
            stored = read_record(self.run.race_file, KEYS)
            self.run.require_same(_comparable(stored["asked"]), _comparable(self.asked))
            self.decisions, self._began = stored["decisions"], self._opened - stored["seconds"]
            self.candidates = [Candidate(**each | {"slot": tuple(each["slot"])}) for each in stored["candidates"]]

    @property
    def seconds(self) -> float:
        """The time that has been spent, in this command and in earlier ones."""
        return time.monotonic() - self._began

    @property
    def left(self) -> float:
        return self.limit - self.seconds

    @contextmanager
    def downloading(self) -> Iterator[None]:
        """Around loading a model. The time in which this process only waits does not count."""
        wall, own = time.monotonic(), time.thread_time()
        try:
            yield
        finally:
            self._began += max(time.monotonic() - wall - (time.thread_time() - own), 0)

    def decide(self, name: str, choose: Callable[[], Value]) -> Value:
        """What was decided under this name or, the first time, what `choose` returns. It must be plain JSON."""
        if name not in self.decisions:
            self.decisions[name] = choose()
            self.save()
        return self.decisions[name]

    def save(self) -> None:
        candidates = list(map(asdict, self.candidates))
        record = {"asked": self.asked, "seconds": self.seconds, "decisions": self.decisions}
        write_record(self.run.race_file, record | {"candidates": candidates})

    def of_start(self, name: str) -> list[Candidate]:
        return [each for each in self.candidates if each.start == name]

    @property
    def until_stop(self) -> float:
        """The seconds that `max_minutes`, a scheduler's limit, leaves to this command."""
        return 60 * (self.max_minutes or math.inf) - (time.monotonic() - self._opened)

    def check_max_minutes(self) -> None:
        if self.until_stop <= 0:
            raise self.stopped()

    def stopped(self) -> Stopped:
        return Stopped(
            f"Stopped, and the plan so far is saved. To carry on, run the same command with --out {self.run.location}"
        )


def with_earlier_keys(layers: Layers, run: RunFolder) -> Layers:
    """The layers, with the keys that the run began with below the user's. Code and starts must be named again."""
    if not run.race_file.is_file():
        return layers
    stored = {key: value for key, value in read_record(run.race_file, KEYS)["asked"].items() if key != "starts"}
    return replace(layers, asked=(as_layer(layers.resuming(stored).stored), *layers.asked))


def _asked(config: Config) -> dict[str, Any]:
    """The user's keys that the plan depends on, as plain values."""
    keys = {*config.layers.chosen(), "data", "starts"} - {*MACHINE_KEYS, "steps", "epochs"}
    values = flatten(config.to_dict()) | {"minutes": config.minutes or MINUTES}
    return {key: values[key] for key in sorted({*keys, "minutes"}) if key in values}


def _comparable(asked: dict[str, Any]) -> dict[str, Any]:
    """A data set is known by its fingerprint, and may move."""
    data = [{key: value for key, value in entry.items() if key not in ("path", "name")} for entry in asked["data"]]
    return asked | {"data": data}
