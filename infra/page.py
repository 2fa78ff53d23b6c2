"""Self-contained HTML pages: one file, no script, nothing fetched. Any text that is not `Html` is escaped."""

import base64
import html
from collections.abc import Iterable, Sequence

STYLE = """
:root { color-scheme: light dark; --line: #8884; --faint: #8881; --accent: #3b76c4; }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 72rem; margin: 2rem auto; padding: 0 1rem; }
h1 { font-size: 1.6rem; margin-bottom: .3rem; overflow-wrap: anywhere; }
h2 { font-size: 1.15rem; margin-top: 2.2rem; padding-bottom: .2rem; border-bottom: 1px solid var(--line); }
table { border-collapse: collapse; margin: .8rem 0; }
th, td { padding: .25rem .7rem; text-align: left; vertical-align: top; border-bottom: 1px solid var(--line); }
td, p, figcaption { overflow-wrap: anywhere; }
.number { text-align: right; white-space: nowrap; font-variant-numeric: tabular-nums; }
.note { opacity: .7; font-size: .9em; }
.bar { height: .9rem; margin-top: .2rem; background: var(--accent); }
.cards { display: grid; grid-template-columns: repeat(auto-fill, minmax(13rem, 1fr)); gap: 1rem; }
figure { margin: 0; padding: .6rem; background: var(--faint); border-radius: .4rem; }
figure > div { display: flex; gap: .2rem; }
figure img { flex: 1; min-width: 0; height: 11rem; object-fit: contain; }
figcaption { max-height: 13rem; overflow-y: auto; font-size: .87em; }
figcaption p { margin: .4rem 0 0; }
img { max-width: 100%; }
.scrolls { overflow-x: auto; }
.figures td:not(.number) { min-width: 3em; }
.figures td:first-child { min-width: 8em; }
@media (max-width: 32rem) {
  .figures table { font-size: 11px; }
  .figures :is(td, th) { padding: .25rem .2rem; }
  .figures .number { white-space: normal; overflow-wrap: normal; }
  .figures td:first-child { min-width: 6em; }
}
.warning { padding: .4rem .7rem; border-left: 3px solid #d55e00; background: var(--faint); }
.cards.wide { grid-template-columns: repeat(auto-fill, minmax(min(20rem, 100%), 1fr)); }
.chart { flex: 1; min-width: 0; max-height: 13rem; font-size: 9px; text-anchor: middle; fill: currentColor; }
.chart .frame { fill: none; stroke: var(--line); }
.chart .line { fill: none; stroke: var(--accent); stroke-width: 1.5; }
.chart circle { fill: #d55e00; }
.curves { display: flex; flex-wrap: wrap; gap: 1rem; overflow-wrap: anywhere; }
.curves .chart { flex: 0 1 38rem; max-height: none; }
.lead { margin: 1rem 0; padding: .1rem 1rem; border-left: 3px solid var(--accent); background: var(--faint); }
.lead b { font-size: 1.25rem; }
.matrix td { text-align: center; padding: .25rem .45rem; white-space: nowrap; }
.matrix th { vertical-align: bottom; padding: .25rem .45rem; max-width: 16rem; overflow-wrap: anywhere; }
.matrix th:first-child { min-width: 7rem; }
.matrix th span { writing-mode: vertical-rl; rotate: 180deg; max-height: 10rem; }
details { margin: 1.2rem 0; }
"""
POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
# Every release's pages begin with this, which is how a command recognises a page that it may overwrite.
HEAD = (
    '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
    '<meta name="viewport" content="width=device-width, initial-scale=1">'
    f'<meta http-equiv="Content-Security-Policy" content="{POLICY}">'
)


class Html(str):
    """Markup that is safe as it is."""


def tag(name: str, *children: object, **attributes: object) -> Html:
    """An element. Write `class_` for `class`."""
    return Html(f"<{name}{_attributes(attributes)}>{_join(children)}</{name}>")


def note(text: object) -> Html:
    """A paragraph in small, faint type."""
    return tag("p", text, class_="note")


def picture(data: bytes, alt: str = "", kind: str = "jpeg") -> Html:
    """An inline image. `kind` is "jpeg", "png" or "svg+xml"."""
    source = f"data:image/{kind};base64,{base64.b64encode(data).decode()}"
    return Html(f"<img{_attributes({'src': source, 'alt': alt})}>")


def card(pictures: Iterable[Html], *lines: object) -> Html:
    """A card: pictures side by side, over a paragraph for each line."""
    paragraphs = (line if isinstance(line, Html) else tag("p", line) for line in lines)
    return tag("figure", tag("div", *pictures), tag("figcaption", *paragraphs))


def cards(items: Iterable[Html]) -> Html:
    """A grid of cards, as many to a row as fit."""
    return tag("div", *items, class_="cards")


def bar(share: float) -> Html:
    """A bar for a table's cell, whose length is a share from 0 to 1."""
    return tag("div", class_="bar", style=f"width: {20 * share:.2f}rem")


def table(header: Sequence[object], rows: Sequence[Sequence[object]], figures_from: int | None = None) -> Html:
    """A table that scrolls sideways where it does not fit.

    Numbers stand to the right: integers with separators, floats with one decimal. So do all columns from
    `figures_from` on, such as intervals.
    """
    numeric = [any(isinstance(row[column], int | float) for row in rows) for column in range(len(header))]
    if figures_from is not None:
        numeric[figures_from:] = [True] * (len(header) - figures_from)

    def line(cell_tag: str, cells: Sequence[object]) -> Html:
        styles = ({"class_": "number"} if is_number else {} for is_number in numeric)
        return tag("tr", *(tag(cell_tag, _format(cell), **style) for cell, style in zip(cells, styles, strict=True)))

    return tag(
        "div",
        tag("table", line("th", header), *(line("td", row) for row in rows)),
        class_="scrolls" if figures_from is None else "scrolls figures",
    )


def render(title: str, *body: object) -> str:
    """The whole page, with the title as its heading."""
    return f"{HEAD}{tag('title', title)}<style>{STYLE}</style></head>\n{tag('body', tag('h1', title), *body)}</html>\n"


def _format(cell: object) -> object:
    if isinstance(cell, float):
        return f"{cell:.1f}"
    return f"{cell:,}" if isinstance(cell, int) else cell


def _join(children: Iterable[object]) -> str:
    return "".join(child if isinstance(child, Html) else html.escape(str(child)) for child in children)


def _attributes(attributes: dict[str, object]) -> str:
    return "".join(f' {name.rstrip("_")}="{html.escape(str(value))}"' for name, value in attributes.items())
