"""Radiologists' prose to sentences. pysbd knows the abbreviations; the rest is the reports' own habits."""

import re
from collections.abc import Iterator

from pipeline.formats.record import Reading

LIST_NUMBER = re.compile(r"(?<!\S)(\d{1,2})[.)](?:\s+|(?=[A-Z]))")
BULLET = re.compile(r"^[ \t]*[-*•][ \t]+(?=[A-Z])", re.MULTILINE)
RUN_TOGETHER = re.compile(r"(?<=[a-z]{2}\.)(?=[A-Z][a-z])|(?<=\.)(?=\[)")  # the second also sends pysbd into a spin
# pysbd's time grows faster than its input, so a long paragraph is handed over in pieces.
PIECE = re.compile(r".{1,1000}$|.{1,1000}(?<=[a-z]{3}\.) |.{1,1000} |.{1,1000}")


def read_prose(text: str) -> Reading:
    """Hard-wrapped paragraphs as one line, and as their sentences without list numbers."""
    import pysbd

    segmenter = pysbd.Segmenter(language="en", clean=False)
    sentences = []
    for item in _items(text):
        for piece in PIECE.findall(RUN_TOGETHER.sub(" ", item)):
            found = segmenter.segment(piece)
            lossless = "".join(found).split() == piece.split()  # it drops sentences that hold its own markers
            sentences += [sentence.strip() for sentence in (found if lossless else [piece])]
    sentences = [sentence for sentence in sentences if has_words(sentence)]
    return Reading(" ".join(text.split()) if sentences else "", sentences)


def has_words(text: str) -> bool:
    return any(character.isalpha() for character in text)


def paragraphs(text: str) -> list[str]:
    return [" ".join(paragraph.split()) for paragraph in re.split(r"\n\s*\n", text) if paragraph.strip()]


def _items(text: str) -> Iterator[str]:
    """Paragraphs, cut again where a number starts an item of a list: after a full stop, or in sequence."""
    expected = None
    for paragraph in paragraphs(BULLET.sub("\n\n", text)):
        start = 0
        numbers = list(LIST_NUMBER.finditer(paragraph))
        for match, following in zip(numbers, [*numbers[1:], None], strict=False):
            number = int(match[1])
            after_stop = match.start() == 0 or paragraph[match.start() - 2] in ".:?!"
            opens_list = number == 1 and following is not None and following[1] == "2"
            if after_stop or opens_list or number == expected:
                yield paragraph[start : match.start()]
                start, expected = match.end(), number + 1
        yield paragraph[start:]
