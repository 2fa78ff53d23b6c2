"""A comparison: groups of runs that differ only in their seed, scored on validation and on test."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from infra import console, page
from infra.checksums import read_record, write_record
from infra.errors import UserError
from infra.tracking import mirror
from pipeline.dataset.reader import DataSet
from trainer.config import Config, DataConfig
from trainer.data.pinned import PinnedDataSets
from trainer.runs.folder import RunFolder, lasting_settings
from tune.reports import plots, sweep_report, tables
from tune.reports.estimates import ComparisonRow, estimate_rows
from tune.study import driver, heldout
from tune.study.folder import StudyFolder, file_name
from tune.study.mlflow_runs import MirroredStudy
from tune.study.options import SYMBOLS
from tune.study.plan import StudyPlan
from tune.study.trial import COMPLETE, Params, label

MOST_HISTOGRAMS = 6


@dataclass
class SeedGroup:
    """The runs that differ only in their seed. `name` is their loss, and `params` what sets them apart."""

    name: str
    params: Params
    runs: dict[int, RunFolder] = field(default_factory=dict)  # by seed

    def row(self, scores: Mapping[RunFolder, dict[str, float]]) -> ComparisonRow:
        held = fixed_settings(next(iter(self.runs.values())).config(), self.params) if self.runs else {}
        return ComparisonRow(self.name, self.params, {seed: scores[run] for seed, run in self.runs.items()}, held)


def train_and_compare(plan: StudyPlan, test_data: list[DataConfig]) -> dict[str, Any]:
    """Run the plan's trials, score each on the test splits of `test_data`, and return what results.json holds."""

    def more(pinned: PinnedDataSets) -> dict[str, Any]:
        return {"test_data": heldout.fingerprints(test_data, pinned)}

    with driver.run_study("comparison", plan, keep_all_models=True, more=more) as mirrored:
        groups: dict[str, SeedGroup] = {}
        for trial in sorted(mirrored.folder.trials, key=lambda trial: plan.arms.index(plan.arm(trial.arm))):
            params = {key: value for key, value in trial.params.items() if key not in ("seed", "loss.name")}
            group = groups.setdefault(repr((trial.arm, params)), SeedGroup(trial.arm, params))
            if trial.status == COMPLETE:
                group.runs[trial.params["seed"]] = mirrored.folder.run(trial)
            else:
                console.warn(f"Trial {trial.number} ({trial}) {trial.status}, and is left out of the means.")
        comparison = _write(list(groups.values()), mirrored, test_data)
    return _finish(list(groups.values()), comparison, mirrored)


def gather(folders: Sequence[str], out: str | None, test_data: list[DataConfig]) -> dict[str, Any]:
    """Compare finished runs, whose folders are only read, and return what results.json holds.

    Raises:
        UserError: A run is unfinished, two have the same settings and seed, or they were not validated alike.
    """
    runs = [_finished(RunFolder(folder)) for folder in folders]
    driver.shared_validation([(run.config(), PinnedDataSets(run.began_with())) for run in runs], test_data)
    pinned = PinnedDataSets(fingerprint for run in runs for fingerprint in run.began_with())
    groups = _grouped(runs)
    settings = {"runs": [run.record["id"] for run in runs], "test_data": heldout.fingerprints(test_data, pinned)}
    name = file_name("+".join(runs[0].record["data"]), "+".join(dict.fromkeys(group.name for group in groups)))
    folder = StudyFolder("comparison", out, name, settings, pinned)
    with folder.claim():
        folder.save()
        mirrored = MirroredStudy(folder)
        with mirrored.following():
            comparison = _write(groups, mirrored, test_data)
    return _finish(groups, comparison, mirrored)


def fixed_settings(config: Config, varied: Collection[str]) -> Params:
    """A row's λ or τ, unless that is among the keys that vary."""
    return {key: value for key, value in lasting_settings(config).items() if key in SYMBOLS and key not in varied}


def write_tables(
    mirrored: MirroredStudy,
    comparison: tables.Comparison,
    config: Config,
    figures: Callable[[], list[page.Html]],
    **more: Any,
) -> None:
    """Write the tables, the report and results.json unless they are there. `more` are further keys of the last."""
    folder = mirrored.folder
    files = [folder.location / "table.md", folder.location / "table.csv", folder.report_file, folder.results_file]
    if not folder.is_finished():
        files[0].write_text(tables.markdown(comparison))
        files[1].write_text(tables.csv_text(comparison.rows))
        title = f"Comparison on {' + '.join(str(entry.name) for entry in config.data)}"
        folder.report_file.write_text(page.render(title, *tables.html(comparison), *figures()))
        folder.write_results(comparison.metric, rows=[row.stored() for row in comparison.rows], **more)
    mirrored.parent.files = files


