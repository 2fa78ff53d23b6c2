"""Open MLflow's pages on the store that the runs go to. Flags, such as --port, are passed on to `mlflow ui`."""

import os
import sys

from infra import cli, console
from infra.mlflow_store import Store


def main(argv: list[str]) -> None:
    store = Store.from_environment()
    if store.is_server:
        console.say(f"The runs go to a server, which has its own pages: {store}")
        return
    store.create()
    console.say(f"Serving {store}. Choose the experiment {store.experiment} at the address below; Ctrl-C ends it.")
    # Through the environment, so that no password shows in the process list. MLflow's job runners would take 2 GB.
    settings = {"MLFLOW_BACKEND_STORE_URI": store.uri, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    os.execve(sys.executable, [sys.executable, "-m", "mlflow", "ui", "--workers", "1", *argv], os.environ | settings)


if __name__ == "__main__":
    cli.run(main)
