"""The samples nearest to a query, as a list and as a page. The data set's features are computed once, and cached."""

import io
import sys
from contextlib import nullcontext, redirect_stdout
from typing import NamedTuple

import torch
from PIL import Image

from infra import console, page
from infra.output_file import claim_page
from infra.storage import Location
from pipeline.dataset.reader import DataSet
from pipeline.formats.images import load_image, to_jpeg
from trainer.data.preview import warn_if_enlarged
from trainer.encoding.features import FeatureCache
from trainer.encoding.workers import ModelHandle
from trainer.evaluation.hubness import Hubness
from trainer.evaluation.task import Split
from trainer.inference.embeddings import stored_embeddings
from trainer.inference.overlays import overlay
from trainer.model.classifier import require_finite
from trainer.model.heat_maps import has_heat_maps

THUMBNAIL, MOST_VIEWS = 256, 3
SAMPLES_AT_ONCE = 2**16  # whose features are in memory
TITLE = "Nearest to "


class SearchQuery(NamedTuple):
    """A text or the file of a picture. With `hubness`, a text's scores are corrected for it."""

    text: str | None
    image: str | None
    hubness: bool


class Page(NamedTuple):
    """Where the hits are shown, and how many of the best get a heat map."""

    file: Location
    maps: int


class Hit(NamedTuple):
    row: int
    id: str
    score: float  # the cosine, less any correction for hubness


def search_samples(
    handle: ModelHandle, samples: Split, query: SearchQuery, top: int, embeddings: Location | None, results: Page | None
) -> None:
    """Print the `top` nearest samples. Standard output gets only the hits, for piping."""
    hubs = Hubness(samples.dataset) if query.hubness else None
    # Decoded as the data set's own pictures were.
    decoding = {key: samples.dataset.manifest["settings"][key] for key in ("size", "dicom")}
    wanted = load_image(str(query.image), **decoding) if query.text is None else query.text
    claim = claim_page(results.file, "an earlier search's page", sign=f"<title>{TITLE}") if results else nullcontext()
    with claim, redirect_stdout(sys.stderr):
        warn_if_enlarged(samples.dataset, handle.model.architecture.preprocess.size)
        hits = _nearest(handle, samples, wanted, top, embeddings, hubs)
        if results:
            mapped = hits[: results.maps] if has_heat_maps(handle.model.architecture) else []
            overlays = _overlays(handle.features, samples.dataset, mapped, query.text) if query.text else {}
            name = query.text or Location(str(query.image)).name
            results.file.write_text(_render(samples, hits, overlays, wanted, name, query.hubness))
            console.say(f"Wrote {results.file}")
    for hit in hits:
        console.say(f"{hit.score:.3f}\t{hit.id}")


def _nearest(
    handle: ModelHandle,
    samples: Split,
    query: str | Image.Image,
    top: int,
    embeddings: Location | None,
    hubs: Hubness | None,
) -> list[Hit]:
    """The best first. Equal scores are in the data set's order."""
    with handle.running(None, samples.dataset.location) as features:
        if embeddings:
            parts = stored_embeddings(embeddings, handle.fingerprint, samples)
        else:
            starts = range(0, len(samples.rows), SAMPLES_AT_ONCE)
            parts = (samples.part(slice(start, start + SAMPLES_AT_ONCE)).embed(features) for start in starts)
        # In fp32, which for one input costs less than choosing a precision. A query is never stored.
        model = features.model
        wanted = model.embed_texts([query]) if isinstance(query, str) else model.embed_images([query])
        bias = hubs.of_images(features) if hubs else lambda part: 0
        scores = torch.cat([part @ wanted[0] - bias(part) for part in parts])
    require_finite(scores[:, None])
    scores, places = scores.sort(descending=True, stable=True)
    rows = samples.rows[places[:top].numpy()]
    ids = samples.dataset.take("id", rows).to_pylist()
    return list(map(Hit, rows.tolist(), ids, scores[:top].tolist()))


def _overlays(features: FeatureCache, dataset: DataSet, hits: list[Hit], text: str) -> dict[Hit, bytes]:
    """For each hit, a JPEG of its picture under the text's heat map."""
    model, overlays = features.model, {}
    wanted, model.precision = model.embed_texts([text]), features.precision
    with console.progress("Drawing heat maps", len(hits)) as report:
        for hit in hits:
            picture = load_image(dataset.read(hit.row).images[0])
            overlays[hit] = overlay(picture, model.heat_maps(picture, wanted)[0], THUMBNAIL)
            report(len(overlays))
    return overlays


def _render(
    samples: Split, hits: list[Hit], overlays: dict[Hit, bytes], query: str | Image.Image, name: str, hubness: bool
) -> str:
    dataset, cards, measure = samples.dataset, [], "corrected cosine" if hubness else "cosine"
    if isinstance(query, Image.Image):
        shown = io.BytesIO()
        load_image(query, size=THUMBNAIL).save(shown, "JPEG")
        cards.append(page.card([page.picture(shown.getvalue(), name)], page.tag("p", page.tag("b", "The query"))))
    dataset.prefetch([hit.row for hit in hits])
    for rank, hit in enumerate(hits, 1):
        sample = dataset.read(hit.row)
        searched = sample.images[: MOST_VIEWS if samples.views == "all" else 1]
        pictures = [page.picture(to_jpeg(jpeg, size=THUMBNAIL, dicom=dataset.dicom), hit.id) for jpeg in searched]
        heading = page.tag("p", page.tag("b", f"{rank}."), f" {measure} {hit.score:.3f}")
        names = ", ".join(dataset.classes[class_id][0] for class_id in sample.classes or [])
        classes = [page.tag("p", page.tag("i", names))] if names else []
        if hit in overlays:
            pictures.insert(1, page.picture(overlays[hit], f"The heat map of {hit.id}"))
        cards.append(page.card(pictures, heading, page.note(hit.id), *classes, *sample.texts))
    scope = f"The nearest {len(hits):,} of {len(samples.rows):,} samples in {dataset.name} ({samples.name})."
    legend = " A heat map is yellow where the words fit its picture best, even if they fit nowhere." if overlays else ""
    note = page.note(f"{scope} Only their pictures were searched.{legend}")
    return page.render(f"{TITLE}“{name}”", note, page.cards(cards))
