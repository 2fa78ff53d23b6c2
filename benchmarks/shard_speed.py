"""Images a second of `pipeline.shard` on Ray, beside img2dataset on the same cores, start-up aside.

    python -m venv /tmp/img2dataset && /tmp/img2dataset/bin/pip install img2dataset
    python -m benchmarks.shard_speed --img2dataset /tmp/img2dataset/bin/img2dataset --film CHEST_FILM --photos FOLDER

Both read a table of local files and write captioned JPEGs of quality 95 and short side 256, one tar for each core. The
time of a job of a few images is taken off each. img2dataset gets its quickest settings: no hashes and no EXIF.
"""

import argparse
import itertools
import json
import os
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from infra import cluster, console
from pipeline import make_dataset
from pipeline.formats.images import load_image

CORES = len(os.sched_getaffinity(0))
# Width, height and least bytes. Decoding time follows the bytes, and an enlarged picture may be unusually smooth.
FILM = (2544, 3056, 1_500_000)
PHOTO = (640, 480, 160_000)


def enlarge(image: Image.Image, file: Path, width: int, height: int, least_bytes: int) -> Path:
    """Save an image at full size, with as much grain as makes the file as large as a real one."""
    pixels = np.asarray(image.resize((width, height)))
    grain = np.random.default_rng(0).standard_normal(pixels.shape, np.float32)
    for strength in itertools.count(0, 0.05):
        Image.fromarray((pixels + strength * grain).round().clip(0, 255).astype(np.uint8)).save(file, quality=95)
        if file.stat().st_size >= least_bytes:
            break
    return file


def write_table(originals: list[Path], count: int, folder: Path) -> Path:
    folder.mkdir()
    lines = ["image,url,caption"]
    for number, original in zip(range(count), itertools.cycle(originals)):
        link = folder / f"{number}.jpg"
        link.symlink_to(original.absolute())
        lines.append(f"{link},{link.as_uri()},picture {number}")
    (folder / "table.csv").write_text("\n".join(lines))
    return folder / "table.csv"


def unireco(table: Path, count: int, out: Path) -> None:
    assert len(make_dataset("table", table, out, shard_size=-(-count // CORES), val=0, test=0, quiet=True)) == count


def img2dataset(program: str, table: Path, count: int, out: Path) -> None:
    flags = {
        "url_list": table,
        "input_format": "csv",
        "caption_col": "caption",
        "output_format": "webdataset",
        "output_folder": out,
        "image_size": 256,
        "resize_mode": "keep_ratio",
        "resize_only_if_bigger": True,
        "processes_count": CORES,
        "thread_count": 2,
        "number_sample_per_shard": -(-count // CORES),
        "extract_exif": False,
        "compute_hash": None,
    }
    command = [program, *(f"--{name}={value}" for name, value in flags.items())]
    subprocess.run(command, check=True, capture_output=True, env=os.environ | {"NO_ALBUMENTATIONS_UPDATE": "1"})
    assert sum(json.loads(stats.read_text())["successes"] for stats in out.glob("*_stats.json")) == count


def seconds(tool: Callable, table: Path, count: int) -> float:
    out = table.parent / "out"
    start = time.perf_counter()
    tool(table, count, out)
    elapsed = time.perf_counter() - start
    shutil.rmtree(out)
    return elapsed


def rates(tool: Callable, jobs: dict[str, tuple[Path, int]], few: tuple[Path, int]) -> dict[str, float]:
    seconds(tool, *jobs["warm-up"])
    start_up = statistics.median(seconds(tool, *few) for _ in range(3))
    return {
        name: (job[1] - few[1]) / (seconds(tool, *job) - start_up) for name, job in jobs.items() if name != "warm-up"
    }


def decibels(file: Path) -> float:
    """The PSNR of the quick decoding, against decoding in full and shrinking with Lanczos."""
    quick = load_image(file, size=256)
    full = load_image(file).resize(quick.size, Image.Resampling.LANCZOS)
    return 10 * np.log10(255**2 / np.mean((np.asarray(quick, float) - np.asarray(full, float)) ** 2))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--img2dataset", required=True, help="the program, in an environment of its own")
    parser.add_argument("--film", required=True, type=Path, help="any chest film; it is enlarged to 2544×3056")
    parser.add_argument("--photos", required=True, type=Path, help="a folder of JPEG photos; they are made 640×480")
    parser.add_argument("--counts", type=int, nargs=2, default=(1200, 4000), metavar=("FILMS", "PHOTOS"))
    flags = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        film = ImageOps.equalize(load_image(flags.film).convert("L"))
        photos = [load_image(file) for file in sorted(flags.photos.rglob("*.jpg"))[:16]]
        originals = {
            "films": [enlarge(film, folder / "film.jpg", *FILM)],
            "smooth films": [enlarge(film.reduce(8), folder / "smooth.jpg", *FILM[:2], 0)],
            "photos": [enlarge(photo, folder / f"photo{n}.jpg", *PHOTO) for n, photo in enumerate(photos)],
        }
        film_count, photo_count = flags.counts
        counts = {"films": film_count, "smooth films": film_count, "photos": photo_count}
        jobs = {name: (write_table(originals[name], count, folder / name), count) for name, count in counts.items()}
        jobs["warm-up"] = write_table(originals["photos"], 200 * CORES, folder / "warm-up"), 200 * CORES
        few = write_table(originals["photos"], CORES, folder / "few"), CORES
        theirs = rates(partial(img2dataset, flags.img2dataset), jobs, few)
        with cluster.connect():
            ours = rates(unireco, jobs, few)
        sizes = {name: statistics.mean(file.stat().st_size for file in originals[name]) / 1e3 for name in counts}
        fidelity = decibels(originals["films"][0])

    header = ["input", "images", "kB each", "unireco, images/s", "img2dataset, images/s", "ratio"]
    console.table(header, [[n, counts[n], sizes[n], ours[n], theirs[n], f"{ours[n] / theirs[n]:.2f}"] for n in counts])
    console.say(f"The film is decoded to within {fidelity:.1f} dB PSNR of a full decoding.")


if __name__ == "__main__":
    main()
