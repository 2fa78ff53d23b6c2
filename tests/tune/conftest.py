import os
from pathlib import Path

import pytest
import yaml


@pytest.fixture(scope="module", autouse=True)
def plugins_on_path():
    """Here and in the processes of a Ray that starts later."""
    folder = str(Path(__file__).parent)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        patch.setenv("PYTHONPATH", folder, prepend=os.pathsep)
        yield


@pytest.fixture(scope="session")
def recipe(tiny_config, tmp_path_factory):
    """A YAML file that trains heads on cached features."""
    config = tiny_config({"model.freeze": "both", "inputs.augment": "none", "optim.lr": 0.02}, steps=27, local=False)
    file = tmp_path_factory.mktemp("recipe") / "frozen.yaml"
    file.write_text(yaml.safe_dump(config.to_dict()))
    return str(file)
