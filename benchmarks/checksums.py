"""What checksums cost: loading a model of 500 MB with and without them, and their share of a training run.

    python -m benchmarks.checksums DATASET

The model is ResNet-50 and BERT-base with random weights, and the run is small.yaml. All times are CPU time.
"""

import argparse
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from unittest.mock import patch

from safetensors.torch import load_file, save_file
from torch import Tensor

from benchmarks import SMALL
from infra import console
from infra.storage import Location
from trainer.config import InputsConfig, ModelConfig, flags
from trainer.launch import job
from trainer.launch.driver import run_job
from trainer.model import tensors
from trainer.model.build import build_model
from trainer.model.folder import WEIGHTS, save_model
from trainer.model.loading import load_model

REPEATS = 2


def loading(folder: Path) -> None:
    config = ModelConfig(image="resnet50", text="google-bert/bert-base-cased", pretrained=False)
    model = build_model(config, InputsConfig())
    for name in ("with", "without"):
        save_model(model, Location(folder / name))
    save_file(load_file(folder / "with" / WEIGHTS), folder / "without" / WEIGHTS)

    seconds: dict[str, list[float]] = {"with": [], "without": []}
    for name in [*seconds] * REPEATS:
        began = time.process_time()
        load_model(folder / name)
        seconds[name].append(time.process_time() - began)
    checked, unchecked = map(min, seconds.values())
    megabytes = (folder / "with" / WEIGHTS).stat().st_size / 1e6
    console.say(f"Loading {megabytes:.0f} MB takes {checked:.2f} s with checksums, and {unchecked:.2f} s without.")


def training(dataset: str, steps: int, folder: Path) -> None:
    spent, checksum = [], tensors.checksum

    def timed(some: Mapping[str, Tensor]) -> str:
        began = time.thread_time()  # checkpoints are written in a thread of their own
        result = checksum(some)
        spent.append(time.thread_time() - began)
        return result

    keys = {"data": [dataset], "steps": steps, "val.data": [], "local": True, "out": str(folder / "run")}
    began = time.process_time()
    with patch.object(tensors, "checksum", timed), patch.object(job, "checksum", timed):
        run_job(job.Job(flags.config_from(SMALL, keys)), track=False)
    whole = time.process_time() - began
    console.say(f"{steps} steps took {whole:.1f} s, of which checksums {sum(spent):.2f} s: {sum(spent) / whole:.2%}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset")
    parser.add_argument("--steps", type=int, default=12)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        loading(Path(folder))
        training(args.dataset, args.steps, Path(folder))


if __name__ == "__main__":
    main()
