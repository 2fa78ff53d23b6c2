"""A sample's text may be a patient's report, so no log, message or MLflow record holds one."""

import layouts
import pytest
import tiny
import yaml

from infra.errors import UserError
from pipeline import make_dataset
from trainer import embed, evaluate, predict, run, search
from trainer.evaluation.tasks import TASKS
from trainer.model.prompts import Prompts
from tune import sweep_lambda

MARKER = "zqxmarker"


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    """A table whose every report begins and ends with the marker. Some are too long for the model."""
    raw, rows = tmp_path_factory.mktemp("reports"), []
    for number in range(48):
        colour, split = list(tiny.COLOURS)[number % 4], ("train", "train", "val", "test")[number // 12]
        tiny.draw(colour, "square", number).save(raw / f"{number}.png")
        report = f"{MARKER} is seen. There is {f'a {colour} bar ' * (number % 9)}{MARKER}"
        rows.append((f"{number}.png", report, colour, split))
    layouts.write(raw, {"t.csv": layouts.as_csv(("image", "findings", "label", "split"), *rows)})
    make_dataset("table", raw / "t.csv", raw / "set", local=True, val=0, test=0, quiet=True)
    return raw


def test_no_command_prints_a_text_or_sends_one_to_mlflow(reports, tiny_config, home, tmp_path, capfd):
    dataset, model, config = reports / "set", tmp_path / "run/model", tmp_path / "config.yaml"
    keys = tiny_config({"model.freeze": "both", "inputs.augment": "none"}, data=[dataset], steps=2)
    config.write_text(yaml.safe_dump(keys.to_dict()))
    queries = tmp_path / "queries.csv"
    queries.write_text(layouts.as_csv(("class", "text"), ("red", f"{MARKER} red")))
    boxes = [(f"{number}.png", "red", 0, 0, 0.5, 0.5) for number in range(100)]
    (tmp_path / "boxes.csv").write_text(layouts.as_csv(("id", "class", "x", "y", "w", "h"), *boxes))
    flags = {"precision": ["--queries", queries], "probe": ["--fractions", 100]}
    flags["grounding"] = ["--boxes", tmp_path / "boxes.csv"]
    flags["finetune"] = ["--fractions", 100, "--steps", 1, "--batch_size", 4]

    def call(command, *words):
        command.main([*map(str, words), "--local"])

    call(run, "--config", config, "--out", model.parent)
    call(sweep_lambda, "--config", config, "--out", tmp_path / "sweep", "--losses", "reco", "--lam", 0.3, 0.6)
    for task in TASKS:
        call(evaluate, task, model, dataset, "--out", tmp_path / task, *flags.get(task, []))
    call(predict, model, dataset, tmp_path / "scores.csv")
    call(embed, model, dataset, tmp_path / "embeddings")
    call(search, model, dataset, "--text", "red", "--out", tmp_path / "hits.html", "--top_maps", 1)
    printed = "".join(capfd.readouterr())
    assert "Training" in printed
    assert MARKER not in printed
    assert MARKER in (tmp_path / "hits.html").read_text()  # a page is the user's own file

    in_mlflow = [*home.glob("mlflow.db*"), *(home / "artifacts").rglob("*")]
    assert len(in_mlflow) > 5
    for file in [*in_mlflow, *model.parent.rglob("*"), *(tmp_path / "sweep").rglob("*")]:
        assert not (file.is_file() and MARKER.encode() in file.read_bytes()), file


def test_a_file_of_reports_that_is_given_as_prompts_is_not_quoted(tmp_path):
    (tmp_path / "reports.txt").write_text(f"There is {{}}.\n\n{MARKER} is seen.\n")
    with pytest.raises(UserError, match="on line 3") as refusal:
        Prompts.of(str(tmp_path / "reports.txt"))
    assert MARKER not in str(refusal.value)
