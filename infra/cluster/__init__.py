"""Join the user's Ray cluster or start a private one, and check that it can do what is asked."""

import logging
import os
import signal
import socket
import sys
import threading
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

import yaml

from infra import NO_CHATTER, NO_OUTSIDE_CONTACT, console
from infra.errors import Stopped, UserError
from infra.home import cache, in_job, job_variables, local_home
from infra.storage import Location, temporary_name

AUTOSCALER_WAIT_SECONDS = 900
SECONDS_TO_ANSWER = 10
BOOTSTRAP_FILE = "ray_bootstrap_config.yaml"
KUBERAY = "RAY_USAGE_STATS_KUBERAY_IN_USE"  # set in all of its pods, more of which may be on their way
_QUIET = {"RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0", "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}


def is_private() -> bool:
    """Whether `connect` would start a Ray of its own."""
    ray = sys.modules.get("ray")
    connected = ray is not None and ray.is_initialized()
    return not (connected or _is_joined())


def _is_joined() -> bool:
    return in_job() or bool(os.environ.get("RAY_ADDRESS"))


@contextmanager
def connect() -> Iterator[None]:
    """Be connected to Ray for the block. A connection that is already there is used and left open."""
    private, ray = is_private(), _import_ray()
    if ray.is_initialized():
        yield
        return
    options = {"logging_level": logging.ERROR, "log_to_driver": False}
    on_terminate = signal.getsignal(signal.SIGTERM)
    if private:
        _start_private(options)
    else:
        _join(options)
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, on_terminate)  # Ray replaces it with a bare exit
    try:
        yield
    finally:
        ray.shutdown()


def _import_ray() -> ModuleType:
    """Ray reads these at import. The last makes a private one bind to loopback, and seek no route to the outside."""
    for name, value in _QUIET.items():
        os.environ.setdefault(name, value)
    with _environment(**{"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"} if is_private() else {}):
        import ray
    return ray


