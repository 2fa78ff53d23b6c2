"""Which members of a sample are its images, its texts and its labels, and what they hold."""

import io
import re
from collections.abc import Collection
from tokenize import TokenError
from typing import NamedTuple

import numpy as np

from pipeline.formats.tables import whole_number
from pipeline.sources.table.values import as_list, cut_labels, labels_in, unbracketed
from pipeline.sources.webdataset.members import is_image_field

TEXT_ENDINGS = ("txt", "text", "caption")
LABEL_ENDINGS = ("cls", "cls2", "class", "label", "labels")
LABEL_ARRAY = re.compile(r"(labels?|class(es)?|cls|targets?)\.npy")
MAX_ARRAY_BYTES = 2**18  # of labels: ImageNet-21k's take 175 kB as 64-bit integers


class Fields(NamedTuple):
    """The fields that are read, by what they hold. `facts` is that of the JSON object."""

    text: str | None
    label: str | None
    facts: str | None


def choose_fields(found: Collection[str], text: str | None, label: str | None, numbers_classes: bool) -> Fields:
    """The fields to read in a tar: those that the user gave, or the usual ones, or the only one of each kind.

    Args:
        found: The fields that the tar has.
        text, label: The user's choice: a field, '' for none, or None.
        numbers_classes: Whether the data set is known to have classes. If not, a plain .npy holds features.
    """

    def only(usual: str, others: list[str]) -> str | None:
        return usual if usual in found else others[0] if len(others) == 1 else None

    labels = [name for name in found if ending(name) in LABEL_ENDINGS or LABEL_ARRAY.fullmatch(name)]
    labels += [name for name in found if re.fullmatch(r"(labels?|class)\.txt", name)]
    labels = labels or [name for name in found if numbers_classes and ending(name) == "npy"]
    texts = [name for name in found if ending(name) in TEXT_ENDINGS and name not in (*labels, label)]
    return Fields(
        (only("txt", texts) if label != "txt" else None) if text is None else text or None,
        only("cls", labels) if label is None else label or None,
        only("json", [name for name in found if ending(name) == "json"]),
    )


def ending(field: str) -> str:
    return field.rpartition(".")[2]


def image_fields(fields: Collection[str]) -> list[str]:
    """`jpg`, `1.jpg` and so on. Another, such as `input.png`, is the picture only if nothing else is."""
    images = list(filter(is_image_field, fields))
    plain = [name for name in images if "." not in name]
    named = sorted(images, key=lambda name: bool(re.search("mask|seg|depth|label|target|output", name)))
    return plain[:1] + [name for name in images if re.fullmatch(r"\d+\.\w+", name)] or named[:1]


def labels_in_text(text: str, separators: str) -> list[str] | None:
    """The labels of a member such as .cls: names, a list, or numbers with anything between. None if there is none."""
    items = as_list(text)
    if items is None:
        if separators and (inner := unbracketed(text.strip())) != text.strip():
            text, separators = inner, f"{separators},"
        if re.fullmatch(r"[-\d.,;|\s]*", text):
            items = re.findall(r"-?[\d.]+", text)
        else:
            items = [label for line in text.splitlines() for label in cut_labels(line, separators)]
        if not items:
            return None
    return [whole_number(label) for label in labels_in(items) if label]


def labels_in_array(data: bytes) -> list[str]:
    """The numbers in a .npy file. Raises ValueError if it holds anything else: it is never unpickled."""
    stream = io.BytesIO(data)
    major, _ = np.lib.format.read_magic(stream)
    read_header = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
    try:
        _, _, kind = read_header(stream)
    except (SyntaxError, TokenError) as error:
        raise ValueError(f"its header is damaged: {error}") from None
    if kind.kind not in "biuf":
        raise ValueError(f"it holds {kind}, and not numbers")
    values = np.frombuffer(stream.read(), kind)  # and not np.load, which would allocate whatever the header says
    if not (np.isfinite(values) & (values == np.round(values.astype(float)))).all():
        raise ValueError("it holds fractions, and not labels")
    return [str(int(value)) for value in values]
