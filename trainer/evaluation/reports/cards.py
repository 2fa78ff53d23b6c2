"""A sample as a card of a report."""

from infra import page
from infra.page import Html
from infra.wording import shortened
from pipeline.dataset.reader import DataSet
from pipeline.formats.images import to_jpeg
from trainer.evaluation.reports.predictions import Answer, Mistake

THUMBNAIL = 192
MOST_CHARACTERS, LABEL_CHARACTERS = 300, 40  # of a line, and below a picture
PRIVATE = "This page holds samples' ids, pictures and texts. Share it only as you would share the data."


def mistake_card(mistake: Mistake, dataset: DataSet) -> Html:
    """Its picture, and those that came back for it, over its lines. A sample also gets its id."""
    first, *rest = (shortened(line, MOST_CHARACTERS) for line in mistake.lines)
    lines: list[object] = [page.tag("p", page.tag("b", first)), *filter(None, rest)]
    jpeg = mistake.picture
    if isinstance(jpeg, int):
        sample = dataset.read(jpeg)
        jpeg = sample.images[0]
        lines.append(page.note(sample.id))
        if mistake.with_texts and sample.texts:
            lines.append(page.note(shortened(" ".join(sample.texts), MOST_CHARACTERS)))
    pictures = [_thumbnail(jpeg, first, dataset)] if jpeg else []
    if mistake.answers:
        pictures = [page.labelled(picture, "the query") for picture in pictures]
        pictures += [_answer(answer, dataset) for answer in mistake.answers]
    return page.card(pictures, *lines)


def _answer(answer: Answer, dataset: DataSet) -> Html:
    sample = dataset.read(answer.row)
    label = f"{'✓' if answer.is_right else '✗'} {shortened(answer.label, LABEL_CHARACTERS)}"
    return page.labelled(_thumbnail(sample.images[0], sample.id, dataset), label, is_marked=answer.is_right)


def _thumbnail(jpeg: bytes, name: str, dataset: DataSet) -> Html:
    return page.picture(to_jpeg(jpeg, size=THUMBNAIL, dicom=dataset.dicom), name)
