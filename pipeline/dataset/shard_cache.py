"""The cache of remote shards on a node's disk. It is checksummed, bounded, and shared by the node's processes."""

import hashlib
import os
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from pathlib import Path

from filelock import FileLock

from infra.cache import SHARDS
from infra.storage import Location
from pipeline.dataset.manifest import damaged

FETCHES_AT_ONCE = 4
ATTEMPTS = 2


class ShardCache:
    """Local copies of shards, named by their SHA-256 so that none can be stale. The least recently used go first."""

    def __init__(self) -> None:
        self.folder = SHARDS.folder
        self._fetchers = ThreadPoolExecutor(FETCHES_AT_ONCE, thread_name_prefix="shard-cache")
        self._fetching: dict[str, Future] = {}

    def read(self, shard: Location, sha256: str, offset: int, size: int) -> bytes:
        """`size` bytes of a shard from `offset`. The shard is fetched first, unless it is here."""
        while True:
            try:
                with self._path(sha256).open("rb", buffering=0) as file:
                    os.utime(file.fileno())
                    return os.pread(file.fileno(), size, offset)
            except FileNotFoundError:  # not fetched yet, or evicted by another process
                self._fetch(shard, sha256)

    def prefetch(self, shard: Location, sha256: str) -> None:
        """Fetch in the background. A failure is left for the read that needs the shard to meet."""
        self._fetching = {key: future for key, future in self._fetching.items() if not future.done()}
        if sha256 not in self._fetching and not self._path(sha256).exists():
            self._fetching[sha256] = self._fetchers.submit(self._fetch, shard, sha256)

    def discard(self, sha256: str) -> None:
        """Delete a copy that has turned out to be damaged."""
        self._path(sha256).unlink(missing_ok=True)

    def _path(self, sha256: str) -> Path:
        return self.folder / f"{sha256}.tar"

    def _fetch(self, shard: Location, sha256: str) -> None:
        # Shards share 256 locks, each with a folder to download into, which a killed fetch may have left dirty.
        staging = self.folder / "fetching" / sha256[:2]
        with locked(staging):
            if self._path(sha256).exists():
                return
            for leftover in staging.iterdir():
                leftover.unlink()
            copy = staging / "shard"
            _download(shard, sha256, copy)
            with locked(self.folder):
                SHARDS.make_room(copy.stat().st_size)
                copy.replace(self._path(sha256))


def shard_cache() -> ShardCache:
    """This process's handle on the cache."""
    return _shard_cache(os.getpid(), SHARDS.folder)


@cache
def _shard_cache(*_what_it_depends_on: object) -> ShardCache:
    """One for each process, since threads do not survive a fork."""
    return ShardCache()


def _download(shard: Location, sha256: str, copy: Path) -> None:
    shard.size()  # a missing shard raises FileNotFoundError here, and a failure to write in `copy_to`
    for _ in range(ATTEMPTS):
        shard.copy_to(Location(copy))
        with copy.open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() == sha256:
                return
        copy.unlink()
    raise damaged(shard, "its checksum is not the manifest's")


def locked(folder: Path) -> FileLock:
    """Make a folder of the cache, and return the lock that keeps other threads and processes out of it."""
    folder.mkdir(parents=True, exist_ok=True)
    return FileLock(folder.with_name(f"{folder.name}.lock"))
