"""Tell a sharding job that has gone wrong: from its plan, or from how much it rejected."""

import math
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence

from infra import console
from infra.errors import UserError
from infra.storage import Location
from pipeline.formats.fetch import any_remote, read_ahead
from pipeline.formats.record import BY_CHOICE, Rejection, is_prose
from pipeline.formats.tables import fold
from pipeline.sharding.plan import RecordsToDecode, ShardingPlan
from pipeline.sharding.screen import Rejections
from pipeline.sharding.settings import Settings
from pipeline.sharding.stored import Stored
from pipeline.sources.files import describe, folder_of

BATCHES_TO_LOOK_IN, IMAGES_TO_LOOK_FOR = 200, 2000


def check_plan(plan: ShardingPlan, origin: Location, settings: Settings, max_rejected: float, appends: bool) -> None:
    """Fail now, before any picture is opened, if the job cannot succeed."""
    planned = plan.counts.splits.total()
    if not planned and not any(plan.rejections):
        raise UserError(f"There are no samples in {origin}. {describe(folder_of(origin))}")
    if complaint := too_many_rejected(plan.rejections, planned, max_rejected):
        raise UserError(complaint)

    if not plan.counts.namesakes:
        _require_an_image(plan.batches)

    for split, amount in (("val", settings.val), ("test", settings.test)):
        if amount and split in plan.own_splits:
            console.warn(f"--{split} has no effect: the source has its own {split} split.")
    amounts = plan.draw(settings, Stored()).amounts
    counts = {f"--{split}": amount for split, amount in amounts.items() if amount and amount >= 1}
    if not appends and 0 < plan.counts.splits["train"] <= sum(counts.values()):
        raise UserError(f"None of the {planned:,} samples is left to train on. Lower {' or '.join(counts)}.")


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
    cure = f"Fix that, or raise --max_rejected from {max_rejected:g}." if kept else "Fix that and run it again."
    return (
        f"{reasons.total():,} of {kept + reasons.total():,} samples are rejected ({counts}). "
        f"The commonest reason is {commonest!r}, as for {example}. {cure}"
    )


def _require_an_image(batches: Sequence[RecordsToDecode]) -> None:
    """Look all over the input, since a partial download may lack its first part."""
    spread = batches[:: math.ceil(len(batches) / BATCHES_TO_LOOK_IN)]
    looked_for: list[str] = []
    for batch in spread:
        step = math.ceil(batch.size * len(spread) / IMAGES_TO_LOOK_FOR)
        uris = [entry.record.images[0].uri for entry in batch.entries()[::step]]
        if any(read_ahead(lambda uri: Location(uri).is_file(), uris, remote=any_remote(uris))):
            return
        looked_for += uris
    count, example = len(looked_for), Location(looked_for[0])
    if is_prose(example.uri):
        raise UserError("The images' names are texts, and no file has one. Name the right column with --image_column.")
    raise UserError(
        f"Every sample would be rejected (missing file: {count:,} of the {count:,} looked for), "
        f"such as {example}. {describe(example.parent)} Give the right folder as INPUT or --images."
    )
