"""An evaluation's table of scores and the notes below it, for the terminal and for the report."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from infra import console
from infra.wording import plural
from trainer.evaluation.folder import RESULTS
from trainer.evaluation.reports.metric_names import metric_name
from trainer.evaluation.reports.verdict import by_sign, gap_cells, in_points
from trainer.evaluation.task import Task

MOST_LINES = 60
TOO_FEW = "too few"
AGAINST = ["other", "gap", "95% interval"]


class SubgroupTable(NamedTuple):
    caption: str
    header: list[str]
    rows: list[list[Any]]


@dataclass
class Summary:
    """Each metric beside its interval, its chance level and its count of positives.

    Attributes:
        title: The task and the data.
        scope: How many samples were scored, and by which of their images.
        main: The metrics that stand for the whole task.
        header: The table's columns.
        rows: All of its rows.
        short_rows: Those that fit a screen.
        gaps: With --against, sentences on how the two models compare.
        notes: Sentences to go below it.
        subgroups: With --by, their table.
    """

    title: str
    scope: str
    main: list[str]
    header: list[str]
    rows: list[list[Any]]
    short_rows: list[list[Any]]
    gaps: list[str]
    notes: list[str]
    subgroups: SubgroupTable | None

    @classmethod
    def of(cls, task: Task, results: dict[str, Any]) -> Self:
        protocol, split = results["protocol"], task.split
        chance, positives, left_out = task.chance(), task.positives(), task.left_out()
        header = ["metric", "%", "95% interval"]
        if chance:
            header += ["chance", "positives"]
        rows: list[list[Any]] = [
            [
                name,
                value,
                format_interval(results["intervals"][name]),
                chance.get(name, ""),
                format_count(positives.get(name)),
            ]
            for name, value in results["metrics"].items()
        ]
        short = rows = [row[: len(header)] for row in rows]
        if against := results.get("against"):
            header += AGAINST
            short = rows = [[*row, *against_cells(against, row[0])] for row in rows]
        if len(short) > MOST_LINES:
            short = [row for row in short if row[0] not in left_out]
        if len(short) > MOST_LINES:
            short = [row for row in short if row[0].count("/") < 2]

        scope = f"{protocol['samples']:,} samples in {protocol['groups']:,} groups"
        notes = [*leak_notes(results), *task.notes(results)]
        if several := int((split.image_counts()[task.places] > 1).sum()):
            scope += ", each by the mean of its images" if split.views == "all" else ", each by its first image"
            if split.views == "first":
                notes.append(f"{several:,} samples have more images, which --views all scores too.")
        title = f"{protocol['task']} on {split.dataset.name} ({split.name})"
        subgroups = _subgroup_table(**results["subgroups"]) if "subgroups" in results else None
        main, gaps = main_metrics(task, results), _gap_notes(task, results)
        return cls(title, scope, main, header, rows, short, gaps, notes, subgroups)

    def print(self) -> None:
        console.say(f"{self.title}: {self.scope}")
        console.table(self.header, self.short_rows)
        if len(self.short_rows) < len(self.rows):
            console.say(f"Every class's score is in {RESULTS}.")
        for note in [*self.gaps, *self.notes]:
            console.say(note)
        if self.subgroups:
            console.say(f"\n{self.subgroups.caption}")
            console.table(self.subgroups.header, self.subgroups.rows)


def main_metrics(task: Task, results: dict[str, Any]) -> list[str]:
    """The few metrics that stand for the whole task."""
    return task.main_metrics() or list(results["metrics"])


def against_cells(against: dict[str, Any], metric: str) -> list[Any]:
    """A metric's cells under AGAINST. `against` is that key of results.json."""
    if metric not in against["gaps"]:
        return [""] * len(AGAINST)
    return [against["metrics"][metric], *gap_cells(against["gaps"][metric])]


def gap_note(metric: str, gap: dict[str, float]) -> str:
    standing = by_sign(gap, "higher than", "not measurably apart from", "lower than")
    return f"In {metric}, the model is {standing} the other: {in_points(gap)}."


def _gap_notes(task: Task, results: dict[str, Any]) -> list[str]:
    if not (against := results.get("against")):
        return []
    gaps = against["gaps"]
    notes = [gap_note(metric_name(name), gaps[name]) for name in main_metrics(task, results) if name in gaps]
    return [
        *notes,
        f"The other model is {short_name(against['model'])}, on the same samples. A gap's interval is paired.",
    ]


def short_name(model: str) -> str:
    """A hub name, or the last two parts of a path."""
    return "/".join(model.split("/")[-2:])


def leak_notes(results: dict[str, Any]) -> list[str]:
    """What was done about the samples that the model has trained on."""
    sets = " and ".join(name for name, count in (results["trained_on"] or {}).items() if count)
    notes, who = [], "one of the models" if "against" in results else "the model"
    if results.get("as_published"):
        notes.append("These scores are as published: of the whole split, by the benchmark's own hit rule.")
    if results["leaked"]:
        notes.append(
            f"The scores leave out {plural(results['leaked'], 'more sample')} whose picture or patient {who} has "
            f"met in the train split of {sets}. --as_published leaves nothing out."
        )
    elif sets:
        notes.append(
            f"{who.capitalize()} has met some of what is scored here in the train split of {sets}, which raises the "
            "scores."
        )
    return notes


def _subgroup_table(column: str, reference: str, rows: list[dict[str, Any]]) -> SubgroupTable:
    def figure(row: dict[str, Any], kind: str) -> list[Any]:
        return ["", ""] if row[kind] is None else [row[kind], format_interval(row[f"{kind}_interval"])]

    cells = [
        [
            row["metric"],
            row["value"],
            row["samples"],
            format_count(row.get("positives")),
            *figure(row, "score"),
            *figure(row, "gap"),
        ]
        for row in rows
    ]
    caption = f"By {column}. A gap is against {reference}, and is within noise if its interval holds zero."
    if any(TOO_FEW in row for row in cells):
        caption += f' Where it says "{TOO_FEW}", nothing can be concluded.'
    header = ["metric", column, "samples", "positives", "%", "95% interval", "gap", "95% interval"]
    return SubgroupTable(caption, header, cells)


def format_interval(ends: list[float] | None) -> str:
    return f"{ends[0]:z.1f} to {ends[1]:z.1f}" if ends else TOO_FEW


def format_count(positives: float | list[int] | None) -> str:
    """A count of positives, or the least and the most, as in "11 to 35"."""
    if isinstance(positives, list):
        return " to ".join(f"{count:,}" for count in dict.fromkeys(positives))
    return "" if positives is None else f"{round(positives, 1):,}".removesuffix(".0")
