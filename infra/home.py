"""The default folders, and the checks that a Ray job's output will outlast the job."""

import json
import os
import tempfile
from pathlib import Path

from infra import console
from infra.errors import UserError
from infra.storage import Location

JOB_CONFIG = "RAY_JOB_CONFIG_JSON_ENV_VAR"


def home() -> Location:
    """UNIRECO_HOME, which holds the demo's data, the runs that were given no folder, and the MLflow store."""
    return Location(os.environ.get("UNIRECO_HOME") or "~/unireco")


def local_home() -> Path:
    """The home if it is on a disk, and otherwise ~/unireco. SQLite and the caches need a real file system."""
    return Path("~/unireco").expanduser() if home().is_remote else home().path


def cache() -> Path:
    """UNIRECO_CACHE, which holds only what can be made again."""
    return Path(os.environ.get("UNIRECO_CACHE") or local_home() / "cache").expanduser().absolute()


def in_job() -> bool:
    """Whether this process was started by `ray job submit`."""
    return JOB_CONFIG in os.environ


def job_variables() -> dict[str, str]:
    """The environment variables that this job was submitted with."""
    job = json.loads(os.environ.get(JOB_CONFIG, "{}"))
    return (job.get("runtime_env") or {}).get("env_vars") or {}


def output(path: "str | os.PathLike[str] | Location") -> Location:
    """The place that a user named for a command's output. Raises UserError if Ray would delete it with the job."""
    place = Location(path)
    if in_job() and not place.is_remote:
        relative = not isinstance(path, Location) and not Path(path).expanduser().is_absolute()
        if relative or "runtime_resources" in place.path.parts:
            raise UserError(
                f"{path} lies in the job's working folder, which Ray deletes. "
                "Give an absolute path on a shared mount, or an s3:// or gs:// URI."
            )
    return place


def warn_if_fleeting(place: Location, what: str, cure: str) -> None:
    """In a submitted job, warn of a place that is temporary or on no mount, and so goes with the pod or node."""
    if in_job() and not place.is_remote:
        path = place.path.resolve()
        mounted = any(folder.is_mount() for folder in (path, *path.parents[:-1]))
        if not mounted or path.is_relative_to(Path(tempfile.gettempdir()).resolve()):
            console.warn(f"{what} {place} is on this node's own disk, and will vanish with the pod or node. {cure}")
