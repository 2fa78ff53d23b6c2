"""A verdict in plain words, for the terminal and for the run's report. It needs only what verdict.json holds."""

from collections.abc import Mapping
from typing import Any

from infra.wording import plural
from trainer.evaluation.reports.metric_names import metric_name

Record = Mapping[str, Any]

SAMPLES = {"test": "test sample", "val": "held-out val sample"}
BLIND = "a guess that ignores the pictures"
NO_VERDICT = "There is no verdict, since no test split can be scored, and no part of val was held out that can."


def verdict_lines(verdict: Record) -> list[str]:
    """Whether training helped, and then what became of each watched data set."""
    return [*outcome_lines(verdict), *map(watch_line, verdict["watch"])]


def outcome_lines(verdict: Record) -> list[str]:
    """The answer with its figures, and a sentence on chance if the answer rests on it."""
    if not verdict["parts"]:
        return [NO_VERDICT]
    start, gain, lead = verdict["start"], verdict["gain"], verdict["lead"]
    score, chance = verdict["trained"]["score"], verdict["chance"]["score"]
    samples = plural(verdict["samples"], SAMPLES.get(verdict["split"], "held-out sample"))
    figure = f"On {samples}, its {_described(verdict)} is {score:.1f}"
    if start is None:
        answer = "beats chance" if lead["low"] > 0 else "does not measurably beat chance"
        return [
            f"The model {answer}.",
            f"No start could be scored untrained, so it is compared with {BLIND}.",
            f"{figure}, against {chance:.1f} for that guess: {in_points(lead)}.",
        ]
    answer = by_sign(gain, "helped", "did not measurably help", "made the model worse")
    lines = [
        f"Training {answer}.",
        f"{figure}, against {start['score']:.1f} for {start['name']} untrained: {in_points(gain)}.",
    ]
    if gain["value"] > lead["value"] and gain["low"] == lead["low"]:
        lines.append(
            f"Part of that gain only catches up with {BLIND}, which scores {chance:.1f}. The rest is within noise, so "
            "the interval is widened to hold zero."
        )
    return lines


def watch_line(watched: Record) -> str:
    name, score, start = watched["data"], watched["trained"]["score"], watched["start"]
    metric = f"{_described(watched)} on {plural(watched['samples'], watched['split'] + ' sample')}"
    if start is None:
        return f"On {name}, the {metric} is {score:.1f}, and chance is {watched['chance']['score']:.1f}."
    answer = by_sign(watched["gain"], "gained", "did not measurably change", "lost")
    change = f"went from {start['score']:.1f} to {score:.1f}: {in_points(watched['gain'])}"
    return f"On {name}, which is watched, the model {answer}. Its {metric} {change}."


def _described(verdict: Record) -> str:
    """The metric's name, and for a mean what it is made of."""
    parts = dict.fromkeys(metric_name(part["metric"]) for part in verdict["parts"])
    return f"score (from {' and '.join(parts)})" if verdict["metric"] == "score" else metric_name(verdict["metric"])


def _signed(points: float) -> str:
    """Such as +1.5. What would round to zero gets another digit, since a verdict may turn on its sign."""
    return f"{points:+.2f}" if 0 < abs(points) < 0.05 else f"{points + 0.0:+.1f}"


def gap_cells(gap: Record) -> list[str]:
    """A gap and its interval, for a table."""
    return [_signed(gap["value"]), f"{_signed(gap['low'])} to {_signed(gap['high'])}"]


def in_points(gap: Record) -> str:
    """Such as "+1.5 points (95% interval +0.2 to +2.8)"."""
    return "{} points (95% interval {})".format(*gap_cells(gap))


def by_sign(gap: Record, above: str, around: str, below: str) -> str:
    """The words for a gap whose interval lies above zero, around it or below it."""
    if gap["low"] > 0:
        return above
    return below if gap["high"] < 0 else around
