import layouts
import pytest
from layouts import stock

from infra.errors import UserError


def test_a_study_keeps_the_view_of_its_first_image_in_the_index_alone(raw, shard):
    dataset = shard("mimic-cxr", layouts.mimic(raw), shard_size=1)
    facts = {name: sample["json"] for name, sample in stock(dataset).items()}
    views = [facts[name]["images"][0]["view"] for name in dataset.index["id"].to_pylist()]
    assert dataset.extra("View") == views and len(set(views)) > 1
    assert [dataset.read(row).extra for row in dataset.rows("all")] == [{"view": view} for view in views]
    assert not any("extra" in each for each in facts.values())
    with pytest.raises(UserError, match=r"no kept column 'site'. It has: view. .*--keep_columns site"):
        dataset.extra("site")


def test_a_set_without_kept_columns_has_none(raw, shard):
    dataset = shard("folder", layouts.folder(raw))
    assert (dataset.kept_columns, dataset.read(0).extra) == ([], {})
    assert "extra" not in dataset.index.column_names
