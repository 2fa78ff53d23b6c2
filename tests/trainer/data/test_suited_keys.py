"""What a run takes from its data when the user sets nothing."""

import layouts
import pytest
import tiny

from infra.errors import UserError
from pipeline import DataSet, make_dataset
from trainer.config.flags import config_from
from trainer.data.batches import RawBatches
from trainer.data.prompts import default_prompts
from trainer.data.suited_keys import dicom_of
from trainer.data.triplets import Triplets
from trainer.encoding.features import FeatureCache
from trainer.launch.job import Job
from trainer.training.cached import CachedBatches

NOTE = " ".join(f"the bar is number {number}." for number in range(16))  # 96 tokens


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    """`table(rows)` is the path of a data set with eight samples for each (text, label)."""

    def make(rows, mode="RGB", **settings):
        raw, lines = tmp_path_factory.mktemp("table"), []
        for number, row in enumerate(rows * 8):
            tiny.draw("red", tiny.SHAPES[number % 3], f"{rows} {number}").convert(mode).save(raw / f"{number}.png")
            lines.append((f"{number}.png", *row))
        layouts.write(raw, {"t.csv": layouts.as_csv(("image", "text", "label"), *lines)})
        out = raw / raw.name
        return str(
            make_dataset("table", raw / "t.csv", out, local=True, val=0, test=0, quiet=True, **settings).location
        )

    return make


@pytest.fixture
def job(text_encoder):
    """The job of `train --data ...` with no recipe, on tiny towers."""
    towers = {"model.image": "test_resnet", "model.text": str(text_encoder), "model.pretrained": False}
    small = towers | {"inputs.augment": "none", "inputs.image_size": 32, "batch_size": 8}
    return lambda data, changes=(), recipe=None: Job(config_from(recipe, small | {"data": data} | dict(changes)))


def drawn(job, steps=8):
    triplets = Triplets(job.mix, slice(None))
    return [triplet for step in range(steps) for triplet in triplets.draw(step)]


@pytest.mark.parametrize(
    ("rows", "mode", "prompts", "resize"),
    [
        ([("", "NORMAL"), ("", "PNEUMONIA")], "L", "chest", "squash"),
        ([("The lungs are clear.", "a"), ("A small effusion.", "b")], "L", "chest-reports", "squash"),
        ([("", "lung cancer"), ("", "benign")], "RGB", "photo", "crop"),  # slides
        ([("", "coat"), ("", "chest")], "L", "photo", "squash"),
    ],
)
def test_chest_films_are_known_by_their_content_and_grey_pictures_stay_whole(table, job, rows, mode, prompts, resize):
    dataset = table(rows, mode)
    assert (default_prompts(DataSet(dataset)), job([dataset]).config.inputs.resize) == (prompts, resize)
    assert job([dataset], {"inputs.resize": "crop"}).config.inputs.resize == "crop"
    as_before = job([dataset], {"inputs.follow_data": False}).config
    assert (as_before.inputs.resize, as_before.data[0].prompts[1]) == ("crop", "a photo of the {}.")


def test_labels_beside_captions_are_drawn_and_the_loss_reads_them(table, job, captioned):
    both = table([("a circle", "red"), ("a bar", "blue")])
    suited = job([both])
    assert suited.config.loss.name == "unicl"
    assert 0 < sum("red" in triplet.text or "blue" in triplet.text for triplet in drawn(suited)) < 32
    assert job([str(captioned)]).config.loss.name == "reco"
    assert job([both], {"loss.lam": 0.5}).config.loss.name == "reco"
    assert job([both], recipe="align").config.loss.name == "sigmoid"


def test_max_tokens_grows_to_hold_long_notes(table, job, captioned):
    longer = {"model.text_options": {"max_position_embeddings": 512}}
    assert job([table([(NOTE, "")])], longer).config.inputs.max_tokens == 128
    assert job([str(captioned)], longer).config.inputs.max_tokens == 64


def test_every_sentence_is_drawn_of_a_note_that_the_encoder_cannot_hold(table, job):
    suited = job([table([(NOTE, "")])])
    model, triplets = suited.model_at(0), Triplets(suited.mix, slice(None))
    assert model.architecture.max_tokens == 64
    raw = RawBatches(triplets, model, suited.config.samples_at_once())
    batches = [raw[step].to(model.device).micro_batches[0].tokens for step in range(2)]
    assert not any(tokens.cut for tokens in batches)
    seen = {model.tokenize.tokenizer.decode(ids.tolist()) for tokens in batches for ids in tokens.ids}
    assert " ".join(sorted(seen)) == NOTE
    cached = CachedBatches(triplets, FeatureCache(model, keep=False, precision="fp32"))
    drawn = {*cached.numbers(0)[1].tolist(), *cached.numbers(1)[1].tolist()}
    assert drawn == {cached.all_texts.numbers[text] for text in seen}


def test_a_number_is_not_a_name(table, job, tmp_path):
    def numbered(*names):
        raw = layouts.write(tmp_path / f"raw-{names[0]}", {"names.txt": f"0 {names[0]}\n1 {names[1]}"})
        layouts.write(raw / "images", layouts.pictures(*(f"{n % 2}/{names[0]}{n}.jpg" for n in range(16))))
        settings = {"class_names": raw / "names.txt", "val": 0, "test": 0, "local": True, "quiet": True}
        return str(make_dataset("folder", raw / "images", tmp_path / names[0], **settings).location)

    mixed = job([numbered("red", "green"), numbered("blue", "red")])
    named = {(next(c for c in tiny.COLOURS if c in triplet.text), triplet.label) for triplet in drawn(mixed)}
    assert len(named) == len({label for _, label in named}) == 3
    assert mixed.model_at(0).defaults.classes == {"0": "red", "1": "green", "blue": "blue"}

    unnamed = [table([("", "0"), ("", "1")]), table([("", "0"), ("", "2")])]
    with pytest.raises(UserError, match="both have a class 0 with no name"):
        job(unnamed)
    assert len({triplet.label for triplet in drawn(job(unnamed, {"inputs.follow_data": False}))}) == 3


def test_a_model_reads_dicom_as_its_films_were_read_or_else_by_the_default(table, captioned):
    rows = [("", "a"), ("", "b")]
    equalized, windowed = DataSet(table(rows, "L", dicom="equalize")), DataSet(table(rows, "L"))
    assert dicom_of([equalized, DataSet(captioned)]) == "equalize"
    assert dicom_of([equalized, windowed]) == "window"
