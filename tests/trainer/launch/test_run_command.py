import shutil
import sys

import pytest
import tiny
import torch
import yaml

from infra import cli
from pipeline import make_dataset
from trainer import run


@pytest.fixture
def command(tiny_config, tmp_path, monkeypatch, capsys):
    """Run `trainer.run` on tiny towers, in an empty folder. Gives its exit code and all that it printed."""
    (tmp_path / "tiny.yaml").write_text(yaml.safe_dump(tiny_config().to_dict()))
    monkeypatch.chdir(tmp_path)

    def call(*flags):
        monkeypatch.setattr(sys, "argv", ["run", "--config", "tiny.yaml", "--out", "run", *map(str, flags)])
        with pytest.raises(SystemExit) as exit:
            cli.run(run.main)
        return exit.value.code, "".join(capsys.readouterr())

    return call


def test_it_trains_and_says_what_to_run_next(command, tmp_path, captioned):
    code, output = command("--loss.name", "infonce", "--loss.learn_tau", "false", "--optim.lr", "1e-3")
    settings = yaml.safe_load((tmp_path / "run" / "config.yaml").read_text())
    assert code == 0
    assert (settings["loss"]["learn_tau"], settings["optim"]["lr"]) == (False, 1e-3)
    assert f"unireco evaluate retrieval {tmp_path}/run/model {captioned}" in output


def test_the_hint_names_a_set_that_the_task_can_score(command, tmp_path, captioned, labelled):
    assert f"retrieval {tmp_path}/run/model {captioned}\n" in command("--data", labelled, captioned, "--steps", 1)[1]


def test_one_class_alone_is_refused_and_beside_captions_is_not_scored(command, tmp_path):
    one_class = {"captions": False, "classes": True, "sizes": {"train": 32, "val": 8}}
    raw = tiny.write_folder(tmp_path / "raw", **one_class)
    for folder in raw.glob("*/[gby]*"):
        shutil.rmtree(folder)
    make_dataset("folder", raw, tmp_path / "red", local=True, val=0, test=0, quiet=True)
    code, output = command("--data", "red", "--loss.name", "unicl")
    assert code == 2
    assert "Every training sample is of the class red" in output
    code, output = command(
        "--val.data", "red", "--data", "red", tiny.make_set(tmp_path / "c", captions=True, classes=False)
    )
    assert code == 0
    assert "No val split has texts or two classes" in output


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--data nowhere", "does not exist"),
        ("--config tinny", "The recipes are"),
        ("--optim.rl 1", "optim.rl"),
        ("--steps many", "steps"),
        (f"--seed {2**64}", "seed must be"),
        ("--model.image resnet17", "Did you mean"),
        ("--loss.name recco", "Did you mean reco"),
        ("--loss.tau 0.1", "tau"),
        ("--loss.name unicl --loss.lam 0.1", "lam"),
        ("--batch_size 64", "only 48 to train on"),
        ("--val.metric accuracy", "Choose from"),
        ("--workers 2", "--local runs in one process"),
        ("--local false --workers 3", "cannot share a batch of 8"),
        ("--local false --workers 4 --cpus_per_worker 999", "4 workers need 999 CPU"),
    ],
)
def test_a_mistake_exits_2_with_its_cause_and_writes_nothing(command, tmp_path, flags, cause):
    code, output = command(*flags.split())
    assert code == 2
    assert output.startswith("error: ")
    assert cause in output
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("local", ["true", "false"])
def test_a_gpu_that_is_not_there_exits_2(command, local):
    if torch.cuda.is_available():
        pytest.skip("this machine has a GPU")
    code, output = command("--local", local, "--gpus_per_worker", 1)
    assert code == 2
    assert "GPU" in output


@pytest.mark.parametrize(
    ("harm", "cause"),
    [
        (lambda folder: (folder / "manifest.json").unlink(), "no manifest.json"),
        (lambda folder: (folder / "shards/train-000001.tar").unlink(), "train-000001.tar"),
        (lambda folder: (folder / "shards/train-000002.tar").write_bytes(b"short"), "train-000002.tar"),
    ],
)
def test_a_broken_data_set_is_named_before_training(command, captioned, tmp_path, harm, cause):
    harm(shutil.copytree(captioned, tmp_path / "set"))
    code, output = command("--data", "set")
    assert code == 2
    assert cause in output
    assert not (tmp_path / "run").exists()


def test_a_folder_that_holds_something_else_is_left_alone(command, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "thesis.tex").write_text("mine")
    code, output = command()
    assert (code, [file.name for file in (tmp_path / "run").iterdir()]) == (2, ["thesis.tex"])
    assert "not a run" in output


def test_a_time_limit_exits_75_and_the_same_command_carries_on(command):
    assert command("--max_minutes", 1e-6)[0] == 75
    code, output = command()
    assert code == 0
    assert "Carrying on from step 1" in output


def test_the_demo_shards_its_emoji_and_shows_searches(text_encoder, home, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{home}/mlflow.db")
    monkeypatch.setenv("UNIRECO_HOME", str(tmp_path))
    towers = f"--model.image test_resnet --model.text {text_encoder} --model.pretrained false"
    run.main(f"--local --steps 2 --inputs.image_size 32 {towers}".split())
    output = capsys.readouterr().out
    assert "emoji (1,279)" in output
    assert "text_to_image/recall_10" in output
    assert "something to eat:" in output
    assert len(output.splitlines()) < 60
