import json
from pathlib import Path

import pytest
import runs
import sharded
import sharing
import torch
from ranks import each_of, on_two_ranks
from stepping import LABELS, PLAIN, assert_same, overlap, prepare, raw_step, raw_steps
from torch.testing import assert_close

from infra.errors import UserError
from trainer import load_model, losses
from trainer.data.batches import Batch, MicroBatch
from trainer.launch.driver import run_job
from trainer.launch.job import Job
from trainer.losses import LOSSES
from trainer.runs.checkpoints import Checkpoints
from trainer.training.distributed import World

NAMES = [*LOSSES, "stepping:OwnLoss"]
CURVES = Path(__file__).with_name("loss_curves.json")
DROPOUT = {"model.text_options.hidden_dropout_prob": 0.3, "model.image_options.drop_path_rate": 0.5}
# Each must give the same with and without shard_weights.
KINDS = {
    "batch norm": {},
    "cca": PLAIN | {"model.head_init": "cca"},
    "frozen layers": {"model.frozen_image_layers": 2, "model.frozen_text_layers": 1, "activation_checkpointing": True},
    "lora": PLAIN | DROPOUT | {"model.lora": 2, "model.freeze": "image", "micro_batch": 3},
}
# With SGD, rounding stays as small as it began. Every step is clipped, and step 0 is scored.
RUN = {"steps": 3, "optim.name": "sgd", "optim.clip": 0.1, "optim.lr": 0.3, "val.at_start": True, "val.max_samples": 4}
# Among four samples this is always 100, so the start stays the best, and is written to best/.
RUN["val.metric"] = "captioned/val/text_to_image/recall_10"
ADAM = {"optim.name": "adamw", "optim.lr": 1e-4, "val.at_start": False, "val.data": [], "val.metric": "val/score"}


@pytest.fixture(scope="module")
def plain(tiny_config):
    return lambda name="reco", changes=(), **top: tiny_config(PLAIN | {"loss.name": name} | dict(changes), **top)


@pytest.fixture(scope="module")
def whole(plain):
    return {name: raw_step(*prepare(plain(name))) for name in NAMES}


@pytest.fixture(scope="module")
def diverging(plain, tmp_path_factory):
    return plain(out=tmp_path_factory.mktemp("diverging") / "run", checkpoint_every=2, log_every=100)


@pytest.fixture(scope="module")
def run(plain, tmp_path_factory):
    """`run(name, sharded)` is the config of a short run in the folder of that name, which is `run.folder / name`."""

    def config(name, sharded, changes=()):
        return plain("infonce", RUN | dict(changes), shard_weights=sharded, out=config.folder / name)

    config.folder = tmp_path_factory.mktemp("runs")
    return config


@pytest.fixture(scope="module")
def two_ranks(plain, tiny_config, diverging, run, tmp_path_factory):
    configs = {name: plain(name) for name in NAMES}
    configs |= {f"{name} in parts": plain(name, micro_batch=3) for name in NAMES}
    configs |= {kind: tiny_config(changes) for kind, changes in KINDS.items()}
    configs |= {f"{name}, sharded": config.changed({"shard_weights": True}) for name, config in configs.items()}
    configs["skipping"] = plain("stepping:SkippingLoss")
    attempts = [(run("on, off, on", on), stop) for on, stop in ((True, 1), (False, 2), (True, None))]
    attempts += [(run("adam", True, ADAM), 1), (run("adam", True, ADAM), 2)]
    validated = tiny_config(), [tmp_path_factory.mktemp("node") for _ in range(2)]
    frozen = {"model.freeze": "both", "inputs.augment": "none", "model.head_init": "cca", "val.data": [], "steps": 1}
    frozen = tiny_config(frozen, out=tmp_path_factory.mktemp("frozen")), tmp_path_factory.mktemp("node")
    top = plain("infonce", sharing.TOP_LAYER, out=tmp_path_factory.mktemp("top")), tmp_path_factory.mktemp("node")
    return on_two_ranks(
        each_of,
        tmp_path_factory.mktemp("ranks"),
        (raw_steps, configs, "cpu", diverging, validated),
        (sharded.on_each_rank, plain(shard_weights=True), attempts, run("damaged", True)),
        (overlap, plain(micro_batch=2)),
        (sharing.train_from_cca, *frozen),
        (sharing.train_top_layers, *top),
    )


