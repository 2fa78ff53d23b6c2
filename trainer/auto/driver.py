"""From data and a time limit to a finished run with its verdict."""

import signal
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from infra import cluster, console, signals
from infra.home import output, warn_if_fleeting
from infra.wording import plural
from trainer.auto import budget, top_layers
from trainer.auto.encoders import Encoders, encoding_options, with_workers
from trainer.auto.mlflow_runs import MirroredRace
from trainer.auto.planner import Choice, Planner
from trainer.auto.record import RaceRecord, with_earlier_keys
from trainer.auto.workload import Workload
from trainer.config import MACHINE_KEYS, Config, DataConfig, Layers, flatten
from trainer.data.pinned import PinnedDataSets
from trainer.encoding.features import FeatureCache
from trainer.evaluation.reports.run_page import CandidateRow
from trainer.evaluation.validation import Validator
from trainer.evaluation.verdict import Judge
from trainer.launch.attempt import shared_places
from trainer.launch.driver import mirrored, remove_unkept, run_job
from trainer.launch.job import Job, new_run_folder
from trainer.launch.verdict import write_verdict
from trainer.runs.folder import AUTO, RunFolder
from trainer.training.cached import can_cache

HOLD_OUT = 0.5  # of val, for the verdict, if there is no test split


def run_auto(config: Config) -> dict[str, Any]:
    """Plan, train and judge, or go on with that in `config.out`. Returns what `train` does."""
    run = RunFolder(output(config.out or new_run_folder(config, AUTO)))
    config = Config.of_layers(with_earlier_keys(config.layers, run).changed({"out": str(run.location)}))
    record, pinned = RaceRecord(run, config), run.pinned()
    config = _with_samples_for_a_verdict(config, pinned)
    workload = Workload(config, pinned)
    data = {name: dataset.fingerprint for name, dataset in zip(workload.samples, workload.datasets, strict=True)}
    options = encoding_options(config)
    executor, planner = options.executor(), Planner(config, workload, record)

    with run.claim() as earlier, _stopping_at_signals(record):
        record.read()
        run.require_same_data(data, workload.samples)
        if not earlier:
            others = [fingerprint for fingerprint in pinned.fingerprints() if fingerprint not in data.values()]
            first = {"id": uuid.uuid4().hex, "data": data, "samples": workload.samples, "recipe": AUTO}
            run.begin(first | {"val_data": others, "exclusions": pinned.exclusions})
            record.save()
        for warning in pinned.left_out("run"):
            console.warn(warning)
        is_done = run.is_finished() and run.report_file.exists() and not _watches_others(config, run)
        executor = cluster.LocalExecutor() if is_done else executor
        with executor.start(*shared_places(config, run)):
            with mirrored(MirroredRace(record)) as mirror:
                if "plan" not in record.decisions:
                    _announce(record, workload)
                    if mirror:
                        mirror.wait_for_first_pass()
                plan = record.decide("plan", lambda: planner.plan(executor))
                job = Job(_planned(plan["config"], config), keep_checkpoints=False)
                results = _run_winner(job, record, plan)
            if not is_done:
                with with_workers(options, executor) as encoders:
                    _judge(job, planner, plan, encoders)
    for note in plan["notes"]:
        console.say(note)
    return results | {"verdict": run.verdict_file.read_json() if run.verdict_file.exists() else None}


@contextmanager
def _stopping_at_signals(record: RaceRecord) -> Iterator[None]:
    """End at Ctrl-C or SIGTERM with a cure that names the run folder. All that was decided is saved already."""
    try:
        with signals.handled_by(signal.default_int_handler):
            yield
    except KeyboardInterrupt:
        raise record.stopped() from None


def _with_samples_for_a_verdict(config: Config, pinned: PinnedDataSets) -> Config:
    """If a data set has no test split, a part of val is kept from all that chooses, as long as both can be scored."""

    def judged(config: Config) -> set[str]:
        return {part.data for part in Judge(config, pinned).parts}

    with console.quiet():  # these also refuse bad keys, before any model is loaded
        if judged(config) >= Validator(config, pinned).tasks.keys() or "val.hold_out" in config.layers.chosen():
            return config
        divided = config.changed({"val.hold_out": HOLD_OUT})
        return divided if judged(divided) > judged(config) and Validator(divided, pinned).names else config


def _watches_others(config: Config, run: RunFolder) -> bool:
    """Whether the user now names data sets to watch that the stored verdict lacks."""
    watched = {each["data"] for each in run.verdict_file.read_json()["watch"]} if run.verdict_file.exists() else set()
    return not watched.issuperset(entry.name for entry in config.watch)


