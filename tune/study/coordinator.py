"""Decides, in the driver's process, which trial runs next, which stops early, and whose weights are kept."""

import time
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from infra import console
from infra.cluster.executor import Allocation, TrialFunction
from trainer.config import MACHINE_KEYS
from trainer.runs.folder import remove_saved
from tune.study.folder import StudyFolder
from tune.study.plan import StudyPlan
from tune.study.search import Search
from tune.study.trial import COMPLETE, FAILED, RUNNING, STOPPED, Trial
from tune.study.trial_run import TrialSpec, run_trial

DIED = {"status": FAILED, "note": "Its process died, perhaps for lack of memory."}


class Coordinator:
    """The `Trials` of a study: the executor asks it to `begin` a trial, to `judge` its score so far, and to `end` it.

    Args:
        plan: The trials to run.
        folder: Where their state is saved after each event.
        allocation: The resources of each.
        report: Takes the number of trials that have ended.
        keep_all_models: Keep the weights of every complete trial, and not only of each arm's best.
    """

    def __init__(
        self,
        plan: StudyPlan,
        folder: StudyFolder,
        allocation: Allocation,
        report: console.Report,
        *,
        keep_all_models: bool,
    ) -> None:
        self.plan, self.folder, self.allocation = plan, folder, allocation
        self.report, self.keep_all_models = report, keep_all_models
        self.until = len(plan.slots)  # no trial of this number or a later one begins
        self.search = Search(plan, folder.trials)
        self.deadline = plan.config.max_minutes and time.time() + 60 * plan.config.max_minutes
        self._waiting = [trial for trial in folder.trials if trial.status == RUNNING]
        self._deleted: set[int] = set()
        self._is_interrupted = False

    def begin(self) -> tuple[int, TrialFunction] | None:
        """The next trial's number and function, or None if none is left or the study is stopping.

        A new trial's params are saved first, so that it gets the same ones after a kill.
        """
        trials = self.folder.trials
        if self._is_interrupted or (self.deadline and time.time() > self.deadline):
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
        config = self.plan.arm(trial.arm).config.changed(trial.params | self._machine_keys(trial))
        spec = TrialSpec(
            config, self.plan.stop_early, self.deadline, self.folder.pinned.unopened(), self.plan.resamples
        )
        return trial.number, partial(run_trial, spec)

    def judge(self, number: int, stage: int, score: float) -> None:
        """Ask a trial to stop, through its stop file, if its score at this stage is poor."""
        trial = self.folder.trials[number]
        if self.search.is_poor(trial, stage, score):
            self.folder.run(trial).stop_file.write_text("")

    def end(self, number: int, outcome: Mapping[str, Any] | None) -> None:
        """Record the `outcome` that `run_trial` returned. None means that its process died."""
        outcome = outcome or DIED
        if outcome["status"] == RUNNING:  # it saved and stopped, at the deadline or at a signal
            self._is_interrupted = True
            return
        trial = self.folder.trials[number] = replace(self.folder.trials[number], **outcome)
        self.folder.save()
        self.search.end(trial)
        self._delete_unneeded_weights()
        console.say(f"Trial {number} ({trial}): {_describe(trial, self.plan.config.val.metric)}")
        self.report(sum(trial.status != RUNNING for trial in self.folder.trials))

    def _machine_keys(self, trial: Trial) -> dict[str, Any]:
        """Where the trial runs. With one worker, that is the process which the executor has given it."""
        return {key: getattr(self.plan.config, key) for key in MACHINE_KEYS} | {
            "out": str(self.folder.run(trial).location),
            "local": self.allocation.workers == 1,
            "cpus_per_worker": self.allocation.cpus,
            "gpus_per_worker": self.allocation.gpus,
        }

    def _delete_unneeded_weights(self) -> None:
        """Delete the weights of the trials that another has beaten. Their settings and logs stay."""
        best_trials = self.folder.best_trials()
        for trial in self.folder.trials:
            kept = trial.status == RUNNING or trial in best_trials
            kept |= self.keep_all_models and trial.status == COMPLETE
            kept |= self.plan.resamples and trial.status == FAILED  # another try may only have to score it
            if not kept and trial.number not in self._deleted:
                run = self.folder.run(trial)
                remove_saved(run.checkpoints, run.model, run.best)
                run.stop_file.remove()
                self._deleted.add(trial.number)


def _describe(trial: Trial, metric: str) -> str:
    if trial.score is None:
        return f"{trial.status}. {trial.note}"
    early = f", stopped at step {trial.steps:,}" if trial.status == STOPPED else ""
    return f"{metric} {trial.score:.1f}{early}. {trial.note}".rstrip(". ")
