"""What `unireco search` shows of a search: a line for each hit, and a page."""

import io
import sys
from contextlib import nullcontext, redirect_stdout
from typing import NamedTuple

from PIL import Image

from infra import console, page
from infra.output_file import claim_page
from infra.storage import Location
from pipeline.dataset.reader import DataSet
from pipeline.formats.images import load_image, to_jpeg
from trainer.data.preview import is_grey
from trainer.encoding.features import FeatureCache
from trainer.evaluation.task import Split
from trainer.inference.columns import Where
from trainer.inference.searcher import OWN_COLUMNS, Hits, Searcher
from trainer.model.overlays import overlay, scale_for_page

THUMBNAIL, MOST_VIEWS, MAPS = 256, 3, 10
TITLE = "Nearest to "


class SearchQuery(NamedTuple):
    """The arguments of `Searcher.search`. `image` names a file."""

    text: str | None
    image: str | None
    top: int
    where: Where
    hubness: bool


class Page(NamedTuple):
    """Where the hits are shown, and how many of the best get a heat map."""

    file: Location
    maps: int | None


def search_samples(searcher: Searcher, query: SearchQuery, results: Page | None) -> None:
    """Print the nearest samples. Standard output gets only the hits, for piping."""
    samples, wanted = searcher.samples, searcher.query(query.text, query.image)
    claim = claim_page(results.file, "an earlier search's page", sign=f"<title>{TITLE}") if results else nullcontext()
    with claim, redirect_stdout(sys.stderr):
        hits = searcher.hits(wanted, query.top, query.where, query.hubness)
        if not hits.rows:
            console.say(f"No sample of {samples} passes --where.")
        if results:
            features = searcher.handle.features
            mapped = hits.rows[: _usual_maps(features, samples.dataset) if results.maps is None else results.maps]
            overlays = _overlays(features, samples.dataset, mapped, query.text) if query.text else {}
            results.file.write_text(_render(samples, hits, overlays, wanted, query))
            console.say(f"Wrote {results.file}")
    # Output that goes to no terminal may be a job's log, which Ray keeps, and that is no place for a medical report.
    shows_texts = sys.stdout.isatty() or not _has_reports(samples.dataset, hits.rows)
    for at, (name, score, texts) in enumerate(zip(*map(hits.columns.__getitem__, OWN_COLUMNS), strict=True)):
        fields = [*_values(hits, at), *(texts if shows_texts else [])]
        console.say("\t".join([f"{score:.3f}", name, *(" ".join(field.split()) for field in fields)]))


def _has_reports(dataset: DataSet, rows: list[int]) -> bool:
    """A report of one sentence is stored as a caption is, so the texts of films and scans all count as reports."""
    return any(dataset.read(row).is_report for row in rows) or is_grey(dataset)


def _values(hits: Hits, at: int) -> list[str]:
    """COLUMN=VALUE for each class, attribute and kept column that a hit has."""
    return [f"{name}={values[at]}" for name, values in hits.columns.items() if name not in OWN_COLUMNS and values[at]]


def _usual_maps(features: FeatureCache, dataset: DataSet) -> int:
    """None for X-rays, or from a grid: there a fixed map points better (docs/results.md)."""
    return 0 if features.model.architecture.image.grid or is_grey(dataset) else MAPS


def _overlays(features: FeatureCache, dataset: DataSet, rows: list[int], text: str) -> dict[int, bytes]:
    """For each of these samples, a JPEG of its picture under the text's heat map."""
    model, overlays = features.model, {}
    wanted = model.embed_texts([text])
    with console.progress("Drawing heat maps", len(rows)) as report:
        for row in rows:
            picture = load_image(dataset.read(row).images[0])
            heat = model.score_regions(picture, wanted, encoder=features.encoder).heat_map(0)
            overlays[row] = overlay(picture, heat, THUMBNAIL)
            report(len(overlays))
    return overlays


def _render(
    samples: Split, hits: Hits, overlays: dict[int, bytes], wanted: str | Image.Image, query: SearchQuery
) -> str:
    dataset, cards, measure = samples.dataset, [], "corrected cosine" if query.hubness else "cosine"
    name = query.text or Location(str(query.image)).name
    if isinstance(wanted, Image.Image):
        shown = io.BytesIO()
        load_image(wanted, size=THUMBNAIL).save(shown, "JPEG")
        cards.append(page.card([page.picture(shown.getvalue(), name)], page.tag("p", page.tag("b", "The query"))))
    for at, row in enumerate(hits.rows):
        sample = dataset.read(row)
        searched = sample.images[: MOST_VIEWS if samples.views == "all" else 1]
        pictures = [page.picture(to_jpeg(jpeg, size=THUMBNAIL, dicom=dataset.dicom), sample.id) for jpeg in searched]
        if row in overlays:
            pictures.insert(1, page.picture(overlays[row], f"The heat map of {sample.id}"))
        heading = page.tag("p", page.tag("b", f"{at + 1}."), f" {measure} {hits.columns['score'][at]:.3f}")
        values = [page.tag("p", page.tag("i", value)) for value in _values(hits, at)]
        if samples.views == "all":
            values.append(page.part_of(len(searched), len(sample.images), "pictures"))
        cards.append(page.card(pictures, heading, page.note(sample.id), *values, *sample.texts))
    notes = [f"The nearest {len(hits.rows):,} of {len(samples.rows):,} samples in {dataset.name} ({samples.name})."]
    if query.where:
        conditions = (f"{column} is {' or '.join(values)}" for column, values in query.where.items())
        notes.append(f"The hits are limited to those where {', and '.join(conditions)}.")
    notes.append("Only their pictures were searched.")
    if overlays:
        notes.append("A heat map is yellow where the words fit its picture best, even if they fit nowhere.")
    scale = page.tag("p", scale_for_page()) if overlays else ""
    return page.render(f"{TITLE}“{name}”", page.note(" ".join(notes)), scale, page.cards(cards, large=bool(overlays)))
