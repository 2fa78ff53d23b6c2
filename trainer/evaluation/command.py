"""What `unireco evaluate` does around a task: open the inputs, store the results, and tell the user and MLflow."""

import json
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from infra import console, home, upgrade
from infra.commands import spelled
from infra.storage import Location
from infra.stored_folder import is_incidental
from infra.tracking import mirror
from pipeline.dataset.reader import DataSet
from trainer.config.encoding import AnyModel, EncodingOptions, name_of
from trainer.data.folds import Fold
from trainer.data.preview import is_grey, warn_if_enlarged
from trainer.encoding.features import FeatureCache
from trainer.encoding.workers import ModelHandle
from trainer.evaluation.classifiers.stored import CLASSIFIER, ClassifierOrigin, save_classifier
from trainer.evaluation.folder import PRECISIONS, REPORT, EvaluationFolder
from trainer.evaluation.identity import digest, identity_of
from trainer.evaluation.intervals import RESAMPLES
from trainer.evaluation.leaks import find_leaks, training_sets
from trainer.evaluation.reports.changes import CHANGES, Change, change_sections, changes_csv
from trainer.evaluation.reports.page import render_report
from trainer.evaluation.reports.predictions import PREDICTIONS
from trainer.evaluation.reports.summary import Summary
from trainer.evaluation.saved_work import SavedWork
from trainer.evaluation.scores import Scores
from trainer.evaluation.subgroups import Subgroups
from trainer.evaluation.task import Split, Task, Unsupported
from trainer.evaluation.tasks import TASKS
from trainer.evaluation.tasks.transfer import Transfer
from trainer.model.backbone import is_backbone
from trainer.runs import lineage
from trainer.runs.folder import RunFolder

MODELS = ("other", "model")  # what a report calls the model of --against, and MODEL


def without_leaks(
    job: Task, make_job: Callable[[Split], Task], model: str, against: str | None, as_published: bool
) -> tuple[Task, dict[str, Any]]:
    """The task for those of its samples that neither model has met, and what results.json says of the others."""
    scored = job.split.part(job.places)
    sets = training_sets(lineage.of_model(model), [scored.dataset])
    if against:
        theirs = training_sets(lineage.of_model(against), [scored.dataset])
        sets |= {f"{name} (for the other model)": each for name, each in theirs.items()}
    is_on_record = bool(sets)
    fingerprints = [each.fingerprint for each in sets.values() if each is not None and not isinstance(each, Fold)]
    if isinstance(job, Transfer) and scored.dataset.fingerprint not in fingerprints:
        sets[f"{scored.dataset.name} (for the classifier)"] = scored.dataset
    leaks = find_leaks(scored, sets, job.groups() - set(scored.column("group")))
    for note in leaks.notes:
        console.say(note)

    count = len(leaks.rows)
    facts = {
        "leaked": 0,
        "trained_on": leaks.trained_on if is_on_record or count else None,
        "as_published": as_published,
    }
    # Whoever asks for the scores of the very samples that were trained on gets them.
    if as_published or not count or (scored.name == "train" and count == len(scored.rows)):
        return job, facts
    try:
        if count < len(scored.rows):
            return make_job(leaks.left_out_of(job.split)), facts | {"leaked": count}
        cause = ""
    except Unsupported as error:
        cause = f" {error}"
    raise Unsupported(
        f"The model has met {count:,} of the {len(scored.rows):,} samples of {scored} in the train split of "
        f"{leaks.sources}, so too few are left to score.{cause} --as_published scores them all the same."
    )


