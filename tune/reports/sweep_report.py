"""A sweep's report: what won, score against each key, learning curves, and the winners' cosines."""

from typing import Any

from infra import page
from trainer.data.pinned import PinnedDataSets
from trainer.evaluation.reports.metric_names import metric_name, metric_title
from trainer.evaluation.task import Unsupported
from trainer.evaluation.tasks import similarity
from trainer.runs.folder import RunFolder
from tune.reports import plots
from tune.study.folder import StudyFolder
from tune.study.heldout import features_of
from tune.study.options import symbol
from tune.study.plan import StudyPlan, is_range
from tune.study.trial import COMPLETE, spell

HISTOGRAM_SAMPLES = 1000


def render(plan: StudyPlan, folder: StudyFolder) -> str:
    """A sweep's report.html."""
    metric = plan.config.val.metric
    curves: dict[str, list[plots.Curve]] = {arm.name: [] for arm in plan.arms}
    best_trials = folder.best_trials()
    for trial in folder.trials:
        axes = plan.arm(trial.arm).axes
        key = next((key for key, values in axes.items() if is_range(values)), None)
        shade = (key, trial.params[key]) if key else None
        curves[trial.arm].append(plots.Curve(folder.run(trial), shade, bold=trial in best_trials))
    body = [
        page.lead(*findings(plan, folder)),
        page.tag("h2", "Score against each setting"),
        plots.scores(plan, folder.trials),
        page.tag("h2", "Learning curves"),
        plots.curves(curves, metric),
        *cosines({str(trial): folder.run(trial) for trial in best_trials}, "the best trial of each loss"),
        page.tag("h2", "Trials"),
        page.table(*ranking(plan, folder)),
    ]
    return page.render(f"Sweep on {' + '.join(str(entry.name) for entry in plan.config.data)}", *body)


def findings(plan: StudyPlan, folder: StudyFolder) -> list[str]:
    """Sentences on each loss's best trial, and on how far to trust it."""
    lines = []
    for place, trial in enumerate(folder.best_trials()):
        line = (
            f"{'Then' if place else 'Best'}: {trial}, whose {metric_name(plan.config.val.metric)} is {trial.score:.1f}."
        )
        for key, values in plan.arm(trial.arm).axes.items():
            if is_range(values) and len(values) > 2 and trial.params[key] in (min(values), max(values)):
                line += f" That {symbol(key)} is at the edge of those tried, so a better one may lie beyond."
        lines.append(line)
    caveat = (
        "Each score comes from one seed, so the best is partly luck. The command unireco compare measures that noise."
    )
    return [*lines, caveat]


def ranking(plan: StudyPlan, folder: StudyFolder) -> tuple[list[str], list[list[Any]]]:
    """A table of the trials: the complete ones first, and the best of them at the top."""
    columns = list(dict.fromkeys(symbol(key) for arm in plan.arms for key in arm.axes))
    header = ["Trial", "Loss", *columns, metric_title(plan.config.val.metric), "Steps", "Status"]
    rows = []
    for trial in sorted(folder.trials, key=lambda trial: (trial.status != COMPLETE, -(trial.score or 0))):
        own = {symbol(key): spell(value) for key, value in trial.params.items()}
        values = [own.get(column, "") for column in columns]
        score = "" if trial.score is None else trial.score
        rows.append([trial.number, trial.arm, *values, score, trial.steps, trial.status, trial.note])
    return [*header, "Note"], rows


def cosines(runs: dict[str, RunFolder], which: str) -> list[page.Html]:
    """A section with the histograms of each run's model, on the first data set whose val split has pairs."""
    first = next(iter(runs.values()))
    for entry in first.config().scored_data():
        dataset = PinnedDataSets(first.began_with()).open(entry.path, first.config().fold)
        rows = dataset.rows("val")[:HISTOGRAM_SAMPLES]
        try:
            named = {name: similarity.histograms(features_of(run), dataset, rows) for name, run in runs.items()}
        except Unsupported:
            continue
        return [
            page.tag("h2", "Cosines"),
            page.note(f"Of {which}, on {len(rows):,} validation samples of {entry.name}."),
            similarity.plots(named),
        ]
    return []
