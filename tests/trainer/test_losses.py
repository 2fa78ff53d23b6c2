import json
import math
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F
from torch.testing import assert_close

from infra.errors import UserError
from trainer import losses, make_loss
from trainer.losses import LOSSES, MAX_TAU

STORED = json.loads(Path(__file__).with_name("loss_cases.json").read_text())
every_loss = pytest.mark.parametrize("name", LOSSES)
with_tau = pytest.mark.parametrize("name", [name for name in LOSSES if "tau" in losses.default_options(name)])


def pair(size, seed=0, dtype=torch.float64):
    return torch.randn(2, size, 5, generator=torch.Generator().manual_seed(seed)).to(dtype).unbind()


@st.composite
def triplets(draw):
    labels = draw(st.lists(st.integers(-2, 3), min_size=1, max_size=12))
    return *pair(len(labels), draw(st.integers(0, 1000))), torch.tensor(labels)


def value_and_gradients(loss, image, text, labels=None):
    inputs = [image.clone().requires_grad_(), text.clone().requires_grad_()]
    value = loss(*inputs, labels)
    return value, *torch.autograd.grad(value, [*inputs, *loss.parameters()])


@pytest.mark.parametrize("case", STORED["cases"], ids=lambda case: case["name"])
def test_stored_cases(case):
    image, text = (torch.tensor(STORED[side], dtype=torch.float64) for side in ("image", "text"))
    loss = make_loss(case["name"], **case["options"])
    value, image_gradient, text_gradient, *_ = value_and_gradients(loss, image, text, torch.tensor(case["labels"]))
    assert value.item() == pytest.approx(case["loss"], abs=1e-9)
    assert_close(image_gradient, image.new_tensor(case["image_grad"]), atol=1e-6, rtol=0)
    assert_close(text_gradient, text.new_tensor(case["text_grad"]), atol=1e-6, rtol=0)


def test_every_loss_has_stored_cases():
    assert {case["name"] for case in STORED["cases"]} == set(LOSSES)


def test_infonce_is_open_clips_loss():
    from open_clip.loss import ClipLoss

    image, text = (side.requires_grad_() for side in pair(16, dtype=torch.float32))
    log_scale = torch.tensor(math.log(1 / 0.07), requires_grad=True)
    theirs = ClipLoss()(F.normalize(image), F.normalize(text), log_scale.exp())
    image_gradient, text_gradient, scale_gradient = torch.autograd.grad(theirs, [image, text, log_scale])
    ours = value_and_gradients(make_loss("infonce"), image.detach(), text.detach())
    assert_close(ours, (theirs, image_gradient, text_gradient, -scale_gradient))


def test_sigmoid_is_open_clips_loss():
    from open_clip.loss import SigLipLoss

    image, text = (side.requires_grad_() for side in pair(16, dtype=torch.float32))
    log_scale, bias = (torch.tensor(value, requires_grad=True) for value in (math.log(10), -10.0))
    theirs = SigLipLoss()(F.normalize(image), F.normalize(text), log_scale.exp(), bias)
    *gradients, scale_gradient, bias_gradient = torch.autograd.grad(theirs, [image, text, log_scale, bias])
    ours = value_and_gradients(make_loss("sigmoid"), image.detach(), text.detach())
    assert_close(ours, (theirs, *gradients, -scale_gradient, bias_gradient))


def test_sigmoid_starts_from_a_published_models_scale_and_bias():
    loss = make_loss("sigmoid", tau=1 / 112.67, bias=-16.77)  # SigLIP 2 B/16, whose τ is below CLIP's bound
    assert loss.in_effect(8) == pytest.approx({"tau": 1 / 112.67, "bias": -16.77})
    image, _ = pair(8, dtype=torch.float16)
    assert all(result.isfinite().all() for result in value_and_gradients(loss, image, -image))


@every_loss
@given(triplets(), st.randoms(use_true_random=False))
def test_order_lengths_and_label_numbers_do_not_matter(name, batch, rng):
    image, text, labels = batch
    order = rng.sample(range(len(labels)), len(labels))
    lengths = torch.tensor([[rng.uniform(0.01, 100)] for _ in order])
    renamed = torch.where(labels < 0, -1, 2**62 - labels)
    loss = make_loss(name)
    assert_close(loss(image[order] * lengths, text[order] / lengths, renamed[order]), loss(image, text, labels))


@every_loss
@given(triplets())
def test_it_is_never_negative_and_treats_both_sides_alike(name, batch):
    image, text, labels = batch
    loss = make_loss(name)
    assert loss(image, text, labels) >= -1e-12
    assert_close(loss(text, image, labels), loss(image, text, labels))


@pytest.mark.parametrize(("aware", "plain"), [("unicl", "infonce"), ("unireco", "reco")])
@given(triplets())
def test_without_shared_labels_a_label_aware_loss_is_the_plain_one(aware, plain, batch):
    image, text, labels = batch
    expected = make_loss(plain)(image, text, labels)
    for own in (None, torch.arange(len(labels)), [-1] * len(labels)):
        assert_close(make_loss(aware)(image, text, own), expected)


