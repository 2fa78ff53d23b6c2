"""The charts of the reports. Most are inline SVG or HTML, so that a run's report needs no plotting library."""

import io
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from infra import page
from infra.page import Html
from infra.wording import shortened

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SIDE, LEFT, TOP, BOTTOM = 100, 24, 5, 24  # the plotting square and its margins, in SVG units
MOST_POINTS = 300
BINS = 10
CORNER, LONGEST_CLASS = "true ↓ predicted →", 28
WIDTH, HEIGHT, MARGIN = 300, 150, 34  # of a chart of curves
COLOURS = ("#3b76c4", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
SAMPLES_IN_A_BIN, POSITIVES_IN_A_BIN = 30, 4  # on average; with fewer, the curve is noise


def roc_curve(scores: np.ndarray, truth: np.ndarray, decided: np.ndarray | None) -> Html:
    """One class's ROC curve, with a dot where its threshold puts it."""
    places = np.unique(-scores, return_inverse=True)[1]
    x, y = (np.append(0, np.bincount(places, side).cumsum() / side.sum()) for side in (~truth, truth))
    kept = np.unique(np.linspace(0, len(x) - 1, MOST_POINTS).round().astype(int))
    dots = [] if decided is None else [(decided[~truth].mean(), decided[truth].mean())]
    return _chart("1 − specificity", "sensitivity", list(zip(x[kept], y[kept], strict=True)), dots, 1)


def calibration_curve(probabilities: np.ndarray, truth: np.ndarray, observed: str = "share positive") -> Html:
    """The share of true cases against the mean probability, in bins of equally many samples."""
    count = int(np.clip(min(len(truth) // SAMPLES_IN_A_BIN, truth.sum() // POSITIVES_IN_A_BIN), 2, BINS))
    edges = np.quantile(probabilities, np.arange(1, count) / count)
    bins = np.searchsorted(edges, probabilities)  # equal probabilities share a bin
    points = [(probabilities[bins == at].mean(), truth[bins == at].mean()) for at in np.unique(bins)]
    top = next(top for top in (0.1, 0.2, 0.5, 1) if top >= np.max(points))
    return _chart("probability", observed, points, points, top)


def confusion_matrix(counts: np.ndarray, classes: Sequence[str]) -> Html:
    """A table with a row for each true class, shaded by each cell's share of its row."""
    classes = [shortened(name, LONGEST_CLASS) for name in classes]
    head = page.tag("tr", page.tag("th", CORNER), *(page.tag("th", page.tag("span", n)) for n in classes))
    rows = []
    for name, row in zip(classes, counts.tolist(), strict=True):
        shades = (f"background: rgb(59 118 196 / {0.7 * count / max(sum(row), 1):.2f})" for count in row)
        cells = (
            page.tag("td", f"{count:,}" if count else "", style=shade) for count, shade in zip(row, shades, strict=True)
        )
        rows.append(page.tag("tr", page.tag("th", name), *cells))
    digits = [len(f"{most:,}") for most in counts.max(0).tolist()]
    ems = (
        1 + 0.6 * max(*map(len, classes), len(CORNER)) + sum(max(0.65 * count, 1.5) + 0.7 for count in digits)
    )  # the row names, and each column with its padding
    return page.tag("div", page.tag("table", head, *rows, class_="matrix", style=f"--ems: {ems:.0f}"), class_="scrolls")


def plots(figures: Iterable["Figure"], alt: str) -> Html:
    """Matplotlib's figures, as many to a row as fit. Each should have one panel, so that a phone can show it."""
    return page.tag("div", *(page.picture(png(figure), alt, "png") for figure in figures), class_="plots")


def png(figure: "Figure") -> bytes:
    figure.savefig(file := io.BytesIO(), format="png")
    return file.getvalue()


def curves(lines: Mapping[str, Sequence[tuple[int, float]]], x_name: str, y_name: str) -> Html:
    """One chart and its legend, for as many of these lines as there are COLOURS. Each has at least one point."""
    shown = list(zip(lines.items(), COLOURS, strict=False))
    xs, ys = np.array([point for (_, points), _ in shown for point in points]).T
    last, low, high = max(xs.max(), 1), np.floor(ys.min()), np.floor(ys.max()) + 1

    def at(x: float, y: float) -> tuple[str, str]:
        return f"{MARGIN + WIDTH * x / last:.1f}", f"{TOP + HEIGHT * (high - y) / (high - low):.1f}"

    marks = [_path([at(0, y), at(last, y)], class_="frame") for y in np.linspace(low, high, 3)]
    marks += [page.tag("text", f"{y:g}", x=MARGIN - 11, y=at(0, y)[1], dy=3) for y in np.linspace(low, high, 3)]
    marks += [page.tag("text", f"{x:,.0f}", x=at(x, low)[0], y=TOP + HEIGHT + 12) for x in (0, last)]
    marks.append(page.tag("text", x_name, x=MARGIN + WIDTH / 2, y=TOP + HEIGHT + 14))
    marks.append(page.tag("text", y_name, transform=f"translate(8 {TOP + HEIGHT / 2}) rotate(-90)"))
    for (_, points), colour in reversed(shown):  # so that the first lies on top
        places = [at(*point) for point in points]
        marks.append(_path(places, class_="line", style=f"stroke: {colour}"))
        marks += [page.tag("circle", cx=x, cy=y, r=2, style=f"fill: {colour}") for x, y in places]
    size = f"0 0 {MARGIN + WIDTH + 26} {TOP + HEIGHT + 20}"
    chart = page.tag("svg", *marks, viewBox=size, role="img", class_="chart", **{"aria-label": f"{y_name} by {x_name}"})
    legend = [page.tag("div", page.tag("span", "● ", style=f"color: {colour}"), name) for (name, _), colour in shown]
    return page.tag("div", chart, page.tag("div", *legend), class_="curves")


def _path(places: Sequence[tuple[str, str]], **attributes: str) -> Html:
    return page.tag("polyline", points=" ".join(map(",".join, places)), **attributes)


def _chart(x_name: str, y_name: str, line: Sequence[tuple], dots: Sequence[tuple], top: float) -> Html:
    """A square with both axes from 0 to `top`, and its diagonal."""

    def at(x: float, y: float) -> tuple[str, str]:
        return f"{LEFT + SIDE * x / top:.1f}", f"{TOP + SIDE * (1 - y / top):.1f}"

    floor, middle = TOP + SIDE, TOP + SIDE / 2
    frame = [(0, 0), (top, 0), (top, top), (0, top), (0, 0), (top, top)]
    return page.tag(
        "svg",
        _path([at(*point) for point in frame], class_="frame"),
        _path([at(*point) for point in line], class_="line"),
        *(page.tag("circle", cx=x, cy=y, r=2.4) for x, y in (at(*dot) for dot in dots)),
        page.tag("text", "0", x=LEFT - 4, y=floor + 9),
        page.tag("text", f"{top:g}", x=LEFT + SIDE - 2, y=floor + 10),
        page.tag("text", f"{top:g}", x=LEFT - 9, y=TOP + 5),
        page.tag("text", x_name, x=LEFT + SIDE / 2, y=floor + 14),
        page.tag("text", y_name, x=LEFT - 8, y=middle, transform=f"rotate(-90 {LEFT - 8} {middle})"),
        viewBox=f"0 0 {LEFT + SIDE + 6} {floor + BOTTOM - 6}",
        role="img",
        class_="chart",
        **{"aria-label": f"{y_name} against {x_name}"},
    )
