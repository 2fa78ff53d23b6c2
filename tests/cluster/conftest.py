import shutil
import subprocess
import tempfile
import uuid
from importlib.util import find_spec
from pathlib import Path

import pytest
from cluster import services

from infra import file_systems
from infra.storage import Location


def require(*programs):
    if absent := [program for program in programs if not shutil.which(program)]:
        pytest.skip(f"{absent[0]} is not on PATH. `source .ci/services` installs it.")


@pytest.fixture(scope="session")  # a new server holds up writes for 15 seconds
def s3_port(tmp_path_factory):
    require("weed")
    with services.seaweedfs(tmp_path_factory.mktemp("s3")) as port:
        yield port


@pytest.fixture(scope="module")
def s3_relay(s3_port):
    with services.Relay(s3_port) as relay, pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL_S3", relay.url)
        patch.setenv("AWS_ACCESS_KEY_ID", services.KEY)
        patch.setenv("AWS_SECRET_ACCESS_KEY", services.SECRET)
        patch.setenv("AWS_REGION", "us-east-1")
        yield relay


@pytest.fixture
def s3(s3_relay, tmp_path, monkeypatch):
    """The relay to the S3 server that s3:// now leads to. The shard cache is empty."""
    monkeypatch.setenv("UNIRECO_CACHE", str(tmp_path / "cache"))
    s3_relay.requests, s3_relay.held, s3_relay.dropped = [], [], 0
    file_systems.file_system.cache_clear()
    yield s3_relay
    s3_relay.is_cut, s3_relay.stalled = False, None
    file_systems.file_system.cache_clear()


@pytest.fixture
def bucket(s3):
    """A new folder in S3."""
    return Location(f"s3://{services.BUCKET}/{uuid.uuid4().hex}")


@pytest.fixture(scope="session")
def gcs_port(tmp_path_factory):
    if not find_spec("gcp_storage_emulator"):
        pytest.skip("gcp-storage-emulator is not installed. The extra `dev` has it.")
    with services.gcs_emulator(tmp_path_factory.mktemp("gcs")) as port:
        yield port


@pytest.fixture
def gs(gcs_port, tmp_path, monkeypatch):
    """gs:// leads to the emulator, and the shard cache is empty. A relay would wait for the GIL that Arrow holds."""
    monkeypatch.setenv("UNIRECO_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv(file_systems.GCS_EMULATOR, f"http://{services.HOST}:{gcs_port}")
    file_systems.file_system.cache_clear()
    yield
    file_systems.file_system.cache_clear()


@pytest.fixture
def upload(bucket):
    """`upload(folder)` is a copy of it in S3."""

    def copy(folder):
        for name in Location(folder).files():
            (bucket / folder.name / name).write_bytes((folder / name).read_bytes())
        return bucket / folder.name

    return copy


@pytest.fixture(scope="session")
def database():
    """The URI of the PostgreSQL database under the MLflow server."""
    require("initdb", "postgres")
    if not find_spec("psycopg2"):
        pytest.skip("psycopg2 is not installed. The extra `dev` has it.")
    # pytest's own folders are closed to the database's user.
    with tempfile.TemporaryDirectory() as folder, services.postgresql(Path(folder)) as uri:
        yield uri


@pytest.fixture(scope="session")
def mlflow_port(database, tmp_path_factory):
    with services.mlflow_server(tmp_path_factory.mktemp("mlflow"), database) as port:
        yield port


@pytest.fixture
def mlflow(mlflow_port, monkeypatch):
    """The relay to the MLflow server that runs now go to, by a URI with a password. `mlflow.client` goes direct."""
    from mlflow import MlflowClient

    with services.Relay(mlflow_port) as relay:
        relay.uri = relay.url.replace("://", f"://tests:{services.SECRET}@")
        relay.client = MlflowClient(f"http://{services.HOST}:{mlflow_port}")
        monkeypatch.setenv("MLFLOW_TRACKING_URI", relay.uri)
        yield relay


@pytest.fixture(scope="session")
def with_own_disk():
    """`with_own_disk(folder)` is a command prefix that mounts a small, empty disk there, for that command alone."""
    unshare = ["unshare", "--map-root-user", "--mount"]
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("`unshare` cannot make a mount namespace here")
    return lambda folder: [*unshare, "sh", "-c", 'mount -t tmpfs -o size=64m disk "$0" && exec "$@"', folder]
