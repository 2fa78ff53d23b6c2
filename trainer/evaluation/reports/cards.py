"""A sample as a card of a report."""

from infra import page
from infra.page import Html
from pipeline.dataset.reader import DataSet
from pipeline.formats.images import to_jpeg
from trainer.evaluation.reports.predictions import Mistake

THUMBNAIL = 192
MOST_CHARACTERS = 600  # of a sample's texts
PRIVATE = "This page holds samples' ids, pictures and texts. Share it only as you would share the data."


def mistake_card(mistake: Mistake, dataset: DataSet, *, other_texts: bool = True) -> Html:
    """Its picture over its lines. A sample also gets its id and, with `other_texts`, the texts that no line has."""
    first, *rest = mistake.lines
    lines: list[object] = [page.tag("p", page.tag("b", first)), *rest]
    jpeg = mistake.picture
    if isinstance(jpeg, int):
        sample = dataset.read(jpeg)
        jpeg, texts = sample.images[0], " ".join(text for text in sample.texts if text not in rest)
        if len(texts) > MOST_CHARACTERS:
            texts = f"{texts[:MOST_CHARACTERS]}…"
        lines.append(page.note(sample.id))
        if other_texts:
            lines.append(page.note(texts))
    pictures = [page.picture(to_jpeg(jpeg, size=THUMBNAIL, dicom=dataset.dicom), first)] if jpeg else []
    return page.card(pictures, *lines)
