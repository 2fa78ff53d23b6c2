"""Which MLflow store is in use, and how to open it safely."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from infra import env
from infra.home import local_home, warn_if_fleeting
from infra.storage import Location

SQLITE = "sqlite:///"

# MLflow's own defaults wait minutes for a server that is down. We come back later instead.
IMPATIENT = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0", "MLFLOW_HTTP_REQUEST_TIMEOUT": "10"}


@dataclass(frozen=True)
class Store:
    uri: str
    artifacts: str | None  # None leaves it to the server
    experiment: str

    @classmethod
    def from_environment(cls) -> "Store":
        uri = os.environ.get("MLFLOW_TRACKING_URI") or f"{SQLITE}{local_home() / 'mlflow.db'}"
        artifacts: Path | None = local_home() / "artifacts"
        if uri.startswith(SQLITE):
            file = Location(uri.removeprefix(SQLITE)).path
            uri, artifacts = f"{SQLITE}{file}", file.parent / "artifacts"
        elif uri.startswith(("http", "databricks")):
            artifacts = None
        return cls(
            uri, artifacts.as_uri() if artifacts else None, os.environ.get("MLFLOW_EXPERIMENT_NAME") or "unireco"
        )

    def __str__(self) -> str:
        return without_credentials(self.uri)

    @property
    def file(self) -> Location | None:
        return Location(self.uri.removeprefix(SQLITE)) if self.uri.startswith(SQLITE) else None

    @property
    def is_server(self) -> bool:
        return self.artifacts is None

    def how_to_view(self) -> str:
        return str(self) if self.is_server else f"mlflow ui --backend-store-uri {self}"

    def warn_if_fleeting(self) -> None:
        if self.file:
            warn_if_fleeting(self.file, "The MLflow store", "Set MLFLOW_TRACKING_URI to a server.")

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
        """A client, and the id of our experiment."""
        from mlflow import MlflowClient

        env.set_defaults(IMPATIENT)
        client = MlflowClient(self.uri)
        return client, self._experiment_id(client)

    def _experiment_id(self, client: Any) -> str:
        found = client.get_experiment_by_name(self.experiment)
        return found.experiment_id if found else client.create_experiment(self.experiment, self.artifacts)


def without_credentials(text: str) -> str:
    return re.sub(r"(?<=://)[^/\s]*@|(?<=[?&])password=[^&\s]*", "", text)
