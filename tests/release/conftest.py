import hashlib
import json
import shutil

import pytest
from release.commands import FIXTURES, MADE_IN


@pytest.fixture
def stored(tmp_path):
    """A copy of what the release stored, as if it had been made here."""
    root = shutil.copytree(FIXTURES, tmp_path / "stored")
    for file in root.rglob("*"):
        if file.suffix in (".json", ".jsonl", ".yaml"):
            file.write_bytes(file.read_bytes().replace(bytes(MADE_IN), bytes(root)))

    # A sweep with no --out is named after its settings, which hold a path. This is the release's formula.
    (sweep,) = (root / "home" / "sweeps").iterdir()
    settings = json.loads((sweep / "study.json").read_text())["settings"]
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:8]
    sweep.rename(sweep.with_name(sweep.name[:-8] + digest))
    return root


@pytest.fixture
def stored_home(stored, home, monkeypatch):
    """The release's UNIRECO_HOME, with the MLflow store that all tests share."""
    monkeypatch.setenv("UNIRECO_HOME", str(stored / "home"))
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{home / 'mlflow.db'}")
    return stored / "home"
