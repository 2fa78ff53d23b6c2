"""Each task through its command, on a tiny trained model."""

import layouts
import numpy as np
import pytest
import tiny
import torch
from PIL import Image
from sklearn.metrics import roc_auc_score

from infra.errors import UserError
from pipeline import DataSet, make_dataset
from trainer import load_model
from trainer.data.prompts import prompts_for
from trainer.encoding.features import FeatureCache
from trainer.evaluation.task import Split
from trainer.evaluation.tasks import similarity
from trainer.evaluation.tasks.precision import Precision
from trainer.launch.job import Job
from trainer.model.build import freeze
from trainer.model.prompts import TEMPLATES, prompt

SHORT = ("--steps", 10, "--batch_size", 16)


def held_out(dataset):
    dataset = DataSet(dataset)
    return [dataset.read(row) for row in dataset.rows("test")]


def test_retrieval_is_what_the_public_embeddings_give(evaluate, model, captioned, capsys):
    results = evaluate("retrieval", model, captioned)
    samples, encoder = held_out(captioned), load_model(model)
    owners = torch.tensor([number for number, sample in enumerate(samples) for _ in sample.texts])
    texts = encoder.embed_texts([text for sample in samples for text in sample.texts])
    nearest = (texts @ encoder.embed_images([sample.images[0] for sample in samples]).T).argmax(1)

    assert results["metrics"]["text_to_image/recall_1"] == pytest.approx(100 * (nearest == owners).double().mean())
    assert results["protocol"]["gallery"] == {"images": 12, "texts": 36}
    assert results["intervals"].keys() == results["metrics"].keys()
    assert all(low <= results["metrics"][name] <= high for name, (low, high) in results["intervals"].items())
    assert "mean_recall" in capsys.readouterr().out


def test_the_protocol_says_how_equal_reports_count(evaluate, model, table_set):
    rows = [("red", "a red square", "", "1", "test"), ("red", "a red square", "", "1", "test")]
    protocol = evaluate("retrieval", model, table_set([*rows, ("blue", "a blue square", "", "2", "test")]))["protocol"]
    assert (protocol["shared_texts"], protocol["samples"], protocol["groups"]) == (1, 3, 2)
    assert "the very same text" in protocol["hit"]


def test_zero_shot_matches_classes_by_name(evaluate, model, labelled, tmp_path):
    plain = evaluate("zero-shot", model, labelled)
    assert plain["metrics"]["zero_shot/accuracy"] > 70

    (tmp_path / "prompts.txt").write_text("\n".join(reversed(TEMPLATES["photo"])))
    flags = ["--prompts", tmp_path / "prompts.txt", "--classes", "YELLOW", "red", "green", "blue"]
    assert evaluate("zero-shot", model, labelled, *flags) | {"identity": None} == plain | {"identity": None}

    two = evaluate("zero-shot", model, labelled, "--classes", "red", "blue")
    assert (two["protocol"]["samples"], len(two["metrics"])) == (6, 3)


def test_a_class_absent_from_a_split_changes_no_other_score(evaluate, model, table_set):
    rows = [(colour, "", colour, f"{colour}{n}", "test") for colour in ("red", "yellow", "green", "blue") for n in "12"]
    whole = evaluate("zero-shot", model, table_set(rows))["metrics"]
    part = evaluate("zero-shot", model, table_set(rows[:6] + [(*row[:4], "train") for row in rows[6:]]))
    assert part["protocol"]["undefined"] == ["blue"]
    by_class = {name: value for name, value in part["metrics"].items() if name != "zero_shot/accuracy"}
    assert by_class == {f"zero_shot/accuracy/{c}": whole[f"zero_shot/accuracy/{c}"] for c in ("green", "red", "yellow")}