def _announce(record: RaceRecord, workload: Workload) -> None:
    data = " + ".join(f"{name} ({samples:,})" for name, samples in workload.samples.items())
    console.say(f"Finding the best model for {data} within {record.limit / 60:g} min. Scores are on val.")
    for line in workload.exclusion_lines:
        console.say(line)
    if record.decisions:
        console.say(f"Carrying on after {plural(len(record.candidates), 'candidate')}.")
    warn_if_fleeting(record.run.location, "The run folder", "Give --out on a shared mount or in an object store.")


def _planned(settings: dict[str, Any], asked: Config) -> Config:
    """A config of the plan, on this machine and with the data sets where they are now."""
    keys = {key: value for key, value in flatten(settings).items() if key not in MACHINE_KEYS}
    # A stored module:Class is imported only if the user names it again, which a file among the starts may do.
    stored = keys if asked.starts else Layers(asked=(asked.layers.chosen(),)).resuming(keys).stored
    machine = {key: value for key, value in asked.layers.chosen().items() if key in MACHINE_KEYS}
    pairs = zip(asked.data, DataConfig.list_of(settings["data"]), strict=True)
    data = [replace(now, prompts=was.prompts) for now, was in pairs]
    layers = Layers(recipe=stored, recipe_name=AUTO, asked=(machine,))
    return Config.of_layers(layers.changed({"data": data, "workers": 1}))


def _run_winner(job: Job, record: RaceRecord, plan: Choice) -> dict[str, Any]:
    """Make the winner the run in the folder. Heads are trained again, in this process, which has their features."""
    winner = None if plan["winner"] is None else record.candidates[plan["winner"]]
    if winner:
        console.say(f"\nThe best is {winner}.")
    if winner and winner.kind == "layers":
        top_layers.adopt(job)
    top_layers.discard(job.run)
    if results := job.run.results():
        remove_unkept(job)
        return results | {"out": job.config.out}
    here = cluster.LocalExecutor(gpus_per_worker=0 if job.config.gpus_per_worker == 0 else None)
    with console.quiet():
        return run_job(job, track=False, executor=here if can_cache(job.config, job.mix) else None)


def _judge(job: Job, planner: Planner, plan: Choice, encoders: Encoders) -> None:
    """Write the verdict and the report, on as many samples as there is time for."""
    config, run, asked, record = job.config, job.run, planner.config, planner.record

    def samples() -> int:
        prompts, a_sample = plan["verdict_seconds"]
        affordable = (record.left + budget.OVERRUN * record.limit - prompts) / a_sample
        each = int(affordable / max(len(config.scored_data()) + len(config.watch), 1))
        return min(max(each, budget.FEWEST_SCORED), asked.val.max_samples)

    judge, verdict = Judge(config, job.pinned, record.decide("verdict samples", samples)), None
    if judge.can_judge or config.watch:
        with console.progress("Scoring the verdict"):
            verdict = judge.verdict(_trained(job, planner, encoders), _start(job, planner, plan, encoders))
    else:
        console.say("There is no verdict, since no test or val split has enough samples with texts or classes.")
    rows, curves = [], {}
    for number, each in enumerate(record.candidates):
        name = f"{number}: {each.settings or each.kind}"
        rows.append(CandidateRow(name, each.start, each.samples, each.score, each.status, number == plan["winner"]))
        curves[name] = [(line["step"], line[config.val.metric]) for line in each.lines] if len(each.lines) > 2 else []
    write_verdict(run, verdict, sorted(rows, key=lambda row: -(row.score or 0)), curves, plan["notes"])


def _trained(job: Job, planner: Planner, encoders: Encoders) -> FeatureCache:
    """The features of the run's model. If only its heads trained, they are the leader's."""
    if planner.leader and job.config.model.freeze == "both":
        return encoders.take_over(planner.leader).with_heads_of(job.load_saved(job.run.model).eval())
    return encoders.open(job.config.changed({"model.init": str(job.run.model)}), job.dicom)


def _start(job: Job, planner: Planner, plan: Choice, encoders: Encoders) -> tuple[str, FeatureCache] | None:
    """The name and the features of the start to beat. It is loaded only if an earlier command made the plan."""
    if not (baseline := plan["baseline"]):
        return None
    if planner.baseline:
        return baseline["name"], encoders.take_over(planner.baseline)
    return baseline["name"], encoders.open(_planned(baseline["config"], planner.config), job.dicom)
