"""Sentences made from class names: training draws them for labelled images, and zero-shot averages over them."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from infra.errors import UserError
from infra.storage import Location

if TYPE_CHECKING:
    from torch import Tensor

NAME = "{}"
PAIR = "|"
MAX_FILE_BYTES = 2**20
# Words that a chest radiologist uses, and a photo's caption does not.
CHEST_WORDS = re.compile(
    r"pneumonia|pneumothora|cardiomegaly|cardiomediastin|atelecta|effusion|consolidation|emphysema|tuberculosis|covid"
    r"|pleura|pulmonary|\blungs?\b|\bcxr\b|chest (x.?ray|radiograph|film)",
    re.IGNORECASE,
)
CHEST_SHARE = 0.2  # of the names or texts
# A model reads "no normal" as one more sentence of a normal report. On Open-i's val split, the class normal has an AUC
# of 26 by its own pairs, and of 75 as the opposite of a disease.
NORMAL_NAMES, DISEASE = ("normal", "healthy", "no finding", "no findings"), "disease"
CHEST_PAIRS = ("chest-pairs", "chest-reports")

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
    "chest-pairs": [
        "{} | no {}",
        "There is {}. | There is no {}.",
        "{} is seen. | No {} is seen.",
        "{} is present. | No {} is present.",
        "Evidence of {}. | No evidence of {}.",
        "Impression: {}. | Impression: no {}.",
    ],
    # Reports deny a finding in the course of calling the film normal, and so do most of these.
    "chest-reports": [
        "{} | no {}",
        "There is {}. | No {} or other acute abnormality.",
        "{} is seen. | The lungs are clear, without {}.",
        "{} is present. | Normal chest, with no {}.",
        "Evidence of {}. | No acute disease or {}.",
        "Impression: {}. | Negative for {}.",
    ],
}


@dataclass(frozen=True)
class Prompts:
    """Templates with {} for a class's name. Either each line is one template, or each is `template | negation`."""

    lines: list[str]

    @classmethod
    def of(cls, choice: str | Sequence[str]) -> Self:
        """The prompts that `choice` names: a key of TEMPLATES, a file with one a line, or the lines themselves.

        Raises:
            UserError: There is no such file, a template has no {}, or only some lines are pairs.
        """
        if not isinstance(choice, str):
            return cls(_checked(choice, "The list of prompts"))
        if choice in TEMPLATES:
            return cls(list(TEMPLATES[choice]))
        file = Location(choice)
        if not file.is_file():
            raise UserError(
                f"There is no file of prompts {file}. Give {', '.join(TEMPLATES)}, or a file with one a line."
            )
        if file.size() > MAX_FILE_BYTES:
            raise UserError(f"{file} has over {MAX_FILE_BYTES:,} bytes. Give a file with one template a line.")
        return cls(_checked(file.read_text().splitlines(), str(file)))

    def __str__(self) -> str:
        """The name of a built-in set, or else the first template and how many follow."""
        if name := next((name for name, lines in TEMPLATES.items() if lines == self.lines), None):
            return name
        return f"{self.lines[0]!r} and {len(self.lines) - 1:,} more" if self.lines[1:] else repr(self.lines[0])

    @property
    def are_pairs(self) -> bool:
        return len(_sides(self.lines[0])) == 2

    @property
    def templates(self) -> list[str]:
        """The templates that describe an image of the class, so without the negations."""
        return [_sides(line)[0] for line in self.lines]

    def class_weights(self, names: Sequence[str], embed: Callable[[list[str]], Tensor]) -> Tensor:
        """float64 [classes, dim], whose product with an image's unit embedding is the image's score for each class.

        The score is the cosine with the mean embedding of a class's prompts. With pairs, the cosine with that of their
        negations is subtracted, as in CheXzero (Tiu et al. 2022). With the built-in pairs, a class such as "normal" is
        scored as the opposite of "disease".

        Args:
            names: A name for each class.
            embed: Gives the unit embeddings of texts.
        """
        from torch.nn import functional as F

        # A short run keeps only some lines.
        are_chest_pairs = any(self.lines == TEMPLATES[name][: len(self.lines)] for name in CHEST_PAIRS)
        is_normal = [are_chest_pairs and name.casefold() in NORMAL_NAMES for name in names]
        names = [DISEASE if normal else name for name, normal in zip(names, is_normal, strict=True)]
        sides = list(zip(*map(_sides, sorted(self.lines)), strict=True))
        texts = [prompt(template, [name]) for side in sides for name in names for template in side]
        means = F.normalize(embed(texts).unflatten(0, (len(sides), len(names), -1)).mean(2).double(), dim=2)
        weights = means[0] - means[1] if self.are_pairs else means[0]
        weights[is_normal] *= -1
        return weights


def speak_of_chests(texts: Sequence[str]) -> bool:
    """Whether these class names or texts are about chest films."""
    return sum(bool(CHEST_WORDS.search(text)) for text in texts) >= max(CHEST_SHARE * len(texts), 1)


def prompts_for_names(names: Sequence[str], own: Sequence[str] | None) -> Prompts:
    """The default prompts for pictures that are in no data set: the model's `own`, or those that suit the names."""
    return Prompts.of(own or ("chest" if speak_of_chests(names) else "photo"))


def prompt(template: str, names: Sequence[str]) -> str:
    """The template with the names of one or more classes in place of {}. Any other brace is text."""
    *others, last = names or ["none of these"]
    return template.replace(NAME, f"{', '.join(others)} and {last}" if others else last)


def _sides(line: str) -> list[str]:
    """A template and its negation, or the line alone. A bar is only text unless both of its sides have a {}."""
    sides = [side.strip() for side in line.split(PAIR)]
    return sides if len(sides) == 2 and all(NAME in side for side in sides) else [line]


def _checked(lines: Sequence[str], origin: str) -> list[str]:
    """The distinct templates. An error quotes no line, since a file that was given by mistake may hold reports."""
    lines = [line if NAME in line else line.replace("{c}", NAME) for line in lines]  # as CLIP_benchmark writes it
    found = {number: line.strip() for number, line in enumerate(lines, 1) if line.strip()}
    cure = f"Write {NAME} where the class name goes, as in 'a photo of a {NAME}.'"
    if not found:
        raise UserError(f"{origin} holds no template. {cure}")
    if nameless := [number for number, line in found.items() if NAME not in line]:
        raise UserError(f"{origin} has a template with no {NAME}, on line {nameless[0]}. {cure}")
    singles = [number for number, line in found.items() if len(_sides(line)) == 1]
    if 0 < len(singles) < len(found):
        raise UserError(
            f"{origin} has pairs, but line {singles[0]} is not a pair. "
            f"Pair every line or none, as in 'There is {NAME}. {PAIR} There is no {NAME}.'"
        )
    return list(dict.fromkeys(found.values()))
