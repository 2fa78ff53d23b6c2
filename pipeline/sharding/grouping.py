"""The second step of planning: the split of each group, and so of each sample."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from infra.cluster.spill import Scattered, Spill, Spilled, Workspace, gather, rows_in
from pipeline.dataset.manifest import SPLITS
from pipeline.formats.record import Rejection
from pipeline.formats.tables import whole_number
from pipeline.sharding import splits
from pipeline.sharding.screen import Screened, group_bucket, scatter_rejections

TRAIN = SPLITS.index("train")
LEFT_OUT = -1

Pack = tuple[int, str | None]  # a split's place in SPLITS, and a pack


class Assigned(NamedTuple):
    """One bucket's entries, each with its split.

    Attributes:
        entries: As they were screened.
        verdicts: Each entry's split or LEFT_OUT, and the data set's spelling of groups that it spells otherwise.
        packs: The number of entries of each pack in each split, and their least key.
        rejections: Of the entries whose group is in another split, by position.
    """

    entries: Spilled
    verdicts: Spilled
    packs: dict[Pack, tuple[int, str]]
    rejections: Scattered


@dataclass(frozen=True)
class Grouping:
    """Puts screened entries in splits, so that no group is in two.

    Attributes:
        amounts: How much to draw for each split that the source lacks.
        own_splits: Those that it has.
        held: The number of samples that the data set already has in each split.
    """

    spill: Spill
    buckets: int
    rows_a_task: int
    amounts: Mapping[str, float | None]
    own_splits: Collection[str]
    held: Mapping[str, int]

    def assign(
        self,
        workspace: Workspace,
        screened: Sequence[Screened],
        written: Sequence[Spilled],
        stored: list[list[Spilled]],
    ) -> Iterator[Assigned]:
        """Yield each bucket's result. `written` is `Contents.written_groups`, and `stored` the data set's groups."""
        groups = gather((each.groups for each in screened), self.buckets)
        spellings = gather(workspace.map(self._scatter_spellings, written), self.buckets)
        homes, stretches = zip(
            *workspace.map(self._find_homes, list(zip(groups, spellings, stored, strict=True))), strict=True
        )
        draw = splits.draw(partial(_along, gather(stretches)), self.amounts, self.held)
        plans = zip((each.entries for each in screened), gather(homes, self.buckets), strict=True)
        return workspace.map(partial(self._assign, draw), list(plans))

    def _scatter_spellings(self, written: Spilled) -> Scattered:
        return self.spill.scatter_rows((group_bucket(pair[0], self.buckets), pair) for pair in written.load().items())

    def _find_homes(self, plan: tuple[list[Spilled], list[Spilled], list[Spilled]]) -> tuple[Scattered, Scattered]:
        """For one bucket of groups: each one's home, for the buckets that asked, and the free ones by their place."""
        asked, written = list(rows_in(plan[0])), dict(rows_in(plan[1]))
        stored: dict[str, tuple[int, str]] = {}
        for group, split in rows_in(plan[2]):
            stored[whole_number(group)] = max((split, group), stored.get(whole_number(group), (split, group)))

        homes: dict[str, int] = {}
        sizes: Counter[str] = Counter()
        for group, split, count, _ in asked:
            homes[group] = max(split, homes.get(group, TRAIN))
            sizes[group] += count

        answers: dict[str, tuple[str, int, str | None, splits.Spot | None]] = {}
        line = []
        for group, home in homes.items():
            spelling, spot = None, None
            if stored and whole_number(group) in stored:
                home, spelling = stored[whole_number(group)]
            elif home == TRAIN:
                spot = splits.spot_of(written.get(group, group))
                line.append((int(spot[0] * self.buckets), (spot, sizes[group])))
            answers[group] = group, home, spelling, spot
        return (
            self.spill.scatter_rows((bucket, answers[group]) for group, _, _, bucket in asked),
            self.spill.scatter_rows(line),
        )

    def _assign(self, draw: splits.Draw, plan: tuple[Spilled, list[Spilled]]) -> Assigned:
        entries, answers = plan[0].load(), {answer[0]: answer for answer in rows_in(plan[1])}
        verdicts, renamed, rejections = [], {}, []
        packs: dict[Pack, tuple[int, str]] = {}
        columns = (entries[name].to_pylist() for name in ("group", "split", "pack", "key"))
        for row, (group, own, pack, key) in enumerate(zip(*columns, strict=True)):
            _, split, spelling, spot = answers[group]
            if spot:
                split = SPLITS.index(draw.split_at(spot))
            # A stored group that was drawn takes its new samples along, which the source still has in train.
            elif own != split and not (spelling and own == TRAIN and SPLITS[split] not in self.own_splits):
                detail = f"it is in {SPLITS[own]}, and its group {group} is also in {SPLITS[split]}"
                rejection = Rejection(entries["id"][row].as_py(), "group in two splits", detail)
                rejections.append((entries["position"][row].as_py(), rejection))
                verdicts.append(LEFT_OUT)
                continue
            if spelling and spelling != group:
                renamed[group] = spelling
            verdicts.append(split)
            count, least = packs.get((split, pack), (0, key))
            packs[split, pack] = count + 1, min(least, key)
        return Assigned(
            plan[0],
            self.spill.put((np.array(verdicts, np.int8), renamed)),
            packs,
            scatter_rejections(self.spill, rejections, self.rows_a_task),
        )


def _along(stretches: list[list[Spilled]], backwards: bool) -> Iterator[tuple[splits.Spot, int]]:
    """The free groups with their sizes, from one end of the line. Only the stretches that are reached are read."""
    for parts in reversed(stretches) if backwards else stretches:
        yield from splits.from_end(rows_in(parts), backwards)