class Models:
    """MODEL, and the model of --against if there is one. Each is loaded once, however many data sets it is scored on.

    Args:
        model, against: As the user named or loaded them.
        options: Where and how they run.
        backbone: The BackboneOptions that were given. They are for whichever of the two is a bare backbone.
    """

    def __init__(
        self, model: AnyModel, against: AnyModel | None, options: EncodingOptions, backbone: dict[str, Any]
    ) -> None:
        self.options, self.backbone = options, backbone
        self.models = [model, against] if against else [model]
        self._handles: dict[tuple[AnyModel, bool], ModelHandle] = {}

    def handles(self, dataset: DataSet) -> tuple[ModelHandle, ModelHandle | None]:
        own, *other = (self._handle(model, dataset) for model in self.models)
        return own, other[0] if other else None

    def _handle(self, model: AnyModel, dataset: DataSet) -> ModelHandle:
        if is_bare := is_backbone(name_of(model)):
            model = name_of(model)  # it is built with the BackboneOptions
        backbone = self.backbone if is_bare or not any(is_backbone(name_of(each)) for each in self.models) else {}
        if is_whole := is_bare and is_grey(dataset):  # a crop would cut off a film's lung bases or apices
            backbone = {"resize": "squash"} | backbone
        return self._handles.setdefault((model, is_whole), ModelHandle(model, self.options, backbone))


class Entrant(NamedTuple):
    """A model with its own copy of the task, which takes its prompts."""

    job: Task
    handle: ModelHandle

    def score(self, saved: SavedWork) -> Scores:
        with self.running() as cache:
            return self.job.run(cache, saved)

    def running(self) -> AbstractContextManager[FeatureCache]:
        dataset = self.job.split.dataset
        title = None if self.handle.executor.in_this_process else f"Encoding {dataset.name}"
        return self.handle.running(title, dataset.location)


class Evaluation:
    """One task on one data set. Making it loads the models, and writes nothing.

    Args:
        task: The task's name.
        own: The model.
        other: With --against, the model that it is compared with, on the same samples.
        leaks: What `without_leaks` gave.
        by: The column of --by.
    """

    def __init__(self, task: str, own: Entrant, other: Entrant | None, leaks: dict[str, Any], by: str | None) -> None:
        self.task, self.own, self.other, self.leaks = task, own, other, leaks
        self.subgroups = Subgroups(own.job, by) if by else None
        entrants = [own, other] if other else [own]
        bare = [is_backbone(each.handle.name) for each in entrants]
        for (job, _), is_bare in zip(entrants, bare, strict=True):
            # Both must answer the same queries. A classifier has none, and so may read its own model's embedding.
            if is_bare or (any(bare) and not isinstance(job, Transfer)):
                _drop_texts(job)
        for job, handle in entrants:
            job.use_prompts(handle.model.defaults.prompts)

        self.protocol = _protocol(task, *own) | ({"by": by} if by else {})
        self.identity = identity_of(task, *own, self.subgroups)
        if leaks["as_published"]:
            self.protocol["as_published"] = self.identity["as_published"] = True
        if other:
            protocol, identity = _protocol(task, *other), identity_of(task, *other, None)
            self.protocol["against"] = {
                key: value for key, value in protocol.items() if value != self.protocol.get(key)
            }
            self.identity["against"] = digest(identity | dict.fromkeys(PRECISIONS))
        split = own.job.split
        self.label = f"{split.dataset.name}-{split.name}-{task}-{digest(self.identity)[:8]}"

    def run(self, out: Location | None, *, show: bool = True) -> dict[str, Any]:
        """Score the model, unless the folder already holds the scores. Returns what results.json holds."""
        job, handle = self.own
        dataset = job.split.dataset
        folder = EvaluationFolder(out or default_folder(self.label), self.identity, self.protocol)
        for warning in job.warnings():  # before the work, which may take hours
            console.warn(warning)
        warn_if_enlarged(dataset, handle.model.architecture.preprocess.size)

        with folder.claim_results(any_precision=handle.options.precision == "auto") as stored:
            if stored and upgrade.is_old(stored):
                _show_old(folder.location, stored)
                return stored
            results = stored | self.leaks if stored else self._compute(folder)

        if show:
            Summary.of(job, results).print()
        if run := RunFolder.of_model(model := Location(handle.name)):
            earlier = "" if model == run.model else f"{model.name}/"
            prefix = f"{earlier}{dataset.name}/{job.split.name}/{self.task}"
            metrics = {f"{prefix}/{name}": value for name, value in results["metrics"].items()}
            mirror.add_to_run(run.record["id"], metrics, folder.shareable(), f"evaluations/{self.label}")
        if show:
            _say_where(folder.location, handle.name, was_complete=bool(stored))
        return results

    def _compute(self, folder: EvaluationFolder) -> dict[str, Any]:
        """Run the task, and write its files."""
        job, handle = self.own
        dataset = job.split.dataset
        theirs = self.other.score(folder.other_saved_work) if self.other else None
        with self.own.running() as cache:
            scores = job.run(cache, folder.saved_work)
            predictions = job.predictions(cache, scores)
        results = {"format": upgrade.FORMAT, "model": handle.name, "dataset": str(dataset.location), **self.leaks}
        results |= {"metrics": scores.metrics(), "intervals": scores.intervals(job.sample_sizes()), **folder.record}
        results |= {"chance_levels": job.chance(), "positives": job.positives()} | scores.details | predictions.details
        if self.subgroups:
            results["subgroups"] = self.subgroups.score(scores)
        if self.other and theirs:
            gaps = scores.gaps(theirs.measure, job.sample_sizes())
            results["against"] = {
                "model": self.other.handle.name,
                "metrics": theirs.metrics(),
                "gaps": {name: gap._asdict() for name, gap in gaps.items()},
            }
            change = Change(dataset.name, job, theirs, scores, gaps)
            if sections := change_sections(change, MODELS):
                predictions.sections[:0] = sections
                predictions.files[CHANGES] = changes_csv([change], MODELS)

        folder.begin(folder.record)
        predictions.write_csv(folder.location / PREDICTIONS)
        for name, content in predictions.files.items():
            (folder.location / name).write_bytes(content)
        if predictions.classifier:
            size, bare = dataset.manifest["settings"]["size"], handle.backbone or {}
            origin = ClassifierOrigin(handle.fingerprint, bare, job.split.views, size, dataset.dicom)
            save_classifier(folder.location, predictions.classifier, origin)
        report = render_report(Summary.of(job, results), job.warnings(), results, predictions, dataset)
        (folder.location / REPORT).write_text(report)
        folder.finish(results)
        return results


