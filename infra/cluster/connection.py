"""Join the user's Ray cluster, or start a private Ray on this machine."""

import logging
import os
import socket
import sys
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import ModuleType

from infra import console, env, signals
from infra.cluster import ray_private
from infra.errors import UserError
from infra.home import cache, in_job, job_variables
from infra.storage import Location

SECONDS_TO_ANSWER = 10
BOOTSTRAP_FILE = "ray_bootstrap_config.yaml"  # which Ray's cluster launcher leaves in the head's home
_QUIET = {"RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0", "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}
# Despite its name, on Linux too this makes Ray bind to loopback, and seek no route to the outside.
_LOOPBACK_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


def is_private() -> bool:
    """Whether `connect` would start a Ray of its own."""
    ray = sys.modules.get("ray")
    connected = ray is not None and ray.is_initialized()
    return not (connected or is_joined())


def is_joined() -> bool:
    """Whether the user named a cluster, by `ray job submit` or by RAY_ADDRESS."""
    return in_job() or bool(os.environ.get("RAY_ADDRESS"))


@contextmanager
def connect() -> Iterator[None]:
    """Be connected to Ray for the block. A connection that is already there is used and left open.

    Raises:
        UserError: The cluster that the user named does not answer, or wants a token.
    """
    with env.applied(), ExitStack() as stack:
        private, ray = is_private(), import_ray()
        if not ray.is_initialized():
            options = {"logging_level": logging.ERROR, "log_to_driver": False}
            with signals.restored():  # Ray answers SIGTERM with a bare exit
                if private:
                    stack.callback(ray_private.forget_token)
                    # Ray 2.53 wants no token unless it is told to.
                    stack.enter_context(env.overridden({"RAY_AUTH_MODE": os.environ.get("RAY_AUTH_MODE", "token")}))
                    ray_private.forget_token()
                    _start_private(options)
                else:
                    _join(options)
                stack.callback(ray.shutdown)
        yield


@env.applied()
def import_ray() -> ModuleType:
    """Import Ray, with the variables that it reads at import."""
    env.set_defaults(_QUIET)
    with env.overridden(_LOOPBACK_ONLY if is_private() else {}):
        import ray
    return ray


def _start_private(options: dict) -> None:
    import ray

    # A Ray head asks three clouds' metadata addresses where it is, unless its home holds this file.
    ray_home = cache() / "ray"
    Location(ray_home / BOOTSTRAP_FILE).write_text("{}\n")
    real_home = {"HOME": str(Path.home())}
    env.set_defaults({"RAY_AUTH_TOKEN_PATH": str(ray_home / "auth_token")})
    token = Location(os.environ["RAY_AUTH_TOKEN_PATH"])
    if not token.exists():
        with token.writing() as partial:
            partial.touch(mode=0o600)
            partial.write_text(uuid.uuid4().hex)
    with console.progress("Starting Ray"), env.overridden({"HOME": str(ray_home), **_LOOPBACK_ONLY}):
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
    # The cluster's processes do not inherit ours. A variable that the job sets as well would be a conflict to Ray.
    variables = {name: os.environ[name] for name in env.DEFAULTS if name not in job_variables()}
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
        raise UserError(f"No Ray cluster answers at {address} ({error}). Fix RAY_ADDRESS, or unset it.") from None