@pytest.mark.parametrize("policy", ["ignore", "zeros", "ones"])
def test_auc_follows_the_label_rule_and_names_what_is_undefined(evaluate, model, films, policy, capsys):
    results = evaluate("zero-shot", model, films, "--uncertain", policy, "--min_positives", 1)
    samples = [sample for sample in held_out(films) if policy != "ignore" or not sample.uncertain]
    encoder = load_model(model)
    edema = encoder.embed_texts([prompt(template, ["edema"]) for template in TEMPLATES["chest"]]).mean(0)
    truth = ["Edema" in sample.classes + sample.uncertain * (policy == "ones") for sample in samples]
    wanted = 100 * roc_auc_score(truth, encoder.embed_images([sample.images[0] for sample in samples]) @ edema)

    metrics = results["metrics"]
    assert metrics.keys() == {"zero_shot/auc", "zero_shot/auc/Edema", "zero_shot/auc/Cardiomegaly"}
    assert metrics["zero_shot/auc/Edema"] == pytest.approx(wanted)
    assert metrics["zero_shot/auc"] == pytest.approx((wanted + metrics["zero_shot/auc/Cardiomegaly"]) / 2)
    assert results["protocol"]["uncertain"] == policy
    assert results["protocol"]["positives"]["Edema"] == sum(truth)
    assert "Fracture" in results["protocol"]["undefined"]
    assert "Fracture" in capsys.readouterr().out.partition("Undefined")[2]


def test_a_collapsed_model_scores_chance_or_less(evaluate, tampered, captioned, labelled, films):
    def collapse(model):
        for parameter in (*model.image.parameters(), model.image_head.weight, model.text_head.weight):
            parameter.zero_()

    model = tampered(collapse)
    assert evaluate("retrieval", model, captioned)["metrics"]["mean_recall"] == 0
    assert evaluate("zero-shot", model, labelled)["metrics"]["zero_shot/accuracy"] == 0
    assert evaluate("zero-shot", model, films)["metrics"]["zero_shot/auc"] == 50
    assert evaluate("probe", model, films, "--fractions", 100)["metrics"]["labels_100/auc"] == 50


@pytest.mark.parametrize("task", ["retrieval", "zero-shot", "probe", "similarity"])
def test_a_model_that_gives_nan_is_refused(evaluate, tampered, captioned, labelled, task):
    model = tampered(lambda model: [*model.image.parameters()][-1].fill_(torch.nan))
    with pytest.raises(UserError, match="NaN"):
        evaluate(task, model, captioned if task == "retrieval" else labelled)


def test_precision_with_a_table_of_queries(evaluate, model, labelled, tmp_path):
    tiny.draw("blue", "square", 0).save(tmp_path / "blue.png")
    (tmp_path / "q.csv").write_text("Label;Text;Image\nRED;a photo of the red.;\n\nblue;;blue.png\n")
    flags = ["--queries", tmp_path / "q.csv", "--split", "train"]
    before, after = (evaluate("precision", model, labelled, *flags, *more) for more in (["--features", "backbone"], []))

    for metrics in (before["metrics"], after["metrics"]):
        assert metrics["text_to_image/precision_5"] == metrics["image_to_image/precision_5"] == 100
        assert metrics["text_to_image/precision_50"] == 25  # of all 48
        assert metrics.pop("mean_precision") == pytest.approx(sum(metrics.values()) / 6)
    assert before["chance"] == {"text_to_image": 25, "image_to_image": 25}
    assert "before the head" in before["protocol"]["features"]
    assert "after the head" in after["protocol"]["features"]


def test_precision_by_sample_counts_a_weight_as_that_many_copies(model, labelled, tmp_path):
    (tmp_path / "q.csv").write_text("class,text\nred,a circle\nblue,a green bar\n")
    cache, split = FeatureCache(load_model(model), keep=False), Split.of(DataSet(labelled), "train")
    weights = np.random.default_rng(0).poisson(1, len(split.rows))
    task, copied = (Precision(own, tmp_path / "q.csv") for own in (split, split.part(np.arange(48).repeat(weights))))
    images = split.encode(cache)
    by_sample = task.by_sample(cache, images)
    assert by_sample.metrics() == pytest.approx(task.score(cache, images).metrics())
    expected = copied.score(cache, images.repeat_interleave(torch.from_numpy(weights), 0)).metrics()
    assert by_sample.measure(weights.astype(float)) == pytest.approx(expected)


def test_a_query_never_finds_its_own_patient(evaluate, model, table_set, tmp_path):
    rows = [("red", "", "red", "1", "test")] * 3 + [("red", "", "red", "2", "test"), ("blue", "", "blue", "3", "test")]
    dataset = table_set([*rows, ("green", "", "green", "4", "train")])
    (tmp_path / "q.csv").write_text("class,image\nred,0.png\ngreen,5.png\n")
    results = evaluate("precision", model, dataset, "--queries", tmp_path / "q.csv")
    assert results["metrics"]["image_to_image/precision_5"] == 50
    assert results["chance"] == {"image_to_image": 50}
    assert results["protocol"]["undefined"] == ["green"]

    (texts := tmp_path / "texts.csv").write_text("class,text\nred,red\n")
    with pytest.raises(UserError, match="only one group"):
        evaluate("precision", model, table_set([rows[0], ("blue", "", "blue", "1", "test")]), "--queries", texts)


