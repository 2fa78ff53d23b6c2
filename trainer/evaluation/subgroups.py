"""`--by COLUMN`: the scores of each subgroup of the samples, and its gap to the largest subgroup."""

import math
from collections import Counter
from typing import Any

import numpy as np

from infra.errors import UserError
from trainer.evaluation import intervals
from trainer.evaluation.scores import Scores, defined_mean
from trainer.evaluation.task import Task
from trainer.evaluation.tasks.classification import Classification
from trainer.evaluation.tasks.retrieval import Retrieval

MOST_SUBGROUPS = 12
MOST_CLASSES = 6  # that are listed one by one
FEWEST_GROUPS = 5  # for an interval
MISSING = "(none)"


class Subgroups:
    """A task's samples, divided by a kept column. A column of many numbers is cut at its quartiles.

    Raises:
        UserError: The task does not score samples, or the column does not divide them into a few subgroups.
    """

    def __init__(self, task: Task, column: str) -> None:
        if not isinstance(task, Classification | Retrieval):
            raise UserError("--by is for retrieval, zero-shot, probe and finetune. Drop it.")
        self.task, self.column = task, column
        kept = task.split.dataset.extra(column)
        values = [(kept[row] or "").strip() or MISSING for row in task.split.rows[task.places]]
        if len(set(values)) > MOST_SUBGROUPS:
            values = _quartiles(values, column)
        sizes = Counter(values)
        if len(sizes) < 2:
            raise UserError(f"Every scored sample has the {column} {values[0]!r}. Give another column as --by.")
        order = sorted(sizes, key=lambda value: (value == MISSING, -sizes[value], value))
        self.members = {value: np.array(values, dtype=object) == value for value in order}
        self.reference = order[0]

    def score(self, scores: Scores) -> dict[str, Any]:
        """The key `subgroups` of results.json. Both sides of a gap are resampled together, by group."""
        terms, owners = self._terms(), np.array(scores.groups, dtype=object)
        groups = {value: intervals.effective_groups(owners[members]) for value, members in self.members.items()}
        sizes = {value: self._sample_sizes(owners, members) for value, members in self.members.items()}

        def measure(weights: np.ndarray) -> dict[tuple[str, str, str], float]:
            measured = {value: scores.measure(weights * members) for value, members in self.members.items()}
            base, figures = measured[self.reference], {}
            for value, own in measured.items():
                for name, parts in terms.items():
                    figures[value, name, "score"] = own[name]
                    if value != self.reference:  # of a mean AUC: over the classes that both subgroups can score
                        shared = [part for part in parts if not math.isnan(own[part] - base[part])]
                        ours, theirs = (defined_mean([side[part] for part in shared]) for side in (own, base))
                        figures[value, name, "ours"], figures[value, name, "theirs"] = ours, theirs
                        figures[value, name, "gap"] = ours - theirs
            return figures

        found = intervals.bootstrap(measure, scores.groups)

        def estimate(key: tuple[str, str, str], value: str, parts: list[str]) -> intervals.ScoreInterval | None:
            """None if the figure rests on too few of the groups of the subgroup `value`."""
            own = [sizes[value][part] for part in parts if part in sizes[value]]
            if key not in found or intervals.support(groups[value], own) < FEWEST_GROUPS - 1e-9:
                return None
            return intervals.of_share(*found[key], groups[value], own)

        rows = []
        for name, parts in terms.items():
            for value, members in self.members.items():
                row: dict[str, Any] = {"metric": name, "value": value, "samples": int(members.sum())}
                if isinstance(self.task, Classification):
                    row["positives"] = self.task.positives(members).get(name)
                shared = [part for part in parts if part in sizes[value] and part in sizes[self.reference]]
                own = estimate((value, name, "score"), value, parts)
                ours = estimate((value, name, "ours"), value, shared)
                theirs = estimate((value, name, "theirs"), self.reference, shared)
                score, _ = found.get((value, name, "score"), (None, 0))
                gap, variance = found.get((value, name, "gap"), (None, 0))
                row |= {"score": score, "score_interval": [own.low, own.high] if own else None, "gap": gap}
                row["gap_interval"] = intervals.of_gap(ours, theirs, variance) if ours and theirs else None
                rows.append(row)
        return {"column": self.column, "reference": self.reference, "rows": rows}

    def _sample_sizes(self, owners: np.ndarray, members: np.ndarray) -> dict[str, float]:
        """By the metric of a class or an attribute, the effective number of a subgroup's groups that it rests on."""
        task = self.task
        if not isinstance(task, Classification):
            return {}
        sizes = task.labels.sample_sizes(task.targets[members], owners[members].tolist())
        return {f"{name}/{part}": size for name in task.means for part, size in sizes.items()}

    def _terms(self) -> dict[str, list[str]]:
        """The metrics to report, each with those that it is the mean of."""
        task = self.task
        if not isinstance(task, Classification) or task.labels.exclusive:
            return {name: [name] for name in task.names}
        terms = {}
        for name in task.means:
            terms[name] = parts = [f"{name}/{part}" for part in task.scored_attributes or task.counted]
            terms |= {part: [part] for part in parts if 1 < len(parts) <= MOST_CLASSES}
        return terms


def _quartiles(values: list[str], column: str) -> list[str]:
    """Each number as the range of its quarter, such as "18 to 41"."""
    try:
        numbers = np.array([math.nan if value == MISSING else float(value) for value in values])
    except ValueError:
        raise UserError(
            f"{column} has {len(set(values)):,} values, not all of them numbers, and --by takes at most "
            f"{MOST_SUBGROUPS}. Keep a coarser column."
        ) from None
    known = np.isfinite(numbers)
    quarters = np.where(known, np.searchsorted(np.quantile(numbers[known], [0.25, 0.5, 0.75]), numbers), -1)
    names = {
        at: f"{numbers[quarters == at].min():g} to {numbers[quarters == at].max():g}" for at in set(quarters[known])
    }
    return [names.get(quarter, MISSING) for quarter in quarters]