def show(folder: StudyFolder, comparison: tables.Comparison) -> dict[str, Any]:
    """Print the tables, and return what results.json holds."""
    tables.show(comparison)
    console.say(f"\nWrote {folder.location}: table.md, table.csv, report.html, results.json")
    return folder.read_last()


def _finished(run: RunFolder) -> RunFolder:
    if not run.record_file.is_file():
        raise UserError(f"{run.location} is not a run folder. Give --runs the --out of each run.")
    if not (results := run.results()):
        raise UserError(f"The run in {run.location} is not finished. Train it to its end, or leave it out.")
    if not results["metrics"]:
        raise UserError(f"The run in {run.location} had no val split, so it has no score. Leave it out.")
    if not run.model.is_dir():
        raise UserError(f"{run.location} has no model/ to test: a sweep keeps only its winners'. Leave it out.")
    for entry in run.config().data:
        if run.record["data"][entry.name] not in DataSet(entry.path).fingerprints:
            raise UserError(f"{entry.path} has changed since {run.location} was trained on it. Restore it.")
    return run


def _grouped(runs: Sequence[RunFolder]) -> list[SeedGroup]:
    """Group the runs by their settings. A group's `params` are the settings in which it differs from the others."""
    groups: list[SeedGroup] = []
    for run in runs:
        config = run.config()
        data = " + ".join(f"{name} ({fingerprint[:6]})" for name, fingerprint in run.record["data"].items())
        settings = lasting_settings(config) | {"data": data, "seed": None}
        if not any(group.params == settings for group in groups):
            groups.append(SeedGroup(config.loss.name, settings))
        group = next(group for group in groups if group.params == settings)
        if twin := group.runs.get(config.seed):
            raise UserError(f"{twin.location} and {run.location} have the same settings and seed. Leave one out.")
        group.runs[config.seed] = run

    # Some keys, such as a data set's weight, are listed only where they are set. A row that lacked one would pass
    # for the baseline of the rows that have it.
    unset = dict.fromkeys(key for group in groups for key in group.params if not key.startswith("loss."))
    for group in groups:
        group.params = unset | group.params

    def sets_apart(group: SeedGroup, key: str) -> bool:
        peers = [other for other in groups if other.name == group.name or not key.startswith("loss.")]
        return any(other.params.get(key) != group.params[key] for other in peers)

    return [replace(group, params={k: v for k, v in group.params.items() if sets_apart(group, k)}) for group in groups]


def _write(groups: Sequence[SeedGroup], mirrored: MirroredStudy, test_data: list[DataConfig]) -> tables.Comparison:
    """Score the runs on test, and write the tables and the report unless they are there."""
    folder = mirrored.folder
    runs = [run for group in groups for run in group.runs.values()]
    config = runs[0].config()
    with console.progress("Scoring on test", len(runs)) as progress:
        scores = {}
        for done, run in enumerate(runs, 1):
            scores[run] = (run.results() or {})["metrics"] | _tested(folder, run, test_data)
            progress(done)
    comparison = tables.Comparison(estimate_rows([group.row(scores) for group in groups]), config.val.metric)
    write_tables(mirrored, comparison, config, partial(_figures, groups, comparison.metric))
    return comparison


def _tested(folder: StudyFolder, run: RunFolder, test_data: list[DataConfig]) -> dict[str, float]:
    """A run's scores on test, which are computed once."""
    file = folder.location / "test" / f"{run.record['id']}.json"
    if not file.exists():
        scores = heldout.score(run, test_data or run.config().scored_data(), folder.pinned)
        write_record(file, {"metrics": scores})
    return read_record(file, {"metrics": dict})["metrics"]


def _figures(groups: Sequence[SeedGroup], metric: str) -> list[page.Html]:
    named = {label(group.name, group.params): list(group.runs.values()) for group in groups if group.runs}
    curves = {name: [plots.Curve(run) for run in runs] for name, runs in named.items()}
    firsts = {name: runs[0] for name, runs in list(named.items())[:MOST_HISTOGRAMS]}
    which = "the first seed"
    if len(firsts) < len(named):
        which += f" of the first {len(firsts)} of {len(named)} rows"
    return [
        page.tag("h2", "Learning curves"),
        page.note("Each line is a seed."),
        plots.curves(curves, metric),
        *sweep_report.cosines(firsts, which),
    ]


def _finish(groups: Sequence[SeedGroup], comparison: tables.Comparison, mirrored: MirroredStudy) -> dict[str, Any]:
    """Add the test scores to each run in MLflow, print the tables, and return what results.json holds."""
    for group, row in zip(groups, comparison.rows, strict=True):
        for seed, run in group.runs.items() if mirrored.complete else ():
            tested = {name: value for name, value in row.scores[seed].items() if heldout.split_of(name) == "test"}
            mirror.add_to_run(run.record["id"], tested, [], "")
    return show(mirrored.folder, comparison)
