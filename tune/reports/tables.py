"""A comparison's tables: for the terminal, and as Markdown, HTML and CSV."""

from collections.abc import Sequence
from typing import NamedTuple

from infra import console, page
from infra.markdown import escape
from infra.spreadsheet import csv_lines
from trainer.evaluation.reports.metric_names import metric_title
from trainer.evaluation.validation import IN_SCORE, SCORE
from tune.reports.estimates import CONFIDENCE, ComparisonRow, Estimate
from tune.study.heldout import on_split, split_of
from tune.study.trial import label

SPLITS = {"val": "Validation", "test": "Test"}
LEGEND = (
    f"Percentages: mean ± standard error over seeds. A difference is paired by seed, with its {CONFIDENCE:.0%} "
    "interval, and is within noise if that holds zero. The intervals cover the seeds, not the choice of held-out data."
)
CSV_COLUMNS = "loss,settings,split,metric,seeds,mean,standard_error,against,pairs,difference,low,high,verdict"


class ResultTable(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]


class Comparison(NamedTuple):
    """What a comparison reports: its rows, the metric that leads, how to read them, and any further tables."""

    rows: Sequence[ComparisonRow]
    metric: str
    legend: str = LEGEND
    more: Sequence[ResultTable] = ()


def show(comparison: Comparison) -> None:
    for table in [*_main_tables(comparison), *comparison.more]:
        console.say(f"\n{table.title}")
        console.table(table.header, table.rows)
    console.say(f"\n{_legend(comparison)}")


def markdown(comparison: Comparison) -> str:
    def section(table: ResultTable) -> str:
        lines = [table.header, ["---"] * len(table.header), *table.rows]
        return f"### {escape(table.title)}\n\n" + "".join(f"| {' | '.join(map(escape, c))} |\n" for c in lines)

    further = [*comparison.more, _details(comparison.rows)]
    return "\n".join([*map(section, _main_tables(comparison)), _legend(comparison) + "\n", *map(section, further)])


def html(comparison: Comparison) -> list[page.Html]:
    """The tables, with metrics by their names."""

    def body(table: ResultTable) -> page.Html:
        if table.header[0] != "Metric":
            return page.table(table.header, table.rows)
        return page.table(table.header, [[metric_title(key), *rest] for key, *rest in table.rows], figures_from=1)

    sections = [page.note(_legend(comparison))]
    for table in [*_main_tables(comparison), *comparison.more, _details(comparison.rows)]:
        sections += [page.tag("h2", metric_title(table.title)), body(table)]
    return sections


def csv_text(rows: Sequence[ComparisonRow]) -> str:
    """A line for each row, split and metric, with unrounded numbers."""
    lines: list[list] = [CSV_COLUMNS.split(",")]
    for row in rows:
        for name, estimate in row.metrics.items():
            cells = [row.loss, label("", row.settings), split_of(name), on_split(name, ""), len(row.by_seed(name))]
            gap = estimate.difference
            paired = [row.against, gap.pairs, gap.mean, *(gap.interval or ("", "")), gap.verdict] if gap else [""] * 6
            lines.append([*cells, estimate.mean, estimate.standard_error, *paired])
    return csv_lines(lines)


def _main_tables(comparison: Comparison) -> list[ResultTable]:
    """A table for the run's metric, and for the main metric of each task. With one task, val/score is that."""
    rows, metric = comparison.rows, comparison.metric
    names = dict.fromkeys(on_split(name, "val") for row in rows for name in row.metrics)
    parts = [name for name in names if name.endswith((*IN_SCORE, "mean_precision"))]
    if len(parts) == 1 and metric == SCORE and metric in names:
        return [_table(rows, metric)._replace(title=on_split(parts[0], ""))]
    return [_table(rows, name) for name in dict.fromkeys([metric, *parts]) if name in names]


def _table(rows: Sequence[ComparisonRow], metric: str) -> ResultTable:
    names = {title: on_split(metric, split) for split, title in SPLITS.items()}
    names = {title: name for title, name in names.items() if any(name in row.metrics for row in rows)}
    paired = any(row.against for row in rows)
    header, lines = ["Loss", "Seeds"], [[str(row), str(len(row.scores))] for row in rows]
    for title, name in names.items():
        header.append(title)
        for row, cells in zip(rows, lines, strict=True):
            cells.append(_mean(row.metrics.get(name)))
        if paired:
            header.append("Difference")
            for row, cells in zip(rows, lines, strict=True):
                cells.append(_difference(row.metrics.get(name)))
    return ResultTable(on_split(metric, ""), header, lines)


def _details(rows: Sequence[ComparisonRow]) -> ResultTable:
    names = dict.fromkeys(name for row in rows for name in row.metrics)
    lines = [[name, *(_mean(row.metrics.get(name)) for row in rows)] for name in names]
    return ResultTable("Every metric", ["Metric", *map(str, rows)], lines)


def _legend(comparison: Comparison) -> str:
    baselines = list(dict.fromkeys(row.against for row in comparison.rows if row.against))
    if not baselines:
        return comparison.legend
    against = baselines[0] if len(baselines) == 1 else "the first loss at the same setting"
    return f"Differences are from {against}. {comparison.legend}"


def _mean(estimate: Estimate | None) -> str:
    if estimate is None:
        return ""
    return f"{estimate.mean:.2f}" + ("" if estimate.standard_error is None else f" ± {estimate.standard_error:.2f}")


def _difference(estimate: Estimate | None) -> str:
    if not (estimate and (gap := estimate.difference)):
        return ""
    interval = " ({:+.2f} to {:+.2f})".format(*gap.interval) if gap.interval else ""
    return f"{gap.mean:+.2f}{interval}, {gap.verdict}"