def default_folder(label: str) -> Location:
    return home.home() / "evaluations" / label


def _show_old(folder: Location, results: dict[str, Any]) -> None:
    console.table(["metric", "%"], list(results["metrics"].items()))
    console.say(f"{folder} was already complete.")
    console.warn("An earlier release computed these scores, by its own rules. For today's, give a new folder as --out.")


def _drop_texts(job: Task) -> None:
    if not job.takes_backbone:
        *others, last = (name for name, kind in TASKS.items() if kind.takes_backbone)
        raise Unsupported(
            "This task needs a text encoder, and a timm name is a bare image backbone. "
            f"Give a model folder, or choose {', '.join(others)} or {last}."
        )
    job.drop_texts()


def _protocol(task: str, job: Task, handle: ModelHandle) -> dict[str, Any]:
    model, precision = handle.model, handle.options.precision
    protocol = {
        "task": task,
        "model_fingerprint": handle.fingerprint,
        "data_fingerprint": job.split.dataset.fingerprint,
        "split": job.split.name,
        "samples": len(job.places),
        "groups": len(set(job.split.groups(job.places))),
        "image": {key: getattr(model.architecture.preprocess, key) for key in ("size", "resize")},
        "intervals": f"95%, Wilson's, for the effective sample size that {RESAMPLES:,} resamples give",
        "resampled": "the groups",
    }
    if job.split.views == "all":
        protocol["views"] = "the mean of all of a sample's images, wherever the first is named"
    if precision != "auto":
        protocol["precision"] = precision
    return json.loads(json.dumps(protocol | job.describe()))  # as it will be read back


def _say_where(folder: Location, model: str, was_complete: bool) -> None:
    files = [name for name in folder.files(recursive=False) if not is_incidental(name)]
    console.say(f"{folder} was already complete." if was_complete else f"Wrote {folder}: {', '.join(files)}")
    if CLASSIFIER in files:
        console.say(f"Use its classifier:  {spelled('predict', model, 'PICTURES', 'OUT.csv', '--classifier', folder)}")
