"""Self-contained HTML pages: one file, and nothing fetched. Any text that is not `Html` is escaped."""

import base64
import hashlib
import html
from collections.abc import Iterable, Sequence
from importlib.resources import files
from urllib.parse import quote

STYLE = files("infra").joinpath("page.css").read_text("utf-8")
# Every release's pages begin with this, which is how a command recognises a page that it may overwrite.
HEAD = (
    '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
    '<meta name="viewport" content="width=device-width, initial-scale=1">'
    '<meta http-equiv="Content-Security-Policy" '
    "content=\"default-src 'none'; img-src data:; style-src 'unsafe-inline'"
)
MOST_PHONE_COLUMNS = 4


class Html(str):
    """Markup that is safe as it is."""


def tag(name: str, *children: object, **attributes: object) -> Html:
    """An element. Write `class_` for `class`."""
    return Html(f"<{name}{_attributes(attributes)}>{_join(children)}</{name}>")


def note(*text: object) -> Html:
    """A paragraph in small, faint type."""
    return tag("p", *text, class_="note")


def link(file: str) -> Html:
    """A link to a file, by its path from the page's folder."""
    return tag("a", file, href=quote(file))


def part_of(shown: int, total: int, what: str, file: str | None = None) -> Html:
    """A note that a list is cut, with a link to the file that has all of it. It is empty if the list is whole."""
    if shown >= total:
        return Html()
    rest = [" The rest are in ", link(file), "."] if file else []
    return note(f"These are {shown:,} of {total:,} {what}.", *rest)


def folded(title: str, *content: object) -> Html:
    """Content that shows once its title is clicked."""
    return tag("details", tag("summary", title), *content)


def picture(data: bytes, alt: str = "", kind: str = "jpeg") -> Html:
    """An inline image, whose `alt` also shows under the pointer. `kind` is "jpeg", "png" or "svg+xml"."""
    source = f"data:image/{kind};base64,{base64.b64encode(data).decode()}"
    return Html(f"<img{_attributes({'src': source, 'alt': alt, 'title': alt})}>")


def labelled(content: Html, label: str, *, is_marked: bool = False) -> Html:
    """A card's picture over a few words. A marked one stands out from those beside it."""
    return tag("div", content, label, class_="labelled marked" if is_marked else "labelled")


def lead(headline: str, *lines: str) -> Html:
    """The page's main finding, in a box."""
    return tag("div", tag("p", tag("b", headline)), *(tag("p", line) for line in lines), class_="lead")


def card(pictures: Iterable[Html], *lines: object) -> Html:
    """A card: pictures side by side, over a paragraph for each line."""
    paragraphs = (line if isinstance(line, Html) else tag("p", line) for line in lines)
    return tag("figure", tag("div", *pictures), tag("figcaption", *paragraphs))


def cards(items: Iterable[Html], *, large: bool = False) -> Html:
    """A grid of cards, as many to a row as fit. `large` ones have room for two pictures."""
    return tag("div", *items, class_="cards large" if large else "cards")


def bar(share: float) -> Html:
    """A bar for a table's cell, whose length is a share from 0 to 1."""
    return tag("div", class_="bar", style=f"width: {share:.1%}")


def table(header: Sequence[object], rows: Sequence[Sequence[object]], figures_from: int | None = None) -> Html:
    """A table. On a phone, each row of a wide one becomes a block, whose cells carry their columns' names.

    Numbers stand to the right: integers with separators, floats with one decimal. So do all columns from
    `figures_from` on, such as intervals.
    """
    numeric = [any(isinstance(row[column], int | float) for row in rows) for column in range(len(header))]
    if figures_from is not None:
        numeric[figures_from:] = [True] * (len(header) - figures_from)

    kinds = ["number" if is_number else "text" for is_number in numeric]
    head = tag("tr", *(tag("th", name, class_=kind) for name, kind in zip(header, kinds, strict=True)))
    lines = []
    for row in rows:
        cells = zip(row, header, kinds, strict=True)
        lines.append(tag("tr", *(tag("td", _format(cell), class_=kind, title=name) for cell, name, kind in cells)))
    is_wide = len(header) > MOST_PHONE_COLUMNS
    return tag("div", tag("table", head, *lines), class_="scrolls wide" if is_wide else "scrolls")


def render(title: str, *body: object, script: str = "") -> str:
    """The whole page, with the title as its heading. `script` runs once the body is there, and no other script can."""
    policy = ""
    if script:
        policy = f"; script-src 'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'"
        body = (*body, tag("script", Html(script)))
    head = f'{HEAD}{policy}">{tag("title", title)}<style>{STYLE}</style></head>'
    return f"{head}\n{tag('body', tag('h1', title), *body)}</html>\n"


def _format(cell: object) -> object:
    if isinstance(cell, float):
        return f"{cell:.1f}"
    return f"{cell:,}" if isinstance(cell, int) else cell


def _join(children: Iterable[object]) -> str:
    return "".join(child if isinstance(child, Html) else html.escape(str(child)) for child in children)


def _attributes(attributes: dict[str, object]) -> str:
    return "".join(f' {name.rstrip("_")}="{html.escape(str(value))}"' for name, value in attributes.items())
