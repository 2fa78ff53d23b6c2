"""What the first worker does between steps: log, validate, save and stop. Large writes go on beside training."""

import math
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from infra.errors import Stopped
from trainer.data.features import FeatureCache
from trainer.launch.job import Job
from trainer.model.folder import save_model, snapshot
from trainer.runs import summary
from trainer.runs.checkpoints import Checkpoints, Snapshot
from trainer.runs.log import Line, LogWriter
from trainer.training.step import Trainer

SECONDS_BETWEEN_CHECKPOINTS = 300
SECONDS_BETWEEN_UPLOADS = 5


@dataclass
class Best:
    step: int = 0
    score: float = -math.inf
    unsaved: dict[str, Tensor] | None = None  # its weights, until the next checkpoint takes them along


class Keeper:
    def __init__(
        self,
        job: Job,
        trainer: Trainer,
        start: int,
        lease: str,
        should_stop: Callable[[], bool],
        on_line: Callable[[Line], None],
    ) -> None:
        self.job, self.config, self.run, self.trainer = job, job.config, job.run, trainer
        self.lease, self.should_stop, self.on_line = lease, should_stop, on_line
        self.log = LogWriter(self.run.log_file, start)
        self.features = FeatureCache(trainer.model, keep=self.config.model.freeze == "both")
        self.scores: dict[str, float] = {}
        self.best = Best()
        for line in self.log.earlier(self.config.val.metric):
            if line["step"] and line.get(self.config.val.metric, -math.inf) > self.best.score:
                self.best = Best(line["step"], line[self.config.val.metric])

        self._writer = ThreadPoolExecutor(1, "unireco-writer")
        self._writing: Future | None = None
        self._start = self._logged_step = start
        self._waited = 0.0
        self._logged_at = self._saved_at = self._uploaded_at = time.monotonic()
        if start == 0 and self.config.val.at_start and job.validator.names:
            self._write_line({"step": 0} | self._validate(0))

    def after(self, step: int, waited: float) -> None:
        """`waited` is how long the step waited for its batch. Raises Stopped once a requested stop is saved."""
        config, last = self.config, step == self.job.steps
        self._waited += waited
        validates = bool(self.job.validator.names) and (last or _due(step, config.val.every))
        stops = self.should_stop() and not last
        if config.checkpoint_every:
            saves = stops or _due(step, config.checkpoint_every)
        else:
            saves = stops or time.monotonic() - self._saved_at > SECONDS_BETWEEN_CHECKPOINTS

        if validates or last or _due(step, config.log_every):
            self.trainer.check()
            line = {"step": step} | self.trainer.measure() | self._pace(step)
            self._write_line(line | (self._validate(step) if validates else {}))
            self._logged_at = time.monotonic()
        if saves and not last:
            self._checkpoint(step)
        if stops:
            self._wait()
            raise Stopped(f"Stopped and saved at step {step:,} of {self.job.steps:,}.")
        if self._writing and self._writing.done():
            self._wait()

    def finish(self) -> dict[str, Any]:
        """Write the final model, and then the results, which mark the run complete."""
        steps, model = self.job.steps, self.trainer.model
        if self.job.validator.names and self._start == steps:  # resumed from the very last step
            self._validate(steps)
        if self.job.keep_checkpoints and self._start < steps:
            self._checkpoint(steps)
        self._wait()
        self._save_best(self.best)
        save_model(model, self.run.model, card=summary.card(self.job, model, steps))
        if self.best.step in (0, steps):
            self.run.best.remove()
        self._upload_log()
        best = {"metric": self.config.val.metric, "step": self.best.step, "score": self.best.score}
        results = summary.results(steps, self.scores, best if self.best.step else None)
        self.run.results_file.write_json(results)
        if not self.job.keep_checkpoints:
            self.run.checkpoints.remove()
        return results

    def close(self) -> None:
        """Let a checkpoint that is being written become whole, however training ended."""
        self._writer.shutdown()

    def _pace(self, step: int) -> dict[str, float]:
        seconds, samples = time.monotonic() - self._logged_at, (step - self._logged_step) * self.config.batch_size
        pace = {"samples_per_second": samples / seconds, "data_wait": self._waited / seconds}
        self._logged_step, self._waited = step, 0.0
        return pace

    def _validate(self, step: int) -> dict[str, float]:
        model = self.trainer.model
        self.scores = self.job.validator.score(self.features)
        if step and (score := self.scores[self.config.val.metric]) > self.best.score:
            self.best = Best(step, score, snapshot(model.state_dict()) if step < self.job.steps else None)
        return self.scores

    def _write_line(self, line: Line) -> None:
        if not self.run.location.is_remote:
            self.run.check_lease(self.lease)
        self.log.append(line)
        stale = time.monotonic() - self._uploaded_at > SECONDS_BETWEEN_UPLOADS
        if self.run.location.is_remote and stale and not self._writing:
            self._writing, self._uploaded_at = self._writer.submit(self._upload_log), time.monotonic()
        try:
            self.on_line(line)
        except Stopped:  # a sweep has given this run up, and reads its log
            self._wait()
            self._upload_log()
            raise

    def _upload_log(self) -> None:
        self.run.check_lease(self.lease)
        self.log.upload()

    def _checkpoint(self, step: int) -> None:
        self.trainer.check()
        self._wait()  # at most one copy of the state waits in memory
        self._writing = self._writer.submit(self._save, Snapshot.of(self.trainer, step), self.best)
        self._saved_at = time.monotonic()

    def _save(self, state: Snapshot, best: Best) -> None:
        self._upload_log()
        self._save_best(best)
        Checkpoints(self.run.checkpoints).save(self.trainer.model, state, lambda: self.run.check_lease(self.lease))

    def _save_best(self, best: Best) -> None:
        self.run.check_lease(self.lease)
        if best.unsaved is not None:
            model = self.trainer.model
            save_model(model, self.run.best, best.unsaved, summary.card(self.job, model, best.step))
            best.unsaved = None

    def _wait(self) -> None:
        """Wait for the write in progress, and raise its failure if it had one."""
        writing, self._writing = self._writing, None
        if writing:
            writing.result()


def _due(step: int, every: int | None) -> bool:
    return bool(every and step % every == 0)
