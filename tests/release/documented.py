"""The commands of 477af60's manual, and how to run each in seconds. Only paths, towers, sizes and --local change."""

import re
import shlex
from pathlib import Path

from unireco.cli import COMMANDS

DOCUMENTED = Path(__file__).with_name("documented_commands.txt").read_text().splitlines()[1:]
REMOVED = ["--blend"]  # CHANGELOG.md says that each is gone
UPGRADE_STEPS = {"--views frontal": "--view_position frontal"}
SIGLIP = "google/siglip2-base-patch16-224"
RETIRED_RECIPES = {
    "--config small": "--config benchmarks/small.yaml",
    "--config finetune-siglip": f"--model.init {SIGLIP} --model.lora 8",
    "--config finetune-clip": "--model.init openai/clip-vit-base-patch16 --batch_size 128",
}

SUBSTITUTES = {
    r"s3://my-bucket/": "bucket/",
    r" /shared/": " shared/",
    r" --workers \d+| --local": "",
    r"\b(resnet50(\.tv_in1k)?|resnet18\.a1_in1k)(?= sets/)": "test_resnet",
    r"open_clip:RN50:openai|openai/clip-vit-base-patch16": SIGLIP,
    r"runs/photos/model(?= exports/timm)": "runs/mixed/model",  # a model with a timm tower
    r"--by sex": "--by site",  # the column that the manual's `shard` keeps
    r"runs/tuned/best-\{": "runs/tuned-3/best-{",
    r"(1\.6 --out runs/tuned)$": r"\1-3",
    r"00331": "00001",
    r"--test 1000": "--test 12",
    r"--(steps|epochs) \d+": r"--\1 1",
    r"--(folds|trials) \d+": r"--\1 2",
    r"--seeds [2-9]": "--seeds 1",
    r"--batch_size \d+": "--batch_size 8",
    r"--image_size \d+": "--image_size 32",
    r"batch_size 32 64 96": "batch_size 4 8",
    r"( [\d.]+ [\d.]+)( [\d.]+)+(?= |$)": r"\1",  # two values of a grid
}
# Commands that the manual takes for granted.
BEFOREHAND = [
    "unireco shard folder shared/raw shared/photos",
    "unireco evaluate probe runs/chest/model sets/chexpert --out evaluations/probe",
]
ORDER = ["shard", "check", "train", "sweep", "compare", "evaluate"]  # the others come last
WITHOUT_TIMM = ("align", "chest", "towers.yaml")


def runnable():
    """The words after `unireco` of each command, by its line, in an order in which each finds its inputs."""
    lines = [line for line in dict.fromkeys([*DOCUMENTED, *BEFOREHAND]) if not any(old in line for old in REMOVED)]
    commands = {line: _with_tiny_towers(_words(line)) for line in lines}
    _give_each_its_own_output(commands.values())
    return dict(sorted(commands.items(), key=lambda item: [*ORDER, item[1][0]].index(item[1][0])))


def _words(line):
    for old, new in (UPGRADE_STEPS | RETIRED_RECIPES).items():
        line = line.replace(old, new)
    for pattern, substitute in SUBSTITUTES.items():
        line = re.sub(pattern, substitute, line)
    line = line.replace("python -m pipeline.check", "unireco check")  # which only adds --model
    for name, command in COMMANDS.items():
        line = line.replace(f"python -m {command.module}", f"unireco {name}")
    return [*(each for word in shlex.split(line)[1:] for each in _expanded(word)), "--local"]


def _expanded(word):
    """As bash expands {a,b}."""
    if not (found := re.fullmatch(r"(.*?)\{(\w+(?:,\w+)+)\}(.*)", word)):
        return [word]
    return [each for choice in found[2].split(",") for each in _expanded(found[1] + choice + found[3])]


def _with_tiny_towers(words):
    """`documented_inputs` stands in for the hub's other models."""
    line, more = " ".join(words), {}
    if words[0] in ("train", "sweep", "compare") and "--runs" not in words and "/best-" not in line:
        recipe = words[words.index("--config") + 1] if "--config" in words else None
        more = {"--batch_size": 8, "--inputs.image_size": 32, "--inputs.max_tokens": 12}
        more |= {} if "--epochs" in words else {"--steps": 2}
        if "--vary batch_size" in line:
            del more["--batch_size"]
        if recipe == "flickr30k-reco":
            more["--model.init"] = SIGLIP
        elif recipe not in WITHOUT_TIMM and "--model.init" not in words:
            more |= {"--model.image": "test_resnet", "--model.pretrained": "false"}
        if words[0] == "compare":
            more["--seeds"] = 1
    if words[0] == "evaluate" and words[2] == "test_resnet":
        more = {"--pretrained": "false", "--image_size": 32}
    if words[:2] == ["evaluate", "finetune"]:
        more |= {"--batch_size": 8} | ({} if "--epochs" in words else {"--steps": 2})
    return words + [str(word) for flag in more.items() if flag[0] not in words for word in flag]


def _give_each_its_own_output(commands):
    """Pages use one name for different things. The first command keeps it."""
    taken = set()
    for number, words in enumerate(commands):
        place = words.index("--out") + 1 if "--out" in words else {"shard": 3, "export": 2}.get(words[0])
        if place and not {"--append", "--prepare"} & set(words):
            if words[place] in taken:
                words[place] += f"-{number}"
            taken.add(words[place])
