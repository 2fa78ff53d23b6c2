import numpy as np
import pytest
import runs
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F
from torch.testing import assert_close

from infra.errors import Stopped, UserError
from trainer.encoding.features import FeatureCache
from trainer.evaluate import score
from trainer.launch.driver import run_job
from trainer.launch.heads import solve_on_rank_0
from trainer.launch.job import Job
from trainer.model.heads import Landmarks
from trainer.training.distributed import World
from trainer.training.head_init import cca

CCA = {"model.head_init": "cca", "model.freeze": "both", "inputs.augment": "none"}


def correlated(seed, size=200):
    rng = torch.Generator().manual_seed(seed)
    left, noise = (torch.randn(size, width, generator=rng, dtype=torch.float64) for width in (5, 3))
    return left + 10, left @ torch.randn(5, 3, generator=rng, dtype=torch.float64) + 2 * noise - 4


@given(st.integers(0, 1000))
def test_cca_gives_the_canonical_variates_of_the_pairs(seed):
    tables = correlated(seed)
    pairs = torch.randint(200, (200,), generator=torch.Generator().manual_seed(seed)).repeat(2, 1)
    pairs[1, :50] = 7  # a text that many images share
    sides, solved = [table[rows] for table, rows in zip(tables, pairs, strict=True)], cca(*tables, pairs, (0, 0))
    left, right = ((side - own.mean) @ own.weight.T for side, own in zip(sides, solved, strict=True))
    # The canonical correlations are the cosines of the principal angles (Björck and Golub 1973).
    bases = [np.linalg.qr((side - side.mean(0)).numpy())[0] for side in sides]
    correlations = torch.from_numpy(np.linalg.svd(bases[0].T @ bases[1])[1])
    assert_close(left.T @ left / 200, correlations.square().diag())
    assert_close(right.T @ right / 200, correlations.square().diag())
    assert_close(left.T @ right / 200, correlations.pow(3).diag())


def test_cca_stays_finite_with_constant_features_and_fewer_pairs_than_dimensions():
    left, right = correlated(0, size=2)
    for pair in ((left, right), (left, torch.ones_like(right))):
        assert all(weight.isfinite().all() for weight, *_ in cca(*pair, torch.tensor([[0, 1], [0, 1]]), (0.3, 0.3)))


@pytest.mark.parametrize("dim", [16, 64], ids=["fewer dimensions than features", "more"])
def test_cca_heads_retrieve_and_classify_without_training(dim, tiny_config, captioned, labelled):
    job = Job(tiny_config(CCA | {"model.dim": dim, "model.image": "test_vit"}, data=[captioned, labelled]))
    features = FeatureCache(job.model_at(0), keep=False)
    before = job.validator.score(features)
    solve_on_rank_0(features, job.mix, job.config, World())
    after = job.validator.score(features)
    assert after["captioned/val/mean_recall"] > before["captioned/val/mean_recall"] + 15
    assert after["labelled/val/zero_shot/accuracy"] > 70  # chance is 25
    assert features.model.image_head.weight.norm(dim=1).all()  # or that direction could never train


def test_with_a_gap_cosines_rank_as_the_products_of_the_variates(tiny_config, captioned):
    def embeddings(gap, dim):
        job = Job(tiny_config(CCA | {"model.cca_gap": gap, "model.dim": dim, "model.image": "test_vit"}))
        features, member = FeatureCache(job.model_at(0), keep=False), job.mix.members[0]
        solve_on_rank_0(features, job.mix, job.config, World())
        texts = features.texts([member.dataset.read(row).texts[0] for row in member.rows])
        return features.model.forward_heads(features.images(member.dataset, member.rows), texts)

    def agreement(image, text):
        cosines = F.normalize(image) @ F.normalize(text).T
        return torch.corrcoef(torch.stack([cosines.flatten(), (plain[0] @ plain[1].T).flatten()]))[0, 1]

    plain = embeddings(0, 6)
    assert agreement(*embeddings(10, 8)) > 0.99 > agreement(*plain)


