"""Find the image that a row names, as a person would: by its path, by the end of its path, or by its id."""

import os
import posixpath
import re
import unicodedata
from collections.abc import Callable, Iterable
from functools import cached_property

from infra import console
from infra.errors import UserError, storage_faults
from infra.storage import Location
from pipeline.formats.limits import BadImage
from pipeline.formats.record import ImageRef
from pipeline.formats.tables import whole_number
from pipeline.sharding.splits import split_named
from pipeline.sources.files import image_at, is_image_name, list_files, two_candidates

MOST_PARTS = 8  # of a path's end that are compared
MOST_SPELLINGS = 4  # of one name, among which the exact one is looked for; with no limit the cost would be quadratic


def _name_key(name: str) -> str:
    """Windows ignores letter case, and macOS stores an accent apart from its letter."""
    return unicodedata.normalize("NFC", name).casefold()


def _number_key(name: str) -> str:
    """A spreadsheet turns the id 009 into 9, and pandas into 9.0."""
    folder, slash, base = _name_key(name).rpartition("/")
    return folder + slash + whole_number(base).lstrip("0")


# The ways in which a name may match a file, the closest first: the key, and whether the file's extension is left out.
MATCHES = ((_name_key, False), (_name_key, True), (_number_key, True))


class ImageFinder:
    """The images below a folder. It lists the whole folder at most once, and only if a path leads to no file.

    Attributes:
        searched: Where the images are that were not at the paths as written, by those paths.
    """

    def __init__(self, folder: Location) -> None:
        self.folder = folder
        self.searched: dict[str, str] = {}
        self._faults: dict[str, BadImage] = {}
        self._listings: dict[str, set[str]] = {}
        self._indexes: dict[tuple, dict[str, list[str]]] = {}

    def locate(self, written: Iterable[str]) -> bool:
        """Look for all the images that a table names, for `find` to give. Returns whether any is there."""
        paths = {path for path in map(_normal, written) if path and "://" not in path}
        missing = sorted(path for path in paths if not self._exists(path))
        # If some paths with folders are right, the others' images are missing, and have not moved.
        moved = not any("/" in path for path in paths.difference(missing))
        found = {}
        for path in missing:
            candidates = self._candidates(path, moved)
            if len(candidates) == 1:
                found[path] = candidates[0]
            elif candidates:
                self._faults[path] = two_candidates(candidates)

        # cat/1.jpg and dog/1.jpg cannot both be the one 1.jpg that is there.
        claims: dict[str, dict[str, str]] = {
            path: {posixpath.dirname(path): path} for path in paths.difference(missing)
        }
        for path, name in found.items():
            claims.setdefault(name, {}).setdefault(posixpath.dirname(path), path)
        self.searched |= {path: name for path, name in found.items() if len(claims[name]) == 1}
        return len(missing) < len(paths) or bool(self.searched or self._faults)

    def find(self, written: str) -> ImageRef:
        """The image of a name that `locate` was given. If there is none, a reference that the gate will reject.

        Raises:
            BadImage: The name cannot be a file's, or two files have it.
        """
        path = _normal(written)
        if fault := self._faults.get(path):
            raise BadImage(fault.reason, f"{written}: {fault.detail}")
        if name := self.searched.get(path):
            return ImageRef(name, (self.folder / name).uri)
        return image_at(self.folder, written)

    def seen(self) -> list[str]:
        """The relative names of the files that were met on the way."""
        if "_all" in vars(self):
            return sorted(self._all)
        inside = {folder: names for folder, names in self._listings.items() if not folder.startswith(("/", ".."))}
        return sorted(posixpath.join(folder, name) for folder, names in inside.items() for name in names)

    @cached_property
    def _all(self) -> set[str]:
        try:
            return set(list_files(self.folder, datasets=False)) if self.folder.is_dir() else set()
        except UserError as error:  # a folder that may be read but not listed still serves for whole paths
            console.warn(f"Images are looked for only at the paths as written. {error}")
            return set()

    def _exists(self, path: str) -> bool:
        if self.folder.is_remote and not path.startswith("/"):
            return path.startswith("..") or path in self._all
        folder, base = posixpath.split(path)
        if folder not in self._listings:
            self._listings[folder] = _files_in(posixpath.join(self.folder.uri, folder))
        return base in self._listings[folder]

    def _candidates(self, path: str, moved: bool) -> list[str]:
        """The files whose paths end as this does or, if the images have `moved`, with the longest end of it."""
        parts = path.split("/")
        if len(parts) <= MOST_PARTS and (names := self._ending(parts)):
            return names
        for count in range(min(len(parts) - 1, MOST_PARTS), 0, -1) if moved else ():
            # A name alone could be any image's, unless it is all of the file's path.
            names = self._ending(parts[-count:], at_top=count == 1)
            if len(names) > 1 or (names and not _in_other_splits(path, f"{self.folder.name}/{names[0]}")):
                return names
        return []

    def _ending(self, parts: list[str], at_top: bool = False) -> list[str]:
        end = "/".join(parts)
        for key, without_extension in MATCHES:
            if names := self._index(key, without_extension, len(parts) + at_top).get(key(end)):
                if len(names) > MOST_SPELLINGS:
                    return names
                return [name for name in names if f"/{name}".endswith(f"/{end}")] or names
        return []

    def _index(self, key: Callable[[str], str], without_extension: bool, parts: int) -> dict[str, list[str]]:
        """The files by the last `parts` parts of their paths."""
        if (key, without_extension, parts) not in self._indexes:
            index = self._indexes[key, without_extension, parts] = {}
            for name in sorted(filter(is_image_name, self._all) if without_extension else self._all):
                end = "/".join(name.split("/")[-parts:])
                index.setdefault(key(end.rpartition(".")[0] if without_extension else end), []).append(name)
        return self._indexes[key, without_extension, parts]


def _normal(written: str) -> str:
    path = written.strip().replace("\\", "/")
    return posixpath.normpath(path) if path and "://" not in path else path


def _files_in(folder: str) -> set[str]:
    try:
        with (
            storage_faults(folder),
            os.scandir(folder.encode()) as entries,
        ):  # as bytes, so that the locale plays no part
            return {entry.name.decode(errors="replace") for entry in entries if not entry.is_dir()}
    except (OSError, ValueError):
        return set()


def _in_other_splits(first: str, second: str) -> bool:
    """Whether both paths name splits, and not the same: test/1.jpg is not train/1.jpg."""
    splits = [
        set(filter(None, map(split_named, re.findall("[A-Za-z]+", posixpath.dirname(p))))) for p in (first, second)
    ]
    return all(splits) and not splits[0] & splits[1]
