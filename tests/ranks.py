"""Two training processes, without Ray."""

import gc
import pickle
from datetime import timedelta

import torch
from torch import distributed as dist

from trainer.training import gradient_buckets
from trainer.training.distributed import World


def on_two_ranks(function, folder, *args):
    """What `function(world, *args)` returns on each of two new processes, which meet in `folder`.

    They must be able to import the function, so it belongs in a module beside this one. Each takes seconds to start:
    give one call all that there is to do. They talk through gloo, since NCCL refuses two ranks on one card.
    """
    torch.multiprocessing.spawn(_rank, (function, folder, args), nprocs=2)
    return [pickle.loads((folder / f"{rank}.pickle").read_bytes()) for rank in range(2)]


def each_of(world, *calls):
    """For `on_two_ranks`: the dictionaries that each (function, *args) returns, as one."""
    return {name: value for function, *args in calls for name, value in function(world, *args).items()}


def _rank(rank, function, folder, args):
    gc.freeze()  # as in conftest.py
    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False
    gradient_buckets.BUCKET_BYTES = 2**15  # so that tiny towers fill several
    store = (folder / "store").as_uri()
    dist.init_process_group("gloo", store, timeout=timedelta(minutes=5), world_size=2, rank=rank)
    (folder / f"{rank}.pickle").write_bytes(pickle.dumps(function(World(2), *args)))
    dist.destroy_process_group()
