"""From a source's records to planned shards: screened, split and shuffled, before any image is opened.

Each step is a round of tasks that spill what they make, and only counts come back.
"""

import math
from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass

from infra.cluster.spill import Workspace, gather
from pipeline.formats.record import Contents
from pipeline.formats.stream import RecordStream
from pipeline.formats.tables import whole_number
from pipeline.sharding.grouping import Grouping
from pipeline.sharding.screen import Census, Rejections, Screen, digest_of
from pipeline.sharding.settings import Settings
from pipeline.sharding.shuffle import ShardPlan, cut_shards
from pipeline.sharding.stored import Stored

SHARDS_WANTED = 32  # so that a small data set still keeps many workers busy
SHARD_SIZES = (100, 1000)


@dataclass
class ShardingPlan:
    """What is to be written.

    Attributes:
        shards: Every new shard.
        rejections: The records that are already rejected.
        earlier_rejections: Those of the data set that is appended to, as far as they still stand.
        classes: The names in prompts, by class id. Those of the data set that is appended to come first.
        own_splits: The splits that the source has, or that an earlier input had.
        known, unseen, has_groups: As in `Census`.
        input: What the manifest records of the input, to tell later whether it has changed.
    """

    shards: list[ShardPlan]
    rejections: Rejections
    earlier_rejections: Rejections
    classes: dict[str, list[str]]
    own_splits: set[str]
    known: int
    unseen: int
    has_groups: bool
    input: dict


def make_plan(
    contents: Contents,
    settings: Settings,
    excluded: Container[str] = (),
    workspace: Workspace | None = None,
    stored: Stored | None = None,
) -> ShardingPlan:
    """Put each usable record that is not `stored` in a split and a shard. The `excluded` groups are rejected."""
    workspace, stored = workspace or Workspace(), stored or Stored()
    stream = RecordStream.of(contents.records, workspace)
    screen = _screen_of(stream, settings, excluded)
    stored_ids, stored_groups, stored_rejections = stored.scatter(workspace, screen.buckets)
    census, screened = Census(), []
    for own, result in stream.map(screen, range(screen.buckets), stored_ids, stored_rejections):
        census.add(own)
        screened.append(result)

    own_splits = census.own_splits | stored.own_splits()
    amounts = {split: getattr(settings, split) for split in ("val", "test") if split not in own_splits}
    grouping = Grouping(workspace.spill, screen.buckets, screen.rows_a_task, amounts, own_splits, stored.samples)
    assigned = list(grouping.assign(workspace, screened, contents.written_groups, stored_groups))

    met = sorted(census.classes, key=census.classes.__getitem__)
    classes, respelled = _classes(stored.classes, contents.classes, met, census.uncertain)
    least, most = SHARD_SIZES
    shard_size = settings.shard_size or min(max(math.ceil((census.new + len(stored)) / SHARDS_WANTED), least), most)
    existing = Counter(shard["split"] for shard in stored.shards)
    return ShardingPlan(
        cut_shards(workspace, assigned, respelled, shard_size, existing),
        Rejections(gather(each.rejections for each in screened) + gather(each.rejections for each in assigned)),
        Rejections(gather(each.earlier for each in screened)),
        classes,
        own_splits,
        census.known,
        census.unseen,
        census.has_groups,
        _describe(contents, census),
    )


def describe_input(contents: Contents, settings: Settings, excluded: Container[str], workspace: Workspace) -> dict:
    """The `input` that a plan of these contents would have."""
    stream = RecordStream.of(contents.records, workspace)
    screen, census = _screen_of(stream, settings, excluded), Census()
    nothing: list[list] = [[]] * screen.buckets
    for own, _ in stream.map(screen, range(screen.buckets), nothing, nothing):
        census.add(own)
    return _describe(contents, census)


def _screen_of(stream: RecordStream, settings: Settings, excluded: Container[str]) -> Screen:
    workspace = stream.workspace
    return Screen(workspace.spill, settings, excluded, len(stream.buckets), workspace.rows_a_task(stream.count))


def _describe(contents: Contents, census: Census) -> dict:
    queries = [(query.class_id, query.text, query.image and query.image.name) for query in contents.queries]
    digest = digest_of((census.digest, contents.classes, queries))
    return {"samples": census.read, "digest": f"{digest:016x}"}


def _classes(
    stored: Mapping[str, list[str]], named: Mapping[str, list[str]], met: Sequence[str], uncertain: Iterable[str]
) -> tuple[dict[str, list[str]], dict[str, str]]:
    """The data set's classes, and its spelling of the ids that it spells otherwise, which is the first one met."""
    spellings = {name.casefold(): name for name in stored}
    for name in stored:
        spellings.setdefault(whole_number(name).casefold(), name)
    for name in (*named, *met):
        spellings.setdefault(name.casefold(), name)
    classes = dict(stored)
    classes |= {name: names for name, names in named.items() if spellings[name.casefold()] == name not in stored}
    for name in sorted(set(spellings.values()) - set(classes)):
        classes[name] = [name.replace("_", " ")]
    return classes, {name: own for name in (*met, *uncertain) if (own := spellings.get(name.casefold(), name)) != name}
