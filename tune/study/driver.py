"""Runs the trials of a sweep or a comparison: checks them first, and mirrors them to MLflow."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from infra import console, upgrade
from infra.cluster import Allocation, Executor
from infra.errors import Failure, Stopped, UserError
from infra.home import warn_if_fleeting
from infra.settings import differences
from infra.upgrade import Record
from trainer.config import Config, DataConfig, ValConfig
from trainer.data.overview import describe_exclusion
from trainer.data.pinned import PinnedDataSets
from trainer.data.suited_keys import with_data_keys
from trainer.evaluation.validation import rules_in_force
from trainer.launch import demo
from trainer.launch.attempt import shared_places
from trainer.launch.job import Job
from trainer.runs.folder import lasting_settings
from trainer.training.cached import can_cache
from tune.study import heldout
from tune.study.coordinator import Coordinator
from tune.study.folder import ERROR_FILE, StudyFolder, file_name, stored_studies
from tune.study.mlflow_runs import MirroredStudy
from tune.study.plan import Arm, StudyPlan
from tune.study.start import START
from tune.study.trial import FAILED

ExtraSettings = Callable[[PinnedDataSets], dict[str, Any]]


@contextmanager
def run_study(
    kind: str, plan: StudyPlan, *, keep_all_models: bool, more: ExtraSettings = lambda pinned: {}
) -> Iterator[MirroredStudy]:
    """Claim the study's folder and run its remaining trials. The caller writes the results inside the block.

    Args:
        kind: "sweep" or "comparison".
        plan: The trials.
        keep_all_models: Keep every complete trial's weights.
        more: Gives the settings besides the plan's that a rerun must repeat.

    Raises:
        Stopped: A signal or `max_minutes` ended it early. The same command carries on.
        Failure: No trial reached its end.
    """
    executor = plan.config.resources().executor()
    executor.check()
    demo.make_data(plan.config)
    with ExitStack() as stack:
        folder = _folder(kind, plan, more)
        for warning in folder.pinned.left_out(kind):
            console.warn(warning)
        stack.enter_context(folder.claim())
        if left := len(plan.slots) - folder.done():
            jobs = _checked_jobs(plan, folder)
            places = dict.fromkeys(place for job in jobs for place in shared_places(job.config, job.run))
            allocation = stack.enter_context(executor.start(*places, runs=left))
            folder.reopen()
            folder.save()
            _announce(plan, folder, allocation, executor.describe(allocation), jobs[0])
        else:
            console.say(f"The {kind} in {folder.location} is complete.")
        mirrored = MirroredStudy(folder)
        stack.enter_context(mirrored.following())
        if left:
            _train(plan, folder, executor, allocation, keep_all_models)
        if not folder.best_trials():
            first = folder.trials[0]
            raise Failure(f"No trial reached its end. Trial 0 {first.status}: {first.note} See {folder.location}.")
        yield mirrored


def shared_validation(
    runs: Sequence[tuple[Config, PinnedDataSets]], test_data: Sequence[DataConfig] = ()
) -> dict[str, Any]:
    """The validation settings that these runs share. Raises UserError if they differ, as scores would not compare."""
    rules = [config.val.scoring_rules() for config, _ in runs]
    usual = ValConfig().scoring_rules()
    chosen = {key: value for key, value in rules[0].items() if value != usual[key]}
    if any(own != rules[0] for own in rules):  # as an earlier release's defaults do, which may not matter on this data
        rules = [rules_in_force(config.val, [*config.scored_data(), *test_data], pinned) for config, pinned in runs]
    first, *others = (
        {
            "val.data": [
                f"{entry.name} ({pinned.open(entry.path).fingerprint[:12]})" for entry in config.scored_data()
            ],
            "val.metric": config.val.metric,
            "val.max_samples": config.val.max_samples,
        }
        for config, pinned in runs
    )
    for other, own in zip(others, rules[1:], strict=True):
        if changes := differences(first | rules[0], other | own):
            raise UserError(f"These runs are validated differently: {changes}. Give them all the same val keys.")
    return first | chosen


def _folder(kind: str, plan: StudyPlan, more: ExtraSettings) -> StudyFolder:
    """The study's folder. One that has begun keeps the data and the defaults that it began with."""
    data = "+".join(str(entry.name) for entry in plan.config.data)
    name, out = file_name(data, "+".join(arm.name for arm in plan.arms)), plan.config.out

    def settings_of(asked: StudyPlan, pinned: PinnedDataSets) -> dict[str, Any]:
        for config in asked.configs:  # also what only some trials use
            for entry in config.data:
                pinned.open(entry.path)
            pinned.exclusion(config)
        return json.loads(json.dumps(_settings(asked, pinned) | more(pinned)))

    for location, record in stored_studies(kind, out, name).items():
        # With no --out, a finished study is found only on today's data, so that a grown data set gets a new one.
        goes_on = out or not (location / "results.json").exists()
        pinned = PinnedDataSets(record["data"], record.get("exclusions", [])) if goes_on else PinnedDataSets()
        # The command is tried as it stands first, since stored values override each trial's model and data.
        for arms in (plan.arms, [_as_begun(arm, record, bool(out)) for arm in plan.arms]):
            as_begun = replace(plan, arms=[_suited(arm, pinned) for arm in arms])
            settings = settings_of(as_begun, pinned)
            if is_same := not differences(record["settings"], settings):
                break
        if out or is_same:
            plan.use(as_begun.arms)
            return StudyFolder(kind, str(location), name, settings, pinned)
    pinned = PinnedDataSets()
    plan.use([_suited(arm, pinned) for arm in plan.arms])
    return StudyFolder(kind, out, name, settings_of(plan, pinned), pinned)


