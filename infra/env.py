"""The environment variables that we set for libraries. Importing unireco sets none, and the user's own values win.

A command sets them for its whole process. A function of the Python API sets them for the length of its call. Child
processes inherit them, and `infra.cluster` hands them to the workers of a cluster that it joins.
"""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

# These keep the promise that nothing is contacted but the model hub and the hosts that the user names.
NO_OUTSIDE_CONTACT = {
    "AWS_EC2_METADATA_DISABLED": "true",  # read when an S3 client is made
    "DISABLE_SAFETENSORS_CONVERSION": "1",  # read at each load
    "HF_HUB_DISABLE_TELEMETRY": "1",  # read at import
    "HF_HUB_DISABLE_UPDATE_CHECK": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",  # read at import, and at each call that would be reported
    "MLFLOW_MODEL_CATALOG_URI": "",
    "RAY_USAGE_STATS_ENABLED": "0",  # read by the processes that `ray.init` starts
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",  # Ray reports even that reports are off
}
NO_CHATTER = {
    "HF_HUB_VERBOSITY": "error",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "TOKENIZERS_PARALLELISM": "false",
    "TRANSFORMERS_VERBOSITY": "error",
}
DEFAULTS = NO_OUTSIDE_CONTACT | NO_CHATTER

_lock = threading.RLock()
_holders = 0  # the calls of `apply`, and the open blocks of `applied` in any thread
_undo = ExitStack()


def apply() -> None:
    """Set the variables for the rest of this process. Call it before the libraries are imported."""
    global _holders
    with _lock:
        _holders += 1
        if "HF_HUB_DISABLE_TELEMETRY" not in os.environ and (hub := sys.modules.get("huggingface_hub.constants")):
            # The user's program imported the hub's client first, so it has already read the variable.
            _undo.callback(setattr, hub, "HF_HUB_DISABLE_TELEMETRY", hub.HF_HUB_DISABLE_TELEMETRY)
            vars(hub)["HF_HUB_DISABLE_TELEMETRY"] = True
        set_defaults(DEFAULTS)


@contextmanager
def applied() -> Iterator[None]:
    """Set the variables for a block or, as a decorator, for a call. The last block to end takes them away again.

    A library that is first imported inside the block keeps what it read then: it stays quiet, and sends nothing.
    """
    global _holders
    apply()
    try:
        yield
    finally:
        with _lock:
            _holders -= 1
            if not _holders:
                _undo.close()


def set_defaults(values: dict[str, str]) -> None:
    """Set those of these variables that are unset, for as long as the others stay set."""
    with _lock:
        for name, value in values.items():
            if name not in os.environ:
                os.environ[name] = value
                _undo.callback(os.environ.pop, name, None)


@contextmanager
def overridden(values: dict[str, str]) -> Iterator[None]:
    """Give variables these values for a block, whatever the user has set."""
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            os.environ.pop(name, None)
        os.environ.update(before)
