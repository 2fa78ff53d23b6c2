"""A finished run's verdict.json and report.html."""

from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from typing import Any

from infra.devices import choose_device
from infra.tracking import mirror
from trainer.config import Config
from trainer.encoding.features import FeatureCache
from trainer.evaluation.reports.changes import CHANGES, changes_csv
from trainer.evaluation.reports.run_page import MODELS, CandidateRow, render_run_report
from trainer.evaluation.reports.summary import short_name
from trainer.evaluation.verdict import Judge, Verdict
from trainer.launch.job import Job
from trainer.model.dual_encoder import DualEncoder
from trainer.runs.folder import RunFolder
from trainer.runs.log import LogReader


def write_verdict(
    run: RunFolder,
    verdict: Verdict | None,
    candidates: Sequence[CandidateRow] = (),
    curves: Mapping[str, Sequence[tuple[int, float]]] | None = None,
    notes: Sequence[str] = (),
) -> None:
    """Write verdict.json, changes.csv and the report. Only the first goes to MLflow, as the others show samples."""
    if verdict:
        run.verdict_file.write_json(verdict.record)
    if verdict and verdict.changes:
        (run.location / CHANGES).write_bytes(changes_csv(verdict.changes, MODELS))
    run.report_file.write_text(render_run_report(f"The run {run.location.name}", verdict, candidates, curves, notes))
    if verdict and find_spec("mlflow"):
        mirror.add_to_run(run.record["id"], {}, [run.verdict_file], "verdict")


def judge_run(job: Job, judge: Judge) -> dict[str, Any]:
    """Compare a finished run's model with `model.init`, in this process. Returns what verdict.json holds.

    Without `model.init` the heads began at random, so there is no start to compare with.
    """
    config, run = job.config, job.run
    start = (short_name(config.model.init), features_of(job.model_at(0), config)) if config.model.init else None
    verdict = judge.verdict(features_of(job.load_saved(run.model), config), start)
    write_verdict(run, verdict, curves={run.location.name: validation_curve(run, config.val.metric)})
    return verdict.record


def features_of(model: DualEncoder, config: Config) -> FeatureCache:
    """The cache of a model that no longer trains, on this process's device."""
    device = choose_device(0 if config.gpus_per_worker == 0 else None)
    return FeatureCache(model.to(device).eval(), keep=True, precision=config.precision)


def validation_curve(run: RunFolder, metric: str) -> list[tuple[int, float]]:
    """Each step at which a run validated, with its score."""
    return [(line["step"], line[metric]) for line in LogReader(run.log_file).lines() if metric in line]
