"""Cut each stored file short, and flip a byte in it. A command then gives the sound result, or exits 2 naming it."""

import json
import shutil
import sys
from types import SimpleNamespace

import damage
import pytest
import tiny
import yaml

from infra import cli
from infra.errors import Stopped
from pipeline import DataSet
from trainer.embed import embed
from trainer.launch.driver import run_job
from trainer.launch.job import Job
from unireco.cli import COMMANDS, command

pytestmark = pytest.mark.slow


def weights(folder):
    return next(folder.glob("model.safetensors")).read_bytes()


def trained(out, printed):
    return weights(out / "model")


# A command line, and what gives its result from its output folder and from what it printed.
TRAIN = "train --config {config} --out {out}"
READERS = {
    "shard": ("shard folder {raw} {data} --local --shard_size 16 --val 0 --test 0", lambda out, printed: printed),
    "check": ("check {data} --out {out}/page.html", lambda out, printed: (out / "page.html").read_bytes()),
    "train": (TRAIN, trained),
    "train heads": (f"{TRAIN} --model.init {{model}} --model.freeze both --inputs.augment none", trained),
    "resume": (TRAIN.replace("{out}", "{run}"), None),
    "evaluate": (
        "evaluate retrieval {model} {data} --out {out}",
        lambda out, printed: json.loads((out / "results.json").read_text())["metrics"],
    ),
    "embed": (
        "embed {model} {data} {out} --local",
        lambda out, printed: [part.read_bytes() for part in sorted(out.glob("part-*"))],
    ),
    "search": ("search {model} {data} --text red", lambda out, printed: printed),
    "search embeddings": ("search {model} {data} --text red --embeddings {embeddings}", lambda out, printed: printed),
    "predict": (
        "predict {model} {data} {out}/scores.csv --classes red blue --local",
        lambda out, printed: (out / "scores.csv").read_bytes(),
    ),
    "export": ("export {model} {out} --to timm", lambda out, printed: weights(out)),
}
READ_BY = {
    "data": ["shard", "check", "train", "evaluate", "embed", "search", "predict"],
    "model": ["train heads", "evaluate", "embed", "search", "predict", "export"],
    "embeddings": ["search embeddings"],
    "checkpoint": ["resume"],
    "cache": ["train heads", "evaluate", "search"],
}


@pytest.fixture(scope="module")
def stored(tiny_config, tmp_path_factory):
    root = tmp_path_factory.mktemp("damaged")
    sizes = {"train": 16, "val": 4, "test": 4}
    data = tiny.make_set(root / "data", captions=True, classes=False, sizes=sizes, shard_size=16)
    assert len(DataSet(data).manifest["shards"]) == 3
    config = tiny_config(data=[data], steps=3, checkpoint_every=1)
    (root / "config.yaml").write_text(yaml.safe_dump(config.to_dict()))

    def kill(line):
        if line["step"] == 3:
            raise Stopped

    with pytest.raises(Stopped):
        run_job(Job(config.changed({"out": root / "killed"})), track=False, on_line=kill)
    shutil.copytree(root / "killed", root / "complete")
    run_job(Job(config.changed({"out": root / "complete"})), track=False)
    embed(str(root / "complete" / "model"), str(data), str(root / "embeddings"), local=True)
    return SimpleNamespace(
        embeddings=root / "embeddings",
        raw=root / "data-raw",
        data=data,
        config=root / "config.yaml",
        model=shutil.copytree(root / "complete" / "model", root / "model"),
        killed=root / "killed",
        checkpoint=root / "killed" / "checkpoints" / "step-00000002",
    )


def test_every_command_is_tried():
    """A sweep and a comparison read these files through the `train` of each trial, and two commands read none."""
    assert {line.split()[0] for line, _ in READERS.values()} == set(COMMANDS) - {"sweep", "compare", "ui", "cache"}


@pytest.mark.parametrize(("kind", "reader"), [(kind, reader) for kind in READ_BY for reader in READ_BY[kind]])
def test_every_file(stored, kind, reader, tmp_path, monkeypatch, capsys):
    line, result = READERS[reader]
    out, run, cache = tmp_path / "out", tmp_path / "run", tmp_path / "cache"
    monkeypatch.setenv("UNIRECO_CACHE", str(cache))
    monkeypatch.setattr("trainer.launch.driver.find_spec", lambda name: None)  # MLflow reads none of these files

    def call():
        for folder in (out, run) if kind == "cache" else (out, run, cache):
            shutil.rmtree(folder, ignore_errors=True)
        if reader == "resume":
            shutil.copytree(stored.killed, run)
        name, *words = line.format(out=out, run=run, **vars(stored)).split()
        monkeypatch.setattr(sys, "argv", [name, *words])
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit:  # any other exception would be a traceback
            cli.run(command(name))
        printed, complaints = capsys.readouterr()
        if exit.value.code:
            return exit.value.code, complaints
        return 0, result(out, printed) if result else trained(run, printed)

    sound = call()
    assert sound[0] == 0
    folder = cache if kind == "cache" else getattr(stored, kind)
    files = [file for file in folder.rglob("*") if file.is_file() and file.stat().st_size and file.name != "README.md"]
    assert files
    for file in files:
        for harm in (damage.cut, damage.flip):
            with damage.restored(file):
                harm(file)
                code, found = call()
            may_fail = kind not in ("checkpoint", "cache")  # which have one before them, or can be made again
            assert (code, found) == sound or (may_fail and code == 2 and str(file) in found), (file, harm, found)
