"""List a local folder, following symbolic links but entering no folder twice."""

import heapq
import os
from collections.abc import Iterator
from pathlib import Path

from infra import console
from infra.errors import UserError, storage_faults
from infra.wording import first_few
from pipeline.sharding.splits import split_named

# Where a NAS, macOS or Windows keeps thumbnails, deleted files and snapshots, in lower case.
SYSTEM_FOLDERS = {
    *("@eadir", "#recycle", "#snapshot", "@recycle", "@recently-snapshot", "@__thumb", "@transcode", "~snapshot"),
    *("__macosx", "$recycle.bin", "system volume information", "lost+found"),
}


def is_hidden(name: str) -> bool:
    """Whether a file or folder of this name is the system's, and none of the user's data."""
    return name.startswith(".") or name.lower() in SYSTEM_FOLDERS


def walk(root: Path, quiet: bool = False) -> Iterator[str]:
    """The relative names of the files below `root`, in any order. Hidden files and folders are left out.

    A folder that links give several names is listed under one: a name inside a split's folder if it has one, and
    otherwise its real name. A link to a folder above itself or above `root` is not followed.
    """
    repeated: list[str] = []
    seen = {*root.resolve().parents, *(folder.resolve() for folder in root.parents)}
    waiting = [(False, False, "")]  # outside a split's folder, reached by a link, the relative name
    while waiting:
        _, linked, prefix = heapq.heappop(waiting)
        try:
            if (real := (root / prefix).resolve()) in seen and prefix:
                repeated.append(prefix)
                continue
            seen.add(real)
            with storage_faults(), os.scandir(root / prefix) as entries:
                for entry in entries:
                    if is_hidden(entry.name) or (entry.is_symlink() and not Path(entry).exists()):
                        continue
                    name = prefix + entry.name
                    if entry.is_file():
                        yield _as_utf8(name)
                    elif entry.is_dir():
                        outside = split_named(name.partition("/")[0]) is None
                        heapq.heappush(waiting, (outside, linked or entry.is_symlink(), f"{name}/"))
        except OSError as error:
            raise UserError(f"{root / prefix} cannot be listed ({error.strerror}). Check its permissions.") from None
    if repeated and not quiet:
        shown = first_few(sorted(repeated), 3)
        console.warn(f"Passed over {shown} in {root}: a link leads to a folder above, or to one that is already read.")


def _as_utf8(name: str) -> str:
    """A file's name as Arrow will spell it, whatever the locale."""
    try:
        return os.fsencode(name).decode()
    except UnicodeDecodeError as error:
        raise UserError(f"The file name {error.object!r} is not UTF-8. Rename it.") from None
