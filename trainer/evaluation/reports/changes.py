"""The classes and the queries that gained and lost most from one model to another."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from infra import page
from infra.page import Html
from infra.spreadsheet import csv_lines
from trainer.evaluation.intervals import Gap
from trainer.evaluation.reports.cards import mistake_card
from trainer.evaluation.reports.metric_names import metric_name
from trainer.evaluation.reports.predictions import Mistake
from trainer.evaluation.reports.verdict import gap_cells
from trainer.evaluation.scores import Scores
from trainer.evaluation.task import Task
from trainer.evaluation.tasks.classification import Classification
from trainer.evaluation.tasks.retrieval import Retrieval

CHANGES = "changes.csv"
CLASSES_SHOWN, QUERIES_SHOWN = 8, 5  # of those that gained, and as many of those that lost


class Change(NamedTuple):
    """Two models' scores in one task on the data set `data`, and the second's gap to the first, by metric."""

    data: str
    task: Task
    before: Scores
    after: Scores
    gaps: Mapping[str, Gap]


def change_sections(change: Change, names: tuple[str, str]) -> list[Html]:
    """A part of a report. `names` are what it calls the two models. Queries bring samples' pictures and texts."""
    if isinstance(change.task, Classification):
        return _classes(change, change.task, names)
    return _queries(change, change.task, names) if isinstance(change.task, Retrieval) else []


def changes_csv(changes: Sequence[Change], names: tuple[str, str]) -> bytes:
    """The file CHANGES: both models' figures for every class and query, of which a report shows only some."""
    rows = (row for change in changes for row in _rows(change))
    return csv_lines([["data", "measure", "item", *names], *rows]).encode()


def _rows(change: Change) -> Iterator[list[object]]:
    if isinstance(task := change.task, Classification):
        before, after, main = change.before.metrics(), change.after.metrics(), task.means[-1]
        for name in _class_gaps(change, task):
            yield [change.data, main, name, before[f"{main}/{name}"], after[f"{main}/{name}"]]
    elif isinstance(task, Retrieval):
        for text, *ranks in zip(task.pairing[0], *(each.tolist() for each in _ranks(change)), strict=True):
            yield [change.data, "text_to_image_rank", text, *ranks]


def _class_gaps(change: Change, task: Classification) -> dict[str, Gap]:
    main = task.means[-1]
    return {name: change.gaps[f"{main}/{name}"] for name in task.counted if f"{main}/{name}" in change.gaps}


def _ranks(change: Change) -> list[np.ndarray]:
    """For each model, the rank of each text's own picture."""
    return [scores.items.text_ranks + 1 for scores in (change.before, change.after)]


def _classes(change: Change, task: Classification, names: tuple[str, str]) -> list[Html]:
    before, after, main = change.before.metrics(), change.after.metrics(), task.means[-1]
    gaps = _class_gaps(change, task)

    def row(name: str) -> list[object]:
        metric = f"{main}/{name}"
        return [name, task.counts[name], before[metric], after[metric], *gap_cells(gaps[name]._asdict())]

    sections, scored = [], metric_name(main).removeprefix("mean ")
    for verb, sign in (("gained", 1), ("lost", -1)):
        moved = sorted((name for name in gaps if sign * gaps[name].value > 0), key=lambda n: -sign * gaps[n].value)
        if moved:
            header = ["class", "positives", *names, "gap", "95% interval"]
            sections += [
                page.tag("h2", f"Classes of {change.data} that {verb} most"),
                page.note(f"Of {len(gaps):,} classes, {len(moved):,} {verb} in {scored}. Some of that is luck."),
                page.table(header, list(map(row, moved[:CLASSES_SHOWN])), figures_from=1),
                page.part_of(CLASSES_SHOWN, len(moved), f"that {verb}", CHANGES),
            ]
    return sections


def _queries(change: Change, task: Retrieval, names: tuple[str, str]) -> list[Html]:
    texts, pairs = task.pairing
    before, after = _ranks(change)
    owners, rows = dict(pairs[:, ::-1].tolist()), task.split.rows[task.places]
    rises = np.log(before / after)  # from 10 to 1 matters more than from 510 to 501

    def card(text: int) -> Html:
        ranks = f"Rank {before[text]:,} ({names[0]}) → {after[text]:,} ({names[1]})"
        query = Mistake(int(rows[owners[text]]), [ranks, texts[text]], with_texts=False)
        return mistake_card(query, task.split.dataset)

    sections = []
    for verb, moves in (("gained", rises), ("lost", -rises)):
        if count := int((moves > 0).sum()):
            sections += [
                page.tag("h2", f"Queries of {change.data} that {verb} most"),
                page.note(
                    f"Of {len(texts):,} texts, {count:,} {verb}. A rank is that of the text's own picture among "
                    f"{len(rows):,}."
                ),
                page.cards(map(card, np.argsort(-moves, kind="stable")[: min(count, QUERIES_SHOWN)].tolist())),
                page.part_of(QUERIES_SHOWN, count, f"that {verb}", CHANGES),
            ]
    return sections