@pytest.mark.parametrize("name", NAMES)
def test_the_gradient_is_that_of_one_plain_backward_pass(name, plain, whole):
    trainer, batch = prepare(plain(name))
    model, (part,) = trainer.model, batch.micro_batches
    image = model.image_head(model.image_features(trainer.grad_cache.augment(part.pixels, part.draws)))
    tokens = part.tokens  # a padded row for each sample: nothing packed, and nothing shared
    ids, mask = tokens.ids[tokens.inverse], tokens.mask[tokens.inverse]
    value = trainer.loss(image, model.text_head(model.pool(model.text(ids, mask), mask)), LABELS)
    named = dict([*model.named_parameters(), *trainer.loss.named_parameters("loss")])
    gradients = dict(zip(named, torch.autograd.grad(value, list(named.values())), strict=True))
    assert_same(whole[name], {"losses": whole[name]["losses"] | {"loss": value.detach()}, "gradients": gradients})


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("divided", ["{}", "{} in parts", "{}, sharded", "{} in parts, sharded"])
@pytest.mark.slow
def test_two_ranks_give_the_gradient_of_one(name, divided, two_ranks, whole):
    first, second = (results[divided.format(name)] for results in two_ranks)
    assert_same(first, whole[name])
    assert_close(second, first, rtol=0, atol=0)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("micro_batch", [2, 3])
def test_parts_give_the_gradient_of_the_whole(name, micro_batch, plain, whole):
    trainer, batch = prepare(plain(name, micro_batch=micro_batch))
    assert max(len(part.pixels) for part in batch.micro_batches) == micro_batch
    assert_same(raw_step(trainer, batch), whole[name])


@pytest.mark.slow
def test_two_ranks_start_from_the_same_cca_heads_as_one(two_ranks, plain):
    alone = raw_step(*prepare(plain("reco", {"model.head_init": "cca"})))
    for results in two_ranks:
        assert_same(results["cca"], alone)


@pytest.mark.slow
def test_a_weight_that_only_one_rank_used_has_its_gradient_on_both(two_ranks):
    assert [results["skipping"]["gradients"]["loss.bias"] for results in two_ranks] == [0.5, 0.5]


@pytest.mark.slow
def test_gradients_are_summed_during_the_last_backward_pass_also_if_a_rank_skips_a_layer(two_ranks):
    for results in two_ranks:
        assert_same(results["in buckets"], results["at the end"], tolerance=0)
    # The exchanges that had begun when each of the two passes reached the first layer. One is the embeddings'.
    assert two_ranks[0]["at the end"]["started"] == [1, 1]
    in_first_pass, in_last_pass = two_ranks[0]["in buckets"]["started"]
    assert in_first_pass == 1
    assert in_last_pass > two_ranks[1]["in buckets"]["started"][1] > 1


@pytest.mark.slow
def test_two_ranks_share_validation_and_find_what_one_does(two_ranks, tiny_config, tmp_path, monkeypatch):
    monkeypatch.setenv("UNIRECO_CACHE", "")
    alone = sharing.validate(World(), tiny_config(), [tmp_path])["plain"]
    first, second = (results["validated"] for results in two_ranks)
    assert alone["batches"] == [5, 5, 2]
    for case in ("plain", "first", "one has it", "both have it"):
        expected = [[], []] if case == "both have it" else [[5, 5], [2]]
        assert [first[case]["batches"], second[case]["batches"]] == expected
        for results in (first, second):
            assert results[case]["scores"] == alone["scores"]
            assert torch.equal(results[case]["images"], alone["images"])
    assert first["error"] == second["error"]
    assert "/gone/shards/" in first["error"]


@pytest.mark.slow
def test_two_ranks_share_the_encoding_that_cca_and_a_cached_run_need(two_ranks):
    assert [results["encoded for cca"] for results in two_ranks] == [[32], [16]]


@pytest.mark.slow
def test_two_ranks_train_the_weights_of_one_on_cached_activations(two_ranks, plain, tmp_path, monkeypatch):
    monkeypatch.setenv("UNIRECO_CACHE", str(tmp_path))
    alone = sharing.train_top_layers(World(), plain("infonce", sharing.TOP_LAYER, out=tmp_path / "run"), tmp_path)
    for results in two_ranks:
        assert_close(results["last weights"], alone["last weights"], atol=1e-5, rtol=1e-4)
        assert results["pictures"] < alone["pictures"]
        assert results["steps through the text tower"] == 0


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_sharding_changes_no_gradient(kind, two_ranks):
    for results in two_ranks:
        assert_same(results[f"{kind}, sharded"], results[kind])
        assert_close(results[f"{kind}, sharded"]["statistics"], results[kind]["statistics"])


