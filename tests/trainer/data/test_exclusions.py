"""`exclude` leaves samples out of training, and a run remembers which."""

import layouts
import numpy as np
import pytest
import runs
import tiny

from infra.cluster import Allocation
from infra.errors import Stopped, UserError
from pipeline import DataSet, make_dataset
from pipeline.dataset.index import Tally
from trainer.data.exclusions import read_exclusion
from trainer.data.mix import Mix
from trainer.data.overview import describe_exclusion
from trainer.launch.driver import run_job, run_manual
from trainer.launch.job import Job
from tune.study import driver
from tune.study.coordinator import Coordinator
from tune.study.plan import Arm, StudyPlan


@pytest.fixture
def listing(tmp_path):
    """`listing(folder, rows)` is a file with the ids of these samples, and any `others`."""

    def write(folder, rows, others=()):
        ids = [*DataSet(folder).take("id", rows).to_pylist(), *others]
        (tmp_path / "out.csv").write_text("\n".join(["id", *ids]))
        return tmp_path / "out.csv"

    return write


@pytest.mark.parametrize("keys", [{}, {"max_samples": 15}, {"fold": "1/2"}])
def test_no_batch_has_an_excluded_sample_and_the_counts_are_of_the_rest(tiny_config, captioned, listing, keys):
    dataset = DataSet(captioned)
    train = dataset.rows("train")
    rows = np.concatenate([train[:10], train[12::4], dataset.rows("test")[:2]])  # the first are a whole shard
    mix = Mix(tiny_config(keys, exclude=listing(captioned, rows), batch_size=4))
    (member,) = mix.members
    rest = np.setdiff1d(member.dataset.rows("train"), rows)

    assert set(np.concatenate([mix.take(step)[:, 2] for step in range(100)])) == set(member.rows) <= set(rest)
    assert len(member.train) == keys.get("max_samples", len(rest))
    counted = Tally.zeros(len(dataset.manifest["shards"]))
    counted.add(dataset.index.take(member.rows))
    assert [each.sum() for each in member.train.tally] == [each.sum() for each in counted]


def test_it_says_what_became_of_each_id(tiny_config, captioned, listing):
    dataset = DataSet(captioned)
    rows = [*dataset.rows("train")[[0, 1, 2, 2]], *dataset.rows("val")[:2]]
    said = " ".join(describe_exclusion(Mix(tiny_config(exclude=listing(captioned, rows, ["gone"])))))
    for expected in ("leaves out 3 training samples of captioned", "2 samples outside training", "1 id matched no"):
        assert expected in said


def test_a_file_that_cannot_be_meant_is_refused(tiny_config, captioned, listing, tmp_path):
    with pytest.raises(UserError, match="no file"):
        Mix(tiny_config(exclude=tmp_path / "absent.csv"))
    with pytest.raises(UserError, match="No sample of captioned has any of the ids"):
        Mix(tiny_config(exclude=listing(captioned, [], ["x"])))
    with pytest.raises(UserError, match="names every training sample"):
        Mix(tiny_config(exclude=listing(captioned, DataSet(captioned).rows("train"))))
    assert len(Mix(tiny_config(exclude=listing(captioned, []))).members[0].train) == 48


def test_ids_are_found_as_a_spreadsheet_saves_them(tmp_path):
    ids = ["007", "12", "=1+1", "a;b é", "03", "3", "04", "004"]
    for number in range(len(ids)):
        tiny.draw("red", "bar", number).save(tmp_path / f"{number}.png")
    rows = [(name, f"{number}.png", "a bar") for number, name in enumerate(ids)]
    layouts.write(tmp_path, {"t.csv": layouts.as_csv(("id", "image", "text"), *rows)})
    options = {"id_column": "id", "val": 0, "test": 0, "local": True, "quiet": True}
    dataset = make_dataset("table", tmp_path / "t.csv", tmp_path / "set", **options)

    saved = 'problem;ID\r\ncopy;7\r\ncopy;12.0\r\n;\'=1+1\r\n;"a;b é"\r\n;3\r\n;4\r\n;\r\n'
    (tmp_path / "out.csv").write_text(saved, "utf-8-sig")
    exclusion = read_exclusion(str(tmp_path / "out.csv"), {"set": dataset})
    assert set(dataset.take("id", exclusion["rows"][dataset.fingerprint]).to_pylist()) == {*ids[:4], "3"}
    assert exclusion["unmatched"] == 1  # 4 could be either of two


def test_an_id_that_two_data_sets_have_needs_its_data_set_named(tiny_config, captioned, listing, tmp_path):
    other = tiny.make_set(tmp_path / "other", captions=True, classes=False, seed=1, sizes={"train": 12})
    config = tiny_config(data=[captioned, other], exclude=(file := listing(other, [0])))
    with pytest.raises(UserError, match="Several data sets have the id"):
        Mix(config)
    file.write_text(f"id,data\n{DataSet(other).read(0).id},other\n")
    assert [len(member.train) for member in Mix(config).members] == [48, 11]
    with pytest.raises(UserError, match="No sample of captioned has any"):  # though it has that id too
        Mix(config.changed({"data": [captioned]}))


def test_a_run_carries_on_exactly_when_its_file_has_changed_or_gone(tiny_config, captioned, listing, tmp_path, capsys):
    train = DataSet(captioned).rows("train")
    config = tiny_config(exclude=(file := listing(captioned, train[::2])), steps=3, out=tmp_path / "run")
    run_job(Job(config.changed({"out": tmp_path / "whole"})), track=False)
    assert "leaves out 24 training samples" in capsys.readouterr().out
    with pytest.raises(Stopped):
        run_job(Job(config.changed({"max_minutes": 1e-6})), track=False)

    listing(captioned, train[1::2])
    assert Job(config).mix.members[0].rows.tolist() == train[1::2].tolist()
    with pytest.raises(UserError, match="exclude was"):
        Job(config.changed({"exclude": None}))
    file.unlink()
    run_manual(config)
    assert "out.csv was changed or removed" in capsys.readouterr().err
    runs.assert_same_weights(tmp_path / "run/model", tmp_path / "whole/model")


def test_a_sweep_s_later_trials_do_too(tiny_config, captioned, listing, tmp_path):
    file = listing(captioned, DataSet(captioned).rows("train")[:5])
    config = tiny_config({"loss.name": "reco"}, exclude=file, steps=1, out=tmp_path / "sweep")
    plan = StudyPlan([Arm("reco", config, {"loss.lam": [0.1, 0.2]})])
    driver._folder("sweep", plan, lambda pinned: {}).save()
    file.unlink()

    folder = driver._folder("sweep", plan, lambda pinned: {})
    _, trial = Coordinator(plan, folder, Allocation(1, 1, 0), print, keep_all_models=False).begin()
    trial(pytest.fail)
    assert folder.run(folder.trials[0]).record["samples"] == {"captioned": 43}
