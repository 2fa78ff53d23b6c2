import multiprocessing
import os
import resource
import signal
import time
from contextlib import closing

import pytest
import simulated_cuda
import torch

from infra.errors import Failure, Stopped
from pipeline import DataSet
from trainer import load_model
from trainer.data import loader
from trainer.data.batches import RawBatches
from trainer.data.loader import load, load_in_threads
from trainer.data.mix import Mix
from trainer.data.triplets import Triplets
from trainer.encoding import inputs
from trainer.encoding.features import FeatureCache
from trainer.launch.driver import run_job
from trainer.launch.job import Job
from trainer.model.build import build_model
from trainer.model.encoder import Encoder

CPU = torch.device("cpu")


def batches_of(config):
    model = build_model(config.model, config.inputs)
    return RawBatches(Triplets(Mix(config), slice(None)), model, config.samples_at_once(), config.compile)


class Hanging:
    is_remote = False

    def __getitem__(self, index):
        time.sleep(600)


class Dying(Hanging):
    def __getitem__(self, index):
        time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGKILL)


def test_processes_and_threads_make_the_same_batches(tiny_config):
    batches, indices = batches_of(tiny_config({"inputs.augment": "convirt"}, micro_batch=3)), range(4, 9)
    here = list(load(batches, indices, 0, CPU))
    assert [len(part.pixels) for part in here[0].micro_batches] == [3, 3, 2]
    for loaded in (load(batches, indices, 2, CPU), load_in_threads(batches, indices, 1, CPU)):
        for batch, expected in zip(loaded, here, strict=True):
            assert torch.equal(batch.labels, expected.labels)
            for part, same in zip(batch.micro_batches, expected.micro_batches, strict=True):
                torch.testing.assert_close(part[:3], same[:3], atol=0, rtol=0)
                assert (part.picture_names, part.texts) == (same.picture_names, same.texts)


def test_many_micro_batches_take_few_file_descriptors(tiny_config, monkeypatch):
    monkeypatch.setattr(loader, "SILENT_SECONDS", 30)
    batches, limits = batches_of(tiny_config(batch_size=48, micro_batch=1)), resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(map(int, os.listdir("/dev/fd"))) + 64, limits[1]))  # noqa: PTH208
    try:
        assert [len(batch.micro_batches) for batch in load(batches, range(4), 1, CPU)] == [48] * 4
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


class Counting:
    is_remote = False

    def __init__(self):
        self.made = multiprocessing.Value("i", 0)

    def __getitem__(self, index):
        with self.made.get_lock():
            self.made.value += 1
        return torch.zeros(1)


@pytest.mark.parametrize(("fit", "ahead"), [(100, 4), (3, 2), (1, 1), (0.5, 1)])
def test_two_loaders_work_only_as_far_ahead_as_the_bytes_allow(fit, ahead):
    batches = Counting()
    with closing(load(batches, range(20), 2, CPU, batch_bytes=int(loader.MAX_PREFETCH_BYTES / fit))) as loaded:
        next(loaded)
        while batches.made.value < 1 + ahead:
            time.sleep(0.01)
        time.sleep(0.1)
        assert batches.made.value == 1 + ahead


@pytest.mark.parametrize("batches", [Hanging(), Dying()], ids=["hangs", "dies"])
def test_a_loader_that_hangs_or_dies_is_an_error_and_is_not_left_behind(batches, monkeypatch):
    monkeypatch.setattr(loader, "SILENT_SECONDS", 1)
    monkeypatch.setattr("torch.utils.data._utils.MP_STATUS_CHECK_INTERVAL", 0.2)
    before = set(multiprocessing.active_children())
    with pytest.raises(Failure, match="A loader process died or hangs"):
        next(load(batches, range(1), 1, CPU))
    assert set(multiprocessing.active_children()) <= before


def test_a_sigterm_to_every_process_saves(tiny_config, tmp_path):
    before = set(multiprocessing.active_children())

    def as_slurm_does(line):
        if line["step"] == 2:
            (process,) = set(multiprocessing.active_children()) - before
            os.kill(process.pid, signal.SIGTERM)
            os.kill(os.getpid(), signal.SIGTERM)
            process.join(0.5)

    job = Job(tiny_config(loaders=1, steps=20, out=tmp_path / "run"))
    with pytest.raises(Stopped, match="saved at step 3"):
        run_job(job, track=False, on_line=as_slurm_does)
    assert job.saved_step() == 3


@pytest.mark.gpu
@pytest.mark.parametrize("loaders", [0, 1])
def test_a_card_encodes_in_large_batches_and_mixed_precision(cuda, trained, captioned, monkeypatch, loaders):
    monkeypatch.setattr(inputs, "BATCHES_WORTH_PROCESSES", 1)
    dataset, seen = DataSet(captioned), []
    expected = FeatureCache(load_model(trained / "model"), keep=True).images(dataset, dataset.rows("all"))

    model = load_model(trained / "model", device=cuda)
    model.image.register_forward_hook(lambda *call: seen.append((len(call[2]), torch.is_autocast_enabled("cuda"))))
    found = FeatureCache(model, keep=False, loaders=loaders).images(dataset, dataset.rows("all"))
    assert seen == [(2, True), (2, False), (72, True)]  # the probe of the precision, and then one batch
    assert (found.dtype, found.device) == (torch.float32, CPU)
    assert torch.cosine_similarity(found, expected).min() > 0.995


@pytest.mark.gpu
def test_features_in_mixed_precision_are_cached_apart(cuda, trained, captioned):
    dataset, model = DataSet(captioned), load_model(trained / "model", device=cuda)
    half, full = (
        FeatureCache(model, keep=True, precision=precision).images(dataset, dataset.rows("val"))
        for precision in ("fp16", "fp32")
    )
    assert not torch.equal(half, full)


def test_a_full_card_encodes_in_smaller_batches(simulated, trained):
    encoder = Encoder(load_model(trained / "model", device=simulated), "fp32")
    pixels = torch.randint(256, (64, 3, 32, 32), dtype=torch.uint8)
    expected = encoder.pixels(pixels)
    with simulated_cuda.memory_limit(2**19):
        torch.testing.assert_close(encoder.pixels(pixels), expected, atol=1e-4, rtol=0)
    with simulated_cuda.memory_limit(2**10), pytest.raises(Failure, match="too little free memory"):
        encoder.pixels(pixels)


def test_1000_steps_on_a_card_show_the_text_tower_at_most_four_shapes(cuda, tiny_config, monkeypatch):
    config = tiny_config(steps=1000)
    model = build_model(config.model, config.inputs).to(cuda)
    batches = RawBatches(Triplets(Mix(config), slice(None)), model, config.samples_at_once())
    monkeypatch.setattr("trainer.data.batches.decode", lambda *_: None)  # the pictures would only take time
    assert len({tuple(shape for *_, shape in batches[index].rest.places) for index in range(1000)}) <= 4


def test_a_signal_before_the_first_step_stops_at_once(tiny_config, tmp_path):
    job = Job(tiny_config({"val.at_start": True}, out=tmp_path / "run"))
    with pytest.raises(Stopped, match="before the first step"):
        run_job(job, track=False, on_line=lambda line: signal.raise_signal(signal.SIGTERM))
    assert job.saved_step() == 0
