import gc
import os
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from infra import console, env

env.apply()  # no library that a test imports, here or in a child process, contacts anyone
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
# Two test processes run side by side, and neither may starve the other.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112 (Ray's spelling)
# Ray's monitors would poll away a tenth of a core, and on a busy machine its workers take over a minute to start.
os.environ |= {
    "LOG_NAME_UPDATE_INTERVAL_S": "10",
    "REPORTER_UPDATE_INTERVAL_MS": "60000",
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "300",
}
for name in ("RAY_ADDRESS", "MLFLOW_TRACKING_URI", "UNIRECO_CACHE"):
    os.environ.pop(name, None)
# Lines of progress come by the clock, so they would make what a test reads depend on the machine.
console.SECONDS_BETWEEN_LINES = console.SECONDS_OF_SILENCE = 1e6


def connect_without_syncing(*arguments, **options):
    connection = sqlite3.connect(*arguments, **options)
    with suppress(sqlite3.DatabaseError):  # a damaged file must fail where it would for a user
        connection.execute("PRAGMA synchronous = OFF")
    return connection


# The tests write tens of thousands of files and MLflow rows, and none of them cuts the power.
os.fsync = lambda descriptor: None
sqlite3.dbapi2.connect = connect_without_syncing  # the name that SQLAlchemy calls

settings.register_profile("quick", max_examples=30, deadline=None, derandomize=True, database=None)
settings.register_profile(
    "fuzz",
    max_examples=5000,
    deadline=None,
    derandomize=False,
    suppress_health_check=list(HealthCheck),
    print_blob=True,
)
settings.load_profile("quick")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The tests that start Ray or servers are the slow ones, so one process starts on them at once.

    It starts each server once, and as late as it can. The other process takes the rest, file by file.
    """
    items.sort(key=lambda item: (not (item.get_closest_marker("ray") or has_servers(item)), has_servers(item)))
    for item in items:
        is_first = item.get_closest_marker("ray") or has_servers(item)
        item.add_marker(pytest.mark.xdist_group("ray" if is_first else item.path.stem))
        if "cuda" in item.fixturenames:
            item.add_marker(pytest.mark.gpu)
        if has_servers(item):
            item.add_marker(pytest.mark.slow)
    gc.freeze()  # or each collection, as after running out of memory, walks the libraries' objects for half a second


def has_servers(item):
    return item.path.parent == Path(__file__).parent / "cluster"


@pytest.fixture(scope="session", autouse=True)
def home(tmp_path_factory):
    """One UNIRECO_HOME for all tests, so that the MLflow store is made once."""
    folder = tmp_path_factory.mktemp("home")
    os.environ["UNIRECO_HOME"] = str(folder)
    return folder


@pytest.fixture(scope="session")
def real_data():
    if not (folder := os.environ.get("UNIRECO_TEST_DATA")):
        pytest.skip("UNIRECO_TEST_DATA does not name a folder of real data")
    return Path(folder).absolute()


@pytest.fixture(scope="session")
def browser():
    """`browser.check(file)` tests how a page looks and gives its text. `browser.use(file, action)` clicks on it."""
    from browser import Browser

    with closing(Browser()) as opened:
        yield opened


@pytest.fixture(scope="session")
def text_encoder(tmp_path_factory):
    """The folder of a two-layer BERT that knows the words of `tiny`."""
    import tiny

    return tiny.write_text_encoder(tmp_path_factory.mktemp("text-encoder"))


@pytest.fixture(scope="session")
def dinov2(tmp_path_factory):
    """The folder of a two-layer DINOv2 for pictures of 32 px."""
    import tiny

    return tiny.write_image_encoder(tmp_path_factory.mktemp("dinov2"))


@pytest.fixture(scope="session")
def siglip(tmp_path_factory):
    """The folder of a two-layer SigLIP that knows the words of `tiny`."""
    import tiny

    return tiny.write_siglip(tmp_path_factory.mktemp("siglip"))


@pytest.fixture(scope="session")
def captioned(tmp_path_factory):
    """A data set of coloured shapes with three captions each and no classes: 48 train, 12 val, 12 test."""
    import tiny

    return tiny.make_set(tmp_path_factory.mktemp("captioned") / "captioned", captions=True, classes=False)


@pytest.fixture(scope="session")
def labelled(tmp_path_factory):
    """A data set of coloured shapes with their colour as class and no captions: 48 train, 12 val, 12 test."""
    import tiny

    return tiny.make_set(tmp_path_factory.mktemp("labelled") / "labelled", captions=False, classes=True)


@pytest.fixture(scope="session")
def tiny_config(text_encoder, captioned):
    """`tiny_config({"loss.name": "unicl"}, out=...)` is a Config that trains locally in a second."""
    import tiny

    return lambda changes=(), **top: tiny.config(text_encoder, captioned).changed(dict(changes) | top)


@pytest.fixture(scope="session")
def trained(tiny_config, captioned, labelled, tmp_path_factory):
    """The folder of a finished run on `captioned` and `labelled`. Tests must not change it."""
    from trainer import train

    out = tmp_path_factory.mktemp("trained") / "run"
    keys = {"loss.name": "unicl", "log_model": True}
    train(tiny_config(keys, data=[captioned, labelled], steps=60, batch_size=16, out=out))
    return out


@pytest.fixture
def cuda(monkeypatch, tmp_path_factory):
    """A CUDA device, for this test and its child processes: a real card if there is one, or else the simulated one."""
    import simulated_cuda
    import torch

    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)  # so that fp32 results can be held to the CPU's
    # A card resizes pictures a little otherwise, so its features must not reach tests that expect the CPU's.
    monkeypatch.setenv("UNIRECO_CACHE", str(tmp_path_factory.mktemp("cache")))
    if torch.cuda.is_available():
        yield torch.device("cuda")
        return
    for name, value in simulated_cuda.environment().items():
        monkeypatch.setenv(name, value)
    with simulated_cuda.turned_on():
        yield torch.device("cuda")


@pytest.fixture
def simulated(cuda):
    """The simulated device, for a test that counts its work or limits its memory."""
    import simulated_cuda

    if not simulated_cuda.is_on():
        pytest.skip("it needs the simulated device, and there is a real one")
    return cuda


@pytest.fixture
def real_card(cuda):
    """For what cannot be simulated, such as torch.compile and CUDA graphs."""
    import simulated_cuda

    if simulated_cuda.is_on():
        pytest.skip("it needs a real CUDA device")
    return cuda