@given(triplets())
def test_reco_is_at_most_oc(batch):
    assert make_loss("reco")(*batch) <= make_loss("oc")(*batch)


def test_reco_leaves_opposed_negatives_alone_and_oc_does_not():
    opposed = torch.tensor([[1.0, 0], [-1, 0]])
    assert make_loss("reco")(opposed, opposed) == 0
    assert make_loss("oc", lam=0.5, reference_batch=None)(opposed, opposed) == 1


def test_lambda_is_the_papers_at_its_batch_and_scaled_elsewhere():
    assert make_loss("reco")(*pair(64)) == make_loss("reco", reference_batch=None)(*pair(64))
    assert make_loss("reco").in_effect(127) == {"lam": pytest.approx(0.3)}
    assert make_loss("reco", reference_batch=None).in_effect(127) == {"lam": 0.6}


@every_loss
@given(triplets(), st.integers(1, 50))
def test_tiles_equal_the_dense_matrix(name, batch, entries):
    loss = make_loss(name).double()
    dense = value_and_gradients(loss, *batch)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(losses, "TILE_ENTRIES", entries)
        assert_close(value_and_gradients(loss, *batch), dense)


@every_loss
def test_no_tile_is_kept_for_the_backward_pass(name, monkeypatch):
    monkeypatch.setattr(losses, "TILE_ENTRIES", 64 * 256)
    image, text = (side.requires_grad_() for side in pair(256))
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: kept.append(saved.numel()) or saved, lambda x: x):
        make_loss(name)(image, text, torch.arange(256) % 7)
    assert max(kept) == image.numel()


@every_loss
@pytest.mark.parametrize("entries", [24, losses.TILE_ENTRIES], ids=["tiled", "dense"])
def test_shares_of_the_rows_add_up_to_the_whole(name, entries, monkeypatch):
    batch, loss = (*pair(12), torch.arange(12) % 5 - 1), make_loss(name)
    whole = loss(*batch)
    monkeypatch.setattr(losses, "TILE_ENTRIES", entries)
    assert_close(sum(sum(loss.parts(*batch, rows).values()) for rows in (slice(0, 5), slice(5, 12))), whole)


@every_loss
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_it_computes_in_fp32_under_autocast(name, dtype):
    image, text = pair(8, dtype=dtype)
    with torch.autocast("cpu", dtype):
        value = make_loss(name)(image, text)
    assert value.dtype == torch.float32
    assert value == make_loss(name)(image.float(), text.float())


@every_loss
def test_a_row_of_zeros_gives_numbers(name):
    image, text = pair(4, dtype=torch.float32)
    image[0] = 0
    assert all(result.isfinite().all() for result in value_and_gradients(make_loss(name), image, text))


@with_tau
@pytest.mark.parametrize("push", [-50, 50])
def test_tau_stops_at_its_bound_and_can_move_back(name, push):
    loss = make_loss(name)
    bound = loss.min_tau if push < 0 else MAX_TAU
    image, text = pair(8, dtype=torch.float16)
    loss.log_change.data += push
    with torch.autocast("cpu", torch.float16):
        value = loss(image, text if push < 0 else image)  # wrong pairs want a higher τ, and right ones a lower
    assert value.isfinite()
    assert loss.in_effect(8)["tau"] == pytest.approx(bound, rel=1e-4)
    assert loss.in_effect(8)["tau"] >= loss.min_tau

    value.backward()
    torch.optim.Adam(loss.parameters(), lr=0.1).step()
    assert 1.05 * loss.min_tau < loss.in_effect(8)["tau"] < MAX_TAU / 1.05


@with_tau
def test_a_fixed_tau_is_no_parameter(name):
    loss = make_loss(name, tau=0.005, learn_tau=False)
    assert not list(loss.parameters())
    assert loss.in_effect(8)["tau"] == 0.005


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("rico", {}, "Did you mean reco"),
        ("reco", {"tau": 0.1}, "has no tau"),
        ("unicl", {"lam": 0.1}, "has no lam"),
        ("reco", {"lam": -1}, "lam must be"),
        ("reco", {"lam": math.nan}, "lam must be"),
        ("oc", {"reference_batch": 1}, "reference_batch must be"),
        ("infonce", {"tau": 0}, "tau must be"),
        ("infonce", {"tau": 0.001}, "set learn_tau to false"),
        ("infonce", {"image_weight": 2}, "image_weight must be"),
        ("infonce", {"bias": -5}, "has no bias"),
        ("sigmoid", {"bias": math.inf}, "bias must be"),
    ],
)
def test_bad_options_are_refused(name, options, message):
    with pytest.raises(UserError, match=message):
        make_loss(name, **options)


def test_inputs_of_the_wrong_shape_are_refused():
    image, text = pair(4)
    with pytest.raises(ValueError, match=r"\[4, 5\] and \[3, 5\]"):
        make_loss("reco")(image, text[:3])
    with pytest.raises(ValueError, match=r"\[0, 5\]"):
        make_loss("reco")(image[:0], text[:0])
    with pytest.raises(ValueError, match=r"labels must be \[4\]"):
        make_loss("unicl")(image, text, torch.zeros(4, 1))
