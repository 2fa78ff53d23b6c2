"""Run a function over planned pieces of work, on Ray Data or on a pool of actors."""

import logging
import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any

from infra import env
from infra.cluster.connection import connect
from infra.cluster.executor import Allocation, Map, Plan, Result
from infra.errors import Failure

MANY_TASKS = 1000
MOST_PLANS_A_TASK = 10
RESTARTS = 2  # of an actor that is lost
VALUES_KEPT = 4  # of those that are shared, by each process


def map_on_ray(
    work: Callable[[Plan], Result], plans: Sequence[Plan], allocation: Allocation | None
) -> Iterator[Result]:
    """`Executor.map`, on Ray Data. A Failure in the work is raised here as it was there."""
    with connect():
        import ray.data

        context = ray.data.DataContext.get_current()
        context.enable_progress_bars = False
        context.print_on_execution_start = False
        logging.getLogger("ray.data").setLevel(logging.CRITICAL)

        # Each block costs the driver time and memory, so where there are thousands of plans, a task takes several.
        blocks = min(len(plans), max(MANY_TASKS, len(plans) // MOST_PLANS_A_TASK))
        items = ray.data.from_items([{"plan": pickle.dumps(plan)} for plan in plans], override_num_blocks=blocks)
        if allocation:
            results = items.map_batches(
                _Worker,
                fn_constructor_args=(work,),
                compute=ray.data.ActorPoolStrategy(size=min(allocation.workers, len(plans))),
                batch_size=1,
                num_cpus=allocation.cpus,
                num_gpus=allocation.gpus,
            )
        else:
            worker = _Worker(work)
            results = items.map_batches(lambda batch: worker(batch), batch_size=1, num_cpus=1)
        for batch in results.iter_batches(batch_size=None, prefetch_batches=0):
            yield from map(result_of, map(pickle.loads, batch["outcome"]))


@contextmanager
def pool_on_ray(allocation: Allocation) -> Iterator[Map]:
    """`Executor.pool`. Ray Data would start new actors for each call."""
    import ray
    from ray.util import ActorPool

    options = {"max_restarts": RESTARTS, "max_task_retries": RESTARTS}
    actor_class = ray.remote(num_cpus=allocation.cpus, num_gpus=allocation.gpus, **options)(_PoolWorker)
    actors = [actor_class.remote() for _ in range(allocation.workers)]

    def map_on_pool(work: Callable[[Plan], Result], plans: Sequence[Plan]) -> Iterator[Result]:
        shared = ray.put(work)
        outcomes = ActorPool(actors).map_unordered(lambda actor, plan: actor.run.remote(shared, plan), list(plans))
        return map(result_of, outcomes)

    try:
        yield map_on_pool
    finally:
        for actor in actors:
            ray.kill(actor)


def share_on_ray(value: Result) -> Callable[[], Result]:
    """`Executor.share`, through Ray's object store."""
    import ray

    return partial(_fetch, ray.put(value))


@lru_cache(VALUES_KEPT)
def _fetch(reference: Any) -> Any:
    import ray

    return ray.get(reference)


class _Worker:
    """Runs on Ray Data. Plans and results cross as pickles, so that Ray converts nothing in them to Arrow."""

    def __init__(self, work: Callable) -> None:
        self.work = work

    @env.applied()  # a Ray that the user's program started has not inherited the variables
    def __call__(self, batch: dict) -> dict:
        return {"outcome": [pickle.dumps(attempt(self.work, pickle.loads(plan))) for plan in batch["plan"]]}


class _PoolWorker:
    @env.applied()
    def run(self, work: Callable, plan: object) -> object:
        return attempt(work, plan)


def attempt(work: Callable, plan: object) -> object:
    """What the work returns, or its Failure, which Ray would wrap beyond recognition if it were raised."""
    try:
        return work(plan)
    except Failure as failure:
        return failure


def result_of(outcome: Any) -> Any:
    """Raise the Failure that `attempt` returned, or give its result."""
    if isinstance(outcome, Failure):
        raise outcome
    return outcome
