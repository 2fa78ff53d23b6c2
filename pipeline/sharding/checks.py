"""Tell a sharding job that has gone wrong: from its plan, or from how much it rejected."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice

from infra import console
from infra.errors import UserError
from infra.storage import Location
from pipeline.formats.fetch import any_remote, read_ahead
from pipeline.formats.record import BY_CHOICE, Record, Rejection
from pipeline.formats.tables import fold
from pipeline.sharding.plan import ShardingPlan
from pipeline.sharding.screen import Rejections
from pipeline.sharding.settings import Settings
from pipeline.sources.files import describe, folder_of

IMAGES_TO_LOOK_FOR = 2000


def check_plan(plan: ShardingPlan, origin: Location, settings: Settings, max_rejected: float, appends: bool) -> None:
    """Fail now, before any shard is written, if the job cannot succeed."""
    planned = plan.known + sum(shard.count for shard in plan.shards)
    if not planned and not any(plan.rejections):
        raise UserError(f"There are no samples in {origin}. {describe(folder_of(origin))}")
    if complaint := too_many_rejected(plan.rejections, planned, max_rejected):
        raise UserError(complaint)

    images = [record.images[0] for record in islice(_records(plan), IMAGES_TO_LOOK_FOR)]
    uris = [image.uri for image in images]
    if not plan.known and not any(read_ahead(lambda uri: Location(uri).is_file(), uris, remote=any_remote(uris))):
        raise UserError(
            f"Every sample would be rejected (missing file: {len(uris):,} of the {len(uris):,} looked for), "
            f"such as {uris[0]}. {describe(Location(uris[0]).parent)} Give the right folder as INPUT or --images."
        )

    for split, amount in (("val", settings.val), ("test", settings.test)):
        if amount and split in plan.own_splits:
            console.warn(f"--{split} has no effect: the source has its own {split} split.")
    counted = [f"--{split}" for split in ("val", "test") if (getattr(settings, split) or 0) >= 1]
    if counted and not appends and "train" in plan.own_splits and all(shard.split != "train" for shard in plan.shards):
        raise UserError(f"None of the {planned:,} samples is left to train on. Lower {' or '.join(counted)}.")


def warn_of_lookalikes(classes: Iterable[str]) -> None:
    """Warn of class ids that differ only in spaces, punctuation or the form of a letter."""
    first: dict[str, str] = {}
    pairs = [(first.setdefault(fold(unicodedata.normalize("NFKC", name)) or name, name), name) for name in classes]
    if alike := [f"{one!r} and {other!r}" for one, other in pairs if one != other]:
        console.warn(f"These are separate classes, and may be typing mistakes: {'; '.join(alike[:5])}.")


def count_reasons(rejections: Iterable[Rejection]) -> Counter[str]:
    """The number of whole samples that were left out, by reason."""
    return Counter(rejection.reason for rejection in rejections if rejection.image is None)


def too_many_rejected(rejections: Rejections | list[Rejection], kept: int, max_rejected: float) -> str | None:
    """The error message if no sample is kept, or more than `max_rejected` of them are at fault. Otherwise None."""
    reasons = count_reasons(rejections)
    faults = Counter({reason: count for reason, count in reasons.items() if reason not in BY_CHOICE})
    if kept and faults.total() <= max_rejected * (kept + faults.total()):
        return None
    commonest = (faults if kept else reasons).most_common(1)[0][0]
    example = next(rejection for rejection in rejections if rejection.reason == commonest)
    counts = ", ".join(f"{reason}: {count:,}" for reason, count in reasons.most_common())
    cure = f"Mend that, or raise --max_rejected from {max_rejected:g}." if kept else "Mend that and run it again."
    return (
        f"{reasons.total():,} of {kept + reasons.total():,} samples are rejected ({counts}). "
        f"The commonest reason is {commonest!r}, as for {example.id[:200]} ({example.detail[:300]}). {cure}"
    )


def _records(plan: ShardingPlan) -> Iterator[Record]:
    for shard in plan.shards:
        yield from shard.records()
