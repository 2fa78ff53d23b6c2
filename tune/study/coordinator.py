"""Decides, in the driver's process, which trial runs next, which stops early, and whose weights are kept."""

from __future__ import annotations

import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from infra import cluster, console
from trainer.config import MACHINE_KEYS, Config
from trainer.runs.folder import remove_saved
from trainer.training import resources
from tune.study.folder import COMPLETE, FAILED, RUNNING, STOPPED, StudyFolder, Trial
from tune.study.plan import StudyPlan
from tune.study.search import Search
from tune.study.trial import TrialSpec


@dataclass(frozen=True)
class Share:
    """The resources of each trial, and how many trials run at once."""

    each: dict[str, float]  # the CPUs and GPUs of each worker
    workers: int
    at_once: int

    @classmethod
    def of(cls, config: Config, trials: int) -> Share:
        """Run as many of `trials` at once as fit, then share out the CPUs. Raises UserError if not even one fits."""
        least = resources.reserve(replace(config.resources(), cpus_per_worker=config.cpus_per_worker or 1))
        at_once = min(cluster.room_for(least) // config.workers, trials)
        larger = range(0 if config.cpus_per_worker else resources.MAX_CPUS_PER_WORKER, 1, -1)
        sizes = (least | {"CPU": cpus} for cpus in larger)
        each = next((size for size in sizes if cluster.room_for(size) >= at_once * config.workers), least)
        return cls(each, config.workers, at_once)

    def keys(self) -> dict[str, Any]:
        """The training keys that give a trial these resources."""
        return {"local": self.workers == 1, "cpus_per_worker": self.each["CPU"], "gpus_per_worker": self.each["GPU"]}


class Coordinator:
    """Answers Ray Tune's events: `begin` a trial, `judge` its score so far, and `end` it.

    Args:
        plan: The trials to run.
        folder: Where their state is saved after each event.
        share: The resources of each.
        report: Takes the number of trials that have ended.
        keep_losers: Keep the weights of every complete trial, and not only of each arm's best.
    """

    def __init__(
        self, plan: StudyPlan, folder: StudyFolder, share: Share, report: console.Report, *, keep_losers: bool
    ) -> None:
        self.plan, self.folder, self.share, self.report, self.keep_losers = plan, folder, share, report, keep_losers
        self.until = len(plan.slots)  # no trial of this number or a later one begins
        self.search = Search(plan, folder.trials)
        self.deadline = plan.config.max_minutes and time.time() + 60 * plan.config.max_minutes
        self._waiting = [trial for trial in folder.trials if trial.status == RUNNING]
        self._tidied: set[int] = set()

    def begin(self) -> tuple[int, TrialSpec] | None:
        """The next trial's number and spec, or None if none is left or time is up.

        A new trial's params are saved first, so that it gets the same ones after a kill.
        """
        trials = self.folder.trials
        if self.deadline and time.time() > self.deadline:
            return None
        if self._waiting:
            trial = self._waiting.pop(0)
        elif len(trials) < self.until:
            trial = self.search.propose(len(trials))
            trial.params = self.plan.completed(self.plan.arm(trial.arm), trial.params, trials)
            trials.append(trial)
            self.folder.save()
        else:
            return None
        machine = {key: getattr(self.plan.config, key) for key in MACHINE_KEYS} | self.share.keys()
        place = {"out": str(self.folder.run(trial).location)}
        config = self.plan.arm(trial.arm).config.changed(trial.params | machine | place)
        began_with = self.folder.opener.fingerprints()
        return trial.number, TrialSpec(config, self.plan.stop_early, self.deadline, began_with, self.plan.resamples)

    def judge(self, number: int, stage: int, score: float) -> None:
        """Ask a trial to stop, through its stop file, if its score at this stage is poor."""
        trial = self.folder.trials[number]
        if self.search.is_poor(trial, stage, score):
            self.folder.run(trial).stop_file.write_text("")

    def end(self, number: int, outcome: Mapping[str, Any]) -> None:
        """Record the `outcome` that `run_trial` returned."""
        if outcome["status"] == RUNNING:  # saved at the deadline
            return
        trial = self.folder.trials[number] = replace(self.folder.trials[number], **outcome)
        self.folder.save()
        self.search.end(trial)
        self._tidy()
        console.say(f"Trial {number} ({trial}): {_told(trial, self.plan.config.val.metric)}")
        self.report(sum(trial.status != RUNNING for trial in self.folder.trials))

    def _tidy(self) -> None:
        """Delete the weights of the trials that have lost. Their settings and logs stay."""
        leaders = self.folder.leaders()
        for trial in self.folder.trials:
            kept = trial.status == RUNNING or trial in leaders or (self.keep_losers and trial.status == COMPLETE)
            kept |= self.plan.resamples and trial.status == FAILED  # another try may only have to score it
            if not kept and trial.number not in self._tidied:
                run = self.folder.run(trial)
                remove_saved(run.checkpoints, run.model, run.best)
                run.stop_file.remove()
                self._tidied.add(trial.number)


def _told(trial: Trial, metric: str) -> str:
    if trial.score is None:
        return f"{trial.status}. {trial.note}"
    early = f", stopped at step {trial.steps:,}" if trial.status == STOPPED else ""
    return f"{metric} {trial.score:.1f}{early}. {trial.note}".rstrip(". ")