def test_precision_uses_a_benchmarks_own_queries(evaluate, model, tmp_path):
    make_dataset("chexpert-8x200", layouts.chexpert_8x200(tmp_path / "raw"), tmp_path / "set", local=True, quiet=True)
    results = evaluate("precision", model, tmp_path / "set")
    assert results["protocol"]["queries"] == {"text_to_image": 1, "image_to_image": 1}
    assert results["metrics"]["mean_precision"] == 50
    bare = evaluate("precision", "test_resnet", tmp_path / "set", "--pretrained", "false", "--image_size", 32)
    assert bare["protocol"]["queries"] == {"image_to_image": 1}
    assert "queries" in evaluate("similarity", model, tmp_path / "set")["protocol"]["pairs"]["text_to_image"]


def test_the_probe_learns_from_each_fraction(evaluate, model, labelled, capsys):
    results = evaluate("probe", model, labelled)
    assert [each["samples"] for each in results["protocol"]["fractions"].values()] == [1, 5, 48]
    assert results["metrics"]["labels_1/accuracy"] == 25
    assert results["metrics"]["labels_100/accuracy"] == 100
    assert len(results["selection"]["labels_1"]["not_learned"]) == 3
    assert results["selection"]["labels_10"]["not_learned"] == []  # five samples hold all four classes
    assert "of 1% of the labels has nothing to learn them from" in capsys.readouterr().out
    alone = evaluate("probe", model, labelled, "--fractions", 10)
    assert alone["metrics"].items() <= results["metrics"].items()


@pytest.mark.parametrize(
    "words",
    [
        ["probe"],
        ["probe", "--protocol", "paper", *SHORT],
        ["finetune", *SHORT],
        ["finetune", "--loss", "supcon", *SHORT],
    ],
    ids=["fast", "paper", "ce", "supcon"],
)
def test_every_classifier_learns_one_label_and_several(evaluate, model, labelled, films, words):
    flags = [*words[1:], "--fractions", 100]
    assert evaluate(words[0], model, labelled, *flags)["metrics"]["labels_100/accuracy"] > 80
    assert evaluate(words[0], model, films, *flags, "--classes", "edema")["metrics"]["labels_100/auc"] > 90


@pytest.mark.parametrize("words", [["probe"], ["probe", "--protocol", "paper", *SHORT], ["finetune", *SHORT]])
def test_a_classifier_scores_the_model_with_its_head(evaluate, tampered, labelled, words):
    blind = tampered(lambda model: model.image_head.weight.zero_())
    flags = [words[0], blind, labelled, *words[1:], "--fractions", 100]
    assert evaluate(*flags)["metrics"]["labels_100/accuracy"] <= 25
    if words == ["probe"]:
        assert evaluate(*flags, "--features", "backbone")["metrics"]["labels_100/accuracy"] == 100


def test_finetuning_a_bare_backbone_is_repeatable_and_each_fraction_starts_afresh(evaluate, labelled):
    words = ["finetune", "test_resnet", labelled, "--pretrained", "false", "--image_size", 32, *SHORT, "--lr", 0.003]
    both, one = evaluate(*words, "--fractions", 50, 100), evaluate(*words, "--fractions", 100)
    assert one["metrics"].items() <= both["metrics"].items()
    assert one["selection"]["labels_100"] == both["selection"]["labels_100"]
    assert one["metrics"]["labels_100/accuracy"] > 40


