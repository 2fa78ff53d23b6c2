import math
import pickle
from unittest import mock

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from trainer.data import sampler
from trainer.data.sampler import WINDOW_SHARDS, Sampler


def order_of(shard_sizes, slots, seed=0):
    shards = np.repeat(np.arange(len(shard_sizes)), shard_sizes)
    rows = np.split(np.arange(len(shards)), np.cumsum(shard_sizes)[:-1])
    return Sampler(np.array(shard_sizes), rows.__getitem__, slots, seed=(seed,)), shards


def whole_epoch(shard_sizes, slots, seed, epoch):
    """The order as format 1's first release made it, all at once. Stored runs carry on only if it never changes."""
    shards = np.split(np.arange(sum(shard_sizes)), np.cumsum(shard_sizes)[:-1])
    steps, widths = sum(shard_sizes) // slots, [len(lane) for lane in np.array_split(np.arange(slots), min(32, slots))]
    rng = np.random.default_rng([seed, epoch])
    line = np.concatenate([shards[shard] for shard in rng.permutation(len(shards))])
    window = 2 * math.ceil(len(line) / len(shards))
    line = np.roll(line, -rng.integers(len(line)))[: steps * slots]
    lanes = np.split(line, np.cumsum(widths[:-1], dtype=int) * steps)
    for start in range(0, len(lanes[0]), window):
        for lane in lanes:
            rng.shuffle(lane[start : start + window])
    return np.hstack([lane.reshape(steps, -1) for lane in lanes])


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


@settings(max_examples=150)
@given(st.integers(1, 200), st.integers(1, 40), st.integers(0, 99), st.integers(1, 400), st.data())
def test_any_batch_in_any_order_is_that_of_the_whole_epoch(shards, largest, seed, stretch, data):
    sizes = np.random.default_rng(seed).integers(1, largest + 1, shards).tolist()
    slots = data.draw(st.integers(1, min(sum(sizes), 150)))
    with mock.patch.object(sampler, "STRETCH_SAMPLES", stretch):
        order, _ = order_of(sizes, slots, seed)
    expected = np.concatenate([whole_epoch(sizes, slots, seed, epoch) for epoch in range(4)])
    anywhere = data.draw(st.lists(st.integers(0, len(expected) - 1), max_size=6))
    for index in [order.steps_per_epoch - 1, *anywhere, 0]:
        assert order.take(index)[1].tolist() == expected[index].tolist()
        order = pickle.loads(pickle.dumps(order))


def test_a_late_step_lists_only_the_shards_around_it(monkeypatch):
    monkeypatch.setattr(sampler, "STRETCH_SAMPLES", 64)
    order, _ = order_of([20] * 5000, 64)
    order.rows_of = listed = mock.Mock(wraps=order.rows_of)
    order.take(order.steps_per_epoch - 1)
    assert listed.call_count <= 32 * (WINDOW_SHARDS + 1)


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
