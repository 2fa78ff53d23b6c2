"""Why unireco loses recall when labelled images join captioned ones.

    python -m benchmarks.unireco_cause sets/flickr8k sets/cifar10

It trains the heads of small.yaml on frozen features, and changes one thing at a time: how close a class is pulled
to its prompts, and whether labelled images go through the head that the photos use. Only val splits are scored.
"""

import argparse
from copy import deepcopy
from statistics import fmean, stdev
from typing import NamedTuple

import torch
from torch import Tensor, nn

from benchmarks import SMALL
from infra import console
from trainer.config import Config, flags
from trainer.data.mix import Mix
from trainer.data.triplets import Triplets
from trainer.encoding.features import FeatureCache
from trainer.evaluation.validation import Validator
from trainer.losses import Loss, ReCo, UniCL, UniReCo, normalize
from trainer.model.build import build_model, seeded
from trainer.training import optimizer as optim
from trainer.training.cached import CachedBatches

LAM, TAU = 0.6, 0.02  # in the sweep of docs/results.md, unireco's best recall and unicl's winner
PHOTOS, LABELLED = 0, 1  # the places of the two data sets in the mix


class LooseClasses(UniReCo):
    """unireco in which a sample with several positives is pulled to them only as far as the cosine `target`."""

    def __init__(self, target: float) -> None:
        super().__init__(LAM)
        self.target = target

    def terms(self, image: Tensor, text: Tensor, rows: slice, positive: Tensor) -> dict[str, Tensor]:
        cosines, positives = image[rows] @ text.T, positive.sum(1)
        gaps = (torch.where(positives > 1, self.target, 1.0)[:, None] - cosines).relu()
        pull = (gaps.where(positive, 0).square().sum(1) / positives).sum()
        return super().terms(image, text, rows, positive) | {"positive": pull}


class Arm(NamedTuple):
    loss: Loss
    own_head: bool = False  # for the labelled images


ARMS = {
    "unicl": Arm(UniCL(TAU)),
    "reco": Arm(ReCo(LAM)),
    "unireco": Arm(UniReCo(LAM)),
    "unireco, classes pulled to 0.5": Arm(LooseClasses(0.5)),
    "unireco, classes pulled to 0.3": Arm(LooseClasses(0.3)),
    "unireco, a head for each set": Arm(UniReCo(LAM), own_head=True),
    "unicl, a head for each set": Arm(UniCL(TAU), own_head=True),
}


def train(arm: Arm, config: Config, features: FeatureCache, batches: CachedBatches) -> dict[str, float]:
    """Train new heads. Gives the photos' recall, the classes' accuracy, and the last batch's cosines."""
    model, mix, loss = features.model, batches.triplets.mix, deepcopy(arm.loss)
    with seeded(config.seed):
        model.image_head = nn.Linear(model.image_width, config.model.dim)
        model.text_head = nn.Linear(model.text_width, config.model.dim)
    heads = [model.image_head, deepcopy(model.image_head) if arm.own_head else model.image_head]
    parameters = list(nn.ModuleList([*heads, model.text_head, loss]).parameters())
    optimizer = optim.make_optimizer(config.optim, [], parameters)
    labelled = torch.from_numpy(mix.take(0)[:, 0] == LABELLED)
    for step in range(1, mix.steps + 1):
        batch = batches[step - 1]
        image = heads[LABELLED](batch.image).where(labelled[:, None], heads[PHOTOS](batch.image))
        text = model.text_head(batch.text)
        optimizer.zero_grad()
        loss(image, text, batch.labels).backward()
        nn.utils.clip_grad_norm_(parameters, config.optim.clip or torch.inf)
        optim.set_rate(optimizer, optim.schedule(config.optim, step, mix.steps))
        optimizer.step()

    cosines = (normalize(image) * normalize(text)).sum(1).detach()
    figures, validator = {}, Validator(config)
    for member, head, metric in zip(mix.members, heads, ("mean_recall", "zero_shot/accuracy"), strict=True):
        model.image_head = head
        figures[metric] = validator.score(features)[f"{member.name}/val/{metric}"]
    return figures | {"cosine with the prompt": float(cosines[labelled].mean())}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("captioned")
    parser.add_argument("labelled")
    parser.add_argument("--seeds", type=int, default=4)
    args = parser.parse_args()

    keys = {"data": [args.captioned, args.labelled], "model.freeze": "both"}
    configs = [flags.config_from(SMALL, keys | {"seed": seed}) for seed in range(1, args.seeds + 1)]
    features = FeatureCache(build_model(configs[0].model, configs[0].inputs), keep=True)
    seeds = [(config, CachedBatches(Triplets(Mix(config), slice(None)), features)) for config in configs]
    rows = []
    for name, arm in ARMS.items():
        runs = [train(arm, config, features, batches) for config, batches in seeds]
        columns = {column: [run[column] for run in runs] for column in runs[0]}
        rows.append([name, *(f"{fmean(own):.2f} ± {stdev(own) / len(own) ** 0.5:.2f}" for own in columns.values())])
    console.table(["", *columns], rows)


if __name__ == "__main__":
    main()
