"""report.html: one self-contained page with an evaluation's table, curves and worst errors."""

import json
from typing import Any

from infra import page
from infra.page import Html
from pipeline.dataset.reader import DataSet
from trainer.evaluation.reports.cards import PRIVATE, mistake_card
from trainer.evaluation.reports.metric_names import metric_title
from trainer.evaluation.reports.predictions import PREDICTIONS, Predictions
from trainer.evaluation.reports.summary import Summary, format_interval, short_name


def render_report(
    summary: Summary, warnings: list[str], results: dict[str, Any], predictions: Predictions, dataset: DataSet
) -> str:
    """The whole page. Every text in it is escaped."""
    body = [
        page.note(f"{summary.scope}. The model is {short_name(results['model'])}. {PRIVATE}"),
        *_headline(summary, results),
        *(page.tag("p", warning, class_="warning") for warning in warnings),
        _metrics(summary.header, summary.short_rows),
    ]
    if len(summary.short_rows) < len(summary.rows):
        body.append(
            page.folded(f"All {len(summary.rows):,} scores, with every class", _metrics(summary.header, summary.rows))
        )
    body += [page.tag("p", note) for note in summary.notes]
    if by := summary.subgroups:
        body += [page.tag("h2", "Subgroups"), page.note(by.caption), _metrics(by.header, by.rows, names=2)]
    body += predictions.sections
    for title, (mistakes, total, what) in predictions.mistakes.items():
        if mistakes:
            body += [page.tag("h2", title), page.part_of(len(mistakes), total, what, PREDICTIONS)]
            body.append(page.cards(mistake_card(mistake, dataset) for mistake in mistakes))
    rules = [(key, _text(value)) for key, value in results["protocol"].items()]
    body.append(page.folded("The protocol", page.table(["key", "value"], rules, figures_from=2)))
    return page.render(summary.title[0].upper() + summary.title[1:], *body)


def _headline(summary: Summary, results: dict[str, Any]) -> list[Html]:
    """The last of the main metrics, if the task has any that stand above its others."""
    if len(summary.main) == len(summary.rows):
        return [page.tag("p", gap) for gap in summary.gaps]
    metric = summary.main[-1]
    line = f"Its 95% interval is {format_interval(results['intervals'][metric])}"
    if (chance := results["chance_levels"].get(metric)) is not None:
        line += f", and chance is {chance:.1f}"
    return [page.lead(f"{metric_title(metric)}: {results['metrics'][metric]:.1f}%", f"{line}.", *summary.gaps)]


def _metrics(header: list[str], rows: list[list[Any]], names: int = 1) -> Html:
    """A table whose first `names` columns are words, of which the first is a metric."""
    return page.table(header, [[metric_title(metric), *rest] for metric, *rest in rows], figures_from=names)


def _text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
