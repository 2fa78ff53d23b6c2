"""Read a whole data set once: verify every byte, and gather what its page shows."""

import hashlib
from collections import Counter
from typing import Annotated

import numpy as np

from infra import console, home
from infra.commands import spelled
from infra.errors import StorageError, UserError
from infra.output_file import claim_page
from infra.wording import plural
from pipeline.checking.overview import ScanResult, render_overview
from pipeline.dataset.integrity import verify_small_files
from pipeline.dataset.manifest import SHARDS, SPLITS, damaged
from pipeline.dataset.reader import DataSet
from pipeline.dataset.summary import can_train, print_summary
from pipeline.formats.fetch import open_stream, read_ahead
from pipeline.formats.tars import unpack

PAGE = "check.html"


def check_dataset(path: Annotated[str, "DATASET"], out: Annotated[str | None, "PAGE.html"] = None) -> None:
    """Verify a data set and write its page, as `unireco check` does.

    Args:
        path: The OUT of `unireco shard`.
        out: Where to write the page. Default: check.html in DATASET.
    """
    dataset = DataSet(path)
    page = home.output(out) if out else dataset.location / PAGE
    with claim_page(page, "an earlier check's page", sign="Fingerprint "):
        scanned = scan_dataset(dataset)

        console.say(f"{dataset.name}: all {len(dataset.manifest['shards']):,} shards match their checksums.")
        console.say(f"Fingerprint {dataset.fingerprint}")
        print_summary(dataset)
        if scanned.twins:
            console.say(f"Found {plural(len(scanned.twins), 'identical image')} in two splits. See the page.")
        try:
            page.write_text(render_overview(dataset, scanned))
        except StorageError as error:
            raise UserError(f"The data set is sound. {error} Give --out a place that you can write to.") from None
    console.say(f"Wrote {page}.")
    if can_train(dataset):
        console.say(f"Next: {spelled('train', '--data', dataset.location)}")


def scan_dataset(dataset: DataSet) -> ScanResult:
    """Read every file once. Raises Damaged if one does not match its checksum."""
    verify_small_files(dataset)
    shards = dataset.manifest["shards"]
    starts = np.cumsum([0, *(shard["samples"] for shard in shards)])
    sizes = dataset.column("size")

    def scan(number: int) -> tuple[np.ndarray, Counter[int]] | None:
        return _scan(dataset, number, sizes[starts[number] : starts[number + 1]])

    digests, words, broken = [], Counter[int](), []
    with console.progress("Checking", len(shards)) as report:
        for number, found in enumerate(read_ahead(scan, range(len(shards)), remote=dataset.location.is_remote)):
            if found is None:
                broken.append(shards[number]["name"])
            else:
                digests.append(found[0])
                words += found[1]
            report(number + 1)
    if broken:
        others = f", nor are those of {', '.join(broken[1:20])}" if broken[1:] else ""
        raise damaged(dataset.location / SHARDS / broken[0], f"its checksum is not the manifest's{others}")
    return ScanResult(words, _twins(dataset, np.concatenate(digests)))


def _scan(dataset: DataSet, number: int, sizes: np.ndarray) -> tuple[np.ndarray, Counter[int]] | None:
    """A digest of each image and a tally of the texts' lengths, or None if the shard is damaged."""
    checksum, digests, words = hashlib.sha256(), bytearray(), Counter[int]()
    shard = dataset.manifest["shards"][number]
    with open_stream(dataset.shard_file(number)) as stream:
        for size in sizes.tolist():
            data = stream.read(size)
            checksum.update(data)
            try:
                sample = unpack(data)
            except (ValueError, LookupError, TypeError):
                return None
            digests += b"".join(hashlib.sha256(image).digest()[:8] for image in sample.images)
            words.update(len(text.split()) for text in sample.texts)
        checksum.update(stream.read())
    return (np.frombuffer(digests, np.uint64), words) if checksum.hexdigest() == shard["sha256"] else None


def _twins(dataset: DataSet, digests: np.ndarray) -> list[list[tuple[int, int]]]:
    """For each image that is in several splits, its first place in each: a sample's number and the image's in it."""
    counts = dataset.column("images")
    rows = np.repeat(np.arange(len(dataset)), counts)
    first_images = np.cumsum(counts) - counts
    places: dict[int, list[tuple[int, int]]] = {}
    in_split = [np.flatnonzero(np.isin(rows, dataset.rows(split))) for split in SPLITS]
    values, splits = np.unique(np.concatenate([np.unique(digests[some]) for some in in_split]), return_counts=True)
    for some in in_split:
        shared = some[np.isin(digests[some], values[splits > 1])]
        for image in shared[np.unique(digests[shared], return_index=True)[1]]:
            place = int(rows[image]), int(image - first_images[rows[image]])
            places.setdefault(int(digests[image]), []).append(place)
    return list(places.values())
