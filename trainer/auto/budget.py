"""How the time limit is divided, and what the starts can afford within it."""

from collections.abc import Sequence
from typing import Any

from trainer.auto.contender import Contender
from trainer.auto.workload import Workload

# Shares of the time limit.
FOR_VAL = 0.25  # of all starts together
FOR_PROMPTS = 0.25
FOR_FIRST_SAMPLES = 0.08  # of each start
FOR_THE_RACE = 0.08
FOR_A_TRIAL = 0.02
FOR_THE_VERDICT = 0.15
FOR_AUGMENTING = 0.35  # the winner's run, if the user holds inputs.augment
FOR_A_START, FOR_AN_OPTIONAL_START = 0.6, 0.08  # with the fewest samples that it can be tried on
OVERRUN = 0.05  # by which the last stages may pass the limit, rather than be cut short

FEWEST_SCORED = 100  # samples of val and of test, however short the time
FEWEST_TEMPLATES = 2
SECONDS_FOR_RAY = 20.0  # to start the processes of its trials
SECONDS_FOR_OPTIONAL = 600  # on a CPU, a shorter limit does not even download the optional starts
SECONDS_TO_SAVE, SECONDS_A_GIGABYTE = 6.0, 12.0  # to load the winner again, and to save and upload it


def sizes_for(contenders: Sequence[Contender], load: Workload, limit: float) -> dict[str, Any]:
    """The `starts` that `limit` seconds allow, the `val` samples that all get, and their `templates` if not all."""

    def least(each: Contender) -> float:
        scoring = load.val.seconds(each.pace, FEWEST_SCORED) + load.test.seconds(each.pace, FEWEST_SCORED)
        return scoring + load.train.seconds(each.pace, load.fewest) + seconds_to_save(each)

    def is_affordable(each: Contender) -> bool:
        return least(each) <= limit * (FOR_AN_OPTIONAL_START if each.is_optional else FOR_A_START)

    kept = list(filter(is_affordable, contenders)) or [min(contenders, key=least)]
    config = kept[0].config

    val = load.val.limit_for(FOR_VAL * limit / sum(load.val.seconds_each(each.pace) for each in kept))
    val = config.val.max_samples if val == max(load.val.sizes, default=0) else max(val, FEWEST_SCORED)

    share = sum(load.prompts(each.config) * each.pace.text for each in kept) / (FOR_PROMPTS * limit)
    lines = max(len(entry.prompts or []) for entry in config.data)
    templates = max(int(lines / share), FEWEST_TEMPLATES) if share > 1 else None
    return {"starts": [each.name for each in kept], "val": min(val, config.val.max_samples), "templates": templates}


def seconds_to_save(contender: Contender) -> float:
    gigabytes = sum(weight.nbytes for weight in contender.features.model.parameters()) / 1e9
    return SECONDS_TO_SAVE + SECONDS_A_GIGABYTE * gigabytes
