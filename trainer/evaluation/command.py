"""What `trainer.evaluate` does around a task: open the inputs, keep the results, and tell the user and MLflow."""

import hashlib
import json
import os
from collections.abc import Callable
from typing import Any

from infra import console, home
from infra.output_dir import OutputDir
from infra.storage import Location
from infra.tracking import mirror
from pipeline.dataset.reader import DataSet
from trainer.data.features import FeatureCache
from trainer.evaluation import backbone
from trainer.evaluation.leaks import trained_on
from trainer.evaluation.scores import RESAMPLES
from trainer.evaluation.task import Split, Task
from trainer.evaluation.tasks.finetune import Finetune
from trainer.evaluation.tasks.precision import Precision
from trainer.evaluation.tasks.probe import Probe
from trainer.evaluation.tasks.retrieval import Retrieval
from trainer.evaluation.tasks.similarity import Similarity
from trainer.evaluation.tasks.zero_shot import ZeroShot
from trainer.model.dual_encoder import DualEncoder
from trainer.model.fingerprint import fingerprint
from trainer.runs import lineage
from trainer.runs.folder import RunFolder

FORMAT = 1
RESULTS = "results.json"  # written first: it shows the folder to be ours
RESULT_KEYS = {"protocol": dict, "metrics": dict, "intervals": dict, "dataset": str}
MOST_LINES, MOST_CLASSES = 60, 20

TASKS: dict[str, Callable[..., Task]] = {
    "retrieval": Retrieval,
    "precision": Precision,
    "zero-shot": ZeroShot,
    "probe": Probe,
    "finetune": Finetune,
    "similarity": Similarity,
}

Place = str | os.PathLike[str]


def evaluate(
    task: str,
    model: Place,
    dataset: Place,
    *,
    split: str = "test",
    out: Place | None = None,
    trust_code: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """Each argument is the flag of that name. Returns what results.json holds."""
    folder = home.output(out) if out else None
    bare = {name: options.pop(name) for name in backbone.OPTIONS if name in options}
    job = TASKS[task](Split.of(DataSet(dataset), split), **options)
    if backbone.is_backbone(str(model)):
        job.drop_texts()
    encoder = backbone.open_any(str(model), trust_code, bare)

    protocol = _protocol(task, encoder, job)
    digest = hashlib.sha256(json.dumps(protocol).encode()).hexdigest()
    label = f"{job.split.dataset.name}-{split}-{task}-{digest[:8]}"
    folder = folder or home.home() / "evaluations" / label
    run = RunFolder.of_model(Location(model))
    overlap = trained_on(lineage.of_model(str(model)), job.split.dataset, job.groups())
    output_dir = OutputDir(folder, "an evaluation", RESULTS, RESULT_KEYS, FORMAT)
    with output_dir.claim() as results:
        if complete := results is not None:
            output_dir.require_same(results["protocol"], protocol)
            results["trained_on"] = overlap
        else:
            scores = job.run(FeatureCache(encoder, keep=True))
            results = {"format": FORMAT, "model": str(model), "dataset": str(job.split.dataset.location)}
            results |= {"metrics": scores.metrics(), "intervals": scores.intervals(), "protocol": protocol}
            results |= {"trained_on": overlap, **scores.details}
            (folder / RESULTS).write_json(results)
        job.draw(results, folder)

    _print(results)
    if run:
        earlier = "" if Location(model) == run.model else f"{Location(model).name}/"
        prefix = f"{earlier}{job.split.dataset.name}/{split}/{task}"
        metrics = {f"{prefix}/{name}": value for name, value in results["metrics"].items()}
        mirror.add_to_run(run.record["id"], metrics, folder, f"evaluations/{label}")
    console.say(f"{folder} was already complete." if complete else f"Wrote {folder}: {', '.join(folder.files())}")
    return results


def _protocol(task: str, model: DualEncoder, job: Task) -> dict[str, Any]:
    protocol = {
        "task": task,
        "model_fingerprint": fingerprint(model),
        "data_fingerprint": job.split.dataset.fingerprint,
        "split": job.split.name,
        "samples": len(job.places),
        "groups": len(set(job.split.groups(job.places))),
        "image": {key: getattr(model.architecture.preprocess, key) for key in ("size", "resize")},
        "intervals": f"95%, the percentiles of {RESAMPLES:,} resamples",
        "resampled": "the groups",
    }
    return json.loads(json.dumps(protocol | job.protocol()))  # as it will be read back


def _print(results: dict[str, Any]) -> None:
    protocol, metrics = results["protocol"], results["metrics"]
    console.say(
        f"{protocol['task']} on {Location(results['dataset']).name} ({protocol['split']}): "
        f"{protocol['samples']:,} samples in {protocol['groups']:,} groups"
    )
    names = list(metrics)
    if len(names) > MOST_LINES:
        names = [name for name in names if name.count("/") < 2]
    rows = [(name, metrics[name], "{:.1f} to {:.1f}".format(*results["intervals"][name])) for name in names]
    console.table(("metric", "%", "95% interval"), rows)
    if len(names) < len(metrics):
        console.say(f"The scores by class are in {RESULTS}.")
    for way, chance in results.get("chance", {}).items():
        console.say(f"A random order scores {chance:.1f} in {way}.")
    undefined = protocol.get("undefined", [])
    if undefined:
        console.say(f"Undefined on this split, and left out: {_some(undefined)}.")
    for fraction, choice in results.get("selection", {}).items():
        if missed := sorted(set(choice["not_learned"]).difference(undefined)):
            console.say(f"Scored, although {fraction} has nothing to learn them from: {_some(missed)}.")


def _some(classes: list[str]) -> str:
    more = f" and {len(classes) - MOST_CLASSES:,} more" if len(classes) > MOST_CLASSES else ""
    return ", ".join(classes[:MOST_CLASSES]) + more
