"""One task on several data sets: a row for each, and their mean."""

import re
from collections.abc import Sequence
from statistics import fmean
from typing import Any, ClassVar

from infra import console, upgrade
from infra.errors import UserError
from infra.storage import Location
from infra.stored_folder import StoredFolder
from trainer.evaluation import intervals
from trainer.evaluation.command import Evaluation, default_folder
from trainer.evaluation.folder import RESULTS
from trainer.evaluation.identity import digest
from trainer.evaluation.intervals import Gap
from trainer.evaluation.reports import summary
from trainer.evaluation.reports.metric_names import metric_name

Results = dict[str, Any]
Column = dict[str, str]  # by data set, its metric in one mean


class SeveralFolder(StoredFolder):
    """The folder of the mean's results.json. With --out it also holds each data set's evaluation, in a subfolder."""

    WHAT, FIRST, LAST, SEALED = "an evaluation of several data sets", "datasets.json", RESULTS, False
    FIRST_KEYS: ClassVar = {"task": str, "model": str, "data": dict}


def run_several(evaluations: Sequence[Evaluation], out: Location | None) -> Results:
    """Run each evaluation, and print and store their mean. Returns what results.json holds."""
    named, first = _by_name(evaluations), evaluations[0]
    label = f"{len(named)}-sets-{first.task}-{digest([each.label for each in evaluations])[:8]}"
    folder = SeveralFolder(out or default_folder(label))
    settings = {"task": first.task, "model": first.identity["model"]}
    settings["data"] = {name: each.identity["data"] for name, each in named.items()}

    with folder.claim(settings):
        folder.begin(settings)
        scored = {}
        for name, evaluation in named.items():
            console.say(f"Scoring {name}.")
            scored[name] = evaluation.run(out / name if out else None, show=False)
        columns = _columns({name: summary.main_metrics(named[name].own.job, own) for name, own in scored.items()})
        results = {"format": upgrade.FORMAT, "model": first.own.handle.name, **_means(columns, scored)}
        results["datasets"] = scored
        folder.finish(results)

    _print(f"{first.task} on {len(named)} data sets ({first.own.job.split.name})", columns, results)
    where = "its subfolder" if out else "a folder beside that one"
    console.say(f"Wrote {folder.location / RESULTS}. Each data set's own results and report are in {where}.")
    return results


def _by_name(evaluations: Sequence[Evaluation]) -> dict[str, Evaluation]:
    """By their data sets' names. One that is taken gets a number."""
    named: dict[str, Evaluation] = {}
    for evaluation in evaluations:
        dataset = evaluation.own.job.split.dataset
        if any(each.identity["data"] == dataset.fingerprint for each in named.values()):
            raise UserError(f"The data set {dataset.location} is given twice. Give it once.")
        names = (dataset.name, *(f"{dataset.name}-{number}" for number in range(2, len(evaluations) + 1)))
        named[next(name for name in names if name not in named)] = evaluation
    return named


def _columns(metrics: dict[str, list[str]]) -> dict[str, Column]:
    """The means that the data sets' main metrics give, by name. Accuracy and AUC go into one, called score."""
    columns: dict[str, Column] = {}
    for data, own in metrics.items():
        for metric in own:
            columns.setdefault(re.sub(r"/(accuracy|auc)$", "/score", metric), {})[data] = metric
    return {
        mixed if len(set(column.values())) > 1 else next(iter(column.values())): column
        for mixed, column in columns.items()
        if len(column) == len(metrics)
    }


def _means(columns: dict[str, Column], scored: dict[str, Results]) -> Results:
    """The keys `metrics`, `intervals` and `against` of one evaluation, for the mean of them all."""
    means: Results = {"metrics": {}, "intervals": {}}
    if against := next(iter(scored.values())).get("against"):
        means["against"] = {"model": against["model"], "metrics": {}, "gaps": {}}
    for name, column in columns.items():
        terms = [(scored[data], metric) for data, metric in column.items()]
        mean, *ends = intervals.of_mean([[own["metrics"][key], *own["intervals"][key]] for own, key in terms])
        means["metrics"][name], means["intervals"][name] = mean, ends
        if against and all(key in own["against"]["gaps"] for own, key in terms):
            gap = intervals.of_mean([Gap(**own["against"]["gaps"][key]) for own, key in terms])
            means["against"]["metrics"][name] = fmean(own["against"]["metrics"][key] for own, key in terms)
            means["against"]["gaps"][name] = Gap(*gap)._asdict()
    return means


def _print(title: str, columns: dict[str, Column], results: Results) -> None:
    scored, against = results["datasets"], results.get("against")

    def row(data: str, own: Results, metric: str) -> list[object]:
        samples = f"{own['protocol']['samples']:,}" if "protocol" in own else ""
        cells = [data, samples, metric, own["metrics"][metric], summary.format_interval(own["intervals"][metric])]
        cells.append(own.get("chance_levels", {}).get(metric, ""))
        return cells + summary.against_cells(own["against"], metric) if against else cells

    rows = []
    for name, column in columns.items():
        rows += [*(row(data, scored[data], metric) for data, metric in column.items()), row("mean", results, name)]
    header = ["data set", "samples", "metric", "%", "95% interval", "chance", *(summary.AGAINST if against else [])]
    console.say(title)
    console.table(header, rows)
    if against:
        console.say(f"The other model is {summary.short_name(against['model'])}, on the same samples.")
        console.say(
            *(summary.gap_note(f"the data sets' {metric_name(name)}", gap) for name, gap in against["gaps"].items())
        )
    for data, own in scored.items():
        for note in summary.leak_notes(own):
            console.say(f"{data}: {note}")
