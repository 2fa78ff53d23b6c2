"""The top of the page of `unireco check`: the problems as cards, with ticks that are saved for `train --exclude`."""

import html
import json
from collections.abc import Iterator
from typing import NamedTuple

from infra import page
from infra.commands import spelled
from infra.page import Html, tag
from infra.spreadsheet import csv_lines
from infra.wording import shortened
from pipeline.checking.problems import CAPTION, COPY, LABEL, NEAR_COPY, Findings, Problem, split_numbers
from pipeline.dataset.reader import DataSet, Sample
from pipeline.formats.images import to_jpeg

CARDS, OPEN_CARDS = 120, 12  # in each section
TEXTS_TO_SHOW, CHARACTERS_TO_SHOW = 5, 400
THUMBNAIL_SIZE = 192
SAVED_FILE = "exclude.csv"
ACROSS = "across"

SECTIONS = {
    ACROSS: (
        "Twins in two splits",
        "A score is too good if the model has trained on a twin of what it is tested on. Leave out the left one.",
    ),
    COPY: (
        "Copies",
        "These have the same pictures and texts. Leave out the left one, unless its class is the right one.",
    ),
    NEAR_COPY: ("Near copies", "These may be crops, edits or other shots of one thing. Leave out the left one."),
    LABEL: ("Doubtful labels", "A classifier that learned from the other samples disagrees with these labels."),
    CAPTION: ("Doubtful captions", "These texts fit their picture about as badly as another picture's would."),
}

# A tick's value is its sample's line of the CSV, as JSON, since HTML would change the line breaks in an id.
SCRIPT = """
const ticks = [...document.querySelectorAll("input")], save = document.querySelector("#save"), lines = new Set();
function setTicks(some, isOn) {
  for (const tick of some) isOn ? lines.add(tick.value) : lines.delete(tick.value);
  for (const tick of ticks) tick.checked = lines.has(tick.value);
  document.querySelector("#count").textContent = lines.size;
  save.disabled = !lines.size;
}
for (const tick of ticks) tick.addEventListener("change", () => setTicks([tick], tick.checked));
for (const button of document.querySelectorAll("section button")) {
  const section = button.closest("section"), own = [...section.querySelectorAll("input.suggested")];
  button.addEventListener("click", () => {
    section.querySelector("details")?.setAttribute("open", "");
    setTicks(own, !own.every(tick => tick.checked));
  });
}
save.addEventListener("click", () => {
  const link = document.createElement("a"), parts = ["id,data\\n", ...[...lines].map(line => JSON.parse(line))];
  link.href = URL.createObjectURL(new Blob(parts, {type: "text/csv"}));
  link.download = save.value;
  link.click();
});
addEventListener("pageshow", () => setTicks(ticks.filter(tick => tick.checked), true));
"""


class Section(NamedTuple):
    """A key of SECTIONS, and its problems, the surest first."""

    key: str
    problems: list[Problem]

    @property
    def title(self) -> str:
        return SECTIONS[self.key][0]


def sections_of(dataset: DataSet, findings: Findings) -> list[Section]:
    """A section for each kind that was looked for, after one for the twins that cross splits."""
    splits = split_numbers(dataset)
    by_key: dict[str, list[Problem]] = {key: [] for key in (ACROSS, *findings.problems)}
    for kind, problems in findings.problems.items():
        for problem in problems:
            crosses = problem.twin is not None and splits[problem.row] != splits[problem.twin]
            by_key[ACROSS if crosses else kind].append(problem)
    return [Section(key, sorted(own, key=lambda problem: -problem.score)) for key, own in by_key.items()]


