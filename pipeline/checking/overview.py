"""The page that `unireco check` writes."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from infra import page
from infra.nesting import parse_json
from infra.page import Html, tag
from pipeline.checking.problem_cards import SCRIPT, problem_sections, shorten, thumbnail
from pipeline.checking.problems import Findings
from pipeline.dataset.manifest import REJECTED, SPLITS, damaged, locate
from pipeline.dataset.reader import DataSet, Sample
from pipeline.dataset.summary import SPLIT_HEADER, class_counts, describe_findings, split_counts

SAMPLES_TO_SHOW = {"train": 10, "val": 5, "test": 5}
CLASSES_TO_SHOW, TEXTS_TO_SHOW, PICTURES_TO_SHOW = 1000, 10, 3
WORD_BINS = (1, 3, 5, 10, 15, 20, 30, 50, 100, 200, 500)


def render_overview(dataset: DataSet, findings: Findings, listing: str | None, texts_by_words: Counter[int]) -> str:
    """The page, as one self-contained HTML file.

    Args:
        dataset: The data set.
        findings: Its problems, which come first.
        listing: The name of the CSV that lists them all, if there is one.
        texts_by_words: The number of its texts of each length in words.
    """
    manifest, settings = dataset.manifest, dataset.manifest["settings"]
    return page.render(
        dataset.name,
        tag("p", "Read {read:,} samples: kept {kept:,}, rejected {rejected:,}. Checksums match.".format(**manifest)),
        page.note(
            f"Source {settings['source']}, short side at most {settings['size']} px, DICOM by {settings['dicom']}. "
            f"Fingerprint {dataset.fingerprint}."
        ),
        *problem_sections(dataset, findings, listing),
        tag("h2", "Splits"),
        page.table(SPLIT_HEADER, split_counts(dataset)),
        *(tag("p", line) for line in describe_findings(dataset)),
        *_samples(dataset),
        *_classes(dataset),
        *_lengths(texts_by_words),
        *_rejections(dataset),
        script=SCRIPT if any(findings.problems.values()) else "",
    )


def _samples(dataset: DataSet) -> Iterator[Html]:
    for split, most in SAMPLES_TO_SHOW.items():
        if len(rows := dataset.rows(split)[:most]):
            yield tag("h2", f"Samples from {split}")
            yield page.part_of(len(rows), dataset.manifest["samples"][split], "samples")
            yield page.cards(_card(dataset.read(row)) for row in rows)


def _card(sample: Sample) -> Html:
    lines: list[object] = [page.note(sample.id if sample.group == sample.id else f"{sample.id}, group {sample.group}")]
    if sample.classes is not None:
        labels = [*sample.classes, *(f"{name} (uncertain)" for name in sample.uncertain)]
        lines.append(tag("p", tag("b", ", ".join(labels) or "no class")))
    lines += map(shorten, sample.texts[:TEXTS_TO_SHOW])
    lines += [page.part_of(TEXTS_TO_SHOW, len(sample.texts), "texts")]
    lines += [page.part_of(PICTURES_TO_SHOW, len(sample.images), "pictures")]
    return page.card((thumbnail(image, sample.id) for image in sample.images[:PICTURES_TO_SHOW]), *lines)


def _classes(dataset: DataSet) -> Iterator[Html]:
    if not dataset.classes:
        return
    counts = sorted(class_counts(dataset).items(), key=lambda item: -sum(item[1]))
    most = max(sum(counts[0][1]), 1)
    yield tag("h2", "Classes")
    rows = [(name, dataset.classes[name][0], *each, page.bar(sum(each) / most)) for name, each in counts]
    yield page.table(("class", "name in prompts", *SPLITS, ""), rows[:CLASSES_TO_SHOW])
    yield page.part_of(CLASSES_TO_SHOW, len(rows), "classes, the commonest")


def _lengths(texts_by_words: Counter[int]) -> Iterator[Html]:
    if not texts_by_words:
        return
    words, texts = np.array(sorted(texts_by_words.items())).T
    median, high = words[np.searchsorted(np.cumsum(texts), np.array([0.5, 0.95]) * texts.sum())]
    edges = [*(edge for edge in WORD_BINS if edge <= words[-1]), words[-1] + 1]
    counts = np.histogram(words, edges, weights=texts)[0]
    yield tag("h2", "Text lengths")
    yield tag("p", f"Half of the texts have at most {median} words, 95% at most {high}, and the longest {words[-1]}.")
    bins = zip(edges, edges[1:], counts, strict=False)
    yield page.table(
        ("words", "texts", ""), [(f"{low} to {end - 1}", int(n), page.bar(n / counts.max())) for low, end, n in bins]
    )


def _rejections(dataset: DataSet) -> Iterator[Html]:
    counts: Counter[tuple[str, str]] = Counter()
    examples: dict[tuple[str, str], str] = {}
    file = locate(dataset.location, dataset.manifest, REJECTED)
    try:
        for line in map(parse_json, file.read_bytes().splitlines() if file.is_file() else []):
            kind = line["reason"], "one image of a sample" if "image" in line else "the sample"
            counts[kind] += 1
            examples.setdefault(kind, shorten(f"{line['id']} ({line['detail']})"))
    except (ValueError, LookupError, TypeError):  # an early manifest has no checksum of this file
        raise damaged(file, "a line is no rejection") from None
    yield tag("h2", "Rejections")
    rows = [(*kind, count, examples[kind]) for kind, count in counts.most_common()]
    yield page.table(("reason", "left out", "count", "example"), rows) if rows else tag("p", "None.")
