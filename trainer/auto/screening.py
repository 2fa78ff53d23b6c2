"""The first stages of `auto`: load and time the starts, and give each the same time for its first trials.

So a quick start is judged on more training samples than a slow one, as it would be at the end.
"""

from dataclasses import asdict, replace
from tempfile import TemporaryDirectory

from infra import cluster, console
from infra.errors import UserError
from trainer.auto import budget
from trainer.auto.contender import Contender
from trainer.auto.encoders import Encoders, Pace, encoding_options, with_workers
from trainer.auto.race import Proposal, Race, best_of
from trainer.auto.record import COMPLETE, Candidate, RaceRecord
from trainer.auto.starts import starts_for
from trainer.auto.workload import Workload
from trainer.config import Config
from trainer.config.encoding import EncodingOptions
from trainer.config.layers import Keys
from trainer.data.pinned import PinnedDataSets
from trainer.runs.folder import RunFolder


def screen(config: Config, workload: Workload, record: RaceRecord, encoders: Encoders) -> list[Contender]:
    """The starts that the time allows, the best so far first. With no val split, there is only the list's first."""
    loaded = _load(config, workload, record, encoders, gpu=bool(encoders.allocation.gpus))
    contenders = _sized(loaded, config, workload, record)
    for contender in contenders:
        record.check_max_minutes()
        scores = contender.validator.score(contender.features)  # which also encodes val and the prompts
        stage = first_stage(contender)
        if scores and contender.is_joint and not record.of_start(contender.name):
            lines, score = [{"step": 0} | scores], scores[config.val.metric]
            untrained = Candidate(
                contender.name, "untrained", {}, (stage, -1), status=COMPLETE, lines=lines, score=score
            )
            record.candidates.append(untrained)
            console.say(untrained.line())
        contender.encode_within(budget.FOR_FIRST_SAMPLES * record.limit, record, "first")
        if not scores:
            return [contender]
        proposals = [Proposal(contender, move, required=True) for move in contender.first_moves()]
        Race(record, stage, proposals, 0).run(cluster.LocalExecutor(gpus_per_worker=0))
    return sorted(contenders, key=lambda each: first_score(each, record), reverse=True)


def first_stage(contender: Contender) -> str:
    return f"first of {contender.name}"


def first_score(contender: Contender, record: RaceRecord) -> float:
    """The best that a start scored in `screen`."""
    best = best_of([each for each in record.candidates if each.slot[0] == first_stage(contender)])
    return (best and best.score) or 0


def best_start(config: Config) -> Keys:
    """For a sweep that names no model: the keys that train the frozen heads of the start which screens best."""
    workload, options = Workload(config, PinnedDataSets()), encoding_options(config)
    console.say("Choosing the model to start from. Scores are on val.")
    with TemporaryDirectory() as folder, with_workers(options, options.executor()) as encoders:
        leader, *_ = screen(config, workload, RaceRecord(RunFolder(folder), config), encoders)
    console.say(f"The best is {leader.name}.\n")
    return {key: value for key, value in leader.keys.items() if key != "val.max_samples"}


def download_starts(config: Config) -> None:
    """Load each start that suits the data. Those for a GPU are included if `gpus_per_worker` asks for one."""
    workload, record = Workload(config, PinnedDataSets()), RaceRecord(RunFolder("."), config)  # it is never saved
    with with_workers(EncodingOptions(gpus_per_worker=0), cluster.LocalExecutor(gpus_per_worker=0)) as encoders:
        _load(config, workload, record, encoders, gpu=bool(config.gpus_per_worker))


def _load(config: Config, workload: Workload, record: RaceRecord, encoders: Encoders, *, gpu: bool) -> list[Contender]:
    """A start that cannot be had, or does not take the user's keys, is left out unless the user named it."""
    loaded, errors, sizes = [], [], record.decisions.get("sizes")
    for start in starts_for(config.starts, grey=workload.is_grey, gpu=gpu):
        is_too_much = start.optional and not gpu and record.limit < budget.SECONDS_FOR_OPTIONAL
        if is_too_much or (sizes and start.name not in sizes["starts"]):
            continue
        try:
            with record.downloading(), console.progress(f"Loading {start.name}"):
                loaded.append(Contender(start, config, workload, encoders))
        except UserError as error:
            if sizes or start.name in config.starts:
                raise
            errors.append(error)
            console.say(f"{start.name} is left out. {str(error).partition('. ')[0]}.")
    if not loaded:
        raise errors[0]
    return loaded


def _sized(loaded: list[Contender], config: Config, workload: Workload, record: RaceRecord) -> list[Contender]:
    """Time the starts, keep those that the time allows, and give them all the same val samples and prompts."""

    def time_all() -> dict[str, dict[str, float]]:
        return {each.name: asdict(Pace.of(each.features, workload.some, workload.texts)) for each in loaded}

    paces = record.decide("paces", time_all)
    loaded = [each for each in loaded if each.name in paces]
    for contender in loaded:
        contender.pace, contender.trial_seconds = Pace(**paces[contender.name]), budget.FOR_A_TRIAL * record.limit
    sizes = record.decide("sizes", lambda: budget.sizes_for(loaded, workload, record.limit))

    for contender in loaded:
        too_slow = "" if contender.name in sizes["starts"] else ", which is too slow for this time limit"
        console.say(f"{contender.name} encodes {1 / contender.pace.picture:,.1f} pictures a second{too_slow}.")
        contender.keys["val.max_samples"] = sizes["val"]
        data = [
            entry if asked.prompts or not entry.prompts else replace(entry, prompts=entry.prompts[: sizes["templates"]])
            for entry, asked in zip(contender.config.data, config.data, strict=True)
        ]
        contender.config = contender.config.changed({"data": data})
    return [each for each in loaded if each.name in sizes["starts"]]
