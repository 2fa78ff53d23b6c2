"""`check --model` finds planted faults, and its page and CSV lead to `train --exclude`."""

import csv
import io
import shutil
from pathlib import Path

import layouts
import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from PIL import Image, ImageOps

from infra.errors import UserError
from pipeline import make_dataset
from pipeline.checking import problem_cards
from trainer.checking.components import principal_components
from trainer.checking.overlap import overlap
from trainer.checking.wrong_captions import Captions, Space, find_wrong_captions
from trainer.checking.wrong_labels import LabelledPictures, choices_of, find_wrong_labels
from trainer.config.encoding import BackboneOptions
from trainer.data.mix import Mix
from trainer.encoding.features import FeatureCache
from trainer.encoding.neighbours import nearest_others
from trainer.evaluation.task import Split
from unireco.cli import dispatch

ODD_ID = '=SUM(1),"<i>é\r1'


def texture(seed):
    pixels = np.random.default_rng(seed).integers(256, size=(16, 16, 3), dtype=np.uint8)
    return Image.fromarray(pixels).resize((96, 96), Image.Resampling.BICUBIC)


def jpeg(picture):
    picture.save(buffer := io.BytesIO(), "JPEG")
    return buffer.getvalue()


def as_set(frame, out, **options):
    return make_dataset("table", frame, out, id_column="id", val=0, test=0, local=True, quiet=True, **options)


@pytest.fixture(scope="module")
def checked(siglip, tmp_path_factory):
    """A folder with a data set, its page and its CSV. The features stand in for those of a model that sees well."""
    folder, colours = tmp_path_factory.mktemp("checked"), list(tiny.COLOURS)
    rows = [
        {"id": str(n), "image": jpeg(texture(n)), "label": colours[n % 4], "text": f"{colours[n % 4]} number {n}"}
        | {"split": "test" if n < 8 else "train", "shows": n}
        for n in range(80)
    ]
    rows[20]["label"] = "blue"
    rows += [
        rows[0] | {"id": ODD_ID, "image": jpeg(ImageOps.mirror(texture(0))), "split": "train"},
        rows[1] | {"id": "crop", "image": jpeg(texture(1).crop((12, 6, 90, 84))), "split": "train"},
        rows[2] | {"id": "lookalike", "image": jpeg(texture(100)), "split": "train"},
        rows[30] | {"id": "again"},
        rows[31] | {"id": "recaptioned", "text": "a photo"},
    ]
    dataset = as_set(pd.DataFrame(rows).drop(columns="shows"), folder / "set")

    torch.manual_seed(0)
    seen = torch.randn(4, 64).repeat(20, 1) + torch.randn(80, 64)
    changes = {ODD_ID: 0.1, "crop": 0.8, "lookalike": 0.8}
    vectors = {row["id"]: seen[row["shows"]] + changes.get(row["id"], 0) * torch.randn(64) for row in rows}

    def images(self, dataset, rows):
        return torch.stack([vectors[name] for name in dataset.take("id", rows).to_pylist()])

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(FeatureCache, "images", images)
        patch.setattr(FeatureCache, "image_embeddings", lambda *arguments: images(*arguments)[:, :16])
        patch.setattr(problem_cards, "CARDS", 1)
        dispatch(["check", str(dataset.location), "--model", str(siglip), "--out", str(folder / "page.html")])
    return folder


def test_the_csv_lists_each_fault_once_and_the_surest_first(checked):
    with (checked / "page.csv").open(newline="") as file:
        lines = list(csv.DictReader(file))
    assert list(lines[0]) == ["id", "problem", "score", "other"]
    assert (scores := [float(line["score"]) for line in lines]) == sorted(scores, reverse=True)
    found = [(line["id"], line["problem"], line["other"]) for line in lines if line["problem"] != "caption"]
    assert found[0] in [("again", "copy", "30"), ("30", "copy", "again")]
    assert sorted(found[1:]) == [(f"'{ODD_ID}", "near-copy", "0"), ("20", "label", "red"), ("crop", "near-copy", "1")]


def test_ticked_samples_are_saved_and_then_left_out(checked, browser, tiny_config):
    text = browser.check(checked / "page.html")
    titles = ["Twins in two splits: 2", "These are 1 of 2 twins", "Copies: 1", "given: blue", "likelier: red", "Splits"]
    assert (places := [text.index(title) for title in titles]) == sorted(places)

    def tick_and_save(tab):
        tab.click("#across button")
        tab.click("#label img")
        tab.click("#copy img")
        tab.click("#copy img")
        with tab.expect_download() as download:
            tab.click("#save")
        return Path(shutil.copy(download.value.path(), checked / download.value.suggested_filename))

    def left_out(file):
        (member,) = Mix(tiny_config(data=[checked / "set"], exclude=file)).members
        return set(member.dataset.take("id", np.setdiff1d(member.dataset.rows("train"), member.rows)).to_pylist())

    assert left_out(browser.use(checked / "page.html", tick_and_save)) == {ODD_ID, "20"}
    assert left_out(checked / "page.csv") >= {ODD_ID, "20", "crop"}


