"""All GPU tests and benchmarks, in at most ten minutes.

    python -m benchmarks.gpu

It needs pytest, hypothesis and what the training loop imports, but no network, Ray or MLflow.
"""

import argparse
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch

from infra import console

ROOT = Path(__file__).parents[1]
BENCHMARKS = [
    "benchmarks.augment",
    "benchmarks.loss_memory",
    "benchmarks.train paper",
    "benchmarks.train small",
    "benchmarks.loader",
]


def tests() -> str:
    """The tests marked `gpu`. Only the files that can hold one are named, since others import Ray or MLflow."""
    files = sorted(ROOT.glob("tests/**/test_*.py"))
    named = (file.relative_to(ROOT) for file in files if re.search("cuda|simulated|real_card", file.read_text()))
    return f"pytest -q -m gpu {' '.join(map(str, named))}"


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
    outcomes = {"pytest -m gpu": run(tests(), deadline)}
    outcomes |= {command: run(command, deadline) for command in (BENCHMARKS if has_gpu else [])}
    console.say()
    if has_gpu:
        console.table(["python -m", "outcome"], list(outcomes.items()))
    else:
        console.say("There is no GPU here: the tests ran on a simulated one, and no benchmark was run.")
    sys.exit(set(outcomes.values()) != {"done"})


if __name__ == "__main__":
    main()