@pytest.mark.slow
def test_each_rank_holds_its_own_rows_of_the_towers_and_their_moments(two_ranks):
    first, second = (results["held"] for results in two_ranks)
    for what in ("weights", "moments"):
        assert first[what] + second[what] == first["whole"]
        assert first[what] < 0.52 * first["whole"]


@pytest.mark.slow
def test_a_run_that_turns_sharding_off_and_on_ends_as_that_of_one_worker(two_ranks, run):
    run_job(Job(run("alone", False)), track=False)
    alone, changing = run.folder / "alone", run.folder / "on, off, on"
    assert runs.log(changing) == [pytest.approx(line, rel=1e-3) for line in runs.log(alone)]
    assert all(line["gradient_norm"] > RUN["optim.clip"] for line in runs.log(alone)[1:])
    for folder in ("model", "best"):
        runs.assert_same_weights(changing / folder, alone / folder, 1e-5)


@pytest.mark.slow
def test_one_worker_carries_on_from_a_sharded_checkpoint(two_ranks, run):
    states = []
    for name in ("adam", "adam alone"):
        job = Job(run(name, False, ADAM))
        run_job(job, track=False)
        states.append(job.checkpoints.read_state(3))
    assert_close(states[0][0], states[1][0], rtol=1e-2, atol=1e-6)
    assert states[0][1] == states[1][1]


@pytest.mark.slow
def test_an_overflow_in_one_rank_s_rows_makes_both_skip_the_step(two_ranks):
    assert [results["overflow"] for results in two_ranks] == [(1, False)] * 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "message"),
    [("wrecked", "weights were not finite"), ("layer drop", "the same blocks"), ("damaged", "val-000000.tar")],
)
def test_a_fault_ends_both_sharded_ranks_with_its_cause(fault, message, two_ranks):
    assert all(message in results[fault] for results in two_ranks)


def test_those_gradients_include_taus(whole):
    assert whole["sigmoid"]["gradients"]["loss.bias_change"] != 0
    assert whole["infonce"]["gradients"]["loss.log_change"] != 0
    assert whole["unicl"]["gradients"]["loss.log_change"] != whole["infonce"]["gradients"]["loss.log_change"]


@pytest.mark.parametrize("name", LOSSES)
def test_tiles_parts_and_checkpointed_activations_work_together(name, plain, whole, monkeypatch):
    monkeypatch.setattr(losses, "TILE_ENTRIES", 24)
    assert_same(raw_step(*prepare(plain(name, micro_batch=4, activation_checkpointing=True))), whole[name])


def test_a_part_has_the_same_dropout_in_both_passes(plain):
    trainer, batch = prepare(plain("reco", DROPOUT, micro_batch=2))
    seen = []
    for head in (trainer.model.image_head, trainer.model.text_head):
        head.register_forward_hook(lambda _, __, out: seen.append(out.detach()))
    batch = batch._replace(micro_batches=[batch.micro_batches[0]] * 4)
    raw_step(trainer, batch)
    first, again = seen[:6], seen[8:]
    assert_close(again, first, rtol=0, atol=0)
    assert not torch.equal(first[1], first[3]), "each part has a mask of its own"


def test_dropout_depends_on_the_step_alone(plain):
    trainer, batch = prepare(plain("reco", DROPOUT))
    first, second, first_again = (raw_step(trainer, batch, step) for step in (1, 2, 1))
    assert_close(first_again, first, rtol=0, atol=0)
    assert second["losses"]["loss"] != first["losses"]["loss"]


def test_checkpointed_activations_keep_dropout_and_batch_statistics(tiny_config):
    kept, computed_again = (raw_step(*prepare(tiny_config(activation_checkpointing=on))) for on in (False, True))
    assert_same(computed_again, kept)
    assert_close(computed_again["statistics"], kept["statistics"])


def test_a_tower_that_cannot_checkpoint_is_refused(plain, monkeypatch):
    monkeypatch.delattr("trainer.model.towers.TimmTower.set_grad_checkpointing")
    with pytest.raises(UserError, match="image tower cannot checkpoint"):
        prepare(plain(activation_checkpointing=True))


@pytest.mark.parametrize("checkpointing", [False, True])
def test_running_statistics_see_each_part_once(checkpointing, tiny_config):
    config = tiny_config(micro_batch=2, activation_checkpointing=checkpointing)
    statistics = raw_step(*prepare(config))["statistics"]
    trainer, batch = prepare(config)
    with torch.no_grad():
        for part in (batch.micro_batches[-1], *batch.micro_batches[:-1]):
            trainer.model.image_features(part.pixels)
    assert_close(statistics, {name: trainer.model.get_buffer(name) for name in statistics})
    assert statistics["image.encoder.bn1.num_batches_tracked"] == 4


