"""Tell the user which files beside the images were not used, and what would use them."""

import hashlib
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import compress, islice

import numpy as np

from infra.errors import UserError
from infra.wording import counted
from pipeline.sources.files import Select, base_name, extension, is_image_name, stem
from pipeline.sources.split_names import split_of_file

NOT_DATA = re.compile(
    r"(readme|licen[cs]e|citation|copying|changelog|notice|sha\d*sums?|md5sums?|dicomdir|thumbs\.db|desktop\.ini).*"
    r"|~\$.*|.*_stats\.json|.*\.(md|log|out|py|ipynb|sh|pdf|html|ya?ml)"
)
# Each kind of file: the pattern of its name, and what is said of it unless the source knows better.
KINDS = {
    "list of class names": (
        r".*(class.?(names|index|es)|label.?(map|names)|to.?name|synset|words|categories).*\.(txt|json|csv)|.*\.names",
        "`folder` and `webdataset` take one as --class_names",
    ),
    "COCO file": (
        r"(captions_|instances_|dataset_(coco|flickr)).*\.json|.*\.coco\.json",
        "the source `coco` reads captions",
    ),
    "table": (r".*\.(csv|tsv|jsonl?|ndjson|parquet|xlsx?|txt)(\.gz)?", "the source `table` reads one"),
    "tar": (r".*\.(tar|tar\.gz|tgz)", "the source `webdataset` reads tars"),
    "archive": (r".*\.(zip|7z|rar)", "unpack it first"),
    "other file": (r".*", "no source reads that kind"),
}
CURES = {kind: cure for kind, (_, cure) in KINDS.items()} | {
    "image": "nothing names it",
    "sidecar": "`folder --sidecars EXTENSION` takes such files as captions",
    "split list": "--split_lists of `folder` and `table` takes such files",
}
PLURALS = {"list of class names": "lists of class names"}
CAPTION_EXTENSIONS = ("txt", "caption", "captions", "cap", "text", "tags", "json")
NAMES_AT_ONCE = 10_000


def unused_files(
    names: Iterable[str], used: Collection[str], cures: Mapping[str, str | None] | None = None
) -> list[str]:
    """A line for each kind of file that was not used, with its count, an example and what would use it.

    Args:
        names: The relative names of the files that are there.
        used: Those of them that were used.
        cures: The source's own advice for a kind of file, or None to say nothing of that kind.
    """
    names = [name for name in names if not base_name(name).startswith(".")]
    left = [name for name in names if name not in used and not NOT_DATA.fullmatch(base_name(name).lower())]
    stems = {stem(name) for name in names if is_image_name(name) or (name in used and not extension(name))}
    found: dict[str, list[str]] = {}
    for name in left:
        found.setdefault(_kind(name, stems), []).append(name)
    advice = CURES | dict(cures or {})
    return [
        f"{counted(files, kind, PLURALS.get(kind))}: {advice[kind]}." for kind, files in found.items() if advice[kind]
    ]


def hashes_of(names: Iterable[str]) -> np.ndarray:
    """Eight bytes for each name, by which millions of used files are known."""
    digests = (hashlib.blake2b(name.encode(errors="surrogatepass"), digest_size=8).digest() for name in names)
    return np.frombuffer(b"".join(digests), np.uint64)


def unused_among(
    list_names: Callable[[Select], Iterable[str]], used: np.ndarray, cures: Mapping[str, str | None]
) -> list[str]:
    """As `unused_files`, holding only the names that were not used and their namesakes.

    Args:
        list_names: Gives those of the files that its argument picks.
        used: The `hashes_of` the used names, sorted. There is at least one.
        cures: As for `unused_files`.
    """

    def not_used(names: Iterable[str]) -> Iterator[str]:
        names = iter(names)
        while some := list(islice(names, NAMES_AT_ONCE)):
            hashes = hashes_of(some)
            yield from compress(some, used[np.searchsorted(used, hashes) % len(used)] != hashes)

    left = set(list_names(not_used))
    # A file is a sidecar if an image, used or not, has its name.
    others = [name for name in left if not is_image_name(name) and not NOT_DATA.fullmatch(base_name(name).lower())]
    stems = {each for name in others for each in (stem(name), stem(stem(name)))}
    namesakes = set(list_names(lambda names: (name for name in names if stem(name) in stems))) if stems else set()
    return unused_files(sorted(left | namesakes), namesakes - left, cures)


@contextmanager
def naming_unused(unused: Sequence[str]) -> Iterator[None]:
    """Add what was passed over to a UserError, since it is often why no sample has a text or a class."""
    try:
        yield
    except UserError as error:
        if not unused:
            raise
        raise UserError("\n  ".join([f"{error}\nPassed over:", *unused])) from None


def _kind(name: str, image_stems: Collection[str]) -> str:
    base = base_name(name).lower()
    if is_image_name(name):
        return "image"
    if stem(name) in image_stems or stem(stem(name)) in image_stems:
        return "sidecar" if extension(name) in CAPTION_EXTENSIONS else "other file"
    if re.fullmatch(r"([a-z]+_)*(list|ids|images|split)\.txt|[a-z]+\.txt", base) and split_of_file(base):
        return "split list"
    return next(kind for kind, (pattern, _) in KINDS.items() if re.fullmatch(pattern, base, re.DOTALL))
