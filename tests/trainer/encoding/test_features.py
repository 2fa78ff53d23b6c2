"""What is encoded, and what is taken from the store."""

import importlib
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import layouts
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tiny
import torch

from pipeline import DataSet, make_dataset
from trainer import train
from trainer.embed import embed
from trainer.encoding.features import FeatureCache
from trainer.inference.searcher import Searcher
from trainer.model.build import build_model
from trainer.predict import predict
from trainer.search import search

FROZEN = {"model.freeze": "both", "inputs.augment": "none", "precision": "auto"}


@pytest.fixture
def build(tiny_config):
    def make(changes=(), seed=0):
        torch.manual_seed(seed)
        config = tiny_config(changes)
        return build_model(config.model, config.inputs)

    return make


def images(model, dataset, split="val", **options):
    dataset = DataSet(dataset)
    return FeatureCache(model, keep=True, **options).images(dataset, dataset.rows(split))


def test_a_picture_is_encoded_once_for_each_tower_preprocessing_and_precision(build, captioned, encoded):
    models = [build(), build(), build()]
    with ThreadPoolExecutor() as pool:  # as the trials of a sweep
        list(pool.map(lambda model: images(model, captioned, precision="fp32"), models))
    assert encoded() == (12, 0)
    for model, options, count in [
        (build({"model.dim": 4, "model.head": "mlp"}), {}, 0),
        (build(seed=1), {}, 12),
        (build({"inputs.resize": "pad"}), {}, 12),
        (build(), {"precision": "bf16"}, 12),
        (build(), {"split": "all"}, 60),
    ]:
        images(model, captioned, **{"precision": "fp32"} | options)
        assert encoded() == (count, 0)


def test_a_picture_is_found_in_any_data_set_and_reads_no_shard_twice(build, captioned, labelled, encoded, monkeypatch):
    model, dataset = build(), DataSet(labelled)  # the same pictures, with other labels and in another order
    images(model, captioned, "all", precision="fp32")
    encoded()
    found = images(model, labelled, "all", precision="fp32")
    assert encoded() == (0, 0)
    expected = model.features_of_images([dataset.read(row).images[0] for row in dataset.rows("all")])
    torch.testing.assert_close(found, expected)
    monkeypatch.delattr(DataSet, "read")
    assert torch.equal(images(model, labelled, "all", precision="fp32"), found)


def test_texts_are_encoded_once_each_and_come_back_in_the_order_asked(build, encoded):
    model, texts = build(), ["the bar is red .", "a circle", "blue", "a circle"]
    expected = torch.cat([model.features_of_texts([text]) for text in texts])
    encoded()
    features = FeatureCache(model, keep=True, precision="fp32")
    torch.testing.assert_close(features.texts(texts[1:]), expected[1:])
    assert encoded() == (0, 2)
    torch.testing.assert_close(features.texts(texts), expected)
    assert encoded() == (0, 1)
    assert features.texts([]).shape == (0, model.text_width)


def test_commands_after_a_frozen_run_and_an_append_encode_only_what_is_new(tiny_config, evaluate, encoded, tmp_path):
    data, model = tiny.make_set(tmp_path / "set", captions=True, classes=False), tmp_path / "run" / "model"
    train(tiny_config(FROZEN, data=[data], out=tmp_path / "run"))
    assert encoded()[0] == 48 + 12
    evaluate("retrieval", model, data, "--split", "val")
    assert encoded() == (0, 0)
    evaluate("retrieval", model, data)
    assert encoded()[0] == 12
    search(model, data, text="a red bar")
    embed(model, data, tmp_path / "embedded", local=True)
    assert encoded() == (0, 1)  # the query

    more = tiny.write_folder(tmp_path / "more", captions=True, classes=False, sizes={"week-2": 7}, seed=1) / "week-2"
    make_dataset("folder", more, data, append=True, local=True, shard_size=10, val=0, test=0, quiet=True)
    embed(model, data, tmp_path / "embedded", local=True)
    assert encoded() == (7, 0)
    assert pq.read_table(tmp_path / "embedded")["id"].to_pylist() == DataSet(data).index["id"].to_pylist()
    search(model, data, text="a red bar")
    search(model, data, text="a red bar", embeddings=tmp_path / "embedded")
    evaluate("retrieval", model, data, "--split", "all")
    assert encoded()[0] == 0


def test_after_an_update_a_search_encodes_only_the_new_pictures(model, encoded, tmp_path):
    def shard(rows):
        table = pa.table({"sku": list(rows), "label": list(rows.values()), "image": [pictures[sku] for sku in rows]})
        return make_dataset("table", table, tmp_path / "shop", id_column="sku", update=True, local=True, quiet=True)

    pictures = [layouts.picture(f"product {sku}") for sku in range(110)]
    Searcher(model, shard(dict.fromkeys(range(60), "hat")))
    assert encoded()[0] == 60
    rows = dict.fromkeys(range(5, 110), "hat") | dict.fromkeys(range(5, 10), "bag")
    hits = Searcher(model, shard(rows)).search("a red bar", top=200)
    assert encoded() == (50, 1)
    assert dict(zip(map(int, hits["id"]), hits["class"], strict=True)) == rows


def test_a_frozen_image_tower_is_validated_from_the_store(tiny_config, encoded, tmp_path):
    train(tiny_config({"model.freeze": "image", "val.every": 2}, out=tmp_path / "run"))
    assert encoded()[0] == 12


def test_predict_encodes_only_new_files(model, encoded, tmp_path):
    photos = tiny.write_folder(tmp_path / "photos", captions=False, classes=False, sizes={"old": 5})
    predict(model, photos, tmp_path / "first.csv", classes=["red", "blue"])
    shutil.copytree(photos / "old", photos / "renamed")
    tiny.write_folder(photos, captions=False, classes=False, sizes={"new": 2})
    assert encoded()[0] == 5
    predict(model, photos, tmp_path / "second.csv", classes=["red", "blue"])
    assert encoded() == (2, 0)


@pytest.mark.parametrize("edited", ["own_tower", "own_helper"])
def test_features_do_not_outlive_an_edit_to_a_user_s_tower(build, captioned, tmp_path, monkeypatch, edited):
    (tmp_path / "own_helper.py").write_text("def scale(x):\n    return x * 1\n")
    (tmp_path / "own_tower.py").write_text(
        "import torch\nfrom own_helper import scale\n\nclass Tower(torch.nn.Module):\n"
        "    def forward(self, pixels):\n        return scale(pixels.mean((2, 3))) * 1\n"
    )
    monkeypatch.syspath_prepend(tmp_path)

    def features():
        for name in ("own_tower", "own_helper"):
            sys.modules.pop(name, None)
        importlib.invalidate_caches()
        return images(build({"model.image": "own_tower:Tower"}), captioned, precision="fp32")

    before, file = features(), tmp_path / f"{edited}.py"
    file.write_text(file.read_text().replace("* 1", "* 2.0"))
    torch.testing.assert_close(features(), 2 * before)