def _suited(arm: Arm, pinned: PinnedDataSets) -> Arm:
    """The arm with the keys that its data decides, so that the study stores the values that its trials run with."""
    config = arm.config.changed({"loss.name": arm.config.loss.name})  # its axes are those of this loss
    return replace(arm, config=with_data_keys(config, [pinned.open(entry.path) for entry in config.data]))


def _as_begun(arm: Arm, record: Record, is_named: bool) -> Arm:
    """The arm, with a stored study's value for each key that the user leaves open.

    A study that --out does not name must match the command. It gives only the values that were once the defaults.
    """
    layers, known = arm.config.layers, lasting_settings(arm.config) | arm.config.val.scoring_rules()
    own = {key.removesuffix(f" of {arm.name}"): value for key, value in record["settings"].items()}
    layers = replace(layers, recipe=upgrade.recipe(layers.recipe_name, layers.recipe, own))
    if not is_named:
        own = upgrade.former_defaults(own, record)
    stored = {
        key: value
        for key, value in own.items()
        if key in known and key not in layers.recipe and not key.startswith("data") and not isinstance(value, list)
    }
    return replace(arm, config=Config.of_layers(layers.resuming(stored)))


def _settings(plan: StudyPlan, pinned: PinnedDataSets) -> dict[str, Any]:
    """All that decides the study's result. A folder is carried on only with the same."""
    losses = [arm.name for arm in plan.arms]
    settings: dict[str, Any] = {"losses": losses, "trials": plan.draws, "stop_early": plan.stop_early}
    if plan.config.layers.recipe_name == START:
        settings[START] = dict(plan.config.layers.recipe)
    for arm in plan.arms:
        own = lasting_settings(arm.config) | arm.axes
        own.setdefault("data", [pinned.open(entry.path).fingerprint[:12] for entry in arm.config.data])
        if exclusion := pinned.exclusion(arm.config):
            own["exclude sha256"] = exclusion["sha256"]
        settings |= {f"{key} of {arm.name}" if plan.arms[1:] else key: value for key, value in own.items()}
    return settings | shared_validation([(config, pinned) for config in plan.configs])


def _checked_jobs(plan: StudyPlan, folder: StudyFolder) -> list[Job]:
    """Refuse now what every trial of some setting would refuse later, and download each model once."""
    if any(config.watch for config in plan.configs):
        raise UserError("Trials score no watched data sets. Drop watch, and name them in --test_data of a comparison.")
    distinct = {
        repr((config.data, config.fold, config.batch_size, config.model, config.inputs)): config.changed(
            {"out": str(folder.scratch / "0")}
        )
        for config in plan.configs
    }
    jobs = [Job(config, pinned=folder.pinned.unopened()) for config in distinct.values()]
    if not all(job.validator.names for job in jobs):
        raise UserError("No data set has a val split, so trials cannot be scored. Shard with one, or give --val.data.")
    for job in jobs if plan.resamples else ():
        heldout.require_tests(job.config, folder.pinned)
    for job in jobs:
        job.prepare()
    for warning in dict.fromkeys(warning for job in jobs for warning in job.warnings):
        console.warn(warning)
    return jobs


def _announce(plan: StudyPlan, folder: StudyFolder, allocation: Allocation, where: str, job: Job) -> None:
    names, data = " and ".join(arm.name for arm in plan.arms), " + ".join(job.samples)
    console.say(f"{len(plan.slots)} trials of {names} on {data}: {allocation.at_once} at a time, each {where}.")
    for line in describe_exclusion(job.mix):
        console.say(line)
    if can_cache(job.config, job.mix):
        console.say("The encoders are frozen, so their features are computed once and shared.")
    if done := folder.done():
        console.say(f"Carrying on: {done} are done.")
    warn_if_fleeting(folder.location, "The folder", "Give --out on a shared mount or in an object store.")


def _train(
    plan: StudyPlan, folder: StudyFolder, executor: Executor, allocation: Allocation, keep_all_models: bool
) -> None:
    total = len(plan.slots)
    with console.progress("Trials", total, folder.done()) as report:
        coordinator = Coordinator(plan, folder, allocation, report, keep_all_models=keep_all_models)
        for until in plan.rounds:
            coordinator.until = until
            if folder.ended(until) < until:
                executor.run_trials(coordinator, allocation, folder.scratch)
            if folder.ended(until) < until:
                break
    if (ended := folder.ended(total)) < total:
        raise Stopped(f"Stopped after {ended} of {total} trials, in {folder.location}. The same command carries on.")
    if failed := sum(trial.status == FAILED for trial in folder.trials):
        console.warn(
            f"{failed} of {total} trials failed: see trials/N/{ERROR_FILE}. The same command tries them again."
        )
