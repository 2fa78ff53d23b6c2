"""Why `unireco` loses recall when captions are mixed with labels: one change at a time, on frozen features.

python -m benchmarks.unireco_cause sets/flickr8k sets/cifar10
"""

import argparse
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from infra import console
from pipeline import DataSet
from trainer.config.flags import config_from
from trainer.data.features import FeatureCache
from trainer.losses import Loss, UniReCo, make_loss, normalize
from trainer.model.build import build_model
from trainer.model.prompts import TEMPLATES, prompt

STEPS, HALF, SEEDS, LAM, CAPTIONS, LABELLED = 600, 32, 3, 0.6, 2, 2000


class Pairs(NamedTuple):
    images: Tensor  # [n, width]
    texts: Tensor  # [n, choices, width]
    labels: Tensor  # [n]

    def draw(self) -> tuple[Tensor, Tensor, Tensor]:
        rows = torch.randperm(len(self.images))[:HALF]
        return self.images[rows], self.texts[rows, torch.randint(self.texts.shape[1], (HALF,))], self.labels[rows]


class HalfPull(UniReCo):
    """Pulls the labelled half of a batch only as far as a cosine of 0.5."""

    def terms(self, image: Tensor, text: Tensor, rows: slice, positive: Tensor) -> dict[str, Tensor]:
        target = torch.tensor([1.0, 0.5]).repeat_interleave(HALF)[:, None]
        short = (target - image @ text.T).relu().where(positive, 0)
        return super().terms(image, text, rows, positive) | {
            "positive": (short.square().sum(1) / positive.sum(1)).sum()
        }


def captioned(cache: FeatureCache, dataset: DataSet, split: str) -> Pairs:
    rows = dataset.rows(split)
    texts = cache.texts([text for row in rows for text in dataset.read(row).texts[:CAPTIONS]])
    return Pairs(cache.images(dataset, rows), texts.unflatten(0, (len(rows), -1)), torch.full((len(rows),), -1))


def labelled(cache: FeatureCache, dataset: DataSet) -> Pairs:
    rows, classes = dataset.rows("train")[:LABELLED], list(dataset.classes)
    labels = torch.tensor([classes.index(own[0]) for own in dataset.take("classes", rows).to_pylist()])
    prompts = cache.texts([prompt(template, [name]) for name in classes for template in TEMPLATES["photo"]])
    return Pairs(cache.images(dataset, rows), prompts.unflatten(0, (len(classes), -1))[labels], labels)


def trial(loss: Loss, own_head: bool, photos: Pairs, classes: Pairs, val: Pairs) -> tuple[float, float]:
    """Text-to-image recall on `val` (the mean at 1, 5 and 10), and the mean cosine of a labelled image's prompts."""
    image, spare, text = (nn.Linear(own.shape[-1], 512) for own in (photos.images, photos.images, photos.texts))
    for_classes = spare if own_head else image
    weights = [weight for module in (image, spare, text, loss) for weight in module.parameters()]
    optimizer = torch.optim.AdamW(weights, 2e-3, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, STEPS, pct_start=0.05, cycle_momentum=False)
    for _ in range(STEPS):
        first, second = photos.draw(), classes.draw()
        images = torch.cat([image(first[0]), for_classes(second[0])])
        optimizer.zero_grad()
        loss(images, text(torch.cat([first[1], second[1]])), torch.cat([first[2], second[2]])).backward()
        nn.utils.clip_grad_norm_(weights, 1)
        optimizer.step()
        schedule.step()
    with torch.no_grad():
        cosines = normalize(text(val.texts)).transpose(0, 1) @ normalize(image(val.images)).T
        ranks = (cosines > cosines.diagonal(dim1=1, dim2=2)[..., None]).sum(2)
        pulled = (normalize(for_classes(classes.images))[:, None] * normalize(text(classes.texts))).sum(2).mean()
    return fmean(100 * float((ranks < depth).float().mean()) for depth in (1, 5, 10)), float(pulled)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs=2, type=DataSet, metavar="DATASET", help="with captions, and with classes")
    photos, classes = parser.parse_args().sets
    config = config_from("small", {})
    cache = FeatureCache(build_model(config.model, config.inputs), keep=True)
    data = captioned(cache, photos, "train"), labelled(cache, classes), captioned(cache, photos, "val")
    trials = {
        "unicl": (lambda: make_loss("unicl"), False),
        "reco": (lambda: make_loss("reco", lam=LAM), False),
        "unireco": (lambda: UniReCo(LAM), False),
        "unireco, labelled images pulled only to 0.5": (lambda: HalfPull(LAM), False),
        "unireco, labelled images with a head of their own": (lambda: UniReCo(LAM), True),
        "unicl, labelled images with a head of their own": (lambda: make_loss("unicl"), True),
    }
    rows = []
    for name, (loss, own_head) in trials.items():
        results = []
        for seed in range(SEEDS):
            torch.manual_seed(seed)
            results.append(trial(loss(), own_head, *data))
        recalls, cosines = np.array(results).T
        rows.append([name, f"{recalls.mean():.1f} ± {recalls.std(ddof=1) / SEEDS**0.5:.1f}", f"{cosines.mean():.2f}"])
    console.table(["Loss", "Recall on validation", "A labelled image's cosine with its prompts"], rows)


if __name__ == "__main__":
    main()
