"""Read a whole data set once: verify every byte, and gather what its page shows."""

import hashlib
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from typing import Annotated, NamedTuple

import numpy as np

from infra import console, home
from infra.commands import spelled
from infra.errors import StorageError, UserError
from infra.output_file import claim_file, claim_page
from infra.storage import Location
from pipeline.checking.overview import render_overview
from pipeline.checking.problem_cards import sections_of
from pipeline.checking.problems import COPY, Findings, as_csv, find_identical, is_list_of_problems
from pipeline.dataset.integrity import verify_small_files
from pipeline.dataset.manifest import SHARDS, damaged
from pipeline.dataset.reader import DataSet
from pipeline.dataset.signatures import content_of
from pipeline.dataset.summary import can_train, print_summary
from pipeline.formats.fetch import open_stream, read_ahead
from pipeline.formats.tars import unpack

PAGE = "check.html"


class ScanResult(NamedTuple):
    """A digest of each picture, one of each sample's pictures and texts, and the number of texts of each length."""

    pictures: np.ndarray
    contents: np.ndarray
    texts_by_words: Counter[int]


def check_dataset(path: Annotated[str, "DATASET"], out: Annotated[str | None, "PAGE.html"] = None) -> None:
    """Verify a data set and write its page, as `unireco check` does.

    Args:
        path: The OUT of `unireco shard`.
        out: Where to write the page. A CSV of the same name lists all the problems. Default: check.html in DATASET.
    """
    check_and_report(DataSet(path), out, None)


def check_and_report(dataset: DataSet, out: str | None, find_more: Callable[[Findings], None] | None) -> None:
    """Verify the data set, and write the page and the CSV beside it. `find_more` adds what only a model can find."""
    page = home.output(out) if out else dataset.location / PAGE
    beside = page.parent / f"{page.name.rpartition('.')[0]}.csv"
    listing: Location | None = beside
    with ExitStack() as stack:
        stack.enter_context(claim_page(page, "an earlier check's page", sign="Fingerprint "))
        try:
            stack.enter_context(claim_file(beside, "an earlier check's list of problems", is_list_of_problems))
        except UserError as error:
            if find_more:
                raise
            console.warn(str(error))
            listing = None
        scanned = scan_dataset(dataset)
        console.say(f"{dataset.name}: all {len(dataset.manifest['shards']):,} shards match their checksums.")
        console.say(f"Fingerprint {dataset.fingerprint}")
        print_summary(dataset)

        findings = Findings({COPY: find_identical(dataset, scanned.pictures, scanned.contents)})
        if find_more:
            find_more(findings)
        else:
            findings.notes.append("To find near copies and doubtful labels and captions too, give --model.")
        console.say(
            *(f"{each.title}: {len(each.problems):,}" for each in sections_of(dataset, findings)), *findings.notes
        )
        try:
            html = render_overview(dataset, findings, beside.name if listing else None, scanned.texts_by_words)
            if listing:
                listing.write_text(as_csv(dataset, findings))
            page.write_text(html)
        except StorageError as error:
            raise UserError(f"The data set is sound. {error} Give --out a place that you can write to.") from None
    console.say(f"Wrote {page} and {listing}." if listing else f"Wrote {page}.")
    if can_train(dataset):
        console.say(f"Next: {spelled('train', '--data', dataset.location)}")
        if any(findings.problems.values()):
            console.say(
                "To train without some of those samples, tick them on the page, and give its file as --exclude."
            )


def scan_dataset(dataset: DataSet) -> ScanResult:
    """Read every file once. Raises Damaged if one does not match its checksum."""
    verify_small_files(dataset)
    shards = dataset.manifest["shards"]
    starts = np.cumsum([0, *(shard["samples"] for shard in shards)])
    sizes = dataset.column("size")

    def scan(number: int) -> ScanResult | None:
        return _scan(dataset, number, sizes[starts[number] : starts[number + 1]])

    pictures, contents, words, broken = [], [], Counter[int](), []
    with console.progress("Checking", len(shards)) as report:
        for number, found in enumerate(read_ahead(scan, range(len(shards)), remote=dataset.location.is_remote)):
            if found is None:
                broken.append(shards[number]["name"])
            else:
                pictures.append(found.pictures)
                contents.append(found.contents)
                words += found.texts_by_words
            report(number + 1)
    if broken:
        others = f", nor are those of {', '.join(broken[1:20])}" if broken[1:] else ""
        raise damaged(dataset.location / SHARDS / broken[0], f"its checksum is not the manifest's{others}")
    return ScanResult(np.concatenate(pictures), np.concatenate(contents), words)


def _scan(dataset: DataSet, number: int, sizes: np.ndarray) -> ScanResult | None:
    """What one shard holds, or None if it is damaged."""
    checksum, pictures, contents, words = hashlib.sha256(), [], [], Counter[int]()
    with open_stream(dataset.shard_file(number)) as stream:
        for size in sizes.tolist():
            data = stream.read(size)
            checksum.update(data)
            try:
                sample = unpack(data)
            except (ValueError, LookupError, TypeError):
                return None
            digests = [hashlib.sha256(image).digest()[:8] for image in sample.images]
            pictures += digests
            contents.append(content_of(digests, sample.texts))
            words.update(len(text.split()) for text in sample.texts)
        checksum.update(stream.read())
    if checksum.hexdigest() != dataset.manifest["shards"][number]["sha256"]:
        return None
    return ScanResult(np.frombuffer(b"".join(pictures), np.uint64), np.array(contents, np.uint64), words)