def test_a_real_model_or_a_backbone_says_what_it_cannot_do(trained, captioned, tmp_path, capsys):
    for model, note in [(trained / "model", "was trained on this data"), ("test_resnet", "has no text encoder")]:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("trainer.model.loading.BackboneOptions", lambda: BackboneOptions(32, pretrained=False))
            dispatch(["check", str(captioned), "--model", str(model), "--out", str(tmp_path / "page.html")])
        assert note in capsys.readouterr().out and note in (tmp_path / "page.html").read_text()


def test_a_user_s_csv_beside_the_page_is_never_overwritten(siglip, captioned, tmp_path):
    layouts.write(tmp_path, {"photos.csv": "image,text\n"})
    words = ["check", str(captioned), "--out", str(tmp_path / "photos.html")]
    with pytest.raises(UserError, match="never overwritten"):
        dispatch([*words, "--model", str(siglip)])
    dispatch(words)
    assert (tmp_path / "photos.csv").read_text() == "image,text\n" and (tmp_path / "photos.html").exists()


def test_the_overlap_is_high_for_an_edit_and_low_for_another_picture():
    picture = texture(0)
    tinted = Image.blend(picture, Image.new("RGB", picture.size, "red"), 0.3)
    for edit in (tinted, ImageOps.mirror(picture.crop((10, 15, 87, 92))), picture.crop((0, 20, 96, 80))):
        assert min(overlap(jpeg(edit), jpeg(picture)), overlap(jpeg(picture), jpeg(edit))) > 0.8
    for other in (texture(1), Image.new("RGB", (96, 96)), picture.resize((400, 1))):
        assert overlap(jpeg(other), jpeg(picture)) < 0.6


@pytest.mark.parametrize("kind", ["attributes", "tags"])
def test_each_attribute_and_each_tag_is_judged(kind, tmp_path):
    torch.manual_seed(0)
    truth = torch.randint(2, (120, 2))
    features, given = 8 * truth.float() @ torch.eye(2, 8) + torch.randn(120, 8) + 9, truth.clone()
    given[5, 0], given[9, 1] = 1 - truth[5, 0], 1 - truth[9, 1]
    values = np.array(["low", "high"] if kind == "attributes" else [0, 1])
    frame = pd.DataFrame({"id": range(120), "a": values[given[:, 0]], "b": values[given[:, 1]]})
    frame["image"] = [jpeg(texture(n).resize((32, 32))) for n in range(120)]
    dataset = as_set(frame, tmp_path / "set", label_column=["a", "b"])
    ids = list(map(int, dataset.index["id"].to_pylist()))

    components = features[ids] - features.mean(0)
    near = nearest_others(torch.nn.functional.normalize(components), 10).places
    pictures, choices = LabelledPictures(torch.arange(120), components, near), choices_of(Split.of(dataset, "all"))
    found = {ids[each.row]: each for choice in choices for each in find_wrong_labels(pictures, choice)}
    assert found.keys() == {5, 9}
    names = ["b=low", "b=high"] if kind == "attributes" else ["", "b"]
    assert (found[9].given, found[9].likelier) == (names[given[9, 1]], names[truth[9, 1]])


@pytest.mark.parametrize("signal", [3, 0])
def test_one_wrong_caption_or_all_are_found_unless_the_pictures_say_nothing(signal):
    torch.manual_seed(0)
    topics, counts = torch.randn(300, 32), np.array([3] * 250 + [1] * 50)
    texts = topics.repeat_interleave(torch.tensor(counts), 0)
    if signal:
        texts[3 * 7 + 2], texts[3 * 8 : 3 * 9], texts[-1] = -topics[7], -topics[8], -topics[-1]
    sides = signal * topics @ torch.randn(32, 40) + torch.randn(300, 40), 3 * texts + torch.randn(texts.shape)
    space = Space(*(principal_components(len(side), side.__getitem__) for side in sides))
    captions = Captions(np.arange(300), np.arange(300) % 5, counts, np.ones(300, bool))
    found = {each.row: each.text for each in find_wrong_captions(captions, space, None)}
    assert found == ({7: 2, 8: None, 299: None} if signal else {})