def _start_private(options: dict) -> None:
    import ray

    # A Ray head asks three clouds' metadata addresses where it is, unless its home holds this file.
    ray_home = cache() / "ray"
    Location(ray_home / BOOTSTRAP_FILE).write_text("{}\n")
    real_home = {"HOME": str(Path.home())}
    os.environ.setdefault("RAY_AUTH_TOKEN_PATH", str(ray_home / "auth_token"))
    token = Location(os.environ["RAY_AUTH_TOKEN_PATH"])
    if not token.exists():
        with token.writing() as partial:
            partial.touch(mode=0o600)
            partial.write_text(uuid.uuid4().hex)
    with _environment(HOME=str(ray_home), RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0"):
        # The dashboard stays on: without it Ray Train cannot free the resources of a stopped run.
        ray.init(address="local", include_dashboard=True, runtime_env={"env_vars": real_home}, **options)


def _join(options: dict) -> None:
    import ray

    address = os.environ.get("RAY_ADDRESS", "")
    if "://" in address:
        raise UserError(
            "RAY_ADDRESS is a URL, as `ray job submit` wants it. Put `ray job submit --` before this command, "
            "or run it on a node with RAY_ADDRESS=auto, or unset RAY_ADDRESS to use this machine alone."
        )
    # Ray's own processes never import `infra`. A variable that the job sets as well would be a conflict to Ray.
    variables = {name: os.environ[name] for name in NO_OUTSIDE_CONTACT | NO_CHATTER if name not in job_variables()}
    try:
        host, _, port = address.rpartition(":")
        if port.isdigit():  # Ray would keep trying for minutes
            socket.create_connection((host.strip("[]"), int(port)), SECONDS_TO_ANSWER).close()
        ray.init(runtime_env={"env_vars": variables}, **options)
    except ray.exceptions.AuthenticationError:
        raise UserError(
            f"The Ray cluster at {address} wants its token. Put that in ~/.ray/auth_token, or in RAY_AUTH_TOKEN."
        ) from None
    except (OSError, ValueError) as error:
        raise UserError(f"No Ray cluster answers at {address} ({error}). Mend RAY_ADDRESS, or unset it.") from None


@contextmanager
def _environment(**values: str) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def nodes() -> list[dict[str, float]]:
    """The CPUs and GPUs of each node: of the cluster, or of this machine if no Ray is connected."""
    ray = _import_ray()
    if ray.is_initialized():
        found = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        return [{kind: resources.get(kind, 0) for kind in ("CPU", "GPU")} for resources in found]
    import torch
    from ray._private.utils import get_num_cpus  # what `ray.init` itself counts, container limits included

    return [{"CPU": get_num_cpus(), "GPU": torch.cuda.device_count()}]


def has_gpus() -> bool:
    """Whether a node has a GPU, or the cluster launcher can add one that has."""
    return any(resources.get("GPU") for resources in [*nodes(), *_launchable()])


def require(workers: int, each: Mapping[str, float], wait: float | None = None) -> None:
    """Return once `workers` with `each` of CPU and GPU fit. Ray itself would wait for them without end."""
    if room_for(each) >= workers:
        return
    if wait is None:
        wait = AUTOSCALER_WAIT_SECONDS if _launchable() or (_is_joined() and KUBERAY in os.environ) else 0
    if wait and not is_private():
        console.say(f"{_shortage(workers, each)}. Waiting up to {wait:g} s for the cluster to grow.")
        _wait_for_room(workers, each, time.monotonic() + wait)
    if room_for(each) < workers:
        raise UserError(
            f"{_shortage(workers, each)}. Lower --workers, --cpus_per_worker or --gpus_per_worker, "
            "or give --wait SECONDS if the cluster is still growing."
        )


def _wait_for_room(workers: int, each: Mapping[str, float], deadline: float) -> None:
    from ray.autoscaler.sdk import request_resources

    request_resources(bundles=[{kind: amount for kind, amount in each.items() if amount}] * workers)
    try:
        while room_for(each) < workers and time.monotonic() < deadline:
            time.sleep(1)
    finally:
        request_resources(bundles=[])  # a standing request would keep idle machines running


class Room:
    """Watches whether running workers still fit. After a node is lost, Ray would wait for another in silence."""

    def __init__(self, workers: int, each: Mapping[str, float], wait: float | None) -> None:
        self.workers, self.each = workers, each
        self.patience = AUTOSCALER_WAIT_SECONDS if wait is None else wait
        self._can_shrink = len(nodes()) > 1
        self._deadline: float | None = None

    @property
    def is_short(self) -> bool:
        return self._deadline is not None

    def check(self) -> None:
        if not self._can_shrink or room_for(self.each) >= self.workers:
            self._deadline = None
        elif self._deadline is None:
            self._deadline = time.monotonic() + self.patience
            console.say(
                f"A node was lost, and the workers no longer fit. Waiting up to {self.patience:g} s for another."
            )
        elif time.monotonic() > self._deadline:
            raise Stopped("No node took the lost one's place. Add one, or lower --workers.")


def room_for(each: Mapping[str, float]) -> int:
    """How many workers of this size the nodes hold."""
    return sum(int(min(node[kind] / amount for kind, amount in each.items() if amount) + 1e-9) for node in nodes())


def _shortage(workers: int, each: Mapping[str, float]) -> str:
    found = nodes()
    totals = {kind: sum(node[kind] for node in found) for kind in ("CPU", "GPU")}
    return f"{workers} worker(s) need {_describe(each)} each, and Ray has {_describe(totals)} on {len(found)} node(s)"


def _describe(resources: Mapping[str, float]) -> str:
    return " and ".join(f"{amount:g} {kind}" for kind, amount in resources.items())


def _launchable() -> list[dict[str, float]]:
    """The resources of each kind of node that Ray's cluster launcher may add. It leaves its file on the head."""
    file = Path.home() / BOOTSTRAP_FILE
    config = yaml.safe_load(file.read_text()) if _is_joined() and file.exists() else None
    kinds = (config or {}).get("available_node_types", {}).values()
    return [kind.get("resources", {}) for kind in kinds if kind.get("max_workers")]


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