def test_landmarks_let_a_head_tell_apart_what_no_linear_one_can():
    """Two findings, each stated and negated, in a space where negating always adds the same vector."""
    generator, head = torch.Generator().manual_seed(0), Landmarks(8, 16)
    kinds = torch.cartesian_prod(torch.tensor([-1.0, 1]), torch.tensor([-1.0, 1])).repeat_interleave(50, 0)
    texts = F.pad(kinds, (0, 6), value=0.5) + 0.1 * torch.randn(200, 8, generator=generator)
    images = kinds.prod(1, keepdim=True)  # one finding is there, and the other is not
    head.place(texts)

    def correlation(features):
        return cca(images, features, torch.arange(200).repeat(2, 1), (1e-3, 1e-3))[0].variances.sqrt().item()

    assert correlation(texts) < 0.4 < 0.9 < correlation(head(texts).detach())
    assert (F.normalize(texts) @ head.weight.T).max() < 0.9999  # no landmark is a text


def test_a_model_with_landmarks_is_stored_whole_and_random_heads_have_none(tiny_config, labelled, tmp_path):
    keys = CCA | {"model.image": "test_vit", "model.cca_landmarks": 32}
    results = run_job(Job(tiny_config(keys, data=[labelled], out=tmp_path, steps=2)), track=False)
    again = score("zero-shot", tmp_path / "model", labelled, split="val")["metrics"]["zero_shot/accuracy"]
    assert again == results["metrics"]["labelled/val/zero_shot/accuracy"] > 70
    assert Job(tiny_config(keys | {"model.head_init": "random"})).model_at(0).architecture.text_landmarks is None


def test_a_resumed_run_does_not_solve_its_heads_again(tiny_config, tmp_path):
    run_job(Job(tiny_config(CCA, out=tmp_path / "unbroken")), track=False)
    with pytest.raises(Stopped):
        run_job(Job(tiny_config(CCA, out=tmp_path / "run", max_minutes=1e-6)), track=False)
    run_job(Job(tiny_config(CCA, out=tmp_path / "run")), track=False)
    runs.assert_same_weights(tmp_path / "run" / "model", tmp_path / "unbroken" / "model")


def test_heads_that_cca_cannot_solve_are_refused(tiny_config, tmp_path, monkeypatch):
    with pytest.raises(UserError, match="needs linear heads"):
        run_job(Job(tiny_config(CCA | {"model.head": "mlp"}, out=tmp_path / "run")), track=False)
    monkeypatch.setattr("trainer.training.head_init.MAX_FEATURES", 100)
    with pytest.raises(UserError, match="all 192 training images and texts"):
        run_job(Job(tiny_config(CCA, out=tmp_path / "run")), track=False)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("head_init", ["random", "cca"])
def test_a_probe_is_folded_into_the_image_head(head_init, tiny_config, labelled):
    keys = CCA | {"model.image": "test_vit", "model.head_init": head_init, "model.probe": 1e-4}
    job = Job(tiny_config(keys, data=[labelled]))
    features = FeatureCache(job.model_at(0), keep=False)
    solve_on_rank_0(features, job.mix, job.config, World())
    assert job.validator.score(features)["val/score"] > 70  # chance is 25


def test_a_probe_needs_labels(tiny_config, captioned):
    job = Job(tiny_config(CCA | {"model.probe": 0.1}))
    with pytest.raises(ValueError, match=r"model\.probe needs training samples of two classes"):
        solve_on_rank_0(FeatureCache(job.model_at(0), keep=False), job.mix, job.config, World())


def test_more_samples_only_add_to_those_of_a_lower_limit(tiny_config):
    members = [Job(tiny_config({"max_samples": limit})).mix.members[0] for limit in (13, 25, 1000)]
    few, more, every = (set(member.rows.tolist()) for member in members)
    assert few < more < every
    assert [len(rows) for rows in (few, more, every)] == [13, 25, 48]
    assert [member.train.tally.texts.sum() for member in members] == [39, 75, 144]
