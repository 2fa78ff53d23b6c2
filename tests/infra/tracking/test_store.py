"""Which store the variables name. Nothing here opens one."""

import pytest

from infra.tracking.store import Store

SAGEMAKER = "arn:aws:sagemaker:us-east-1:123456789012:mlflow-tracking-server/team"
POSTGRESQL = "postgresql+psycopg2://me:secret@database/mlflow"


@pytest.fixture
def store(monkeypatch):
    def named(uri, home):
        monkeypatch.setenv("HOME", "/home/me")
        monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
        monkeypatch.setenv("UNIRECO_HOME", home)
        return Store.from_environment()

    return named


@pytest.mark.parametrize(
    ("uri", "home", "artifacts", "is_server"),
    [
        ("", "s3://bucket", "file:///home/me/unireco/artifacts", False),
        ("sqlite:////data/mlflow.db", "/shared", "file:///data/artifacts", False),
        (POSTGRESQL, "/shared", "file:///shared/artifacts", False),
        (POSTGRESQL, "s3://bucket/home", "s3://bucket/home/artifacts", False),
        ("mlruns", "/shared", None, False),
        ("databricks-runs/a:b", "/shared", None, False),
        ("file:///data/mlruns", "/shared", None, False),
        ("https://mlflow", "/shared", None, True),
        ("databricks", "/shared", None, True),
        ("databricks://profile", "/shared", None, True),
        (SAGEMAKER, "/shared", None, True),
        ("azureml://region/mlflow/v1.0/subscriptions/x", "/shared", None, True),
    ],
)
def test_we_place_the_files_only_where_no_server_does(store, uri, home, artifacts, is_server):
    assert (store(uri, home).artifacts, store(uri, home).is_server) == (artifacts, is_server)


@pytest.mark.parametrize(
    ("uri", "home", "location", "warns"),
    [
        (POSTGRESQL, "", "file:///home/me/unireco/artifacts", True),
        (POSTGRESQL, "/shared/unireco", "file:///home/colleague/unireco/artifacts", True),
        (SAGEMAKER, "", "file:///home/me/unireco/artifacts", True),
        (POSTGRESQL, "/shared/unireco", "file:///shared/unireco/artifacts", False),
        (POSTGRESQL, "", "s3://unireco/artifacts", False),
        ("https://mlflow", "", "file:///mount/mlruns/1", False),
        ("", "", "file:///home/me/unireco/artifacts", False),
    ],
)
def test_a_shared_store_whose_files_lie_in_one_home_gives_a_warning(store, uri, home, location, warns, capsys):
    store(uri, home).warn_if_files_stay_here(location)
    assert ("other machines may not see" in capsys.readouterr().err) == warns
