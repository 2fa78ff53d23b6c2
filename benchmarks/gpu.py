"""All GPU tests and benchmarks, in at most ten minutes.

    python -m benchmarks.gpu

It needs pytest, hypothesis and what the training loop imports, but no network, Ray or MLflow.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch

from infra import console

ROOT = Path(__file__).parents[1]
TESTS = "pytest -q -m gpu tests/trainer/training/test_gpu.py tests/trainer/inference tests/trainer/model/test_folder.py"
BENCHMARKS = ["benchmarks.augment", "benchmarks.loss_memory", "benchmarks.train paper", "benchmarks.train small"]


def run(command: str, deadline: float) -> str:
    """How `python -m COMMAND` ended. At the deadline it is stopped, with the processes that it started."""
    if time.monotonic() >= deadline:
        return "no time left"
    console.say(f"\n$ python -m {command}")
    with subprocess.Popen([sys.executable, "-m", *command.split()], cwd=ROOT, start_new_session=True) as process:
        try:
            return "failed" if process.wait(deadline - time.monotonic()) else "done"
        except subprocess.TimeoutExpired:
            return "no time left"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--minutes", type=float, default=9.5, help="after which the rest is left undone")
    deadline = time.monotonic() + 60 * parser.parse_args().minutes
    has_gpu = torch.cuda.is_available()
    outcomes = {command: run(command, deadline) for command in [TESTS, *(BENCHMARKS if has_gpu else [])]}
    console.say()
    if has_gpu:
        console.table(["python -m", "outcome"], list(outcomes.items()))
    else:
        console.say("There is no GPU here: the GPU tests were skipped, and no benchmark was run.")
    sys.exit(set(outcomes.values()) != {"done"})


if __name__ == "__main__":
    main()
