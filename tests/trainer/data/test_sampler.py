import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from trainer.data.sampler import WINDOW_SHARDS, Sampler


def order_of(shard_sizes, slots, seed=0):
    shards = np.repeat(np.arange(len(shard_sizes)), shard_sizes)
    return Sampler(np.arange(len(shards)), shards, slots, seed=(seed,)), shards


def epoch_of(order, epoch):
    taken = [order.take(epoch * order.steps_per_epoch + step) for step in range(order.steps_per_epoch)]
    assert {number for number, _ in taken} == {epoch}
    return np.stack([rows for _, rows in taken])


@given(st.lists(st.integers(1, 30), min_size=1, max_size=8), st.data())
def test_an_epoch_has_whole_batches_and_no_sample_twice(shard_sizes, data):
    slots = data.draw(st.integers(1, sum(shard_sizes)))
    order, _ = order_of(shard_sizes, slots, seed=data.draw(st.integers(0, 99)))
    rows = epoch_of(order, data.draw(st.integers(0, 3)))
    assert rows.shape == (sum(shard_sizes) // slots, slots)
    assert len(np.unique(rows)) == rows.size


@given(st.lists(st.integers(0, 60), min_size=1, max_size=10))
def test_a_batch_does_not_depend_on_those_asked_for_before(steps):
    used, _ = order_of([10] * 5, 4)
    for step in steps:
        assert used.take(step)[1].tolist() == order_of([10] * 5, 4)[0].take(step)[1].tolist()


def test_each_epoch_and_each_seed_has_its_own_order():
    order, _ = order_of([50] * 4, 8)
    orders = [epoch_of(order, 0), epoch_of(order, 1), epoch_of(order_of([50] * 4, 8, seed=1)[0], 0)]
    assert len({rows.tobytes() for rows in orders}) == 3


def test_the_dropped_tail_changes_so_every_sample_is_seen():
    order, _ = order_of([5, 5, 1], 4)
    assert set(np.concatenate([epoch_of(order, epoch).ravel() for epoch in range(6)])) == set(range(11))


def test_a_worker_reads_about_its_share_of_the_shards_and_few_at_a_time():
    order, shards = order_of([20] * 1000, 64)
    mine = shards[epoch_of(order, 0)[:, :16]]  # one of four workers: 8 of 32 lanes
    assert len(np.unique(mine)) <= 1000 / 4 + 2
    assert max(len(np.unique(mine[step : step + 10])) for step in range(0, 300, 20)) <= 8 * (WINDOW_SHARDS + 1)
