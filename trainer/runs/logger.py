"""What is logged, and when. A line holds the step's own measures, the pace, and any validation scores."""

import time
from collections.abc import Callable

from infra.errors import Stopped
from trainer.runs.log import Line, LogWriter
from trainer.runs.writer import BackgroundWriter
from trainer.training.loop import Callback, TrainState
from trainer.training.step import Trainer

SECONDS_BETWEEN_UPLOADS = 5
LINES_A_SECOND = 200  # an upload sends the whole log, so a long one is sent less often


class Logger(Callback):
    """Adds a line to metrics.jsonl every `log_every` steps, at each validation, and at the last step.

    `on_line` is given each line once it is written, and can end the run by raising.
    """

    def __init__(self, trainer: Trainer, writer: BackgroundWriter, start: int, on_line: Callable[[Line], None]) -> None:
        self.trainer, self.writer, self.on_line = trainer, writer, on_line
        self.log = LogWriter(writer.run.log_file, start)
        self._uploaded_at = time.monotonic()

    def on_train_start(self, state: TrainState) -> None:
        if state.scores and not state.step:
            self._write({"step": 0} | state.scores)
        self._mark = _clocks(state)

    def on_step_end(self, state: TrainState) -> None:
        if state.scores or state.is_last or state.is_due(self.trainer.config.log_every):
            self.trainer.check()
            self._write({"step": state.step} | self.trainer.measure() | self._pace(state) | state.scores)
            self._mark = _clocks(state)

    def on_train_end(self, state: TrainState) -> None:
        self.writer.write(self.log.upload)

    def _pace(self, state: TrainState) -> dict[str, float]:
        """Since the previous line, and without the time that validation took."""
        steps, seconds, waited = (now - then for now, then in zip(_clocks(state), self._mark, strict=True))
        return {"samples_per_second": steps * self.trainer.config.batch_size / seconds, "data_wait": waited / seconds}

    def _write(self, line: Line) -> None:
        remote = self.log.file.is_remote
        if not remote:
            self.writer.check_lease()
        self.log.append(line)
        pause = max(SECONDS_BETWEEN_UPLOADS, len(self.log) / LINES_A_SECOND)
        if remote and time.monotonic() - self._uploaded_at > pause and self.writer.is_idle():
            self.writer.submit(self.log.upload)
            self._uploaded_at = time.monotonic()
        try:
            self.on_line(line)
        except Stopped:  # a sweep has given this run up, and reads its log
            self.writer.write(self.log.upload)
            raise


def _clocks(state: TrainState) -> tuple[int, float, float]:
    return state.step, time.monotonic() - state.seconds_validating, state.seconds_waiting
