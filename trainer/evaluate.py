"""Score a model on a data set. `TASK --help` lists a task's own flags."""

from typing import Any

from infra import cli
from infra.errors import unknown

LABELS = ["classes", "uncertain"]
FROZEN = ["frozen_image_layers", "frozen_batch_norm"]
BACKBONE = ["image_size", "resize", "pretrained"]
TRAINING = ["epochs", "steps", "batch_size", "lr", "augment"]

TASKS = {
    "retrieval": ("Recall at 1, 5 and 10, from texts to images and back.", []),
    "precision": (
        "The share of a query's 5, 10 and 50 nearest images that have its class.",
        ["queries", "features", *BACKBONE],
    ),
    "zero-shot": ("Classify by prompts made from the class names.", ["prompts", *LABELS]),
    "probe": (
        "Train a linear classifier on the frozen image backbone.",
        ["fractions", *LABELS, "seed", "protocol", *TRAINING, *BACKBONE],
    ),
    "finetune": (
        "Train the image backbone to classify. The model folder is not changed.",
        ["fractions", *LABELS, "seed", "loss", *TRAINING, "head_lr", *FROZEN, *BACKBONE],
    ),
    "similarity": (
        "Histograms of text-image and image-image cosines, positives and negatives apart.",
        ["prompts", *BACKBONE],
    ),
}

# A flag that is not given is not passed on, so that each default stands once, in its task.
FLAGS: dict[str, dict[str, Any]] = {
    "queries": {"help": "a table with the columns class, and text or image; unset: the data set's own queries"},
    "features": {"choices": ("backbone", "embedding"), "help": "image to image before the head (unset), or after it"},
    "prompts": {"help": "photo, chest, chest-pairs, or a file with a template a line; unset: by the source"},
    "classes": {"nargs": "+", "help": "only these classes, by id or name"},
    "uncertain": {"choices": ("ignore", "zeros", "ones"), "help": "what an uncertain label counts as; unset: ignore"},
    "fractions": {"nargs": "+", "type": float, "help": "percentages of the training groups; unset: 1 10 100"},
    "seed": {"type": int, "help": "decides which groups are drawn, and the batches; unset: 0"},
    "protocol": {
        "choices": ("fast", "paper"),
        "help": "fast (unset) fits features that are computed once; paper trains on augmented images, as set below",
    },
    "loss": {"choices": ("ce", "supcon"), "help": "ce (unset) trains a classifier; supcon contrasts, then probes"},
    "epochs": {"type": float, "help": "passes over the drawn labels; unset: 10, and at least 50 steps"},
    "steps": {"type": int, "help": "the length of each training, instead of --epochs"},
    "batch_size": {"type": int, "help": "unset: 64"},
    "lr": {"type": float, "help": "unset: 0.01 for probe, 0.0001 for finetune"},
    "head_lr": {"type": float, "help": "the learning rate of the new layers; unset: --lr"},
    "frozen_image_layers": {"type": int, "help": "keep the stem and this many stages as they are; unset: 0"},
    "frozen_batch_norm": {"type": bool, "help": "true keeps every batch norm as it is"},
    "augment": {"choices": ("none", "crop", "convirt"), "help": "unset: convirt for a chest source, otherwise crop"},
    "image_size": {"type": int, "help": "for a bare backbone; unset: 224"},
    "resize": {"choices": ("crop", "pad", "squash"), "help": "for a bare backbone; unset: crop"},
    "pretrained": {"type": bool, "help": "false gives a bare backbone random weights"},
}


def main(argv: list[str]) -> None:
    task = next((word for word in argv if word in TASKS), None)
    if task is None and argv and not argv[0].startswith("-"):
        raise unknown("task", argv[0], TASKS)
    description, flags = TASKS[task] if task else (__doc__, [])
    bare = ", or a timm name for a bare backbone" if "pretrained" in flags else ""

    parser = cli.Parser("trainer.evaluate", description)
    add = parser.add_argument
    add("task", metavar="TASK", choices=list(TASKS), help=f"one of {', '.join(TASKS)}")
    add("model", metavar="MODEL", help=f"a model folder, or anything that model.init takes{bare}")
    add("dataset", metavar="DATASET", help="a folder that pipeline.shard wrote")
    add("--split", default="test", help="train, val, test or all")
    add("--out", help="the folder for results.json; unset: one in UNIRECO_HOME/evaluations")
    add("--trust_code", action="store_true", help="import the module:Class towers that the model names")
    for flag in flags:
        add(f"--{flag}", **FLAGS[flag])
    given = {name: value for name, value in parser.parse_args(argv).as_dict().items() if value is not None}

    from trainer.evaluation.command import evaluate

    evaluate(**given)


if __name__ == "__main__":
    cli.run(main)
