"""Arrow's file systems for a disk, S3 and Google Cloud Storage, and the requests that `Location` makes of them."""

import errno
import os
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import TypeVar

import pyarrow as pa
from pyarrow import fs

from infra import env
from infra.errors import Refused, StorageError, UserError

PATIENCE_SECONDS = float(os.environ.get("UNIRECO_STORAGE_PATIENCE", "120"))
SECONDS_A_REQUEST = 30
# What S3, Cloud Storage and the system say when asking again cannot help.
_REFUSALS = (
    "ACCESS_DENIED",
    "INVALID_ACCESS_KEY_ID",
    "SIGNATURE_DOES_NOT_MATCH",
    "NO_SUCH_BUCKET",
    "configured region",
    "PERMISSION_DENIED",
    "UNAUTHENTICATED",
    "Permission",
)
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT)

GCS_EMULATOR = "CLOUD_STORAGE_EMULATOR_ENDPOINT"  # the name in Google's C++ client, which Arrow uses
KEY_FILE = "GOOGLE_APPLICATION_CREDENTIALS"
GCLOUD_LOGIN = "~/.config/gcloud/application_default_credentials.json"
PRODUCT_NAME = Path("/sys/class/dmi/id/product_name")  # "Google Compute Engine" on Google's machines

T = TypeVar("T")


@cache
@env.applied()  # the S3 client decides as it is made whether to ask EC2's metadata address
def file_system(scheme: str, process: int) -> fs.FileSystem:
    """One for each process, since connections do not survive a fork."""
    if scheme == "s3":
        return fs.S3FileSystem(
            endpoint_override=os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL"),
            allow_delayed_open=True,  # a small object is one request, and not three
            connect_timeout=10,
            request_timeout=SECONDS_A_REQUEST,
        )
    if scheme == "gs":
        return gcs_client()
    return fs.LocalFileSystem()


def retried(request: Callable[[], T], uri: str, key: str) -> T:
    """Make a request for `uri`, again and again in an object store. Every failure but a missing file is a Failure."""
    is_remote = not uri.startswith("/")
    deadline, pause = time.monotonic() + PATIENCE_SECONDS, 0.25
    while True:
        try:
            return request()
        except FileNotFoundError:
            raise
        except UnicodeEncodeError:  # Arrow takes only UTF-8, and Python could not decode the name's bytes
            raise UserError(f"The name {uri} is not text in this locale. Set PYTHONUTF8=1, or rename it.") from None
        except OSError as error:
            if any(refusal in str(error).replace(key, "") for refusal in _REFUSALS):
                raise Refused(f"{uri} was refused: {error}. Check its name and your credentials.") from error
            if not is_remote or error.errno in _DISK_FULL or time.monotonic() + pause > deadline:
                raise StorageError(f"The storage failed at {uri}: {error}") from error
        time.sleep(pause)
        pause = min(2 * pause, 5)


def open_stream(system: fs.FileSystem, key: str) -> pa.NativeFile:
    """Open for reading from start to end.

    On GCS, Arrow's random-access file makes a request while it holds the GIL, so threads could not read side by side.
    """
    return system.open_input_stream(key, compression=None) if system.type_name == "gcs" else system.open_input_file(key)


def download(system: fs.FileSystem, key: str, file: Path) -> None:
    with open_stream(system, key) as reader, file.open("wb") as writer:
        shutil.copyfileobj(reader, writer, 8 << 20)


def upload(file: Path, system: fs.FileSystem, key: str) -> None:
    """In one write: Ctrl-C in a loop would close the stream, and publish half. `fs.copy_files` can hide a failure."""
    with pa.memory_map(str(file)) as reader:
        try:
            with system.open_output_stream(key, compression=None) as writer:
                writer.write(reader.read_buffer())
        except FileNotFoundError:  # how GCS says it
            raise Refused(f"The bucket {key.partition('/')[0]} does not exist. Check its name, or make it.") from None


def gcs_client() -> fs.FileSystem:
    """A client for gs://. It is anonymous if there are no credentials, and can then read only public buckets."""
    retries = timedelta(seconds=SECONDS_A_REQUEST)
    if emulator := os.environ.get(GCS_EMULATOR):
        scheme, _, host = emulator.rpartition("://")
        return fs.GcsFileSystem(
            anonymous=True, scheme=scheme or "http", endpoint_override=host, retry_time_limit=retries
        )
    # Left to itself, a client with no credentials asks metadata.google.internal for some, on any machine, until its
    # time is up (apache/arrow issue 43497).
    return fs.GcsFileSystem(anonymous=not has_gcs_credentials(), retry_time_limit=retries)


def has_gcs_credentials() -> bool:
    """Whether one of the sources of Google's default credentials is there (AIP-4110). Contacts no host."""
    if (key := os.environ.get(KEY_FILE)) and not Path(key).is_file():
        raise Refused(f"{KEY_FILE} names no file. Give the path of a key file, or unset it.")
    if key or os.environ.get("GCE_METADATA_ROOT") or Path(GCLOUD_LOGIN).expanduser().exists():
        return True
    with suppress(OSError):
        return PRODUCT_NAME.read_text().startswith("Google")
    return False
