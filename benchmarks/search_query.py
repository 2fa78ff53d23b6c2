"""One query of a `Searcher` over 100,000 samples, beside only embedding its text.

    python -m benchmarks.search_query [--samples N] [--dim D] [--keep FOLDER]

The text encoder is that of the recipe align. It is the quickest that we use, so the search's share is the largest. The
image tower is tiny and the pictures repeat, which changes nothing that is timed. The three take turns.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.large_index import write_dataset
from infra import console
from infra.storage import Location
from trainer import Searcher, load_model
from trainer.config import InputsConfig, ModelConfig
from trainer.model.build import build_model
from trainer.model.folder import save_model

TEXT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
QUERY = "blue jeans for women"


def milliseconds(call: Callable[[], object]) -> float:
    began = time.perf_counter()
    call()
    return 1000 * (time.perf_counter() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--samples", type=int, default=100_000)
    parser.add_argument("--dim", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--keep", help="a folder in which the data set stays for the next time")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        dataset = write_dataset(Path(args.keep or scratch, str(args.samples)), args.samples)
        config = ModelConfig(image="test_resnet", text=TEXT_ENCODER, pretrained=False, head="linear", dim=args.dim)
        save_model(build_model(config, InputsConfig(image_size=32)), Location(scratch) / "model")
        model = load_model(Path(scratch, "model"))
        searcher = Searcher(model, dataset)
        calls = {
            "embed_texts": lambda: model.embed_texts([QUERY]),
            "search": lambda: searcher.search(QUERY),
            "search, where a quarter pass": lambda: searcher.search(QUERY, where={"class": "blue"}),
        }
        rounds = [[milliseconds(call) for call in calls.values()] for _ in range(args.rounds)]
    medians = [statistics.median(times) for times in zip(*rounds, strict=True)]
    rows = [(name, own, f"{own / medians[0]:.2f}") for name, own in zip(calls, medians, strict=True)]
    console.table([f"{args.samples:,} samples of {args.dim} dimensions", "ms", "ratio"], rows)


if __name__ == "__main__":
    main()
