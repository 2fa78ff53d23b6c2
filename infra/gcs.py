"""Google Cloud Storage: where its credentials come from."""

import os
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

from pyarrow import fs

from infra.errors import Refused

EMULATOR = "CLOUD_STORAGE_EMULATOR_ENDPOINT"  # the name in Google's C++ client, which Arrow uses
KEY_FILE = "GOOGLE_APPLICATION_CREDENTIALS"
GCLOUD_LOGIN = "~/.config/gcloud/application_default_credentials.json"
PRODUCT_NAME = Path("/sys/class/dmi/id/product_name")  # "Google Compute Engine" on Google's machines


def file_system(seconds_a_request: float) -> fs.FileSystem:
    """A client for gs://. It is anonymous if there are no credentials, and can then read only public buckets."""
    retries = timedelta(seconds=seconds_a_request)
    if emulator := os.environ.get(EMULATOR):
        scheme, _, host = emulator.rpartition("://")
        return fs.GcsFileSystem(
            anonymous=True, scheme=scheme or "http", endpoint_override=host, retry_time_limit=retries
        )
    # Left to itself, a client with no credentials asks metadata.google.internal for some, on any machine, until its
    # time is up (apache/arrow issue 43497).
    return fs.GcsFileSystem(anonymous=not has_credentials(), retry_time_limit=retries)


def has_credentials() -> bool:
    """Whether one of the sources of Google's default credentials is there (AIP-4110). Contacts no host."""
    if (key := os.environ.get(KEY_FILE)) and not Path(key).is_file():
        raise Refused(f"{KEY_FILE} names no file. Give the path of a key file, or unset it.")
    if key or os.environ.get("GCE_METADATA_ROOT") or Path(GCLOUD_LOGIN).expanduser().exists():
        return True
    with suppress(OSError):
        return PRODUCT_NAME.read_text().startswith("Google")
    return False
