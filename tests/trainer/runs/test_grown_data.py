"""A data set grows while a run or a sweep is under way."""

import json
import pickle
import shutil

import pytest
import runs
import tiny
import torch

from infra.cluster import Allocation
from infra.errors import Stopped, UserError
from infra.storage import Location
from pipeline import DataSet, make_dataset
from pipeline.dataset import index
from trainer.embed import embed
from trainer.encoding.features import FeatureCache
from trainer.evaluation.leaks import find_leaks, training_sets
from trainer.evaluation.task import Split
from trainer.inference.embeddings import stored_embeddings
from trainer.launch.driver import run_job, run_manual
from trainer.launch.job import Job
from trainer.model.fingerprint import fingerprint
from trainer.model.loading import load_model
from trainer.runs import lineage
from tune.study import driver
from tune.study.coordinator import Coordinator
from tune.study.plan import Arm, StudyPlan
from tune.study.trial import COMPLETE


class Growing:
    """A data set of 16 + 4 + 4 samples with captions and classes. `append` adds to each split, and a new class."""

    def __init__(self, folder):
        self.raw, self.path = folder.with_name(f"{folder.name}-raw"), folder
        tiny.write_folder(self.raw, captions=True, classes=True, sizes={"train": 16, "val": 4, "test": 4})
        self._shard()

    def append(self, name="pink"):
        for split in ("train", "val", "test"):
            (self.raw / split / name).mkdir()
            for number in range(3):
                tiny.draw("red", "bar", f"{name}{split}{number}").save(
                    file := self.raw / split / name / f"{number}.png"
                )
                file.with_suffix(".txt").write_text(f"a bar number {number}")
        return self._shard(append=True)

    def update(self):
        """Remove a sample, correct one, and append."""
        for file in (self.raw / "train" / "red").glob("0.*"):
            file.unlink()
        next((self.raw / "val").rglob("*.txt")).write_text("a circle")
        self._shard(update=True)
        return self.append()

    def _shard(self, **flags):
        return make_dataset("folder", self.raw, self.path, local=True, shard_size=5, val=0, test=0, quiet=True, **flags)


@pytest.fixture
def growing(tmp_path):
    return Growing(tmp_path / "set")


@pytest.mark.parametrize("mapped", [False, True])
def test_each_earlier_state_opens_as_it_was(growing, monkeypatch, mapped):
    def seen(dataset):
        rows = [dataset.rows(split).tolist() for split in ("train", "val", "test", "all")]
        counts = [each.tolist() for each in dataset.tally("train")]
        return dataset.fingerprint, dataset.classes, rows, counts, dataset.index.to_pylist(), dataset.groups()

    if mapped:
        monkeypatch.setattr(index, "MAX_ROWS_IN_MEMORY", 0)
        monkeypatch.setattr(index, "BLOCK_ROWS", 7)
    sent = pickle.dumps(DataSet(growing.path))  # to a worker, which opens the index only later
    states = [seen(DataSet(growing.path)), seen(growing.append()), seen(latest := growing.append("grey"))]
    assert [seen(latest.as_of(fingerprint)) for fingerprint in latest.fingerprints] == states
    assert seen(pickle.loads(sent)) == states[0]
    with pytest.raises(IndexError):
        latest.as_of(states[0][0]).read(24)
    with pytest.raises(UserError, match="never had"):
        latest.as_of("0" * 12)


@pytest.mark.parametrize(("fold", "change"), [(None, Growing.update), ("1/2", Growing.append)])
def test_a_run_carries_on_with_the_samples_that_it_began_with(growing, tiny_config, tmp_path, capsys, fold, change):
    scored = Growing(tmp_path / "scored")
    scored.append("grey")  # so that it is another data set
    keys = {"fold": fold} if fold else {"val.data": [growing.path, scored.path], "val.every": 2}
    config = tiny_config(keys, data=[growing.path], batch_size=4, steps=4, out=tmp_path / "run")
    whole = run_job(Job(config.changed({"out": tmp_path / "whole"})), track=False)
    with pytest.raises(Stopped):
        run_job(Job(config.changed({"max_minutes": 1e-6})), track=False)
    latest, _ = change(growing), scored.append()

    assert run_manual(config)["metrics"] == whole["metrics"]
    said = capsys.readouterr().err
    assert (said.count("9 samples were appended"), said.count("set was updated")) == (1, 0 if fold else 1)
    assert runs.log(tmp_path / "run") == runs.log(tmp_path / "whole")
    runs.assert_same_weights(tmp_path / "run/model", tmp_path / "whole/model")
    assert Job(config.changed({"out": tmp_path / "new"})).fingerprints == {"set": latest.fingerprint}

    # The leak check counts the groups that it trained on, and not those that joined the train split later.
    trained = json.loads((tmp_path / "run/run.json").read_text())["samples"]
    trained["set"] -= 0 if fold else 1  # the update removed one
    moved = shutil.copytree(tmp_path / "run/model", tmp_path / "moved")
    assert find_leaks(Split.of(latest, "all"), training_sets(lineage.of_model(moved), [latest])).trained_on == trained


@pytest.mark.parametrize("given_out", [False, True])
def test_a_sweep_s_later_trials_do_too(growing, tiny_config, tmp_path, monkeypatch, given_out):
    monkeypatch.setenv("UNIRECO_HOME", str(tmp_path))
    out = tmp_path / "sweep" if given_out else None
    config = tiny_config({"loss.name": "reco"}, data=[growing.path], steps=1, out=out)
    plan, first = StudyPlan([Arm("reco", config, {"loss.lam": [0.1, 0.2]})]), DataSet(growing.path).fingerprint
    begun = driver._folder("sweep", plan, lambda pinned: {})
    begun.save()
    if given_out:  # as format 1's first sweeps
        record = begun.record_file.read_json()
        begun.record_file.write_json({key: value for key, value in record.items() if key != "data"})
    growing.append()

    folder = driver._folder("sweep", plan, lambda pinned: {})
    assert folder.id == begun.id
    _, trial = Coordinator(plan, folder, Allocation(1, 1, 0), print, keep_all_models=False).begin()
    assert trial(pytest.fail)["status"] == COMPLETE
    assert folder.run(folder.trials[0]).record["data"] == {"set": first}


def test_stored_embeddings_serve_a_split_whose_shards_lie_apart(growing, model, tmp_path):
    split, encoder = Split.of(growing.append(), "val"), load_model(model)
    embed(model, growing.path, tmp_path / "embedded", local=True, gpus_per_worker=0, precision="fp32")
    stored = torch.cat(list(stored_embeddings(Location(tmp_path / "embedded"), fingerprint(encoder), split)))
    torch.testing.assert_close(
        stored, split.vectors(encoder, split.encode(FeatureCache(encoder, keep=False, precision="fp32")))
    )
