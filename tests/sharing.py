"""Validation and cached features on several ranks, in a module that spawned workers can import."""

import os

import torch

from infra.errors import Failure
from trainer.launch.job import Job
from trainer.launch.worker import run_worker
from trainer.training.shared_features import SharedFeatures

# Two epochs that train an image tower from its second layer on. With SGD, rounding stays as small as it began.
TOP_LAYER = {"model.freeze": "text", "model.frozen_image_layers": 1, "inputs.augment": "none", "optim.name": "sgd"}
TOP_LAYER |= {"optim.lr": 0.1, "batch_size": 16, "steps": 6, "val.every": 3}


def validate(world, config, caches):
    """What this rank encodes and finds: with no cache, with one that is `caches[rank]`, and with a bad shard."""
    job = Job(config)
    model, encoded, results = job.model_at(0), [], {}
    model.image.register_forward_hook(lambda _, __, out: encoded.append(len(out)))
    split = next(iter(job.validator.tasks.values()))[0].split

    def score(keep, cache):
        os.environ["UNIRECO_CACHE"] = str(cache)
        features = SharedFeatures(model, world, keep=keep, precision="fp32", batch_size=5)
        encoded.clear()
        with world.sync_failures():
            scores, batches = job.validator.score(features), list(encoded)
            return {"scores": scores, "batches": batches, "images": split.encode(features)}

    results["plain"] = score(False, caches[0])
    results["first"] = score(True, caches[0])
    results["one has it"] = score(True, caches[world.rank])
    results["both have it"] = score(True, caches[world.rank])
    if world.rank:
        split.dataset.location /= "gone"
    try:
        score(False, caches[0])
    except Failure as failure:
        results["error"] = str(failure)
    return results


def train_from_cca(world, config, cache):
    """The sizes of the batches of pictures that this rank encodes, in a whole run on cached features."""
    os.environ["UNIRECO_CACHE"] = str(cache)
    with world.sync_failures():
        job = Job(config)
    if world.rank == 0:
        job.begin()
    model, encoded = job.model_at(0), []
    model.image.register_forward_hook(lambda _, __, out: encoded.append(len(out)))
    run_worker(job, torch.device("cpu"), world, lambda: False, model=model)
    return {"encoded for cca": encoded}


def train_top_layers(world, config, cache, device="cpu"):
    """A whole run. Gives its weights, and how many pictures and texts this rank's frozen layers ran on."""
    os.environ["UNIRECO_CACHE"] = str(cache)
    with world.sync_failures():
        job = Job(config)
    if world.rank == 0:
        job.begin()
    model, pictures, texts = job.model_at(0), [], []
    encoder = model.image.encoder
    first = encoder.blocks[0] if hasattr(encoder, "blocks") else model.image.layers()[0]
    next(first.children()).register_forward_hook(lambda _, __, out: pictures.append(len(out)))
    model.text.encoder.register_forward_hook(lambda *_: texts.append(model.training))
    run_worker(job, torch.device(device), world, lambda: False, model=model)
    weights = {name: weight.cpu() for name, weight in model.state_dict().items()}
    return {"last weights": weights, "pictures": sum(pictures), "steps through the text tower": sum(texts)}
