"""Which MLflow store is in use, and how to open it safely."""

import os
import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from infra import console, env
from infra.commands import spelled
from infra.errors import UserError
from infra.home import home, local_home, warn_if_fleeting
from infra.storage import Location

SQLITE = "sqlite:///"
DATABASES = ("sqlite", "postgresql", "mysql", "mssql")  # the schemes that MLflow opens itself, with no server
FOLDERS = ("", "file")  # those of its file store

# MLflow's own defaults wait minutes for a server that is down. We come back later instead.
TIMEOUT = "MLFLOW_HTTP_REQUEST_TIMEOUT"
IMPATIENT = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0", TIMEOUT: "10"}
SECONDS_AN_UPLOAD = 600


@dataclass(frozen=True)
class Store:
    """An MLflow tracking store, and the experiment in it that runs go to. `str` gives its URI without credentials.

    Attributes:
        uri: The tracking URI. That of a SQLite file is absolute.
        artifacts: Where a new experiment keeps its files. None leaves it to the store.
        experiment: The experiment's name.
    """

    uri: str
    artifacts: str | None
    experiment: str

    @classmethod
    def from_environment(cls) -> "Store":
        """The store of MLFLOW_TRACKING_URI and MLFLOW_EXPERIMENT_NAME, or else mlflow.db in the home."""
        uri = os.environ.get("MLFLOW_TRACKING_URI") or f"{SQLITE}{local_home() / 'mlflow.db'}"
        artifacts = None
        if uri.startswith(SQLITE):
            file = Location(uri.removeprefix(SQLITE))
            uri, artifacts = f"{SQLITE}{file}", _artifacts_in(file.parent)
        elif _scheme(uri) in DATABASES:  # with no server to choose, MLflow would take ./mlruns
            artifacts = _artifacts_in(home())
        return cls(uri, artifacts, os.environ.get("MLFLOW_EXPERIMENT_NAME") or "unireco")

    def __str__(self) -> str:
        return without_credentials(self.uri)

    @property
    def file(self) -> Location | None:
        """The file of a SQLite store."""
        return Location(self.uri.removeprefix(SQLITE)) if self.uri.startswith(SQLITE) else None

    @property
    def is_server(self) -> bool:
        """Whether it has pages of its own: an MLflow server, Databricks, SageMaker or Azure ML."""
        return _scheme(self.uri) not in DATABASES + FOLDERS

    def takes_weights(self, log_model: bool | None) -> bool:
        """Whether models are uploaded to it. Weights can reveal their training data, so by default they stay here."""
        return _scheme(self.uri) in ("sqlite", *FOLDERS) if log_model is None else log_model

    def how_to_view(self) -> str:
        """The address or the command that shows the runs."""
        return str(self) if self.is_server else spelled("ui")

    def warn_if_fleeting(self) -> None:
        """In a job, warn of a SQLite file that will vanish with the node."""
        if self.file:
            warn_if_fleeting(self.file, "The MLflow store", "Set MLFLOW_TRACKING_URI to a server.")

    def warn_if_files_stay_here(self, location: str) -> None:
        """Warn if a store that many machines use keeps the experiment's files, at `location`, in one user's home."""
        shared = self.file is None and _scheme(self.uri) not in FOLDERS
        chosen = os.environ.get("UNIRECO_HOME") and location == _artifacts_in(home())
        if shared and not chosen and re.fullmatch("file:.*/unireco/artifacts", location):
            cure = "" if self.is_server else "UNIRECO_HOME to a shared mount or a bucket, and "
            console.warn(
                f"MLflow's experiment {self.experiment} keeps its files in {location}, which other machines may not "
                f"see. To share them, set {cure}MLFLOW_EXPERIMENT_NAME to a new name."
            )

    def create(self) -> None:
        """Make a SQLite store if it is new. Processes that do so at once, or are killed at it, would ruin it."""
        from filelock import FileLock
        from mlflow import MlflowClient

        if self.file is None:
            return
        with FileLock(f"{self.file}.lock"):
            if not self.file.exists():
                with self.file.writing() as partial:
                    self._experiment_id(MlflowClient(f"{SQLITE}{partial}"))

    def open(self) -> tuple[Any, str]:
        """An MlflowClient, and the id of the experiment, which is made if it is new.

        Raises:
            UserError: MLflow will not use this store or this experiment.
        """
        from mlflow import MlflowClient, MlflowException

        if _scheme(self.uri) == "databricks" and not self.experiment.startswith("/"):
            # We choose no path for the user: one under /Shared would show their models to the whole workspace.
            raise UserError(
                "On Databricks an experiment's name is a path. "
                "Set MLFLOW_EXPERIMENT_NAME to one such as /Users/you@example.com/unireco."
            )
        env.set_defaults(IMPATIENT)
        try:
            client = MlflowClient(self.uri)
        except MlflowException as error:
            if "MLFLOW_ALLOW_FILE_STORE" not in str(error):
                raise
            raise UserError(
                "MLflow refuses a folder as its store. Set MLFLOW_TRACKING_URI to sqlite:///FILE or a server, "
                "or keep the folder with MLFLOW_ALLOW_FILE_STORE=true."
            ) from None
        return client, self._experiment_id(client)

    def _experiment_id(self, client: Any) -> str:
        found = client.get_experiment_by_name(self.experiment)
        if found is None:
            return client.create_experiment(self.experiment, self.artifacts)
        if found.lifecycle_stage == "deleted":  # MLflow keeps it, and its name, until `mlflow gc`
            where = f"MLFLOW_TRACKING_URI={shlex.quote(self.uri)} " if self.file else ""
            raise UserError(
                f"The experiment {self.experiment} was deleted. Set MLFLOW_EXPERIMENT_NAME to a new name, or bring it "
                f"back with `{where}mlflow experiments restore --experiment-id {found.experiment_id}`."
            )
        return found.experiment_id


@contextmanager
def time_to_upload() -> Iterator[None]:
    """Lift our short timeout for a block, since a server answers an upload only when its artifact store has it.

    MLflow's client takes its timeout from the environment alone. A value that the user has set stays.
    """
    ours = os.environ.get(TIMEOUT) == IMPATIENT[TIMEOUT]
    with env.overridden({TIMEOUT: str(SECONDS_AN_UPLOAD)} if ours else {}):
        yield


def without_credentials(text: str) -> str:
    """The text, less the user names and passwords of the URIs in it."""
    return re.sub(r"(?<=://)[^/\s]*@|(?<=[?&])password=[^&\s]*", "", text)


def _scheme(uri: str) -> str:
    """The kind of store: "postgresql" for postgresql+psycopg2://…, "arn" for SageMaker's, and "" for a path."""
    found = re.match(r"databricks(?=$|:)|[a-z][a-z0-9.-]*(?=(\+\w+)?:)", uri, re.IGNORECASE)
    return found[0].lower() if found else ""


def _artifacts_in(folder: Location) -> str:
    place = folder / "artifacts"
    return place.uri if place.is_remote else place.path.as_uri()
