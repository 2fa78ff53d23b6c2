"""`micro_batch auto`, and running out of memory."""

import pytest
import runs
import torch
from simulated_cuda import memory_limit
from simulated_cuda.card import card
from torch.testing import assert_close

from infra.errors import Failure, UserError
from trainer import run
from trainer.data.triplets import Triplets
from trainer.launch.driver import run_job
from trainer.launch.job import Job
from trainer.training.distributed import World
from trainer.training.micro_batch import choose_micro_batch

LIMIT = 30 * 2**20
HEAVY = {"model.dim": 2**16, "inputs.image_size": 32}


@pytest.fixture
def job(tiny_config, tmp_path):
    def job(changes=(), **top):
        usual = {"val.data": [], "inputs.image_size": 96, "batch_size": 24, "steps": 2, "loaders": 0}
        return Job(tiny_config(usual | {"micro_batch": "auto", "out": tmp_path / "run"} | dict(changes) | top))

    return job


def choose(job, model, free):
    with memory_limit(free):
        return choose_micro_batch(model, Triplets(job.mix, slice(None)), job.config, 0, World())


@pytest.mark.slow
def test_auto_trains_where_the_next_larger_part_runs_out(simulated, job, tmp_path, capsys):
    with memory_limit(LIMIT), pytest.raises(Failure, match=r"micro_batch of 12\. Set micro_batch to 6, or to auto"):
        run_job(job(micro_batch=12), track=False)
    with memory_limit(LIMIT):
        run_job(job(), track=False)
    assert [line["micro_batch"] for line in runs.log(tmp_path / "run")] == [8, 8]
    said = capsys.readouterr()
    assert said.out.count("micro_batch auto chose 8 of a worker's 24 samples.") == 1
    assert "results depend on the GPU's memory" in said.err


def test_trying_changes_no_weight_statistic_or_random_state(cuda, job):
    job = job({"inputs.image_size": 32})
    model = job.model_at(0).to(cuda)

    def state():
        weights = {name: tensor.cpu() for name, tensor in model.state_dict().items()}
        return weights, torch.get_rng_state(), torch.cuda.get_rng_state()

    before = state()
    assert choose(job, model, 2**30) == 24
    assert_close(state(), before, rtol=0, atol=0)
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.slow
def test_room_is_kept_for_the_optimizer(simulated, job):
    """The heads are nearly all of this model. Beside their gradient, SGD holds one copy of them, and Adam two."""
    sgd, adam = (job({"optim.name": name} | HEAVY, batch_size=2) for name in ("sgd", "adam"))
    model = sgd.model_at(0).to(simulated)
    free = int(2.9 * sum(parameter.nbytes for parameter in model.parameters()))
    assert choose(sgd, model, free) == 2
    with pytest.raises(Failure, match="Not even a micro_batch of 2 fits"):
        choose(adam, model, free)


def test_an_out_of_memory_from_cublas_shrinks_the_part_and_a_bug_does_not(cuda, job):
    job = job({"inputs.image_size": 32}, batch_size=8)
    model, message = job.model_at(0).to(cuda), "CUDA error: CUBLAS_STATUS_ALLOC_FAILED"

    def fail_above_four(tower, inputs):
        if len(inputs[0]) > 4:
            raise RuntimeError(message)

    model.image.register_forward_pre_hook(fail_above_four)
    assert choose(job, model, 2**30) == 4
    message = "CUDA error: an illegal memory access"
    with pytest.raises(RuntimeError, match="illegal"):
        choose(job, model, 2**30)


@pytest.mark.slow
def test_a_share_of_a_card_is_sized_as_a_card_that_small(simulated, job, monkeypatch):
    job = job()
    model = job.model_at(0).to(simulated)
    on_small_card = choose(job, model, LIMIT)
    in_use, large = torch.cuda.memory_allocated(), 16 * LIMIT
    monkeypatch.setattr(card, "fraction", (in_use + LIMIT) / (in_use + large))
    assert choose(job, model, large) == on_small_card < 24


def test_on_a_cpu_it_is_the_whole_slice(job, tmp_path, capsys):
    job({"inputs.image_size": 32}).prepare()
    run_job(job({"inputs.image_size": 32}), track=False)
    assert "chose 24 of a worker's 24" in capsys.readouterr().out


@pytest.mark.parametrize(("value", "parsed"), [("auto", "auto"), ("4", 4)])
def test_the_flag_takes_auto_or_a_number(value, parsed, monkeypatch, captioned):
    seen = []
    monkeypatch.setattr("trainer.auto.command.train", lambda config: seen.append(config.micro_batch) or 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run.main(["--data", str(captioned), "--micro_batch", value])
    assert seen == [parsed]


def test_another_word_is_refused(tiny_config):
    with pytest.raises(UserError, match="micro_batch"):
        tiny_config(micro_batch="most")
