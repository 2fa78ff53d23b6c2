import layouts
import numpy as np
import pytest
import tiny

from infra.errors import UserError
from pipeline import DataSet, make_dataset
from pipeline.formats.images import load_image
from trainer import embed, load_model
from trainer.encoding.inputs import ImageBatches
from trainer.inference.searcher import Searcher
from trainer.search import main


@pytest.fixture
def search(trained, capsys):
    def search(dataset, *words):
        capsys.readouterr()
        main([str(word) for word in (trained / "model", dataset, *words, "--precision", "fp32")])
        lines = [line.split("\t") for line in capsys.readouterr().out.splitlines()]
        return {name: float(cosine) for cosine, name, *_ in lines}

    return search


def test_a_text_lists_the_nearest_ids_and_nothing_else(search, trained, labelled):
    model, dataset = load_model(trained / "model"), DataSet(labelled)
    samples = [dataset.read(row) for row in dataset.rows("test")]
    cosines = model.embed_images([sample.images[0] for sample in samples]) @ model.embed_texts("a photo of red")[0]
    expected = {samples[place].id: cosines[place].item() for place in cosines.argsort(descending=True)[:3]}

    hits = search(labelled, "--text", "a photo of red", "--top", 3, "--split", "test")
    assert list(hits) == list(expected)
    assert hits == pytest.approx(expected, abs=1e-3)
    assert all("/red/" in name for name in hits)


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    raw, rows = tmp_path_factory.mktemp("shop"), [("image", "id", "text", "shape", "colour", "Year", "score")]
    for number in range(24):
        shape, colour = tiny.SHAPES[number % 3], list(tiny.COLOURS)[number % 4]
        tiny.draw(colour, shape, number).save(raw / f"{number}.png")
        rows.append((f"{number}.png", f"{number:03}", f"a\t{shape}", shape, colour, [2020, ""][number // 12], "high"))
    table = layouts.write(raw, {"t.csv": layouts.as_csv(*rows)}) / "t.csv"
    columns = {"id_column": "id", "label_column": ["shape", "colour"], "keep_columns": ["Year", "score"]}
    return make_dataset("table", table, raw / "set", shard_size=5, local=True, quiet=True, **columns)


@pytest.mark.parametrize("indexed", [False, True])
def test_a_filter_gives_exactly_the_best_of_the_samples_that_pass(trained, shop, monkeypatch, indexed):
    if indexed:  # with a shortlist so short that a filter sometimes leaves too few
        monkeypatch.setattr("trainer.inference.searcher.MOST_FOR_EXACT", 0)
        monkeypatch.setattr("trainer.inference.searcher.SHORTLIST", 1)
    searcher = Searcher(load_model(trained / "model"), shop, precision="fp32")
    monkeypatch.delattr(ImageBatches, "__getitem__")
    every = searcher.search("a red bar", top=99)
    assert list(every) == ["id", "score", "texts", "shape", "colour", "Year", "score (column)"]
    assert len(every) == 24 and every["score"].is_monotonic_decreasing
    for where, passes in [
        ({"colour": "green"}, every["colour"] == "green"),
        ({"Colour": ["RED", "blue"], "year": 2020}, every["colour"].isin(["red", "blue"]) & (every["Year"] == "2020")),
        ({"class": "shape=bar", "Year": None}, (every["shape"] == "bar") & every["Year"].isna()),
        ({"class": "circle"}, every["shape"] == "circle"),
        ({"colour": "pink"}, every["colour"] == "pink"),
    ]:
        assert searcher.search("a red bar", top=3, where=where)["id"].tolist() == every["id"][passes][:3].tolist()
    picture = np.asarray(load_image(shop.read(7).images[0]))
    assert searcher.search(image=picture, top=1)["id"].tolist() == [shop.read(7).id]
    with pytest.raises(UserError, match=r"no column 'brand'.* shape, colour, class, Year"):
        searcher.search("a bar", where={"brand": "ours"})


def test_a_hit_s_line_has_its_columns_and_texts(trained, shop, capsys):
    where = ["--where", "shape=bar", "Year=2020", "--where", "colour=red"]
    main([str(trained / "model"), str(shop.location), "--text", "red", *where])
    fields = capsys.readouterr().out.removesuffix("\n").split("\t")[1:]
    assert fields == ["008", "shape=bar", "colour=red", "Year=2020", "score (column)=high", "a bar"]


def test_hubness_lowers_each_picture_by_its_nearest_train_texts(search, trained, captioned, labelled, tmp_path):
    model, dataset = load_model(trained / "model"), DataSet(captioned)
    samples = [dataset.read(row) for row in dataset.rows("test")]
    images = model.embed_images([sample.images[0] for sample in samples])
    references = model.embed_texts({text for row in dataset.rows("train") for text in dataset.read(row).texts})
    scores = images @ model.embed_texts("a blue bar")[0] - 0.75 * (images @ references.T).topk(64).values.mean(1)
    expected = {sample.id: score for sample, score in zip(samples, scores.tolist(), strict=True)}

    words = ("--text", "a blue bar", "--top", 99, "--split", "test", "--hubness")
    embed.main([str(trained / "model"), str(captioned), str(tmp_path / "stored"), "--local", "--precision", "fp32"])
    assert search(captioned, *words) == pytest.approx(expected, abs=1e-3)
    assert search(captioned, *words, "--embeddings", tmp_path / "stored") == pytest.approx(expected, abs=1e-3)
    with pytest.raises(UserError, match="train samples with texts"):
        search(labelled, *words)
    with pytest.raises(UserError, match="search by --text"):
        search(captioned, "--image", "any.jpg", "--hubness")


def test_a_picture_finds_itself_and_top_may_exceed_the_samples(search, labelled, tmp_path):
    sample = DataSet(labelled).read(5)
    (tmp_path / "query.jpg").write_bytes(sample.images[0])
    hits = search(labelled, "--image", tmp_path / "query.jpg", "--top", 999, "--out", tmp_path / "page.html")
    assert len(hits) == sum(tiny.SIZES.values())
    assert next(iter(hits.items())) == (sample.id, 1)
    assert (tmp_path / "page.html").read_text("utf-8").count("<img") == len(hits) + 1


def test_the_best_hits_of_a_text_get_a_heat_map(search, captioned, browser, tmp_path):
    best = list(search(captioned, "--text", "red", "--top", 3, "--top_maps", 2, "--out", tmp_path / "page.html"))
    html = (tmp_path / "page.html").read_text("utf-8")
    assert html.count("<img") == 6 and "The colour scale" in html
    assert [f'alt="The heat map of {name}"' in html for name in best] == [True, True, False]
    assert "The nearest 3 of 72 samples" in browser.check(tmp_path / "page.html")


def test_a_second_search_encodes_no_picture(search, captioned, monkeypatch):
    first = search(captioned, "--text", "a blue bar")
    monkeypatch.delattr(ImageBatches, "__getitem__")
    assert search(captioned, "--text", "a blue bar") == first


def test_stored_embeddings_give_the_same_hits_if_they_fit(search, trained, captioned, labelled, tmp_path):
    for split in ("all", "val"):
        flags = ["--local", "--split", split, "--precision", "fp32"]
        embed.main([str(trained / "model"), str(captioned), str(tmp_path / split), *flags])
    for stored, split in [("all", "all"), ("all", "train"), ("all", "val"), ("all", "test"), ("val", "val")]:
        words = (captioned, "--text", "a green square", "--split", split, "--top", 99)
        assert search(*words, "--embeddings", tmp_path / stored) == pytest.approx(search(*words), abs=2e-3)

    (tmp_path / "all" / "part-000001.parquet").write_text("cut")
    for dataset, folder, message in [
        (labelled, "all", "another dataset"),
        (captioned, "val", "another split"),
        (captioned, "none", "no finished embeddings"),
        (captioned, "all", "part-000001.parquet is damaged"),
    ]:
        with pytest.raises(UserError, match=message):
            search(dataset, "--text", "red", "--embeddings", tmp_path / folder)


def test_the_page_shows_users_text_as_text_and_replaces_only_its_own_kind(search, tmp_path):
    raw = layouts.write(tmp_path / "raw", {"<i>.jpg": None, "<i>.txt": "<script>alert(1)</script>"})
    make_dataset("folder", raw, tmp_path / "set", local=True, val=0, test=0, quiet=True)
    page = tmp_path / "page.html"
    for text in ("earlier words", '"><script>'):
        search(tmp_path / "set", "--text", text, "--out", page)
    html = page.read_text("utf-8")
    assert "&lt;script&gt;alert(1)" in html
    assert not [markup for markup in ("<script", "<i>.jpg", "earlier words") if markup in html]

    page.write_text("my own page")
    with pytest.raises(UserError, match="never overwritten"):
        search(tmp_path / "set", "--text", "red", "--out", page)
    assert page.read_text() == "my own page"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "either --text"),
        (["--text", "a", "--image", "a.jpg"], "either --text"),
        (["--text", " "], "is empty"),
        (["--text", "a", "--where", "red"], "COLUMN=VALUE"),
        (["--text", "a", "--top", 0], "at least 1"),
        (["--text", "a", "--out", "hits.csv"], "must end in .html"),
        (["--image", "no-such.jpg"], "no such file"),
        (["--image", __file__], "no known image format"),
    ],
)
def test_a_mistake_is_refused(search, captioned, words, message):
    with pytest.raises(UserError, match=message):
        search(captioned, *words)


@pytest.mark.parametrize("text", ["007", "null", "true", "a: b", "[red]"])
def test_a_query_is_never_read_as_yaml(search, captioned, tmp_path, text):
    search(captioned, "--text", text, "--out", tmp_path / "page.html")
    assert f"“{text}”" in (tmp_path / "page.html").read_text("utf-8")