@pytest.mark.parametrize("norms", [False, True])
@pytest.mark.parametrize("loss", ["ce", "supcon"])
def test_frozen_layers_keep_their_weights_and_statistics(evaluate, model, labelled, loss, norms, monkeypatch):
    trained = []
    monkeypatch.setattr("trainer.model.build.freeze", lambda copy, config: trained.append(copy) or freeze(copy, config))
    flags = ["--loss", loss, "--fractions", 100, "--steps", 1, "--batch_size", 8, "--frozen_image_layers", 3]
    protocol = evaluate("finetune", model, labelled, *flags, "--frozen_batch_norm", norms)["protocol"]
    assert (protocol["frozen_image_layers"], protocol["frozen_batch_norm"]) == (3, norms)

    before, after = (each.image.encoder.state_dict() for each in (load_model(model), *trained))
    assert {name.partition(".")[0] for name in before if not before[name].equal(after[name])} == {"layer4"}
    assert before["layer4.0.bn1.running_mean"].equal(after["layer4.0.bn1.running_mean"]) == norms


def test_similarity_keeps_positives_and_negatives_apart(evaluate, model, captioned, labelled):
    captions, prompts = (evaluate("similarity", model, dataset) for dataset in (captioned, labelled))

    def totals(results):
        return [sum(counts) for way in results["histograms"].values() for counts in way.values()]

    assert totals(captions) == [36, 11 * 36, 0, 66]
    assert totals(prompts) == [12 * 12, 12 * 36, 12, 54]
    for way in ("text_to_image", "image_to_image"):
        assert prompts["metrics"][f"{way}/positive_mean"] > prompts["metrics"][f"{way}/negative_mean"] + 10


def test_histograms_as_data_and_as_a_figure(model, labelled, tmp_path):
    dataset = DataSet(labelled)
    counts = similarity.histograms(FeatureCache(load_model(model), keep=True), dataset, dataset.rows("val"))
    drawing = similarity.figure({"$one^$": counts, "two": counts})
    drawing.savefig(tmp_path / "figure.png")
    assert len(drawing.axes) == 4
    assert Image.open(tmp_path / "figure.png").width > 1000


def test_clip_benchmarks_templates(labelled, tmp_path):
    (tmp_path / "templates.txt").write_text("a picture of one {c}.\nmy {c}, up close.\n")
    found = prompts_for(DataSet(labelled), str(tmp_path / "templates.txt")).templates
    assert [prompt(template, ["cat"]) for template in found] == ["a picture of one cat.", "my cat, up close."]


def test_prompts_keep_braces_and_join_names(labelled, films, tmp_path):
    assert prompt("{x} {} {0}", ["a {}", "b", "c"]) == "{x} a {}, b and c {0}"
    assert prompts_for(DataSet(labelled), None).templates == TEMPLATES["photo"]
    assert prompts_for(DataSet(films), None).templates == TEMPLATES["chest"]
    (tmp_path / "saved.txt").write_bytes("\ufeffa {} \r\n\r\nthe {}\r\na {}".encode())
    assert prompts_for(DataSet(labelled), str(tmp_path / "saved.txt")).templates == ["a {}", "the {}"]


def test_a_pair_scores_its_prompt_less_its_negation(evaluate, model, films, tmp_path):
    (tmp_path / "pairs.txt").write_text("a red {} | a blue {}")
    results = evaluate("zero-shot", model, films, "--prompts", tmp_path / "pairs.txt", "--uncertain", "zeros")
    samples, encoder = held_out(films), load_model(model)
    images = [sample.images[0] for sample in samples]
    present, absent = encoder.embed_texts(["a red edema", "a blue edema"])
    wanted = encoder.embed_images(images) @ (present - absent)

    truth = ["Edema" in sample.classes for sample in samples]
    assert results["metrics"]["zero_shot/auc/Edema"] == pytest.approx(100 * roc_auc_score(truth, wanted))
    assert "negations" in results["protocol"]["score"]
    torch.testing.assert_close(encoder.classify(images, ["x", "edema"], ["a red {} | a blue {}"])[:, 1], wanted)


def test_a_bar_makes_a_pair_only_between_two_templates(films):
    assert not prompts_for(DataSet(films), ["{} | stock photo"]).are_pairs
    with pytest.raises(UserError, match="Pair every line or none"):
        prompts_for(DataSet(films), ["{} | no {}", "a {}"])


def test_training_draws_no_negation_and_validates_on_the_pairs(tiny_config, films):
    job = Job(tiny_config(data=[{"path": films, "prompts": "chest-pairs"}]))
    assert job.mix.members[0].templates[:2] == ["{}", "There is {}."]
    assert job.validator.tasks["films"][0].describe()["prompts"] == sorted(TEMPLATES["chest-pairs"])
