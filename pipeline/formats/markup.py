"""A product's description, which shops store as HTML, as plain text."""

import re
from html.parser import HTMLParser

from pipeline.formats.limits import MAX_TEXT_CHARACTERS

MARKUP = re.compile(r"</[a-z]\w*>|<(?:br|p|hr|li)\s*/?>|<(?:img|meta) |&#?\w+;", re.IGNORECASE)
INLINE = {"a", "abbr", "b", "em", "font", "i", "mark", "s", "small", "span", "strong", "sub", "sup", "u"}
NOT_SHOWN = {"script", "style"}


def plain_text(text: str) -> str:
    """What a browser shows of some HTML, on one line. Other text, and one that is too long to keep, is given back."""
    if len(text) > MAX_TEXT_CHARACTERS or not MARKUP.search(text):
        return text
    parser = _ShownText()
    parser.feed(text.replace("<![", "<!"))  # the parser raises on a marked section that it does not know
    parser.close()
    return " ".join("".join(parser.pieces).split())


class _ShownText(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.pieces: list[str] = []
        self.is_shown = True

    def handle_starttag(self, tag: str, attrs: object) -> None:
        self.handle_endtag(tag)
        self.is_shown = tag not in NOT_SHOWN

    def handle_endtag(self, tag: str) -> None:
        self.is_shown = True
        if tag not in INLINE:
            self.pieces.append(" ")

    def handle_data(self, data: str) -> None:
        if self.is_shown:
            self.pieces.append(data)