def problem_sections(dataset: DataSet, findings: Findings, listing: str | None) -> Iterator[Html]:
    """The counts, and then the cards. `listing` is the name of the CSV with all the problems, if there is one."""
    sections = sections_of(dataset, findings)
    counts = [
        (tag("a", each.title, href=f"#{each.key}") if each.problems else each.title, len(each.problems))
        for each in sections
    ]
    yield tag("div", page.table(("problem", "samples"), counts), *map(page.note, findings.notes), class_="lead")
    if not any(section.problems for section in sections):
        return
    command = tag("code", spelled("train", "--data", dataset.location, "--exclude", SAVED_FILE))
    whole = [" To leave out all that are listed, give it ", page.link(listing), "."] if listing else []
    yield tag("p", "Tick the samples to leave out of training, save the file, and run ", command, ".", *whole)
    save = tag("button", f"Save {SAVED_FILE}", id="save", value=SAVED_FILE, disabled="")
    yield tag(
        "div",
        tag("p", save, " ", tag("b", 0, id="count"), " ticked", class_="toolbar"),
        *(_section(dataset, section, listing) for section in sections if section.problems),
    )


def thumbnail(jpeg: bytes, name: str) -> Html:
    return page.picture(to_jpeg(jpeg, size=THUMBNAIL_SIZE, dicom="window"), name)


def shorten(text: str) -> str:
    return shortened(text, CHARACTERS_TO_SHOW)


def _section(dataset: DataSet, section: Section, listing: str | None) -> Html:
    shown, large = section.problems[:CARDS], section.key != LABEL
    cards = [_card(dataset, problem, section.key) for problem in shown]
    parts = [
        tag("h2", f"{section.title}: {len(section.problems):,}"),
        tag("p", SECTIONS[section.key][1], " The surest come first."),
        page.part_of(len(shown), len(section.problems), section.title.lower(), listing),
        tag("p", tag("button", f"Tick or clear all {len(shown):,}")),
        page.cards(cards[:OPEN_CARDS], large=large),
    ]
    if rest := cards[OPEN_CARDS:]:
        parts.append(page.folded(f"{len(rest):,} more", page.cards(rest, large=large)))
    return tag("section", *parts, id=section.key)


def _card(dataset: DataSet, problem: Problem, key: str) -> Html:
    score = page.note(f"score {problem.score:.2f}")
    if problem.twin is not None:
        sides = []
        for row, image in zip((problem.row, problem.twin), problem.images, strict=True):
            sample = dataset.read(row)
            lines = [*sample.texts[:1], *([", ".join(sample.classes)] if sample.classes else [])]
            sides.append(_choice(dataset, row, sample, image, row == problem.row, *map(shorten, lines)))
        return tag("figure", tag("div", *sides), tag("figcaption", score))
    sample = dataset.read(problem.row)
    said = _label_lines(problem) if key == LABEL else _caption_lines(sample, problem.text)
    return tag("figure", _choice(dataset, problem.row, sample, 0, True, *said), tag("figcaption", score))


def _choice(dataset: DataSet, row: int, sample: Sample, image: int, is_suggested: bool, *lines: str) -> Html:
    """A sample's picture, id and `lines`, all of which tick it when clicked."""
    line = csv_lines([(sample.id, dataset.name)])
    kind = "suggested" if is_suggested else "twin"
    tick = Html(f'<input type="checkbox" class="{kind}" value="{html.escape(json.dumps(line))}">')
    split = tag("b", dataset.take("split", [row])[0].as_py())
    parts = [
        tag("span", tick, " ", split),
        *(tag("span", each) for each in lines),
        tag("span", sample.id, class_="note"),
    ]
    return tag("label", thumbnail(sample.images[image], sample.id), *parts)


def _label_lines(problem: Problem) -> list[Html]:
    given, likelier = problem.given or f"no {problem.likelier}", problem.likelier or f"no {problem.given}"
    return [tag("span", "given: ", tag("mark", given)), tag("span", "likelier: ", tag("b", likelier))]


def _caption_lines(sample: Sample, worst: int | None) -> list[str]:
    """The doubtful texts, marked, and then the sample's others."""
    if worst is None:
        lines: list[str] = [tag("mark", shorten(text)) for text in sample.texts]
    else:
        lines = [tag("mark", shorten(sample.texts[worst]))]
        lines += map(shorten, sample.texts[:worst] + sample.texts[worst + 1 :])
    if len(lines) > TEXTS_TO_SHOW:
        lines[TEXTS_TO_SHOW:] = [f"and {len(lines) - TEXTS_TO_SHOW:,} more"]
    return lines
