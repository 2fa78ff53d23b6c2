"""A run's report.html: the verdict, the candidates, their curves, and what gained and lost most."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from infra import page
from infra.page import Html
from trainer.evaluation.reports import charts
from trainer.evaluation.reports.cards import PRIVATE
from trainer.evaluation.reports.changes import change_sections
from trainer.evaluation.reports.metric_names import metric_title
from trainer.evaluation.reports.verdict import (
    BLIND,
    NO_VERDICT,
    Record,
    gap_cells,
    outcome_lines,
    watch_line,
)
from trainer.evaluation.tasks.retrieval import Retrieval

if TYPE_CHECKING:
    from trainer.evaluation.verdict import Verdict

MODELS = ("start", "trained")
CANDIDATES_SHOWN = 8  # the others are folded away


class CandidateRow(NamedTuple):
    """A row of the table of candidates.

    Attributes:
        name: Its number and its settings, which the curves also show.
        start: The model or the encoders that it starts from.
        samples: How many it trained on.
        score: Its score on val, or None if it has none.
        status: Such as "finished" or "stopped early".
        is_chosen: Whether it is the run's model.
    """

    name: str
    start: str
    samples: int
    score: float | None
    status: str
    is_chosen: bool = False


def render_run_report(
    title: str,
    verdict: Verdict | None,
    candidates: Sequence[CandidateRow] = (),
    curves: Mapping[str, Sequence[tuple[int, float]]] | None = None,
    notes: Sequence[str] = (),
) -> str:
    """The whole page, in which every text is escaped. It may hold samples' pictures and texts, so it is not uploaded.

    Args:
        title: Its heading.
        verdict: None if no samples could be held out for one.
        candidates: In the order of the table.
        curves: Steps with their scores on val, by name. The chosen candidate's and the best are drawn.
        notes: Sentences to go below the verdict.
    """
    body = _verdict(verdict.record) if verdict and verdict.record["parts"] else [page.tag("p", NO_VERDICT)]
    body += [page.tag("p", note) for note in notes]
    if verdict and (watched := verdict.record["watch"]):
        body += [page.tag("h2", "Watched data sets"), *(page.tag("p", watch_line(each)) for each in watched)]
        body.append(_parts([part for each in watched for part in each["parts"]]))
    if candidates:
        best, rest = candidates[:CANDIDATES_SHOWN], candidates[CANDIDATES_SHOWN:]
        body += [page.tag("h2", "Candidates"), page.note("They were compared on val alone."), _candidates(best)]
        if rest:
            body.append(page.folded(f"The other {len(rest):,} of {len(candidates):,}", _candidates(rest)))
    if drawn := {name: points for name, points in (curves or {}).items() if points}:
        chosen = {candidate.name for candidate in candidates if candidate.is_chosen}
        order = sorted(drawn, key=lambda name: (name not in chosen, -max(score for _, score in drawn[name])))
        body += [
            page.tag("h2", "Validation"),
            charts.curves({name: drawn[name] for name in order}, "step", "val score"),
            page.part_of(len(charts.COLOURS), len(drawn), "curves", "race.json"),
        ]
    changes = verdict.changes if verdict else []
    body += [section for change in changes for section in change_sections(change, MODELS)]
    if any(isinstance(change.task, Retrieval) for change in changes):
        body.insert(0, page.note(PRIVATE))
    return page.render(title, *body)


def _verdict(record: Record) -> list[Html]:
    return [
        page.lead(*outcome_lines(record)),
        _parts(record["parts"]),
        page.note(
            f"Scores are in percent, and chance is {BLIND}. An interval is paired, and shows the luck of the scored "
            "samples, not that of training."
        ),
    ]


def _parts(parts: Sequence[Record]) -> Html:
    has_start, rows = parts[0]["start"] is not None, []
    for part in parts:
        row = [f"{metric_title(part['metric'])} on {part['data']} ({part['split']})", part["samples"]]
        row += [part[key]["score"] for key in ("chance", "start", "trained") if part[key]]
        if gain := part["gain"]:
            row += gap_cells(gain)
        rows.append(row)
    figures = ["start", "trained", "gain", "95% interval"] if has_start else ["trained"]
    return page.table(["metric", "samples", "chance", *figures], rows, figures_from=1)


def _candidates(candidates: Sequence[CandidateRow]) -> Html:
    """A candidate's start goes below its name, so that the table fits a narrow screen."""
    rows = [
        [
            page.tag(
                "div",
                page.tag("b", f"{each.name} (chosen)") if each.is_chosen else each.name,
                page.tag("div", each.start, class_="note"),
            ),
            each.status,
            each.samples,
            "" if each.score is None else float(each.score),
        ]
        for each in candidates
    ]
    return page.table(["candidate", "status", "samples", "val score"], rows, figures_from=2)
