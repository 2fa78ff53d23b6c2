import os
from pathlib import Path

import pytest
from hypothesis import settings

import infra  # noqa: F401 (turns off the libraries' outside contacts before any of them loads)

os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
for name in ("RAY_ADDRESS", "MLFLOW_TRACKING_URI", "UNIRECO_CACHE"):
    os.environ.pop(name, None)

settings.register_profile("quick", max_examples=30, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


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
