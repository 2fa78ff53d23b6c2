"""Samples that are there twice, with the same pictures and texts.

One that the data set already holds under another id is not added again. One file in the folders of two classes becomes
one sample with both. All other repeats stay, and `copies` keeps them in one split.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from operator import itemgetter

import numpy as np
import pyarrow as pa

from infra.cluster.spill import Scattered, Spill, Spilled, Workspace, gather, rows_in
from pipeline.dataset.signatures import most_sharing
from pipeline.formats.record import MERGED, Rejection
from pipeline.sharding.decoding import Decoded
from pipeline.sharding.samples import STORED, Block, by_bucket, load, pictures_of, replaced
from pipeline.sharding.screen import Rejections

COLUMNS = ("content", "id", "group", "patient", "split", "classes")

# What becomes of a sample: None if it is stored, its classes if it takes in others, or the id of the one that takes it.
Change = list[str] | str | None


def drop_repeats(
    decoded: Decoded,
    stored: Sequence[Block],
    stored_count: int,
    gone: Collection[str],
    merge: bool,
    workspace: Workspace,
) -> Decoded:
    """`decoded` without the samples that are `stored`, unless under their own id or one that is `gone`.

    With `merge`, a file in several class folders is one sample.
    """
    spill, buckets = workspace.spill, workspace.buckets(decoded.count)
    blocks = [*enumerate(decoded.blocks), *((STORED, block) for block in stored)]
    by_content = gather(workspace.map(partial(_scatter, spill, buckets), blocks))
    find = partial(_find, spill, set(gone), merge, most_sharing(decoded.count + stored_count))
    changes = gather(workspace.map(find, [parts for parts in by_content if parts]), len(decoded.blocks))
    if not any(changes):
        return decoded

    results = list(workspace.map(partial(_apply, spill), list(zip(decoded.blocks, changes, strict=True))))
    count = sum(count for _, count, _, _ in results)
    return replace(
        decoded,
        blocks=[[samples] for samples, count, _, _ in results if count],
        count=count,
        rejections=decoded.rejections + Rejections([[rejections] for _, _, rejections, _ in results]),
        known=decoded.known + sum(known for *_, known in results),
    )


def _scatter(spill: Spill, buckets: int, plan: tuple[int, Block]) -> Scattered:
    number, table = plan[0], load(plan[1])
    signatures, owners = pictures_of(table)
    first_files = signatures["source_crc32"][np.searchsorted(owners, np.arange(len(table)))]
    table = table.select(COLUMNS).append_column("file", [first_files])
    table = table.append_column("block", [np.full(len(table), number)]).append_column("row", [np.arange(len(table))])
    return spill.scatter(by_bucket(table, table["content"].to_numpy() % buckets))


def _find(spill: Spill, gone: set[str], merge: bool, most: int, parts: list[Spilled]) -> Scattered:
    """The changes for one bucket of contents, by block."""
    table = load(parts)
    _, inverse, counts = np.unique(table["content"].to_numpy(), return_inverse=True, return_counts=True)
    alike = defaultdict(list)
    for sample in table.filter(pa.array(((counts > 1) & (counts <= 2 * most))[inverse])).to_pylist():
        if sample["block"] != STORED or sample["id"] not in gone:
            alike[sample["content"]].append(sample)
    changes = (change for samples in alike.values() for change in _changes(samples, merge, most))
    return spill.scatter_rows((sample["block"], (sample["row"], change)) for sample, change in changes)


def _changes(samples: list[dict], merge: bool, most: int) -> Iterator[tuple[dict, Change]]:
    """What becomes of the new ones among samples of one content."""
    stored = [each for each in samples if each["block"] == STORED]
    if max(len(stored), len(samples) - len(stored)) > most:
        return  # they share a placeholder, and may well be different things
    files = defaultdict(list)
    for sample in samples:
        if sample["block"] == STORED:
            continue
        if any(_holds(each, sample) for each in stored if each["id"] != sample["id"]):
            yield sample, None
        elif merge and sample["classes"]:
            files[sample["file"], sample["split"]].append(sample)
    for first, *others in (sorted(own, key=itemgetter("id")) for own in files.values()):
        classes = list(dict.fromkeys(name for each in (first, *others) for name in each["classes"]))
        if len(classes) > 1:
            yield first, classes
            yield from ((each, first["id"]) for each in others)


def _holds(stored: dict, sample: dict) -> bool:
    is_same_patient = sample["group"] == sample["id"] or sample["patient"] == stored["patient"]
    return is_same_patient and set(sample["classes"] or ()) <= set(stored["classes"] or ())


def _apply(spill: Spill, plan: tuple[Block, list[Spilled]]) -> tuple[Spilled, int, Spilled, int]:
    """Returns a block's remaining samples and their number, its rejections, and the number that were stored."""
    table, changes = load(plan[0]), dict(rows_in(plan[1]))
    classes, changed = table["classes"].to_pylist(), table["changed"].to_pylist()
    stays, rejections = np.ones(len(table), bool), []
    for row, change in changes.items():
        if isinstance(change, list):
            classes[row], changed[row] = change, True
            continue
        stays[row] = False
        if change is not None:
            rejection = Rejection(table["id"][row].as_py(), MERGED, f"it is {change}, which has its class too")
            rejections.append((table["position"][row].as_py(), rejection))
    remaining = replaced(table, classes=classes, changed=changed).filter(pa.array(stays))
    return spill.put(remaining), len(remaining), spill.put(rejections), len(table) - len(remaining) - len(rejections)
