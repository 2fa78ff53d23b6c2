"""A sweep: its trials, and then the best settings and the report."""

from typing import Any

import yaml

from infra import console
from infra.commands import spelled
from infra.storage import Location
from infra.tracking.store import Store
from trainer.launch.mlflow_run import model_writer
from trainer.model.run_keys import with_model_keys
from tune.reports import sweep_report
from tune.study import driver
from tune.study.folder import StudyFolder, file_name
from tune.study.plan import StudyPlan
from tune.study.trial import Trial, spell

MOST_ROWS = 20


def sweep(plan: StudyPlan) -> dict[str, Any]:
    """Run the plan's trials, write best.yaml and the report, and return what results.json holds."""
    metric = plan.config.val.metric
    with driver.run_study("sweep", plan, keep_all_models=False) as mirrored:
        folder = mirrored.folder
        best, files = folder.best_trials()[0], _config_files(plan, folder)
        if not folder.is_finished():
            for file, trial in files.items():
                config = plan.arm(trial.arm).config.changed(trial.params | {"out": None, "max_minutes": None})
                config, _ = with_model_keys(config)
                file.write_text(yaml.safe_dump(config.to_dict(), sort_keys=False, allow_unicode=True))
            folder.report_file.write_text(sweep_report.render(plan, folder))
            folder.write_results(metric, best=best.summary())

        parent = mirrored.parent
        parent.tags = {**parent.tags, **{f"best.{key}": spell(value) for key, value in best.params.items()}}
        parent.lines = [{"step": folder.done(), f"best/{metric}": best.score or 0.0}]
        parent.files = [*files, folder.report_file, folder.results_file]
        parent.model = model_writer(folder.run(best), plan.config.log_model)
    _print_summary(plan, folder, list(files))
    return folder.read_last()


def _config_files(plan: StudyPlan, folder: StudyFolder) -> dict[Location, Trial]:
    """The YAML files to write, each with its trial: best.yaml and, with several losses, best-LOSS.yaml."""
    best_trials = {trial.arm: trial for trial in folder.best_trials()}
    files = {folder.location / "best.yaml": folder.best_trials()[0]}
    for arm in plan.arms if len(best_trials) > 1 else ():
        if arm.name in best_trials:
            files[folder.location / f"{file_name('best', arm.name)}.yaml"] = best_trials[arm.name]
    return files


def _print_summary(plan: StudyPlan, folder: StudyFolder, files: list[Location]) -> None:
    header, rows = sweep_report.ranking(plan, folder)
    console.say()
    console.table(header[:-1], [row[:-1] for row in rows[:MOST_ROWS]])
    if len(rows) > MOST_ROWS:
        console.say(f"These are the best {MOST_ROWS} of {len(rows):,} trials. The report has all of them.")
    console.say()
    for line in sweep_report.findings(plan, folder):
        console.say(line)
    best, *of_each = map(str, files)
    console.say(f"\nThe report is {folder.report_file}")
    console.say(f"The best model is in {folder.run(folder.best_trials()[0]).model}")
    console.say(f"Train it again:  {spelled('train', '--config', best)}")
    console.say(f"Add error bars:  {spelled('compare', '--losses', *(of_each or [best]))}")
    console.say(f"Curves:          {Store.from_environment().how_to_view()}")
