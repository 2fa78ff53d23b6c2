"""Check that every node of the cluster sees the same local files."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from infra.errors import UserError
from infra.home import local_home
from infra.storage import Location, temporary_name


def require_shared(*places: Location) -> None:
    """Refuse a local file or folder that some node cannot see. A folder that is not there yet is made."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    pins = [NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in ray.nodes() if node["Alive"]]
    if len(pins) == 1:
        return
    look = ray.remote(num_cpus=0)(lambda path: path.exists())
    for place in places:
        if place.is_remote:
            continue
        with _probe(place.path) as probe:
            seen = ray.get([look.options(scheduling_strategy=pin).remote(probe) for pin in pins])
        if not all(seen):
            cure = "Point UNIRECO_HOME at" if place.path.is_relative_to(local_home()) else "Use"
            raise UserError(
                f"{seen.count(False)} of the cluster's {len(pins)} nodes cannot see {place}. "
                f"{cure} a shared mount, or an s3:// or gs:// URI."
            )


@contextmanager
def _probe(path: Path) -> Iterator[Path]:
    """Something to look for at `path`: where possible a new file, as each node may have its own folder by that name."""
    if not path.exists():
        path.mkdir(parents=True)
    if path.is_file() or not os.access(path, os.W_OK):
        yield path
        return
    file = path / temporary_name()
    file.touch()
    try:
        yield file
    finally:
        file.unlink(missing_ok=True)
