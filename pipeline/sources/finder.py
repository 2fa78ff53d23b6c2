"""Find the image that a row names, as a person would: by its path, by the end of its path, or by its id."""

import os
import posixpath
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from itertools import chain
from typing import NamedTuple

from infra import console
from infra.cluster.spill import Spilled, rows_in
from infra.errors import UserError, storage_faults
from infra.storage import Location
from pipeline.formats.fetch import local_size, read_ahead
from pipeline.formats.limits import BadImage
from pipeline.formats.names import name_key
from pipeline.formats.record import ImageRef
from pipeline.formats.tables import whole_number
from pipeline.sharding.splits import split_named
from pipeline.sources.addresses import UPLOAD_PREFIXES, path_behind, upload_key, uploaded_name
from pipeline.sources.files import Select, base_name, image_at, is_image_name, list_files, two_candidates
from pipeline.sources.split_names import words_of

MOST_PARTS = 8  # of a path's end that are compared
MOST_SPELLINGS = 4  # of one name, among which the exact one is looked for; with no limit the cost would be quadratic


def _number_key(name: str) -> str:
    """A spreadsheet turns the id 009 into 9, and pandas into 9.0."""
    folder, slash, base = name_key(name).rpartition("/")
    return folder + slash + whole_number(base).lstrip("0")


# The ways in which a name may match a file, the closest first: the key, and whether the file's extension is left out.
MATCHES = ((name_key, False), (name_key, True), (_number_key, True))


def _root_of(name: str) -> str:
    """What a path has in common with every file that it could match."""
    base = UPLOAD_PREFIXES.sub("", name_key(base_name(name)))
    while is_image_name(base):
        base = base.rpartition(".")[0]
    return upload_key(whole_number(base)).replace("_", "").lstrip("0")


class PathCheck(NamedTuple):
    """What a task saw of some paths below a folder.

    Attributes:
        paths: All of them, spilled.
        missing: Those that lead to no file.
        any_there, any_in_folder: Whether one of them leads to a file, and whether one that names a folder does.
    """

    paths: Spilled
    missing: set[str]
    any_there: bool
    any_in_folder: bool


def relative_paths(written: Iterable[str]) -> list[str]:
    """The paths that are looked for, each once. A URI is taken as it is, unless it is a picture's web address."""
    paths = dict.fromkeys(map(_normal, written))
    return [path for path in paths if path and ("://" not in path or path_behind(path))]


