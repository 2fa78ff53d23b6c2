"""What `trainer.run` does around `train`: make the demo's data, and tell the user the result."""

import shlex
from typing import Any

from infra import console
from infra.tracking.store import Store
from trainer.config import Config
from trainer.launch import demo
from trainer.launch.driver import train
from trainer.launch.job import Job


def run(config: Config, *, prepare: bool = False) -> None:
    """Train, and print the scores and what to do next.

    Args:
        config: The run.
        prepare: Download and check everything, but do not train.
    """
    if prepare:
        _prepare(config)
        return
    with demo.data_for(config):
        results = train(config)
    _report(config, results)


def _prepare(config: Config) -> None:
    with demo.data_for(config.changed({"local": True, "workers": 1, "gpus_per_worker": 0})):
        Job(config).prepare()
    console.say("All is downloaded and checked. Without --prepare, this command now needs no internet.")


def _report(config: Config, results: dict[str, Any]) -> None:
    out, best = results["out"], results["best"]
    console.say()
    if demo.is_used(config):
        demo.show(out)
    elif results["metrics"]:
        console.table([f"After {results['steps']:,} steps", "%"], list(results["metrics"].items()))
    console.say(f"\nThe model is in {out}/model")
    if best and best["step"] < results["steps"]:
        console.say(f"The best, with {best['metric']} {best['score']:.1f} at step {best['step']:,}, is in {out}/best")
    task = (
        "zero-shot" if results["metrics"] and not any("recall" in name for name in results["metrics"]) else "retrieval"
    )
    console.say(
        f"Score it:  {shlex.join(['python', '-m', 'trainer.evaluate', task, f'{out}/model', config.data[0].path])}"
    )
    console.say(f"Curves:    {Store.from_environment().how_to_view()}")
