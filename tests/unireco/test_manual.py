"""The manual: its tutorial runs, its links lead somewhere, and it agrees with the code."""

import csv
import json
import re
import runpy
import shlex

import layouts
import pages
import pytest
import tiny
import yaml

from trainer.auto import planner, starts, top_layers
from unireco.cli import dispatch

ROOT = layouts.REPOSITORY
PAGES = sorted([*ROOT.glob("*.md"), *pages.DOCS.glob("*.md")])
SOURCE = [file for package in ("infra", "pipeline", "trainer", "tune") for file in (ROOT / package).rglob("*.py")]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@pytest.fixture
def tiny_auto(tmp_path, monkeypatch):
    """auto with one tiny start, a short race and no MLflow."""
    monkeypatch.setattr(tiny, "WORDS", [*tiny.WORDS, "cat", "dog"])
    siglip = tiny.write_siglip(tmp_path / "siglip")
    listed = [{"name": "tiny", "keys": {"model.init": str(siglip), "epochs": 2}}]
    (tmp_path / "starts.yaml").write_text(yaml.safe_dump(listed))
    monkeypatch.setattr(starts, "LIST", tmp_path / "starts.yaml")
    monkeypatch.setattr(planner, "PASSES", 0)
    monkeypatch.setattr(top_layers, "NOTHING_TO_GAIN", 0)
    monkeypatch.setattr("trainer.launch.driver.find_spec", lambda name: None)


@pytest.mark.slow
@pytest.mark.usefixtures("tiny_auto")
def test_the_tutorial_runs_as_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder, colour, count in [("photos/cat", "red", 36), ("photos/dog", "blue", 36), ("new-photos", "blue", 2)]:
        (tmp_path / folder).mkdir(parents=True)
        for number in range(1, count + 1):
            tiny.draw(colour, tiny.SHAPES[number % 3], f"{folder}{number}").save(f"{folder}/{number}.jpg")

    names = {}
    for language, code in pages.FENCED.findall((pages.DOCS / "tutorial.md").read_text("utf-8")):
        if language == "python":
            exec(code, names)
        elif language == "sh":
            for program, *words in map(shlex.split, code.splitlines()):
                assert program == "unireco"
                dispatch([*words, "--local"])

    verdict = json.loads((tmp_path / "runs/photos/verdict.json").read_text())
    assert verdict["trained"]["score"] == pytest.approx(names["accuracy"])
    rows = list(csv.DictReader((tmp_path / "predictions.csv").read_text().splitlines()))
    assert [float(row["dog"]) > 0.5 for row in rows] == [True, True]
    assert {"predicted", "unlike_training"} <= rows[0].keys() & set(names["tags"])
    assert names["hits"]["class"].tolist() == ["dog"] * 3
    assert names["cosines"].shape == (2, 1)
    for written in ("sets/photos/check.html", "runs/photos/report.html", "scores/report.html", "exports/photos"):
        assert (tmp_path / written).exists()


def prose(page):
    return pages.FENCED.sub("", page.read_text("utf-8"))


def leads_somewhere(link, page):
    """Whether the file exists, and has a heading with the link's anchor as GitHub spells it."""
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    if not (anchor and target.exists()):
        return target.exists()
    headings = re.findall(r"^#+ (.*)", prose(target), re.MULTILINE)
    return anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@each_page
def test_every_link_leads_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page))
    assert [link for link in links if not leads_somewhere(link, page)] == []


def test_every_page_that_the_code_names_exists():
    others = [*ROOT.glob("benchmarks/*.py"), *ROOT.glob("trainer/**/*.yaml"), *ROOT.glob("infra/deploy/*.*")]
    links = {
        link for file in SOURCE + others for link in re.findall(r"docs/[\w-]+\.md[#\w-]*", file.read_text("utf-8"))
    }
    assert links
    assert [link for link in links if not leads_somewhere(link, ROOT / "README.md")] == []


def test_the_readme_lists_every_page():
    readme = prose(ROOT / "README.md")
    assert [page.name for page in pages.DOCS.glob("*.md") if f"(docs/{page.name})" not in readme] == []


def test_troubleshooting_quotes_messages_of_the_code():
    code = "".join(file.read_text("utf-8") for file in SOURCE)
    texts = re.sub(r'"\n +f?"', "", code)  # a long message spans several lines
    quotes = re.findall(r"^\| `(.*?)` \|", prose(pages.DOCS / "troubleshooting.md"), re.MULTILINE)
    assert quotes
    assert [part for quote in quotes for part in quote.split(" … ") if part not in texts] == []


def test_the_generated_pages_are_current():
    for name, text in runpy.run_path(str(pages.DOCS / "make_reference.py"))["pages"]().items():
        assert (pages.DOCS / name).read_text("utf-8") == text, "Run `python docs/make_reference.py`."
