"""Attributes, such as type and colour, of which a sample has one class each. Such a class has the id COLUMN=VALUE."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence

from pipeline.formats.names import name_key, readable_name, tidy_name

SEPARATOR = "="


def attribute_named(column: str) -> str:
    """The name of the attribute that a column holds."""
    return tidy_name(column.replace(SEPARATOR, " "))


def class_of(attribute: str, value: str) -> str:
    """The id of one of an attribute's classes."""
    return f"{attribute}{SEPARATOR}{value}"


def attribute_of(class_id: str) -> str:
    """The attribute that a class belongs to, as its id spells it."""
    return class_id.partition(SEPARATOR)[0]


def value_of(class_id: str) -> str:
    """A class as its column has it: Blue for colour=Blue."""
    return class_id.partition(SEPARATOR)[2]


def by_attribute(names: Iterable[str], classes: Iterable[str]) -> dict[str, list[str]]:
    """The ids among `classes` of each of these attributes that has any. Letter case plays no part."""
    spellings: dict[str, str] = {}
    for name in names:
        spellings.setdefault(name_key(name), name)
    found: dict[str, list[str]] = {name: [] for name in spellings.values()}
    for class_id in classes:
        if value_of(class_id) and (owner := spellings.get(name_key(attribute_of(class_id)))):
            found[owner].append(class_id)
    return {name: own for name, own in found.items() if own}


def columns_of(attributes: Mapping[str, Collection[str]], classes: Sequence[str]) -> dict[str, list[int]]:
    """The positions in `classes` of each attribute's classes, ascending. An attribute with none there is left out."""
    positions = {class_id: position for position, class_id in enumerate(classes)}
    found = {name: sorted(positions[each] for each in own if each in positions) for name, own in attributes.items()}
    return {name: own for name, own in found.items() if own}


def prompt_names(classes: Collection[str]) -> dict[str, list[str]]:
    """What prompts call each class of some attributes.

    That is its value or, if the value says little alone or another attribute has it too, as with 42, XL or other, the
    attribute's name and then its value.
    """
    uses = Counter(value_of(class_id).casefold() for class_id in classes)
    names = {}
    for class_id in classes:
        attribute = readable_name(attribute_of(class_id)).lower()
        value = readable_name(value_of(class_id))
        if value in ("yes", "no"):
            names[class_id] = [attribute if value == "yes" else f"not {attribute}"]
        elif uses[value_of(class_id).casefold()] > 1 or not re.search(r"[^\W\d]{3}|[^\x00-\x7f]", value):
            names[class_id] = [f"{attribute} {value}"]
        else:
            names[class_id] = [value]
    return names
