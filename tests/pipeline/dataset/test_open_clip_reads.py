"""open_clip's own trainer, on what each source writes."""

import json
from functools import partial

import layouts
import pytest
import torch
from open_clip_train.main import main as train_open_clip
from webdataset.tariterators import tar_file_expander

TOWER = {"width": 8, "layers": 1}
MODEL = {
    "embed_dim": 8,
    "vision_cfg": {"image_size": 16, "patch_size": 8, "head_width": 8, **TOWER},
    "text_cfg": {"context_length": 8, "heads": 1, **TOWER},
}


@pytest.mark.parametrize("source", layouts.LAYOUTS)
@pytest.mark.slow
def test_open_clip_trains_on_each_sources_shards(tmp_path, raw, shard, source, monkeypatch):
    dataset = shard(source, layouts.LAYOUTS[source](raw), shard_size=2)
    tars = "::".join(str(dataset.location / "shards" / each["name"]) for each in dataset.manifest["shards"])
    layouts.write(tmp_path, {"model/open_clip_config.json": json.dumps({"model_cfg": MODEL})})
    monkeypatch.setattr("open_clip_train.main.setup_logging", lambda *_: None)  # it would stay for later tests
    # open_clip is written for webdataset 0.2.86, which puts no marker between tars.
    monkeypatch.setattr("open_clip_train.data.tar_file_expander", partial(tar_file_expander, eof_value=None))
    flags = {"model": f"local-dir:{tmp_path / 'model'}", "train-data": tars, "dataset-type": "webdataset"}
    flags |= {"batch-size": 2, "epochs": 3, "workers": 0, "device": "cpu", "precision": "fp32"}
    train_open_clip([f"--{name}={value}" for name, value in (flags | {"logs": tmp_path, "name": "run"}).items()])

    # It was told no number of samples, so it took that from sizes.json.
    saved = torch.load(tmp_path / "run/checkpoints/epoch_3.pt")
    assert {int(state["step"]) for state in saved["optimizer"]["state"].values()} == {3 * -(-len(dataset) // 2)}
    assert all(weights.isfinite().all() for weights in saved["state_dict"].values())