class ImageFinder:
    """The images below a folder. It lists the whole folder only if a path leads to no file.

    Args:
        folder: The folder.
        keeps_listing: Whether to hold the listing, and so list only once. If not, it holds only the names at issue.

    Attributes:
        searched: Where the images are that were not at the paths as written, by those paths.
        doubted: The files that a path may mean, where it is not clear that it does.
    """

    def __init__(self, folder: Location, keeps_listing: bool) -> None:
        self.folder, self.keeps_listing = folder, keeps_listing
        self._listing: list[str] | None = None
        self.searched: dict[str, str] = {}
        self.doubted: set[str] = set()
        self._faults: dict[str, BadImage] = {}
        self._paths: list[Spilled] = []
        self._lists_all = False
        self._namesakes: list[str] = []  # the files that a missing path could match, during a search
        self._indexes: dict[tuple, dict[str, list[str]]] = {}

    def look_for(self, spilled: Spilled) -> PathCheck:
        """Look for some `relative_paths`, each at its place. This may run on any worker."""
        paths: list[str] = spilled.load()
        tests = read_ahead(self._test_for(paths), paths, remote=self.folder.is_remote and not self.keeps_listing)
        found = dict(zip(paths, tests, strict=True))
        missing = {path for path, is_there in found.items() if not is_there}
        any_in_folder = any(is_there and "/" in path for path, is_there in found.items())
        return PathCheck(spilled, missing, len(missing) < len(paths), any_in_folder)

    def locate(self, tables: Sequence[Sequence[PathCheck]]) -> list[bool]:
        """Search for the images that were missed, for `find` to give. Returns for each table whether any is there."""
        checks = list(chain.from_iterable(tables))
        self._paths += [each.paths for each in checks]
        self._lists_all |= self.folder.is_remote and any(each.any_there for each in checks)
        if roots := {_root_of(path_behind(path) or path) for each in checks for path in each.missing}:
            self._lists_all = True
            self._namesakes = self._list(lambda names: (name for name in names if _root_of(name) in roots), False)
        found = [self._search(table) for table in tables]
        self._namesakes, self._indexes = [], {}
        return found

    def find(self, written: str) -> ImageRef:
        """The image of a name that `locate` was given. If there is none, a reference that the gate will reject.

        Raises:
            BadImage: The name cannot be a file's, or two files have it.
        """
        path = _normal(written) if self._faults or self.searched else written
        if fault := self._faults.get(path):
            raise BadImage(fault.reason, f"{written}: {fault.detail}")
        if name := self.searched.get(path):
            return ImageRef(name, (self.folder / name).uri)
        return image_at(self.folder, written)

    def seen(self, select: Select) -> list[str]:
        """The relative names that `select` picks among the files in the folders that were looked into."""
        if self._lists_all:
            return self._list(select, quiet=True)
        folders = {path.rpartition("/")[0] for path in rows_in(self._paths) if not path.startswith(("/", ".."))}
        names = (f"{each}/{name}" if each else name for each in folders for name in names_in(f"{self.folder}/{each}"))
        return list(select(names))

    def _test_for(self, paths: Sequence[str]) -> Callable[[str], bool]:
        """The cheapest way to tell which of these paths lead to a file."""
        top = self.folder.uri
        if self.folder.is_remote:
            is_listed = self.keeps_listing and not all(path.startswith(("/", "..")) for path in paths)
            is_object = set(self._list(iter, False)).__contains__ if is_listed else partial(_is_object, self.folder)
            return lambda path: _is_file(path) if path.startswith("/") else path.startswith("..") or is_object(path)
        # Where the disk ignores letter case, only a listing tells whether a file is called as the table has it.
        if any(path != path.swapcase() and _is_file(posixpath.join(top, path.swapcase())) for path in paths[:20]):
            listing = cache(lambda folder: set(names_in(posixpath.join(top, folder))))
            return lambda path: base_name(path) in listing(posixpath.dirname(path))
        return lambda path: _is_file(path if path.startswith("/") else f"{top}/{path}")

    def _list(self, select: Select, quiet: bool) -> list[str]:
        if not self.keeps_listing:
            return self._list_afresh(select, quiet)
        if self._listing is None:
            self._listing = self._list_afresh(iter, quiet)
        return list(select(self._listing))

    def _list_afresh(self, select: Select, quiet: bool) -> list[str]:
        try:
            return list_files(self.folder, False, select, quiet) if self.folder.is_dir() else []
        except UserError as error:  # a folder that may be read but not listed still serves for whole paths
            if not quiet:
                console.warn(f"Images are looked for only at the paths as written. {error}")
            return []

    def _search(self, table: Sequence[PathCheck]) -> bool:
        # If some paths with folders are right, the others' images are missing, and have not moved.
        moved = not any(each.any_in_folder for each in table)
        missing, found = {path for each in table for path in each.missing}, {}
        for path in sorted(missing):
            behind = path_behind(path)
            candidates = self._behind_address(behind) if behind else self._candidates(path, moved)
            self.doubted.update(candidates[:MOST_SPELLINGS] if len(candidates) > 1 else ())
            if len(candidates) == 1:
                found[path] = candidates[0]
            elif candidates:
                self._faults[path] = two_candidates(candidates)

        # cat/1.jpg and dog/1.jpg cannot both be the one 1.jpg that is there.
        names = set(found.values()) - missing
        right = names.intersection(rows_in(each.paths for each in table)) if names else set()
        claims = {path: {posixpath.dirname(path): path} for path in right}
        for path, name in found.items():
            claims.setdefault(name, {}).setdefault(path_behind(path) or posixpath.dirname(path), path)
        for path, name in found.items():
            if len(claims[name]) == 1:
                self.searched[path] = name
            elif path_behind(path) and name not in right:
                cure = "keep the rows of one, or give the server's own folder as --images"
                self._faults[path] = BadImage("ambiguous name", f"other addresses also lead to {name}; {cure}")
                self.doubted.add(name)
        return any(each.any_there for each in table) or bool(self.searched or self._faults)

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

    def _behind_address(self, path: str) -> list[str]:
        """The files that a server's path may stand for. Its folders are not the user's, so a name alone will do."""
        if names := self._candidates(path, moved=True) or self._ending([base_name(path)]):
            return names
        original = uploaded_name(path)
        return self._index(upload_key, False, 1).get(upload_key(original), []) if original else []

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
            for name in filter(is_image_name, self._namesakes) if without_extension else self._namesakes:
                end = "/".join(name.split("/")[-parts:])
                index.setdefault(key(end.rpartition(".")[0] if without_extension else end), []).append(name)
        return self._indexes[key, without_extension, parts]


def _normal(written: str) -> str:
    path = written.strip().replace("\\", "/")
    return posixpath.normpath(path) if path and "://" not in path else path


def _is_object(folder: Location, path: str) -> bool:
    try:
        return Location(image_at(folder, path).uri).is_file()
    except BadImage:
        return False


def _is_file(path: str) -> bool:
    return local_size(path) is not None


def names_in(folder: str) -> Iterator[str]:
    """The files directly inside a local folder, if it can be listed. They are read as bytes, whatever the locale."""
    with suppress(OSError, ValueError), storage_faults(folder), os.scandir(folder.encode()) as entries:
        yield from (entry.name.decode(errors="replace") for entry in entries if not entry.is_dir())


def _in_other_splits(first: str, second: str) -> bool:
    """Whether both paths name splits, and not the same: test/1.jpg is not train/1.jpg."""
    splits = [set(filter(None, map(split_named, words_of(posixpath.dirname(p).lower())))) for p in (first, second)]
    return all(splits) and not splits[0] & splits[1]
