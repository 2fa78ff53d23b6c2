"""Finding a source's files, and saying what was found instead."""

import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Sequence

from infra.errors import UserError
from infra.storage import Location
from pipeline.dataset.manifest import INDEX, MANIFEST
from pipeline.formats.limits import BadImage
from pipeline.formats.record import ImageRef
from pipeline.sharding.output import DataSetFolder
from pipeline.sources.walk import is_hidden, walk

# Those of the last line are here to be rejected with a reason, and not passed over in silence.
IMAGE_EXTENSIONS = {
    *("jpg", "jpeg", "jpe", "jfif", "mpo", "png", "gif", "bmp", "ppm", "pgm", "pbm"),
    *("tif", "tiff", "webp", "jp2", "j2k", "avif", "dcm", "dicom"),
    *("heic", "heif", "hif", "jxl", "svg"),
}
NAMES_TO_LIST = 12
PLAIN_PATH = re.compile(r"[\w-][\w.-]*+(?:/[\w-][\w.-]*+)*+", re.ASCII)

Select = Callable[[Iterable[str]], Iterable[str]]


def extension(name: str) -> str:
    return posixpath.splitext(name)[1][1:].lower()


def is_image_name(name: str) -> bool:
    return extension(name) in IMAGE_EXTENSIONS


def base_name(name: str) -> str:
    return name.rpartition("/")[2]


def stem(name: str) -> str:
    return posixpath.splitext(base_name(name))[0]


def folder_of(origin: Location) -> Location:
    return origin.parent if origin.is_file() else origin


def list_files(folder: Location, datasets: bool = True, select: Select = iter, quiet: bool = False) -> list[str]:
    """The relative names of the files below, sorted, but for hidden ones and a data set that is being written.

    Args:
        folder: The folder.
        datasets: Whether to list the finished data sets below it.
        select: Picks the names that are wanted as they stream by, so that the others are never held.
        quiet: Do not warn of links that are passed over.
    """
    if folder.is_file():
        raise UserError(f"{folder} is a file, not a folder. If it is an archive, unpack it and give that folder.")
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder. {describe(folder.parent)}")
    marked: dict[str, set[str]] = {marker: set() for marker in (DataSetFolder.FIRST, INDEX, MANIFEST)}
    endings = tuple(f"/{marker}" for marker in marked)

    def noting_markers(names: Iterable[str]) -> Iterator[str]:
        for name in names:
            for marker in marked if name.endswith(endings) else ():
                if name.endswith(f"/{marker}"):
                    marked[marker].add(name.removesuffix(marker))
            yield name

    if folder.is_remote:
        listing: Iterable[str] = (name for name in folder.files() if not any(map(is_hidden, name.split("/"))))
    else:
        listing = walk(folder.path, quiet)
    names = sorted(select(noting_markers(listing)))
    outputs = tuple(marked[DataSetFolder.FIRST] | (set() if datasets else marked[INDEX] & marked[MANIFEST]))
    return [name for name in names if not name.startswith(outputs)]


def matching(names: Iterable[str], pattern: str) -> list[str]:
    """The names whose last part is `pattern`, in any letter case, the least deep first."""
    wanted = re.compile(pattern, re.IGNORECASE)
    return sorted((name for name in names if wanted.fullmatch(base_name(name))), key=lambda name: name.count("/"))


def describe(folder: Location) -> str:
    """A sentence on what is in a folder or, if there is no such folder, in the nearest one above."""
    while not folder.is_dir() and folder.uri.count("/") > (2 if folder.is_remote else 1):
        folder = folder.parent
    children = [child for child in folder.children() if not child.name.startswith(".")] if folder.is_dir() else []
    if not children:
        return f"There is nothing in {folder}."
    names = [f"{child.name}/" if child.is_dir() else child.name for child in children[:NAMES_TO_LIST]]
    more = f" and {len(children) - len(names):,} more" if len(children) > len(names) else ""
    return f"{folder} holds {', '.join(names)}{more}."


def not_found(what: str, folder: Location, cure: str) -> UserError:
    return UserError(f"Found no {what} in {folder}. {describe(folder)} {cure}")


def image_at(folder: Location, written: str, view: str | None = None) -> ImageRef:
    """The image that a user's file names: by a path relative to `folder`, an absolute one, or a URI."""
    if len(written) < 256 and PLAIN_PATH.fullmatch(written):  # as most are, and there is nothing to tidy
        return ImageRef(written, f"{folder.uri.rstrip('/')}/{written}", view)
    name = written.strip().replace("\\", "/")
    if not name or "\0" in name or len(name) > 2048 or max(len(part) for part in _bytes(name).split(b"/")) > 255:
        raise BadImage("missing file", "its image's name cannot be a file's")
    if re.match(r"https?://", name, re.IGNORECASE):
        cure = "save the images under their own names and give their folder as --images, or use img2dataset"
        raise BadImage("web address", f"unireco downloads nothing; {cure}")
    try:
        file = Location(name) if name.startswith("/") or "://" in name else folder / posixpath.normpath(name)
    except UserError as error:
        raise BadImage("missing file", str(error)) from None
    if file.uri.startswith(f"{folder.uri}/") or "://" in name:
        return ImageRef(file.uri.removeprefix(f"{folder.uri}/"), file.uri, view)
    return ImageRef(posixpath.normpath(name), file.uri, view)


def _bytes(name: str) -> bytes:
    try:
        return name.encode()
    except UnicodeEncodeError:
        raise BadImage("missing file", f"{name[:100]!a} cannot be a file's name") from None


def two_candidates(names: Sequence[str]) -> BadImage:
    """The fault of a name that several files have."""
    more = f" and {len(names) - 2:,} more" if len(names) > 2 else ""
    cure = "write more of its path, or give the right folder as --images"
    return BadImage("ambiguous name", f"it could be {names[0]} or {names[1]}{more}; {cure}")