@pytest.mark.slow
def test_ranks_keep_one_set_of_running_statistics(two_ranks):
    first, second = (results["batch norm"]["statistics"] for results in two_ranks)
    assert_close(first, second, rtol=0, atol=0)
    assert first["image.encoder.bn1.running_mean"].any()


@pytest.mark.parametrize(
    ("frozen", "warnings"), [({}, 1), ({"model.freeze": "image"}, 0), ({"model.frozen_batch_norm": True}, 0)]
)
def test_divided_batch_norm_is_said_once_unless_frozen(frozen, warnings, tiny_config, tmp_path, capsys):
    config = tiny_config(frozen | {"val.data": []}, micro_batch=4, steps=2, out=tmp_path / "run")
    run_job(Job(config), track=False)
    assert capsys.readouterr().err.count("Batch norm takes its statistics from 4 samples") == warnings


@pytest.mark.parametrize("name", [name for name in LOSSES if "tau" in losses.default_options(name)])
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_tau_at_its_limit_in_half_precision(name, precision, plain):
    trainer, batch = prepare(plain(name, {"optim.weight_decay": 0.5, "optim.warmup": 0}, precision=precision))
    trainer.grad_cache.scaler.load_state_dict(torch.amp.GradScaler("cpu", init_scale=2).state_dict())
    trainer.loss.log_change.data.fill_(-20)
    lowest = trainer.loss.min_tau
    assert trainer.loss.in_effect(8)["tau"] == pytest.approx(lowest, rel=1e-4)
    trainer.train_step(1, batch)
    trainer.check()
    assert lowest * 1.001 < trainer.measure()["tau"] < lowest * 1.01
    (group,) = (g for g in trainer.optimizer.param_groups if any(p is trainer.loss.log_change for p in g["params"]))
    assert group["weight_decay"] == 0


@pytest.mark.slow
def test_a_nan_on_one_rank_stops_both_and_keeps_the_last_good_checkpoint(two_ranks, diverging):
    assert all("not finite at step 3." in results["error"] for results in two_ranks)
    checkpoints = Checkpoints(Job(diverging).run.checkpoints)
    assert checkpoints.latest() == 2
    assert all(parameter.isfinite().all() for parameter in load_model(checkpoints.at(2)).parameters())


def test_no_graph_is_built_through_frozen_layers(tiny_config):
    trainer, batch = prepare(tiny_config({"model.frozen_image_layers": 2, "model.frozen_text_layers": 1}))
    image, text = trainer.model.image.encoder, trainer.model.text.encoder.encoder.layer
    needs_gradient = []
    for layer in (image.layer2, image.layer3, text[0], text[1]):
        layer.register_forward_hook(lambda _, __, out: needs_gradient.append(out[0].requires_grad))
    raw_step(trainer, batch)
    assert needs_gradient == [False, True, False, True]


@pytest.mark.parametrize("name", LOSSES)
def test_the_loss_curve_is_the_stored_one(name, plain):
    """If a change is meant to move the curves, store the new ones and give the reason in the commit."""
    trainer, _ = prepare(plain(name, {"inputs.augment": "none", "optim.lr": 1e-4}, steps=10))
    colours = torch.randint(256, (8, 3, 2, 2), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
    pixels = colours.repeat_interleave(16, 2).repeat_interleave(16, 3)
    tokens = trainer.model.tokenize([f"number {number} of {label}" for number, label in enumerate(LABELS.tolist())])
    curve = []
    for step in range(1, 11):
        trainer.train_step(step, Batch([MicroBatch(pixels, torch.empty(8, 0), tokens)], LABELS))
        curve.append(round(trainer.measure()["loss"], 4))
    assert curve == pytest.approx(json.loads(CURVES.read_text())[name], rel=2e-3), f"new curve: {curve}"


@pytest.mark.slow
def test_a_compiled_run_learns_the_same_and_saves_a_folder_that_loads(plain, tmp_path):
    texts, embeddings = ["a red circle", "the bar is blue ."], []
    for compiled in (False, True):
        changes = {"val.data": [], "optim.name": "sgd", "model.image_options.depth": 1}
        config = plain("reco", changes, steps=3, compile=compiled, out=tmp_path / str(compiled))
        with torch.compiler.set_stance(force_backend="aot_eager"):  # traces as usual, but needs no C++ compiler
            run_job(Job(config), track=False)
        embeddings.append(load_model(tmp_path / str(compiled) / "model").embed_texts(texts))
    assert_close(*embeddings)
