"""Everything that a GPU should measure, the most important first.

    python -m benchmarks.gpu [PART ...] [--out FOLDER]

  headline  The paper's model beside a plain loop, and the minutes that the paper's 19.2 million samples take.
  encode    Encoding pictures and texts, beside transformers.
  tests     The tests marked gpu, and how many passed.
  profile   Where the time of a step goes.
  others    The model of small.yaml, augmentation, the loss's memory and the loaders.

Each part ends within ten minutes, and writes each line to FOLDER/PART.txt as it comes. None needs a network, weights or
data, or any package beyond those in tests/bare_box.py. Without a GPU, the parts are rehearsed with tiny models.
"""

import argparse
import os
import re
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).parents[1]
TEST_OUTCOME = re.compile(r"^tests/\S+::.* (PASSED|FAILED|ERROR|SKIPPED)\b|^(ERROR) tests/[^:\s]+( |$)", re.MULTILINE)
ON_GPU = {
    "headline": ["benchmarks.train paper"],
    "encode": ["benchmarks.encode --random_weights --device cuda"],
    "tests": [],  # see `commands`
    "profile": ["benchmarks.step_profile paper"],
    "others": ["benchmarks.augment", "benchmarks.loss_memory", "benchmarks.loader", "benchmarks.train small"],
}
REHEARSAL = {
    "headline": ["benchmarks.train paper --tiny"],
    "encode": ["benchmarks.encode --random_weights --device cpu --tiny"],
    "profile": ["benchmarks.step_profile paper --tiny"],
    "others": [],
}


def gpu_test_files() -> list[str]:
    """The files with a test that a real card can run. Others are not collected, as they may import Ray or MLflow."""
    takes_device = re.compile(r'def test_\w+\([^)]*\b(cuda|real_card)\b|usefixtures\("cuda"\)')
    files = sorted(ROOT.glob("tests/**/test_*.py"))
    return [str(file.relative_to(ROOT)) for file in files if takes_device.search(file.read_text("utf-8"))]


def commands(part: str, has_gpu: bool) -> list[str]:
    if part == "tests":
        return [f"pytest -v -m gpu --tb=short --continue-on-collection-errors {' '.join(gpu_test_files())}"]
    return ON_GPU[part] if has_gpu else REHEARSAL[part]


def run(command: str, deadline: float, write: Callable[[str], None]) -> str:
    """Run `python -m COMMAND`, and say how it ended. At the deadline it is killed, with its process group."""
    if time.monotonic() >= deadline:
        return "out of time"
    write(f"\n$ python -m {command}\n")
    process = subprocess.Popen(
        [sys.executable, "-u", "-m", *command.split()],
        cwd=ROOT,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        start_new_session=True,
    )

    def copy_output() -> None:
        for line in process.stdout:
            write(line)

    copying = threading.Thread(target=copy_output, daemon=True)
    copying.start()
    try:
        return "failed" if process.wait(deadline - time.monotonic()) else "done"
    except subprocess.TimeoutExpired:
        return "out of time"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        copying.join(10)  # a loader holds the pipe until it notices that its parent has gone


def run_part(part: str, has_gpu: bool, minutes: float, file: Path) -> tuple[str, str]:
    """How the part ended, and its result in a line if it has one."""
    deadline = time.monotonic() + 60 * minutes
    file.write_text("")

    def write(text: str) -> None:
        print(text, end="", flush=True)
        with file.open("a", encoding="utf-8") as log:
            log.write(text)

    outcomes = [run(command, deadline, write) for command in commands(part, has_gpu)]
    output = file.read_text("utf-8")
    result = "".join(re.findall(r"^Headline: (.*)", output, re.MULTILINE)[-1:])
    if part == "tests":
        counts = Counter((found[1] or found[2]).lower() for found in TEST_OUTCOME.finditer(output))
        result = f"{counts['passed']} passed, {counts['failed'] + counts['error']} failed, {counts['skipped']} skipped."
        write(f"Tests: {result}\n")
    return next((outcome for outcome in outcomes if outcome != "done"), "done" if outcomes else "skipped"), result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help="default: all")
    parser.add_argument("--out", type=Path, default=ROOT / "build" / "gpu", help="default: build/gpu")
    parser.add_argument("--minutes", type=float, default=9, help="after which a part is stopped; default: 9")
    flags = parser.parse_args()
    if not set(flags.parts) <= set(ON_GPU):
        parser.error(f"the parts are {', '.join(ON_GPU)}")

    import torch

    has_gpu = torch.cuda.is_available()
    flags.out.mkdir(parents=True, exist_ok=True)
    ended = {part: run_part(part, has_gpu, flags.minutes, flags.out / f"{part}.txt") for part in flags.parts or ON_GPU}
    print()
    for part, (outcome, result) in ended.items():
        print(f"{part}: {outcome}. {result}".rstrip())
    if not has_gpu:
        print("This machine has no GPU, so that was a rehearsal: tiny models on the CPU, and a simulated card.")
    print(f"The output is in {flags.out}.")
    sys.exit(any(outcome not in ("done", "skipped") for outcome, _ in ended.values()))


if __name__ == "__main__":
    main()
