"""Make fixtures/ with the release's own code: `cd tests && python -m release.make_fixtures [CHECKOUT]`.

Without a checkout of the release, its commit is taken from git. The fixtures stand for what users have stored, so they
are never made with later code, and never edited to make a test pass.
"""

import csv
import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import tiny
import yaml
from release import commands, surface
from release.commands import FIXTURES, call
from release.commands import MADE_IN as ROOT

RELEASE = "5fb1dc1"
RECIPE = {
    "data": [str(ROOT / "shapes")],
    "steps": 12,
    "batch_size": 8,
    "precision": "fp32",
    "log_every": 1,
    "model": {
        "image": "test_resnet",
        "image_options": {"channels": [8, 8, 4, 8], "stem_width": 4},
        "text": str(ROOT / "text-encoder"),
        "pretrained": False,
        "dim": 8,
    },
    "inputs": {"image_size": 64, "max_tokens": 16, "prompt_share": 0.25},
    "optim": {"lr": 0.003},
    "val": {"every": 0},
}


def write_inputs():
    from transformers import BertConfig, BertTokenizer

    (ROOT / "raw").mkdir()
    kinds = itertools.cycle(itertools.product(tiny.SHAPES, tiny.COLOURS))
    with (ROOT / "raw" / "shapes.csv").open("w") as file:
        table = csv.writer(file, lineterminator="\n")
        table.writerow(["image", "caption", "colour", "split"])
        for number, split in enumerate(["train"] * 16 + ["val"] * 8 + ["test"] * 8):
            shape, colour = next(kinds)
            tiny.draw(colour, shape, number).save(ROOT / "raw" / f"{number}.png")
            for caption in (f"a {colour} {shape}", f"{colour} {shape} number {number}"):
                table.writerow([f"{number}.png", caption, colour, split])
    (ROOT / "queries.csv").write_text("class,text\n" + "".join(f"{name},a {name} bar\n" for name in tiny.COLOURS))
    (ROOT / "recipe.yaml").write_text(yaml.safe_dump(RECIPE, sort_keys=False))

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *tiny.WORDS]
    BertTokenizer(vocab={word: number for number, word in enumerate(words)}).save_pretrained(ROOT / "text-encoder")
    sizes = {"hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}  # its draws differ between CPUs
    settings = BertConfig(vocab_size=len(words), max_position_embeddings=16, **sizes, **no_dropout)
    settings.save_pretrained(ROOT / "text-encoder")


@contextmanager
def as_if_killed(copy, name, count):
    """Copy a command's folder as a kill would leave it, just before the `count`th write of the file `name` is whole."""
    writes = itertools.count(1)

    def hook(event, arguments):
        if event == "os.rename" and Path(arguments[1]).match(name) and next(writes) == count:
            folder = Path(arguments[1]).parents[name.count("/")]
            shutil.copytree(folder, copy, ignore=shutil.ignore_patterns(".ray"))  # Ray's scratch is never read again

    sys.addaudithook(hook)
    yield
    assert copy.is_dir()


def make():
    write_inputs()
    with as_if_killed(ROOT / "half-shapes", "shards/*.tar", 3):
        call(commands.SHARD, ROOT, "shapes", "--local")

    call(commands.TRAIN, ROOT, "run")
    for _ in range(3):  # each attempt takes one step, saves and stops
        try:
            call(commands.TRAIN, ROOT, "half-run", "--max_minutes", 1e-9)
        except Exception as stop:
            assert getattr(stop, "exit_code", None) == 75, stop

    # The study is saved once at its start, and then as each trial begins and ends. So one trial is complete, one has
    # ended unrecorded, and one has not begun.
    with as_if_killed(ROOT / "half-sweep", "study.json", 5):
        call(commands.SWEEP, ROOT, None, "--cpus_per_worker", os.cpu_count() // 2 + 1)

    call(commands.EMBED, ROOT, "embeddings")
    call(commands.EXPORT, ROOT, "export")
    for command in commands.EVALUATE.values():
        call(command, ROOT)

    from trainer import load_model

    model = load_model(ROOT / "run" / "model")
    embedded = {"images": model.embed_images(commands.pictures(ROOT)), "texts": model.embed_texts(commands.TEXTS)}
    (ROOT / "embedded.json").write_text(json.dumps({kind: rows.tolist() for kind, rows in embedded.items()}) + "\n")
    (ROOT / "surface.json").write_text(json.dumps(surface.record(ROOT), indent=1) + "\n")


def main(checkout=None):
    with tempfile.TemporaryDirectory() as scratch:
        code = str(Path(checkout or scratch).absolute())
        if not checkout:
            archive = subprocess.check_output(["git", "archive", RELEASE], cwd=Path(__file__).parents[2])
            subprocess.run(["tar", "-x", "-C", code], input=archive, check=True)
        sys.path.insert(0, code)
        os.environ.update(
            PYTHONPATH=code,  # for Ray's workers
            UNIRECO_HOME=str(ROOT / "home"),
            UNIRECO_CACHE=f"{scratch}/cache",
            MLFLOW_TRACKING_URI=f"sqlite:///{scratch}/mlflow.db",
        )
        import trainer

        assert Path(trainer.__file__).is_relative_to(code)
        ROOT.mkdir()
        try:
            make()
            shutil.rmtree(FIXTURES, ignore_errors=True)
            shutil.copytree(ROOT, FIXTURES, ignore=shutil.ignore_patterns("mlflow*", "mlartifacts"))
        finally:
            shutil.rmtree(ROOT)


if __name__ == "__main__":
    main(*sys.argv[1:])
