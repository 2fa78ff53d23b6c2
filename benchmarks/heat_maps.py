"""Heat maps on 2×2 mosaics of four classes: how often the hottest quarter is the named one, beside other methods.

    python -m benchmarks.heat_maps CIFAR10 WORK --split val
    python -m benchmarks.heat_maps CIFAR10 WORK --split test --mosaics 50 --methods windows Grad-CAM

CIFAR10 is any data set with one class a picture. WORK keeps the models: the `align` recipe's linear heads on a frozen
ResNet-18 and DINOv2-small, trained on single pictures. In an even mosaic the quarters meet at the centre. That favours
windows that happen to be quarters, so in an uneven one they meet anywhere from 30% to 70% of each side.
"""

import argparse
import io
import random
import time
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from itertools import product
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from infra import console
from pipeline import DataSet, make_dataset
from trainer import load_model
from trainer.config import flags
from trainer.launch.driver import run_job
from trainer.launch.job import Job
from trainer.losses import normalize
from trainer.model.dual_encoder import DualEncoder
from trainer.model.heat_maps import Regions, window_grid
from trainer.model.preprocess import Box, stack

SIZE = 112
# Each with the last layer that has a grid, which Grad-CAM must be told, and the training pictures of a class. The
# ResNet is four times as quick, and gets four times as many.
TOWERS = {"resnet18": ("encoder.layer4", 200), "facebook/dinov2-small": ("encoder.layernorm", 50)}


def grad_cam(model: DualEncoder, picture: Image.Image, queries: Tensor, layer: str) -> Tensor:
    """Selvaraju et al. 2017, without the final ReLU, which would only leave ties."""
    kept: list[Tensor] = []

    def keep(module: object, inputs: object, output: Tensor) -> Tensor:
        kept.append(output.detach().requires_grad_())
        return kept[0]

    with model.image.get_submodule(layer).register_forward_hook(keep):
        features = model.image_features(stack([model.architecture.preprocess.square(picture)]))
    cosines = queries @ normalize(model.image_head(features))[0]
    gradients = torch.cat([torch.autograd.grad(cosine, kept[0], retain_graph=True)[0] for cosine in cosines])
    states = kept[0].detach()
    if states.ndim == 3:  # tokens, the class token first
        side = round((states.shape[1] - 1) ** 0.5)
        states, gradients = (each[:, 1:].mT.unflatten(2, (side, side)) for each in (states, gradients))
    maps = (gradients.mean((2, 3), keepdim=True) * states).sum(1, keepdim=True)
    return F.interpolate(maps, picture.size[::-1], mode="bilinear")[:, 0]


def occlusion(model: DualEncoder, picture: Image.Image, queries: Tensor) -> Tensor:
    """Zeiler and Fergus 2014: how far the cosine falls when a window is greyed out."""
    rows, columns = window_grid(picture.size)
    covered = []
    for (top, bottom), (left, right) in product(rows, columns):
        covered.append(picture.copy())
        covered[-1].paste("grey", (left, top, right, bottom))
    falls = -(queries @ model.embed_images(covered).T).unflatten(1, (len(rows), len(columns)))
    return torch.stack(list(map(Regions(falls, rows, columns, picture.size).heat_map, range(len(queries)))))


def windows(model: DualEncoder, picture: Image.Image, queries: Tensor) -> Tensor:
    return torch.stack(list(map(model.score_regions(picture, queries).heat_map, range(len(queries)))))


def by_class(dataset: DataSet, split: str) -> dict[str, list[bytes]]:
    pictures = defaultdict(list)
    for sample in map(dataset.read, dataset.rows(split)):
        pictures[dataset.classes[sample.classes[0]][0]].append(sample.images[0])
    return pictures


def trained(dataset: DataSet, tower: str, count: int, work: Path) -> DualEncoder:
    raw, subset, out = work / f"pictures-{count}", work / f"subset-{count}", work / tower.rpartition("/")[2]
    for name, pictures in by_class(dataset, "train").items():
        (raw / name).mkdir(parents=True, exist_ok=True)
        for number, jpeg in enumerate(pictures[:count]):
            (raw / name / f"{number}.jpg").write_bytes(jpeg)
    make_dataset("folder", raw, subset, local=True, val=0, test=0, quiet=True)
    keys = {"data": [str(subset)], "model.image": tower, "model.head_init": "random", "batch_size": 100}
    keys |= {"inputs.image_size": SIZE, "epochs": 40, "local": True, "gpus_per_worker": 0, "out": str(out)}
    run_job(Job(flags.config_from("align", keys), keep_checkpoints=False), track=False)
    return load_model(out / "model")


def mosaics(pictures: dict[str, list[bytes]], count: int, even: bool) -> Iterator[tuple[Image.Image, dict[str, Box]]]:
    """Each with the box of each of its four classes."""
    rng = random.Random(even)
    for _ in range(count):
        x, y = (SIZE // 2 if even else round(SIZE * rng.uniform(0.3, 0.7)) for _ in "xy")
        quarters = [(0, 0, x, y), (x, 0, SIZE, y), (0, y, x, SIZE), (x, y, SIZE, SIZE)]
        mosaic, boxes = (
            Image.new("RGB", (SIZE, SIZE)),
            dict(zip(rng.sample(sorted(pictures), 4), quarters, strict=True)),
        )
        for name, (left, top, right, bottom) in boxes.items():
            tile = Image.open(io.BytesIO(rng.choice(pictures[name])))
            mosaic.paste(tile.resize((right - left, bottom - top)), (left, top))
        yield mosaic, boxes


def hits(maps: Tensor, boxes: dict[str, Box]) -> int:
    """For how many of the four maps the named quarter has the highest mean."""
    means = torch.stack([maps[:, top:bottom, left:right].mean((1, 2)) for left, top, right, bottom in boxes.values()])
    return int((means.argmax(0) == torch.arange(4)).sum())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset")
    parser.add_argument("work", type=Path)
    parser.add_argument("--split", default="val")
    parser.add_argument("--mosaics", type=int, default=15, help="of each kind; each is asked for its four classes")
    parser.add_argument("--towers", nargs="+", choices=TOWERS, default=list(TOWERS))
    parser.add_argument("--methods", nargs="+", default=["windows", "Grad-CAM", "occlusion"])
    args = parser.parse_args()

    dataset, rows = DataSet(args.dataset), []
    pictures = by_class(dataset, args.split)
    for tower in args.towers:
        layer, count = TOWERS[tower]
        model = trained(dataset, tower, count, args.work.absolute())
        queries = dict(zip(pictures, model.embed_texts([f"a photo of a {name}." for name in pictures]), strict=True))
        methods = {"windows": windows, "Grad-CAM": partial(grad_cam, layer=layer), "occlusion": occlusion}
        for name in args.methods:
            began, shares = time.process_time(), []
            for even in (True, False):
                right = sum(
                    hits(methods[name](model, mosaic, torch.stack([queries[each] for each in boxes])), boxes)
                    for mosaic, boxes in mosaics(pictures, args.mosaics, even)
                )
                shares.append(100 * right / (4 * args.mosaics))
            rows.append((f"{tower}, {name}", *shares, round(500 * (time.process_time() - began) / args.mosaics)))
    console.table([f"Right of {4 * args.mosaics}, %", "even", "uneven", "CPU ms a mosaic"], rows)


if __name__ == "__main__":
    main()
