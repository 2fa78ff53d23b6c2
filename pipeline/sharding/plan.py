"""From a source's records to batches that are ready to decode.

Each step of sharding is a round of tasks that spill what they make, and only counts come back.
"""

import math
from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import NamedTuple

from infra.cluster.spill import Spill, Spilled, Workspace, gather, rows_in
from pipeline.formats.attributes import prompt_names
from pipeline.formats.names import name_key, readable_name, tidy_name
from pipeline.formats.record import Contents
from pipeline.formats.stream import RecordStream
from pipeline.formats.tables import whole_number
from pipeline.sharding.screen import Entry, InputCounts, Rejections, Screen, Screened, digest_of
from pipeline.sharding.settings import Settings
from pipeline.sharding.splits import Draw
from pipeline.sharding.stored import Stored

SHARDS_WANTED = 32  # so that a small data set still keeps many workers busy
SHARD_SIZES = (100, 1000)


class RecordsToDecode(NamedTuple):
    """Records that follow each other in the source, and that one task decodes."""

    name: str
    size: int
    spilled: Spilled

    def entries(self) -> list[Entry]:
        return list(map(Entry.unpack, self.spilled.load()))


@dataclass
class ShardingPlan:
    """What is known before any picture is opened.

    Attributes:
        rejections: The records that are already rejected.
        earlier_rejections: Those of the data set that is appended to, as far as they still stand.
        classes: The names in prompts, by class id. Those of the data set that is appended to come first.
        respelled: The data set's spelling of each class id that some record spells otherwise.
        own_splits: The splits that the source has, or that an earlier input had.
        input: What the manifest records of the input, to tell later whether it has changed.
        missing: In an update, the ids of the stored samples that the source no longer has.
    """

    batches: list[RecordsToDecode]
    counts: InputCounts
    rejections: Rejections
    earlier_rejections: Rejections
    classes: dict[str, list[str]]
    respelled: dict[str, str]
    own_splits: set[str]
    input: dict
    missing: list[str]

    def draw(self, settings: Settings, stored: Stored) -> Draw:
        """The draw of the splits that the source lacks."""
        amounts = {split: getattr(settings, split) for split in ("val", "test") if split not in self.own_splits}
        return Draw(amounts, stored.samples, stratify=settings.stratify and not stored.manifest)

    def rarity(self) -> dict[str, int]:
        """Each class's place among them, from the one with the fewest records."""
        sizes: Counter[str] = Counter()
        for name, count in self.counts.classes.items():
            sizes[self.respelled.get(name, name)] += count
        return {name: place for place, name in enumerate(sorted(sizes, key=lambda name: (sizes[name], name)))}


def make_plan(
    contents: Contents,
    settings: Settings,
    excluded: Container[int] = (),
    workspace: Workspace | None = None,
    stored: Stored | None = None,
    updates: bool = False,
) -> ShardingPlan:
    """Screen the records, and cut the usable ones into batches. `excluded` are the keys of groups to leave out."""
    workspace, stored = workspace or Workspace(), stored or Stored()
    counts, screened = _screen(contents, settings, excluded, workspace, stored, updates)
    size = min(shard_size(settings, counts.splits.total()), SHARD_SIZES[1])
    stretches = [plan for plan in enumerate(gather(each.entries for each in screened)) if plan[1]]
    batches = chain.from_iterable(workspace.map(partial(_cut, workspace.spill, size), stretches))
    met = sorted(counts.first_met, key=counts.first_met.__getitem__)
    classes, respelled = _classes(stored.classes, contents.classes, met, counts.uncertain)
    if contents.attributes:
        classes = prompt_names(classes) | stored.classes
    return ShardingPlan(
        list(batches),
        counts,
        Rejections(gather(each.rejections for each in screened)),
        Rejections(gather(each.earlier for each in screened)),
        classes,
        respelled,
        set(counts.splits) | stored.own_splits(),
        _describe(contents, counts),
        sorted(chain.from_iterable(each.missing for each in screened)),
    )


def describe_input(contents: Contents, settings: Settings, excluded: Container[int], workspace: Workspace) -> dict:
    """The `input` that a plan of these contents would have."""
    return _describe(contents, _screen(contents, settings, excluded, workspace, Stored(), False)[0])


def shard_size(settings: Settings, samples: int) -> int:
    least, most = SHARD_SIZES
    return settings.shard_size or min(max(math.ceil(samples / SHARDS_WANTED), least), most)


def _screen(
    contents: Contents,
    settings: Settings,
    excluded: Container[int],
    workspace: Workspace,
    stored: Stored,
    updates: bool,
) -> tuple[InputCounts, list[Screened]]:
    stream = RecordStream.of(contents.records, workspace)
    screen = Screen(workspace.spill, settings, excluded, workspace.rows_a_task(stream.count), updates)
    counts, screened = InputCounts(), []
    for own, result in stream.map(screen, *stored.by_id(workspace, len(stream.buckets))):
        counts.add(own)
        screened.append(result)
    return counts, screened


def _cut(spill: Spill, size: int, plan: tuple[int, list[Spilled]]) -> list[RecordsToDecode]:
    """Put one stretch of the source back in order, and cut it into batches."""
    entries = [packed for _, packed in sorted(rows_in(plan[1]))]
    batches = dict(enumerate(entries[start : start + size] for start in range(0, len(entries), size)))
    parts = spill.scatter(batches)
    return [
        RecordsToDecode(f"batch-{plan[0]}-{number}", len(batch), parts[number]) for number, batch in batches.items()
    ]


def _describe(contents: Contents, counts: InputCounts) -> dict:
    queries = [(query.class_id, query.text, query.image and query.image.name) for query in contents.queries]
    # Stored digests have this in place of a missing name.
    classes = {name: names or [name.replace("_", " ")] for name, names in contents.classes.items()}
    digest = digest_of((counts.digest, classes, queries))
    return {"samples": counts.read, "digest": f"{digest:016x}"}


def _classes(
    stored: Mapping[str, list[str]], named: Mapping[str, list[str]], met: Sequence[str], uncertain: Iterable[str]
) -> tuple[dict[str, list[str]], dict[str, str]]:
    """The data set's classes, and its spelling of each id that it spells otherwise: the first one met, tidied."""
    spellings = {name_key(name): name for name in stored}
    for name in stored:
        spellings.setdefault(name_key(whole_number(name)), name)
    for name in (*named, *met):
        spellings.setdefault(name_key(name), tidy_name(name) or name)
    classes = dict(stored)
    for name in (*named, *sorted(spellings.values())):
        own = spellings[name_key(name)]
        classes.setdefault(own, named.get(name) or [readable_name(own)])
    others = (name for name in (*met, *uncertain) if name not in stored)
    return classes, {name: own for name in others if (own := spellings.get(name_key(name), name)) != name}
