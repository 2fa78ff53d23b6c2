"""The race: trials of heads on cached features. Each tries one change to the best so far, and weak ones stop early."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from statistics import median
from typing import Any

import torch

from infra import console
from infra.cluster import Executor
from infra.cluster.executor import ReportScore, TrialFunction
from infra.errors import UserError
from trainer.auto.bench import Bench
from trainer.auto.contender import Contender
from trainer.auto.moves import Move, in_words
from trainer.auto.record import COMPLETE, FAILED, RUNNING, STOPPED, Candidate, RaceRecord
from trainer.auto.starts import over
from trainer.config import Config
from trainer.runs.folder import lasting_settings
from trainer.runs.log import Line
from trainer.training.step import Diverged

MOST_AT_ONCE = 4  # more would all be changes to the same early trial
FEWEST_TO_COMPARE = 3  # earlier trials, before one can be stopped for lying below their median
OUT_OF_REACH = 3.0  # points behind the best, from which a start gets no more trials


@dataclass(frozen=True)
class Proposal:
    """A trial that may be run. A `required` one runs even when the time is up."""

    contender: Contender
    move: Move
    required: bool = False


class Race:
    """One stage's trials. It is an `infra.cluster.executor.Trials`.

    Args:
        record: Gets each trial as it begins and ends. Those that it has already are not run again.
        stage: The name of this stage.
        proposals: In the order in which they are tried.
        reserve: The seconds of the run's time that the race must leave.
    """

    def __init__(self, record: RaceRecord, stage: str, proposals: Sequence[Proposal], reserve: float) -> None:
        self.record, self.stage, self.proposals, self.reserve = record, stage, proposals, reserve
        self._benches: dict[str, Callable[[], Bench]] = {}
        self._waiting = self._numbers()
        self._is_over = False

    def run(self, executor: Executor) -> None:
        """Raises Stopped if a signal ends it."""
        contenders = {each.contender.name: each.contender for each in self.proposals}
        with executor.start(runs=MOST_AT_ONCE) as allocation:
            self._benches = {name: executor.share(contender.bench) for name, contender in contenders.items()}
            self._threads = allocation.cpus
            executor.run_trials(self, allocation, self.record.run.location / ".ray")
        if not self._is_over or any(each.status == RUNNING for each in self._own()):
            raise self.record.stopped()

    def begin(self) -> tuple[int, TrialFunction] | None:
        if (number := next(self._waiting, None)) is None:
            self._is_over = True
            return None
        self.record.check_max_minutes()
        trial = self.record.candidates[number]
        proposal = self.proposals[trial.slot[1]]
        config = proposal.contender.config_with(trial.keys)
        # A winner is trained a second time, so a trial may take half of what is left.
        seconds = None if proposal.required else (self.record.left - self.reserve) / 2
        bars = [] if proposal.required else self._bars(trial)
        return number, partial(run_trial, self._benches[trial.start], config, bars, seconds, self._threads)

    def judge(self, number: int, stage: int, score: float) -> None:
        """A trial is given its bars as it begins, and so reports nothing."""

    def end(self, number: int, outcome: Mapping[str, Any] | None) -> None:
        trial = self.record.candidates[number] = replace(
            self.record.candidates[number], **outcome or {"status": FAILED}
        )
        self.record.save()
        console.say(trial.line())

    def _own(self) -> list[Candidate]:
        return [each for each in self.record.candidates if each.slot[0] == self.stage]

    def _numbers(self) -> Iterator[int]:
        """The trials to run, by their places in the record: those that a kill cut short, and then new ones."""
        candidates, earlier = self.record.candidates, self._own()
        yield from [candidates.index(each) for each in earlier if each.status == RUNNING]
        for place in range(max((each.slot[1] + 1 for each in earlier), default=0), len(self.proposals)):
            if trial := self._trial(place):
                candidates.append(trial)
                self.record.save()
                yield len(candidates) - 1

    def _trial(self, place: int) -> Candidate | None:
        """The proposal as a trial, unless it is hopeless, has been tried, or would end too late."""
        proposal = self.proposals[place]
        contender, move = proposal.contender, proposal.move
        alike = self._alike(contender.name, move.kind, contender.samples)
        best = best_of(alike)
        if not proposal.required:
            leader, own = best_of(self.record.candidates), best_of(self.record.of_start(contender.name))
            if leader and own and (leader.score or 0) - (own.score or 0) > OUT_OF_REACH:
                return None
            if self.record.left - self.reserve < 2 * (best.seconds if best else 0):
                return None
        keys = over(best.keys if best else contender.first_keys(move.kind), move.changes)
        try:
            config = contender.config_with(keys)
        except UserError:  # such as a τ for ReCo, or a loss that lacks an option which the user holds
            return None
        if lasting_settings(config) in (lasting_settings(contender.config_with(each.keys)) for each in alike):
            return None
        words = in_words(config, contender.config_with(contender.first_keys("heads")), move.kind)
        return Candidate(contender.name, move.kind, keys, (self.stage, place), words, contender.samples)

    def _alike(self, start: str, kind: str, samples: int) -> list[Candidate]:
        return [each for each in self.record.of_start(start) if (each.kind, each.samples) == (kind, samples)]

    def _bars(self, trial: Candidate) -> list[float]:
        """The median rule: at each validation, the median of the best scores that like trials had by then."""
        metric = self.proposals[trial.slot[1]].contender.config.val.metric
        others = [each for each in self._alike(trial.start, trial.kind, trial.samples) if each.status == COMPLETE]
        curves = [accumulate((line[metric] for line in each.lines if line["step"]), max) for each in others]
        return list(map(median, zip(*curves, strict=False))) if len(curves) >= FEWEST_TO_COMPARE else []


def best_of(candidates: Sequence[Candidate]) -> Candidate | None:
    """The complete one with the highest score. Of equals, the earliest.

    Once a start has a trial with more samples, its earlier ones do not count: they could lead only by luck.
    """
    complete = [each for each in candidates if each.status == COMPLETE]
    most = {each.start: each.samples for each in sorted(complete, key=lambda each: each.samples)}
    current = [each for each in complete if each.samples in (0, most[each.start])]
    return max(current, key=lambda each: each.score or 0, default=None)


class _GivenUp(Exception):
    pass


def run_trial(
    bench: Callable[[], Bench],
    config: Config,
    bars: Sequence[float],
    seconds: float | None,
    threads: float | None,
    report: ReportScore,
) -> dict[str, Any]:
    """Train one trial, and return the fields of its Candidate. It stops half way if it is below its bar."""
    if threads:
        torch.set_num_threads(max(int(threads), 1))
    own, lines, status, began = bench(), [], COMPLETE, time.monotonic()

    def on_line(line: Line, steps: int) -> None:
        lines.append(line)
        scores = [each[config.val.metric] for each in lines if each["step"]]
        if 0 < line["step"] < steps:
            is_weak = 2 * line["step"] >= steps and len(scores) <= len(bars) and max(scores) < bars[len(scores) - 1]
            if is_weak or (seconds is not None and (time.monotonic() - began) * steps / line["step"] > seconds):
                raise _GivenUp

    try:
        own.train(config, on_line)
    except _GivenUp:
        status = STOPPED
    except (Diverged, UserError):
        status = FAILED
    # Step 0 of model.init is the untrained start, which is a candidate of its own.
    scores = [line[config.val.metric] for line in lines if line["step"] or not config.model.init]
    score = None if status == FAILED else max(scores if config.keep == "best" else scores[-1:])
    return {"status": status, "lines": lines, "score": score, "seconds": time.monotonic() - began}
