"""Whether a worker's memory grows as it trains and saves. Linux only.

    python -m benchmarks.scale

The encoders are tiny, and the data set is that of `benchmarks.large_index`, with a million samples.
"""

import argparse
import os
import tempfile
from pathlib import Path

import psutil

from benchmarks.large_index import drive, private_megabytes, tiny, work, write_dataset
from infra import console
from trainer.runs.log import Line


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--samples", type=int, default=1_000_000)
    parser.add_argument("--steps", type=int, default=2000)
    args = parser.parse_args()
    every, rows = args.steps // 10, []

    def measure(line: Line) -> None:
        if line["step"] % every == 0:
            rows.append([f"{line['step']:,}", private_megabytes(psutil.Process())])

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        os.environ["UNIRECO_CACHE"] = str(folder / "cache")
        config = tiny.config(tiny.write_text_encoder(folder / "text"), write_dataset(folder / "set", args.samples))
        changes = {"steps": 2 * args.steps, "batch_size": 16, "cpus_per_worker": 1, "checkpoint_every": every // 2}
        work(drive(config.changed(changes | {"out": folder / "run"})), args.steps, measure)
    console.table(["step", "private MB"], rows)


if __name__ == "__main__":
    main()
