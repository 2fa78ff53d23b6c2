"""report.html: one self-contained page with an evaluation's table, curves and worst errors."""

import html
import json
from typing import Any

from infra import page
from infra.page import Html
from pipeline.dataset.reader import DataSet
from trainer.evaluation.reports.cards import PRIVATE, mistake_card
from trainer.evaluation.reports.predictions import Predictions
from trainer.evaluation.reports.summary import Summary, short_name


def render_report(
    summary: Summary, warnings: list[str], results: dict[str, Any], predictions: Predictions, dataset: DataSet
) -> str:
    """The whole page. Every text in it is escaped."""
    body = [
        page.note(f"{summary.scope}. The model is {short_name(results['model'])}."),
        page.note(PRIVATE),
        *(page.tag("p", warning, class_="warning") for warning in warnings),
        _metrics(summary.header, summary.short_rows),
    ]
    if len(summary.short_rows) < len(summary.rows):
        body.append(_folded("Every class", _metrics(summary.header, summary.rows)))
    body += [page.tag("p", note) for note in summary.notes]
    if by := summary.subgroups:
        body += [page.tag("h2", "Subgroups"), page.note(by.caption), _metrics(by.header, by.rows, names=2)]
    body += predictions.sections
    for title, mistakes in predictions.mistakes.items():
        if mistakes:
            body += [page.tag("h2", title), page.cards(mistake_card(mistake, dataset) for mistake in mistakes)]
    rules = [(key, _text(value)) for key, value in results["protocol"].items()]
    return page.render(
        summary.title, *body, _folded("The protocol", page.table(["key", "value"], rules, figures_from=2))
    )


def _metrics(header: list[str], rows: list[list[Any]], names: int = 1) -> Html:
    """A table whose first `names` columns are words. On a narrow screen a metric's name breaks after a slash."""
    breakable = [[Html(html.escape(metric).replace("/", "/<wbr>")), *rest] for metric, *rest in rows]
    return page.table(header, breakable, figures_from=names)


def _folded(title: str, content: Html) -> Html:
    return page.tag("details", page.tag("summary", title), content)


def _text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
