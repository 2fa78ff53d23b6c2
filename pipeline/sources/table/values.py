"""The items of a cell: its texts, labels or paths, however the list of them is written."""

import ast
import re
import unicodedata
import warnings
from collections.abc import Sequence
from typing import Any

from infra.nesting import parse_json
from pipeline.formats.limits import MAX_TEXT_CHARACTERS
from pipeline.formats.tables import NotText, as_text
from pipeline.sources.files import IMAGE_EXTENSIONS, is_image_name

QUOTED = r"""(?:'(?:[^'\\]|\\.)*+'?+|"(?:[^"\\]|\\.)*+"?+)"""  # if it is not closed, to the end
# What NumPy, pandas and torch print beyond Python's literals: types around values, nan, and lists with no commas.
TYPES = re.compile(rf"({QUOTED})|\b(?:(?:np|numpy)\.\w+|array|tensor|list)(?=\()|,\s*+dtype=[^)]*+|\b(nan)\b")
ITEM = re.compile(rf"""({QUOTED}|[\w.]++|[])}}])(\s++(?=[-\w'"[({{]))?""")
ARRAYS = ("array([", "tensor([")
STARTS_AS_DATA = re.compile(rf"""[\[\s]*+\{{\s*+{QUOTED}\s*+:|\[[\[\s]*+{QUOTED}[\s,]++['"]""")
ENDS_AS_PROSE = re.compile(r"""[]}][^][{}'"]*+\Z(?<![]}])""")
BETWEEN_PATHS = re.compile(rf"(\.(?:{'|'.join(sorted(IMAGE_EXTENSIONS))}))(?: *[,;|\n]\s*| +)", re.IGNORECASE)
# The keys under which an object holds what a cell is read for.
TEXT_KEYS = ("caption", "text", "raw", "sentence")
LABEL_KEYS = ("label", "name", "class", "category")
PATH_KEYS = ("path", "file_name", "filename")
ANSWERING = ("gpt", "assistant")


def composed(name: str) -> str:
    """An accent is typed as part of its letter or after it, and that must not make two classes or two patients."""
    return unicodedata.normalize("NFC", name)


def as_list(value: object) -> list | None:
    """The items of a cell that is a list or an object, or holds one as JSON, Python or NumPy writes it."""
    if isinstance(value, str):
        value = _parsed(value.strip())
    if isinstance(value, dict):
        return [value]
    return value if isinstance(value, list) else None


def texts_in(value: object) -> list[str]:
    """A cell's texts. Of a conversation, as LLaVA and OpenAI write one, these are the answers.

    Raises:
        NotText: It holds an object with no text, or a list or an object that cannot be read.
    """
    if isinstance(value, str) and value[:1].isalnum() and not value.startswith(ARRAYS):  # as most are, and so no list
        return [value.strip()]
    items = as_list(value)
    if items is None:
        text = as_text(value)
        if len(text) <= MAX_TEXT_CHARACTERS and STARTS_AS_DATA.match(text) and not ENDS_AS_PROSE.search(text):
            raise NotText("a list or an object that is cut short or cannot be read")
        return [text]
    if isinstance(value, str) and not re.search("['\"]", value) and any(item is not None for item in items):
        return [value.strip()]  # a caption such as "[1]" is no list
    return [text for item in items for text in _texts_of(item)]


def captions_of(facts: object) -> list[str]:
    """The captions in a JSON object that describes an image, such as img2dataset's."""
    if not isinstance(facts, dict):
        return []
    found = next(filter(None, map(facts.get, ("captions", "caption", "text"))), None)
    return [] if found is None else _texts_of(found)


def labels_in(items: list) -> list[str]:
    """The labels in a cell's list. Raises NotText for an object with no label."""
    return [composed(as_text(_under(label, LABEL_KEYS))) for item in items for label in _chosen(item)]


def cut_labels(text: str, separators: str) -> list[str]:
    """The labels in a text that is no list."""
    return [label.strip() for label in (re.split(f"[{re.escape(separators)}]", text) if separators else [text])]


def unbracketed(text: str) -> str:
    """What is inside a list without quotes, such as [cat, dog]. Any other text is given back."""
    return text[1:-1] if re.fullmatch(r"\[[^][]*\]|\{[^{}]*\}|\([^()]*\)", text) else text


def paths_in(value: object) -> list[str]:
    """A cell's paths: one, a list, or several with separators between. Raises NotText for an object with no path."""
    if isinstance(value, str) and value[:1].isalnum() and value.count(".") < 2:  # as most are, and so just one
        return [value.strip()]
    items = as_list(value)
    if items is not None:
        return [as_text(_under(item, PATH_KEYS)) for item in items]
    text = as_text(value)
    if text.count(".") < 2:
        return [text]
    paths = BETWEEN_PATHS.sub("\\1\0", text).rstrip("\0").split("\0")
    return paths if "\0" not in text and all(map(is_image_name, paths)) else [text]


def _texts_of(item: Any) -> list[str]:
    if isinstance(item, list):
        return [text for inner in item for text in _texts_of(inner)]
    if isinstance(item, dict) and (speaker := item.get("from") or item.get("role")):
        return _texts_of(item.get("value", item.get("content"))) if speaker in ANSWERING else []
    text = _under(item, TEXT_KEYS)
    return _texts_of(text) if isinstance(text, list) else [as_text(text)]


def _chosen(item: Any) -> list:
    """The labels of Label Studio's choices, or of its taxonomy, where each is a path. Any other item is one label."""
    labels = _under(item, ("choices", "taxonomy"))
    if labels is item or not isinstance(labels, list):
        return [item]
    return [" / ".join(map(as_text, label)) if isinstance(label, list) else label for label in labels]


def _under(item: Any, keys: Sequence[str]) -> Any:
    """What an object holds under the first of `keys` that it has. Anything else is given back."""
    return next((item[key] for key in keys if key in item), item) if isinstance(item, dict) else item


def _parsed(text: str) -> object:
    is_enclosed = text[:1] + text[-1:] in ("[]", "{}", "()") or text.startswith(ARRAYS)
    if not is_enclosed or len(text) > MAX_TEXT_CHARACTERS:
        return None
    for parse in (parse_json, _parse_printed):
        try:
            with warnings.catch_warnings(action="ignore"):
                value = parse(text)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
        if isinstance(value, tuple | set) and value and all(isinstance(item, str) for item in value):
            return sorted(value) if isinstance(value, set) else list(value)
        is_data = (isinstance(value, dict) and bool(value)) or (isinstance(value, list) and ... not in value)
        return value if is_data else None
    return None


def _parse_printed(text: str) -> object:
    if not text.startswith("("):  # as a caption may, and no array does
        text = TYPES.sub(lambda match: match[1] or ("None" if match[2] else ""), text)
        text = ITEM.sub(lambda match: f"{match[1]}," if match[2] else match[1], text)
    return ast.literal_eval(text)
