import sys
import types

import pages
import tiny

from pipeline import make_dataset
from pipeline.sources import SOURCES


def test_the_source_on_the_architecture_page_shards(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pairs", module := types.ModuleType("pairs"))
    exec(pages.blocks("architecture.md", "python")[0], vars(module))
    monkeypatch.setitem(SOURCES, "pairs", module.Pairs)
    (tmp_path / "photos").mkdir()
    tiny.draw("red", "bar", 0).save(tmp_path / "photos" / "a-red-bar.jpg")
    dataset = make_dataset("pairs", tmp_path / "photos", tmp_path / "set", local=True, val=0, test=0, separator="-")
    assert dataset.read(0).texts == ["a red bar"]
