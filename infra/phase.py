"""One piece of work in progress: how far it is, and how long the rest may take."""

import time
from collections import deque
from datetime import timedelta

WARM_UP_SECONDS = 2.0  # after the first report. Parallel workers deliver their first results in one burst.
MEASURED_SECONDS, MEASURED_REPORTS = 10.0, 3  # the least that an estimate rests on
WINDOW_SECONDS = 300.0  # the pace is that of about this long, so it follows a change


class Phase:
    """Counts the reports of one `console.progress` block. `str(phase)` is its line in a log.

    The time up to the first report holds imports, compilation and cold caches, so the pace leaves it out.
    """

    def __init__(self, title: str, total: int | None, start: int) -> None:
        self.title, self.total, self.done = title, total, start
        self.note = self.relayed = ""
        self.began = self.shown_at = time.monotonic()
        self._first_report: float | None = None
        self._marks: deque[tuple[float, int]] = deque()  # (time, done), at least a second apart
        self._pace: float | None = None  # seconds for each unit

    def __str__(self) -> str:
        return f"{self.title}{',' if self.total is None else ''} {self.state()}"

    def report(self, done: int, note: str = "") -> None:
        """Record that `done` units are complete, those of `start` included."""
        advanced, self.done, self.note = done > self.done, done, note
        if advanced:
            self._measure(time.monotonic())

    def seconds(self) -> float:
        return time.monotonic() - self.began

    def seconds_left(self) -> float | None:
        """None until the pace has been measured."""
        return None if self._pace is None or self.total is None else self._pace * max(self.total - self.done, 0)

    def state(self) -> str:
        """All of the line but the title."""
        left = self.seconds_left()
        count = "" if self.total is None else f"{self.done:,}/{self.total:,}, "
        timing = f"{clock_time(self.seconds())} so far" if left is None else f"{clock_time(left)} left"
        return f"{count}{timing}  {self.note}".rstrip() + (f" | {self.relayed}" if self.relayed else "")

    def _measure(self, now: float) -> None:
        marks = self._marks
        if self._first_report is None:
            self._first_report = now
        if now - self._first_report < WARM_UP_SECONDS:
            marks.clear()
        if not marks or now - marks[-1][0] >= 1:
            marks.append((now, self.done))
        while len(marks) > MEASURED_REPORTS + 1 and now - marks[0][0] > WINDOW_SECONDS:
            marks.popleft()
        since, done_then = marks[0]
        if len(marks) > MEASURED_REPORTS and now - since >= MEASURED_SECONDS and self.done > done_then:
            self._pace = (now - since) / (self.done - done_then)


def clock_time(seconds: float) -> str:
    """Seconds as H:MM:SS."""
    return str(timedelta(seconds=round(seconds)))
