"""Names of files and classes, as a person reads them."""

import re
import unicodedata

# NUL, the soft hyphen, the zero-width space, the marks of direction, the word joiner and the byte-order mark.
# The zero-width joiners are left, since they change how Persian and emoji are drawn.
INVISIBLE = dict.fromkeys(map(ord, "\0\xad\u200b\u200e\u200f\u202a\u202b\u202c\u2060\ufeff"))
FULL_WIDTH = {code + 0xFEE0: code for code in range(0x21, 0x7F)}  # ASCII as East Asian keyboards type it
SURNAME_PREFIXES = {"Mc", "Mac", "De", "Di", "Du", "La", "Le"}


def tidy_name(name: str) -> str:
    """One spelling for all that look the same: accents composed, single plain spaces, and nothing invisible."""
    if not (name.isascii() and name.isprintable()):
        name = unicodedata.normalize("NFC", name.translate(INVISIBLE))
    return " ".join(name.split())


def name_key(name: str) -> str:
    """What two names share if a person takes them for one. Letter case and width play no part."""
    return tidy_name(name if name.isascii() else name.translate(FULL_WIDTH)).casefold()


def readable_name(class_id: str) -> str:
    """A class's id as a prompt has it: `sea_lion` gives "sea lion", and `AnnualCrop` gives "Annual Crop"."""
    parts = tidy_name(class_id).split("_")
    # An id with spaces is already written for people, so its PlayStation is meant.
    return " ".join(parts if " " in tidy_name(class_id) else map(_words_apart, parts))


def _words_apart(text: str) -> str:
    """Capitalised words that were run together, with spaces between. iPhone, McIntosh and T-Shirt are not such."""
    words = re.findall(r".[^A-Z]*", text)
    are_words = all(re.fullmatch(r"[^\W\d_]{2,}\d*", word) for word in words)
    return " ".join(words) if words and are_words and words[0] not in SURNAME_PREFIXES else text
