"""URIs, against a folder that stands in for a bucket and can be slow or down."""

import multiprocessing
import threading
import time

import layouts
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fsspec.implementations.dirfs import DirFileSystem
from fsspec.implementations.local import LocalFileSystem
from layouts import as_csv, picture, samples, write
from pyarrow import fs

from infra import file_systems
from infra.errors import StorageError, UserError
from pipeline import DataSet, check
from pipeline.dataset.shard_cache import shard_cache


class Store(fs.FSSpecHandler):
    def __init__(self, root):
        super().__init__(DirFileSystem(root, LocalFileSystem(auto_mkdir=True)))
        self.root, self.log = root, root.with_name("opened")
        self.before_open = lambda path: None
        self.log.touch()

    def open_input_file(self, path):
        self.before_open(path)
        with self.log.open("a") as log:
            log.write(f"{path}\n")
        return fs.LocalFileSystem().open_input_file(str(self.root / path))

    def fetched_shards(self):
        return [path for path in self.log.read_text().split() if path.endswith(".tar")]


@pytest.fixture
def store(tmp_path, monkeypatch):
    (tmp_path / "store/bucket").mkdir(parents=True)
    store, real = Store(tmp_path / "store"), file_systems.file_system
    system = fs.PyFileSystem(store)
    monkeypatch.setattr(
        file_systems, "file_system", lambda scheme, pid: system if scheme == "s3" else real(scheme, pid)
    )
    monkeypatch.setattr(file_systems, "PATIENCE_SECONDS", 0.5)
    monkeypatch.setenv("UNIRECO_CACHE", str(tmp_path / "cache"))
    return store


@pytest.fixture
def remote(store, raw, shard):
    """Five shards of four samples."""
    return shard("folder", layouts.folder(raw, each=10), "s3://bucket/set", shard_size=4)


@pytest.mark.parametrize("source", layouts.LAYOUTS)
def test_every_source_reads_from_and_writes_to_a_store(store, shard, source):
    origin = layouts.LAYOUTS[source](store.root / "bucket/raw")
    there, here = shard(source, f"s3://{origin.relative_to(store.root)}", "s3://bucket/out"), shard(source, origin)
    assert there.fingerprint == here.fingerprint and samples(there) == samples(here)
    check.main(["s3://bucket/out"])
    assert (store.root / "bucket/out/check.html").exists()


def test_a_large_table_spills_to_a_store_and_is_appended_to_there(store, shard, monkeypatch):
    def grow(origin, out):
        first = shard("table", origin, out)
        write(raw, {"table.csv": table.read_text() + "4,Named by its id,c\n", "4.jpg": None})
        return first, shard("table", origin, first.location, append=True)

    raw = store.root / "bucket/raw"
    table = layouts.table(raw)
    here = grow(table, None)
    layouts.table(raw)
    monkeypatch.setattr("pipeline.sources.table.reading.LARGE_TABLES", 0)
    there = grow("s3://bucket/raw/table.csv", "s3://bucket/out")
    assert [len(samples(each)) for each in there] == [4, 5] and ".spill" in store.log.read_text()
    assert [each.fingerprint for each in there] == [each.fingerprint for each in here]
    assert not list(store.root.rglob("*.spill"))


def test_uris_in_an_image_column_are_read_many_at_once(store, raw, shard):
    layouts.folder(store.root / "bucket", each=4)
    write(raw, {"t.csv": as_csv(("image", "text"), *((f"s3://bucket/cat/{n}.jpg", "x") for n in range(5)))})
    all_four = threading.Barrier(4, timeout=20)
    store.before_open = lambda path: all_four.wait()
    dataset = shard("table", raw / "t.csv")
    assert samples(dataset)["s3://bucket/cat/3.jpg"].images == [picture("cat/3.jpg")]
    assert layouts.reasons(dataset) == {"s3://bucket/cat/4.jpg": "missing file"}


@pytest.mark.parametrize("victim", ["0.jpg", "00001.tar", "t.parquet"])
def test_a_time_out_is_retried_then_fails_the_job_and_never_rejects_a_row(tmp_path, store, shard, victim):
    source = {"0.jpg": "folder", "00001.tar": "webdataset", "t.parquet": "table"}[victim]
    layouts.webdataset(layouts.folder(store.root / "bucket"))
    pq.write_table(pa.table({"image": [picture()], "text": ["x"]}), store.root / "bucket/t.parquet")
    opened = []

    def time_out_at(failing):
        def before_open(path):
            if path.endswith(victim):
                opened.append(path)
                if len(opened) in failing:
                    raise TimeoutError("timed out")

        opened.clear()
        store.before_open = before_open

    time_out_at([2])
    assert shard(source, "s3://bucket").manifest["rejected"] == 0
    time_out_at(range(len(opened) - 1, 1000))  # the job's last read
    with pytest.raises(StorageError, match="timed out"):
        shard(source, "s3://bucket", tmp_path / "out", max_rejected=1)
    time_out_at([])
    assert shard(source, "s3://bucket", tmp_path / "out").manifest["rejected"] == 0


@pytest.mark.filterwarnings("ignore:.*fork")
def test_processes_share_one_fetch_of_each_shard(store, remote):
    store.before_open = lambda path: time.sleep(0.05)
    remote.prefetch([0])
    loaders = [multiprocessing.get_context("fork").Process(target=samples, args=[remote]) for _ in range(3)]
    for loader in loaders:
        loader.start()
    for loader in loaders:
        loader.join(30)
    assert [loader.exitcode for loader in loaders] == [0, 0, 0]
    assert len(store.fetched_shards()) == 5


def test_prefetching_does_not_wait_and_spares_the_read(store, remote):
    remote.column("shard")
    go = threading.Event()
    store.before_open = lambda path: go.wait(20)
    remote.prefetch([19, 18, 0])
    assert store.fetched_shards() == []
    go.set()
    assert remote.read(0).id != remote.read(19).id
    assert sorted(store.fetched_shards()) == [
        "bucket/set/shards/train-000000.tar",
        "bucket/set/shards/train-000004.tar",
    ]


def test_the_cache_is_bounded_and_keeps_what_is_in_use(store, remote, monkeypatch):
    monkeypatch.setenv("UNIRECO_SHARD_CACHE_GB", str(2.5 * remote.manifest["shards"][0]["bytes"] / 1e9))
    for row in (0, 4, 0, 8, 0, 12, 0, 16):
        remote.read(row)
        time.sleep(0.02)  # file times are coarse
        assert len(list(shard_cache().folder.rglob("*.tar"))) <= 2
    assert len(store.fetched_shards()) == 5


def test_a_damaged_copy_is_fetched_again(store, remote):
    sample = remote.read(0)
    (copy,) = shard_cache().folder.glob("*.tar")
    copy.write_bytes(copy.read_bytes()[:700])
    assert remote.read(0) == sample and len(store.fetched_shards()) == 2


def test_a_shard_damaged_in_the_store_is_named(store, remote):
    tar = store.root / "bucket/set/shards/train-000001.tar"
    tar.write_bytes(tar.read_bytes()[:-1] + b"x")
    dataset = DataSet("s3://bucket/set")
    dataset.prefetch([4])
    with pytest.raises(UserError, match=r"s3://bucket/set/shards/train-000001\.tar is damaged"):
        dataset.read(4)
    assert not list(shard_cache().folder.glob("*.tar"))
