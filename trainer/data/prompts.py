"""Sentences made from class names: training draws them for labelled images, and zero-shot averages over them."""

from collections.abc import Sequence

from infra.errors import UserError
from infra.storage import Location
from pipeline.dataset.reader import DataSet

NAME = "{}"
MAX_FILE_BYTES = 2**20
CHEST_SOURCES = ("mimic-cxr", "chexpert", "chexpert-8x200", "open-i")

TEMPLATES = {
    "photo": [
        "{}",
        "a photo of the {}.",
        "this picture shows a {}.",
        "a {} in a snapshot.",
        "there is a {} here.",
        "a {} seen up close.",
        "a {} seen from far away.",
        "a small, grainy shot of a {}.",
        "a sharp, well-lit shot of a {}.",
        "a {} in its usual surroundings.",
        "someone photographed this {}.",
        "an image whose subject is a {}.",
    ],
    # Each must also read well with "No Finding" and "Support Devices".
    "chest": [
        "{}",
        "Impression: {}.",
        "Findings: {}.",
        "There is {}.",
        "{} is seen.",
        "{} is present.",
        "The chest radiograph shows {}.",
        "This film demonstrates {}.",
        "A chest X-ray with {}.",
        "The appearance is consistent with {}.",
        "{} is noted on this study.",
        "The examination reveals {}.",
    ],
}


def templates(dataset: DataSet, choice: str | list[str] | None) -> list[str]:
    """The templates that `choice` names: "photo", "chest", a file, a list, or None for those that suit the source."""
    if choice is None:
        choice = "chest" if is_chest(dataset) else "photo"
    if not isinstance(choice, str):
        return _checked(choice, "The list of prompts")
    if choice in TEMPLATES:
        return list(TEMPLATES[choice])
    file = Location(choice)
    if not file.is_file():
        raise UserError(f"There is no file of prompts {file}. Give {', '.join(TEMPLATES)}, or a file with one a line.")
    if file.size() > MAX_FILE_BYTES:
        raise UserError(f"{file} has over {MAX_FILE_BYTES:,} bytes. Give a file with one template a line.")
    return _checked(file.read_text().splitlines(), str(file))


def prompt(template: str, names: Sequence[str]) -> str:
    """The template with the names of one or more classes in place of {}. Any other brace is text."""
    *others, last = names or ["none of these"]
    return template.replace(NAME, f"{', '.join(others)} and {last}" if others else last)


def is_chest(dataset: DataSet) -> bool:
    return dataset.manifest["settings"]["source"] in CHEST_SOURCES


def _checked(lines: Sequence[str], origin: str) -> list[str]:
    found = list(dict.fromkeys(line.strip() for line in lines if line.strip()))
    cure = f"Write {NAME} where the class name goes, as in 'a photo of a {NAME}.'"
    if not found:
        raise UserError(f"{origin} holds no template. {cure}")
    if nameless := [line for line in found if NAME not in line]:
        raise UserError(f"{origin} has a template with no {NAME}: {nameless[0][:80]!r}. {cure}")
    return found
