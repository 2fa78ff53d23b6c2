"""Every command and Python example in 477af60's manual runs, in one process and on tiny inputs."""

import runpy
import sys
from pathlib import Path

import pytest
from release import documented, documented_inputs

from infra.errors import Failure
from pipeline import make_dataset
from unireco.cli import dispatch

pytestmark = [pytest.mark.thorough, pytest.mark.timeout(3600)]


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    """Runs all the commands in a new working folder. It has the error of each that failed, by its line."""
    folder, found = tmp_path_factory.mktemp("reader"), {}
    documented_inputs.write_all(folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.syspath_prepend(folder)
        patch.setenv("UNIRECO_HOME", str(folder / "home"))  # the demo's data set must not reach other tests
        for line, words in documented.runnable().items():
            try:
                results = dispatch(words)
            except Failure as error:
                found[line] = str(error)
                continue
            if words[0] == "sweep" and (failed := [t for t in results["trials"] if t["status"] == "failed"]):
                found[line] = failed
        yield found
    for module in ("my_loss", "my_losses", "my_towers", "my_source"):
        sys.modules.pop(module, None)


def test_every_command_runs(failures):
    assert failures == {}


def test_the_python_examples_run(failures):
    Path("examples/data.py").write_text(Path("examples/data.py").read_text().replace("sets/photos", "sets/alt"))
    names = {file.stem: runpy.run_path(str(file)) for file in Path("examples").glob("*.py")}
    assert names["readme"]["cosines"].shape == (1, 1) and names["using"]["scores"].shape == (1, 2)
    assert names["data"]["sample"].texts and names["losses"]["loss"]
    assert names["detector"]["detector"].backbone.out_channels == 256
    assert names["transformers_export"]["output"].logits_per_image.shape == (1, 1)
    assert len(make_dataset("my_source:Pairs", "new-photos", "sets/pairs", local=True, val=0, test=0)) == 2
