"""Milliseconds a picture of the `convirt` augmentation, beside the same steps as a torchvision pipeline.

    python -m benchmarks.augment

Both go from decoded pictures to a batch of 224-pixel squares, with one CPU thread, as a loader process has. If there
is a GPU, unireco finishes the batch there, as it does in training.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from statistics import median

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms import InterpolationMode, v2

from benchmarks.workload import best_device, hardware, picture
from infra import console
from trainer.data.augment import AUGMENTATIONS, BLUR_RADIUS
from trainer.model.preprocess import Preprocess, stack

SIZE, BATCH_SIZE, ROUNDS = 224, 32, 5
CONVIRT = AUGMENTATIONS["convirt"]
Pipeline = Callable[[list[Image.Image]], Tensor]


def unireco(device: torch.device, pictures: list[Image.Image]) -> Tensor:
    preprocess = Preprocess(SIZE, "crop", [0.5], [0.5])
    draws = CONVIRT.draw(np.random.default_rng(0), len(pictures))
    pixels = stack(
        [preprocess.square(one, CONVIRT.box(own, one.size)) for one, own in zip(pictures, draws, strict=True)]
    )
    return CONVIRT.finish(pixels.to(device), torch.tensor(draws, device=device))


def torchvision(as_tensor: bool) -> Pipeline:
    ranges, shift = CONVIRT.ranges, CONVIRT.ranges["shift_x"][1]
    steps = [
        v2.RandomResizedCrop(SIZE, ranges["area"], interpolation=InterpolationMode.BICUBIC),
        v2.RandomHorizontalFlip(),
        v2.RandomAffine(ranges["degrees"], (shift, shift), ranges["scale"], interpolation=InterpolationMode.BILINEAR),
        v2.ColorJitter(ranges["brightness"], ranges["contrast"]),
        v2.GaussianBlur(2 * BLUR_RADIUS + 1, ranges["sigma"]),
    ]
    pipeline = v2.Compose([v2.PILToTensor(), *steps] if as_tensor else [*steps, v2.PILToTensor()])
    return lambda pictures: torch.stack([pipeline(one) for one in pictures])


def milliseconds(pipeline: Pipeline, pictures: list[Image.Image]) -> float:
    began = time.perf_counter()
    pipeline(pictures)[0, 0, 0, 0].item()  # waits for the device
    return 1e3 * (time.perf_counter() - began) / len(pictures)


def main() -> None:
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter).parse_args()
    torch.set_num_threads(1)
    device, rows = best_device(), []
    pipelines = [partial(unireco, device), torchvision(as_tensor=False), torchvision(as_tensor=True)]
    for kind, mode in (("colour", "RGB"), ("grey", "L")):
        pictures = [picture(seed, mode) for seed in range(BATCH_SIZE)]
        rounds = [[milliseconds(pipeline, pictures) for pipeline in pipelines] for _ in range(ROUNDS)]
        ours, *theirs = map(median, zip(*rounds, strict=True))
        rows.append([kind, *(f"{time:.2f}" for time in (ours, *theirs)), min(theirs) / ours])
    console.say(f"Milliseconds a picture: {hardware(device)}")
    console.table(["pictures", "unireco", "torchvision on Pillow", "on tensors", "its faster over ours"], rows)


if __name__ == "__main__":
    main()
