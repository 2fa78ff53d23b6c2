"""The pointing game (Zhang et al. 2016): whether a heat map's hottest point lies in a box of its class."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from itertools import groupby
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np

from infra import console
from infra.errors import UserError
from infra.storage import Location
from pipeline.formats.images import load_image
from trainer.data.prompts import prompts_for
from trainer.evaluation import intervals
from trainer.evaluation.boxes import CURE, Target, read_targets
from trainer.evaluation.labels import find_classes, has_class
from trainer.evaluation.reports.predictions import MISTAKES_SHOWN, Mistake, Predictions, Worst
from trainer.evaluation.reports.verdict import by_sign, in_points
from trainer.evaluation.scores import Measure, Scores, percent
from trainer.evaluation.task import Task
from trainer.evaluation.tasks.zero_shot import zero_shot_classifier

if TYPE_CHECKING:
    from torch import Tensor

    from trainer.encoding.features import FeatureCache
    from trainer.evaluation.saved_work import SavedWork

POINTING, FIXED = "pointing", "fixed_map"
SIDE = 128  # of the grid on which areas and fixed maps are worked out
Y, X = (np.indices((SIDE, SIDE)).reshape(2, -1) + 0.5) / SIDE
THUMBNAIL = 256

Point = tuple[float, float]  # x and y, as shares of the picture's sides
NOWHERE = (np.nan, np.nan)  # where a flat map points


@dataclass
class Grounding(Task):
    """The share of heat maps whose hottest point lies in a box of their class.

    Args:
        boxes: A table with the columns id, class, x, y, w and h. It is required.
        prompts: As for zero-shot.
    """

    NAME = "grounding"

    boxes: Annotated[str | None, "FILE.csv"] = None
    prompts: str | None = None

    def __post_init__(self) -> None:
        if not self.boxes:
            raise UserError(f"Give --boxes FILE.csv. {CURE}")
        self.targets = read_targets(Location(self.boxes), self.split)
        self.owners = np.array([target.place for target in self.targets])
        self.places = np.unique(self.owners)
        self.classes = sorted({target.name for target in self.targets})
        names = np.array([target.name for target in self.targets])
        # Which of the targets count in each metric, by what follows its first word.
        self.members = {"": np.ones(len(names), bool)} | {f"/{name}": names == name for name in self.classes}
        self.use_prompts(None)

    def use_prompts(self, own: list[str] | None) -> None:
        self.templates = prompts_for(self.split.dataset, self.prompts, own)

    def main_metrics(self) -> list[str]:
        return [POINTING]

    def file_contents(self) -> dict[str, Any]:
        from trainer.evaluation.identity import digest

        return {"boxes": digest(list(map(astuple, self.targets))), "prompts": sorted(self.templates.lines)}

    def describe(self) -> dict[str, Any]:
        return {
            "hit": "the hottest point of a class's heat map lies in one of its boxes; a flat map misses",
            "maps": len(self.targets),
            FIXED: "for each class, the point that most of the other groups' boxes cover",
            "prompts": sorted(self.templates.lines),
        }

    def run(self, cache: FeatureCache, saved: SavedWork) -> Scores:
        points: list[Point] = []
        with console.progress("Drawing heat maps", len(self.targets)) as report:
            for _, own in groupby(self.targets, lambda target: target.place):
                points += map(hottest_point, self._heat_maps(cache, list(own)))
                report(len(points))
        groups = self.split.groups(self.owners)
        hits, fixed = (self._hits(each) for each in (points, fixed_points(self.targets, groups)))
        lead = Scores(groups, self._shares({POINTING: hits})).gaps(self._shares({POINTING: fixed}), {})[POINTING]
        measure = self._shares({POINTING: hits, FIXED: fixed})
        return Scores(groups, measure, {"lead_over_fixed_map": lead._asdict()}, (points, hits, fixed))

    def predictions(self, cache: FeatureCache, scores: Scores) -> Predictions:
        from trainer.model.overlays import overlay, scale_for_page

        points, hits, fixed = scores.items
        ids = self.split.part(self.owners).column("id")
        rows = [[ids[at], each.name, *points[at], hits[at], fixed[at]] for at, each in enumerate(self.targets)]

        def shown(chosen: np.ndarray, what: str) -> Worst:
            found, cards = np.flatnonzero(chosen), []
            for at in found[:MISTAKES_SHOWN]:
                target = self.targets[at]
                picture = load_image(self.split.dataset.read(self.split.rows[target.place]).images[0])
                drawn = overlay(picture, self._heat_maps(cache, [target])[0], THUMBNAIL, boxes=target.boxes)
                cards.append(Mistake(drawn, [target.name, ids[at]]))
            return Worst(cards, len(found), what)

        maps = {"Maps that hit their box": shown(hits, "hits"), "Maps that miss": shown(~hits, "misses")}
        return Predictions(["id", "class", "x", "y", "hit", "fixed_map_hit"], rows, maps, [scale_for_page()])

    def chance(self) -> dict[str, float]:
        areas = np.array([target.covers(X, Y).mean() for target in self.targets])
        return self._shares({POINTING: areas, FIXED: areas})(np.ones(len(areas)))

    def positives(self) -> dict[str, float | list[int]]:
        return {kind + part: int(own.sum()) for part, own in self.members.items() for kind in (POINTING, FIXED)}

    def sample_sizes(self) -> dict[str, list[float]]:
        groups = np.array(self.split.groups(self.owners), dtype=object)
        sizes = {part: intervals.effective_groups(groups[own]) for part, own in self.members.items()}
        return {kind + part: [size] for part, size in sizes.items() for kind in (POINTING, FIXED)}

    def notes(self, results: dict[str, Any]) -> list[str]:
        lead = results["lead_over_fixed_map"]
        standing = by_sign(lead, "beat", "do not measurably beat", "are worse than")
        return [
            "The fixed map ignores the picture: it points where most of the other groups' boxes of the class are.",
            f"The heat maps {standing} it: {in_points(lead)}.",
        ]

    def _heat_maps(self, cache: FeatureCache, targets: Sequence[Target]) -> list[Tensor]:
        """For targets of one sample. A class of the data set is prompted by its first name, as in zero-shot."""
        dataset, ids = self.split.dataset, [target.name for target in targets]
        names = [dataset.classes[find_classes(dataset, [i])[0]][0] if has_class(dataset, i) else i for i in ids]
        weights = zero_shot_classifier(cache, ids, names, self.templates).weight
        picture = load_image(dataset.read(self.split.rows[targets[0].place]).images[0])
        regions = cache.model.score_regions(picture, weights, encoder=cache.encoder)
        return list(map(regions.heat_map, range(len(targets))))

    def _hits(self, points: Sequence[Point]) -> np.ndarray:
        return np.array([target.covers(*point) for target, point in zip(self.targets, points, strict=True)])

    def _shares(self, hits: dict[str, np.ndarray]) -> Measure:
        return lambda weights: {
            kind + part: percent(weights[own] @ each[own], weights[own].sum())
            for part, own in self.members.items()
            for kind, each in hits.items()
        }


def hottest_point(heat: Tensor) -> Point:
    height, width = heat.shape
    row, column = divmod(int(heat.argmax()), width)
    return ((column + 0.5) / width, (row + 0.5) / height) if heat.any() else NOWHERE


def fixed_points(targets: Sequence[Target], groups: Sequence[str]) -> list[Point]:
    """For each target, the point that most boxes of its class cover in the other groups. Of equals, the middle one."""
    counts: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(len(X), int))
    of_group = defaultdict(list)
    for target, group in zip(targets, groups, strict=True):
        counts[target.name] += target.covers(X, Y)
        of_group[target.name, group].append(target)

    def point(target: Target, group: str) -> Point:
        others = counts[target.name] - sum(each.covers(X, Y) for each in of_group[target.name, group])
        x, y = X[others == others.max()], Y[others == others.max()]
        middle = np.hypot(x - x.mean(), y - y.mean()).argmin()
        return float(x[middle]), float(y[middle])

    return list(map(point, targets, groups))
