"""The example notebook, with tiny towers in place of its recipe."""

import json
from pathlib import Path

import pytest
import yaml

from unireco import export, score

NOTEBOOK = Path(__file__).parents[2] / "examples" / "shop.ipynb"


def test_the_notebook_goes_from_a_dataframe_to_tags_and_filtered_hits(tiny_config, tmp_path):
    keys = tiny_config({"model.freeze": "both", "model.head": "linear", "model.head_init": "cca"}).to_dict()
    recipe = {"steps": 2, "batch_size": 24, "model": keys["model"], "inputs": keys["inputs"] | {"augment": "none"}}
    (tmp_path / "tiny.yaml").write_text(yaml.safe_dump(recipe))
    names = {}
    for cell in json.loads(NOTEBOOK.read_text("utf-8"))["cells"]:
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]), names)
        if "parameters" in cell["metadata"].get("tags", []):
            names |= {"folder": tmp_path, "recipe": tmp_path / "tiny.yaml"}

    tags, hits, later_hits = names["tags"], names["hits"], names["later_hits"]
    assert (tags["predicted_colour"] == names["new"]["colour"]).sum() >= 5
    assert tags.filter(like="shape=").sum(axis=1).tolist() == pytest.approx([1] * 6)
    assert names["results"]["metrics"]["zero_shot/accuracy/colour"] > 90
    assert hits[["store", "colour"]].to_numpy().tolist() == [["Oslo", "blue"]] * 5
    assert set(hits["id"]) & set(later_hits["id"]) and hits["id"][0] not in set(later_hits["id"])
    assert list((tmp_path / "served").rglob("predictor.safetensors"))

    model = names["model"]
    with pytest.raises(ValueError, match="zero-shot"):
        score("zeroshot", model, names["data"])
    model.image_head.bias.data += 1
    with pytest.raises(ValueError, match="has changed"):
        export(model, tmp_path / "changed", to="model")
