"""What `unireco train` does around `train`: make the demo's data, and tell the user the result."""

from contextlib import suppress
from itertools import product
from typing import Any

from infra import console
from infra.commands import spelled
from infra.errors import UserError
from infra.home import output
from infra.tracking.store import Store
from pipeline.dataset.reader import DataSet
from trainer.auto.entry import is_auto, train
from trainer.auto.record import with_earlier_keys
from trainer.auto.screening import download_starts
from trainer.config import Config, Layers
from trainer.evaluation.reports.verdict import verdict_lines
from trainer.evaluation.task import Split
from trainer.evaluation.tasks.retrieval import Retrieval
from trainer.evaluation.tasks.zero_shot import ZeroShot
from trainer.launch import demo
from trainer.launch.job import Job
from trainer.runs.folder import RunFolder

NOTICEABLE = 0.5  # points of a score. Two seeds differ by about as much.
FIRST_TASKS = {"retrieval": Retrieval, "zero-shot": ZeroShot}


def run(layers: Layers, *, prepare: bool = False) -> None:
    """Train, and print the scores and what to do next.

    Args:
        layers: The run's keys.
        prepare: Download and check everything, but do not train.
    """
    if out := layers.merged().get("out"):
        folder = RunFolder(output(out))
        layers = with_earlier_keys(layers, folder) if is_auto(layers) else folder.resumed(layers)
    config = Config.of_layers(layers)
    if demo.is_used(config) and is_auto(layers):
        config = config.changed({"minutes": config.minutes or demo.MINUTES})
    if prepare:
        _prepare(config)
        return
    demo.make_data(config)
    results = train(config)
    if is_auto(layers):
        if demo.is_used(config):
            demo.show_searches(RunFolder(results["out"]))
        console.say(f"\nThe model is in {results['out']}/model")
        _say_what_is_next(RunFolder(results["out"]).config(), results)
    else:
        _report(config, results)


def _prepare(config: Config) -> None:
    demo.make_data(config.changed({"local": True, "workers": 1, "gpus_per_worker": 0}))
    if is_auto(config.layers):
        download_starts(config)
    else:
        Job(config).prepare()
    console.say("All is downloaded and checked. Without --prepare, this command now needs no internet.")


def _report(config: Config, results: dict[str, Any]) -> None:
    out, best, before, after = results["out"], results["best"], results.get("before"), results["metrics"]
    step = results["kept_step"]
    console.say()
    if before:
        rows = [(name, before[name], score) for name, score in after.items()]
        console.table(["%", "before", f"after {step:,} steps"], rows)
    elif after:
        console.table([f"After {step:,} steps", "%"], list(after.items()))
    if demo.is_used(config):
        demo.show_searches(RunFolder(out))
    console.say(f"\nThe model is in {out}/model")
    if step < results["steps"]:
        console.say(f"It is that of step {step:,} of {results['steps']:,}, which validated best.")
    has_best = best and best["step"] != step and RunFolder(out).best.exists()
    if has_best:
        console.say(f"The best, with {best['metric']} {best['score']:.1f} at step {best['step']:,}, is in {out}/best")
    worse = False
    if before and (metric := config.val.metric) in before:
        console.say(f"{metric} was {before[metric]:.1f} before training, and is {after[metric]:.1f} after it.")
        cure = "To gain from this data, lower optim.lr and optim.head_lr, take fewer steps, or freeze more."
        if worse := bool(has_best and after[metric] < before[metric] - NOTICEABLE):
            console.warn(f"Training made the model worse on validation, so use {out}/best. {cure}")
        elif step == 0 and config.model.head_init != "cca":
            console.say(f"No step validated better than the model that the run started from. {cure}")
    _say_what_is_next(config, results, "best" if worse else "model")


def _say_what_is_next(config: Config, results: dict[str, Any], folder: str = "model") -> None:
    out = results["out"]
    if scoring := _how_to_score(config, f"{out}/{folder}"):
        console.say(f"Score it:  {spelled('evaluate', *scoring)}")
    console.say(f"Curves:    {Store.from_environment().how_to_view()}")
    if verdict := results.get("verdict"):
        console.say(f"Report:    {RunFolder(out).report_file}", "", *verdict_lines(verdict))


def _how_to_score(config: Config, model: str) -> list[str] | None:
    """The arguments of an evaluation that the run's data supports, on a test split if there is one."""
    if config.fold:  # it has trained on most of each stored split
        return None
    datasets = [DataSet(entry.path) for entry in config.data]
    for split, (name, task), dataset in product(("test", "val"), FIRST_TASKS.items(), datasets):
        with suppress(UserError):
            task(Split.of(dataset, split))
            return [name, model, str(dataset.location), *(["--split", split] if split != "test" else [])]
    return None
