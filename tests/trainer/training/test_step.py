"""Runs that cannot learn must say so, and must leave no model."""

import pytest
import runs
import torch
from stepping import prepare

from infra.errors import Stopped, UserError
from trainer.launch.driver import run_job
from trainer.launch.job import Job
from trainer.training.step import Diverged


@pytest.fixture
def job(tiny_config, tmp_path):
    return lambda changes=(), **top: Job(tiny_config({"val.data": []} | dict(changes), out=tmp_path / "run", **top))


def test_a_run_whose_every_step_was_skipped_fails_also_across_a_resume(job, tmp_path):
    with pytest.raises(Stopped):
        run_job(job(steps=3, precision="fp16", max_minutes=1e-9), track=False)
    with pytest.raises(Diverged, match="learned nothing"):
        run_job(job(steps=3, precision="fp16"), track=False)
    assert [(line["skipped_steps"], line["loss_scale"]) for line in runs.log(tmp_path / "run")] == [
        (1, 2**15),
        (2, 2**14),
    ]
    assert not (tmp_path / "run" / "model").exists()


def test_a_run_that_skipped_many_steps_says_so(cuda, job, tmp_path, capsys):
    run_job(job({"loss.name": "unicl"}, steps=8, precision="fp16", loaders=0), track=False)
    skipped = runs.log(tmp_path / "run")[-1]["skipped_steps"]
    assert 1 <= skipped < 8
    assert f"{skipped} of 8 steps were skipped" in capsys.readouterr().err


def test_a_gradient_that_overflows_at_any_scale_ends_the_run(tiny_config):
    trainer, batch = prepare(tiny_config(precision="fp16"))
    trainer.grad_cache.scaler.load_state_dict(torch.amp.GradScaler("cpu", init_scale=1.5e-4).state_dict())
    trainer.model.image_head.weight.register_hook(lambda gradient: gradient * torch.inf)
    trainer.train_step(1, batch)
    with pytest.raises(Diverged, match="at any loss scale"):
        trainer.check()


@pytest.mark.parametrize("steps", [1, 2])
def test_an_update_that_wrecks_the_weights_is_never_saved(steps, job, tmp_path):
    doomed = job({"optim.lr": 1e39}, steps=steps, checkpoint_every=1, log_every=100)
    with pytest.raises(Diverged, match="weights were not finite after step 1"):
        run_job(doomed, track=False)
    assert not list((tmp_path / "run").rglob("*.safetensors"))


@pytest.mark.parametrize("micro_batch", [1, 7])
def test_a_part_of_one_sample_is_refused_only_if_batch_norm_needs_more(micro_batch, job):
    with pytest.raises(UserError, match=rf"8 in parts of {micro_batch} leave a part of one.*frozen_batch_norm"):
        run_job(job(micro_batch=micro_batch), track=False)
    trainer, batch = prepare(
        job().config.changed({"micro_batch": micro_batch, "model.frozen_batch_norm": True, "out": None})
    )
    trainer.train_step(1, batch)
    assert trainer.measure()["loss"] > 0
