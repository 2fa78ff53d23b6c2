"""Credentials and traffic, against a real S3 server. test_schemes.py has what every scheme must do."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny
from cluster.services import SECRET, wait_for

from infra.errors import UserError
from pipeline import make_dataset
from pipeline.checking.verify import check_dataset
from pipeline.dataset.shard_cache import shard_cache
from trainer.data.mix import Mix
from trainer.data.triplets import Triplets


def test_a_wrong_secret_is_refused_and_not_repeated(s3, bucket, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", f"not-the-{SECRET}")
    for action in (bucket.exists, bucket.children, lambda: bucket.write_text("x")):
        with pytest.raises(UserError, match="Check its name and your credentials") as caught:
            action()
        assert SECRET not in str(caught.value)


def test_sharding_reads_the_uris_of_an_image_column_many_at_once(s3, bucket, upload, tmp_path):
    images = upload(tiny.write_folder(tmp_path / "raw", captions=False, classes=False, sizes={"train": 8}))
    (bucket / "table.csv").write_text("image,text\n" + "".join(f"{images / name},x\n" for name in images.files()))
    s3.stalled = r"GET .*\.png"
    with ThreadPoolExecutor() as pool:
        sharding = pool.submit(make_dataset, "table", bucket / "table.csv", bucket / "set", local=True, val=0, test=0)
        wait_for(lambda: len(set(s3.held)) == 8 or sharding.done())
        s3.stalled = None
    assert sharding.result().manifest["kept"] == len(s3.held) == 8


def test_an_append_and_an_update_in_s3_give_what_they_give_on_a_disk(s3, bucket, upload, tmp_path):
    first = tiny.write_folder(tmp_path / "first", captions=True, classes=True, sizes={"train": 12})
    second = tiny.write_folder(tmp_path / "second", captions=True, classes=True, sizes={"train": 6}, seed=1)
    shutil.copytree(first / "train/red", second / "train/blue", dirs_exist_ok=True)  # stored pictures, refiled
    for raw in (first, second, second):
        here = make_dataset("folder", raw, tmp_path / "set", local=True, append=True)
        there = make_dataset("folder", upload(raw), bucket / "set", local=True, append=True)
        assert there.manifest["shards"] == here.manifest["shards"] and there.fingerprint == here.fingerprint
    assert len(there) == 21 and there.index == here.index and not (bucket / "set/unfinished").exists()

    updated = [
        make_dataset("folder", second, each.location, local=True, update=True, max_removed=1) for each in (here, there)
    ]
    assert updated[0].fingerprint == updated[1].fingerprint and len(updated[1]) < len(there)
    assert list(map(there.read, range(21))) == list(map(here.read, range(21)))  # as they were opened
    check_dataset(str(there.location))


def test_a_node_fetches_little_more_than_its_share_of_an_epoch(s3, upload, tiny_config, tmp_path, monkeypatch):
    nodes, shards = 3, 63  # and a batch that 32 lanes cannot share evenly
    dataset = tiny.make_set(tmp_path / "set", shard_size=5, captions=True, classes=False, sizes={"train": 5 * shards})
    config = tiny_config(data=[upload(dataset)], epochs=1, batch_size=45)
    mix, each = Mix(config), config.batch_size // nodes
    for node in range(nodes):
        monkeypatch.setenv("UNIRECO_CACHE", str(tmp_path / f"node-{node}"))
        s3.requests.clear()
        triplets = Triplets(mix, slice(node * each, (node + 1) * each))
        for index in range(mix.steps):
            triplets.prefetch(index)
            triplets.draw(index)
        fetched = [request for request in s3.requests if request.startswith("GET") and request.endswith(".tar")]
        assert len(fetched) == len(list(shard_cache().folder.glob("*.tar")))
        assert shards / nodes <= len(fetched) <= 1.5 * shards / nodes
