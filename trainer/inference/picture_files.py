"""The pictures below a folder, listed and decoded in memory that does not grow with their number."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

from PIL import Image

from infra.cores import usable_cores
from infra.errors import StorageError, UserError, storage_faults
from infra.storage import Location
from pipeline.formats.images import BadImage, read_file
from pipeline.sources.files import is_image_name, list_files
from pipeline.sources.folder import images_among
from pipeline.sources.walk import is_hidden

NAMES_AT_ONCE = 10_000  # a folder with more is sorted only in runs of this length
MOST_THREADS = 8

Decoded = tuple[str, Image.Image | str]  # a file's name, and its picture or why there is none


def file_names(root: Location) -> Iterator[str]:
    """The relative names of the files below `root`, without hidden ones. An object store is listed whole."""
    return iter(list_files(root)) if root.is_remote else _walk(root.path, "", frozenset())


def picture_names(root: Location) -> Iterator[str]:
    """Those of `file_names` that are pictures or DICOM files, by the rule of the source `folder`."""
    names = file_names(root)
    while some := list(islice(names, NAMES_AT_ONCE)):
        found = set(images_among(root, list(filter(str.isprintable, some))))  # a name that is not UTF-8 opens no file
        yield from (name for name in some if name in found or is_image_name(name))


def decode_batches(
    root: Location, names: Iterable[str], decode: Callable[[bytes], Image.Image], size: int
) -> Iterator[list[Decoded]]:
    """The files in batches of `size`, in order. Threads decode the next batch while the caller uses one."""

    def read(name: str) -> Decoded:
        if (shown := os.fsencode(name).decode(errors="backslashreplace")) != os.fsencode(name).decode(errors="ignore"):
            return shown, "its name is not UTF-8"
        try:
            return shown, decode(read_file(root / shown))
        except BadImage as fault:
            return shown, f"{fault.reason}: {fault.detail}"
        except StorageError as error:
            if root.is_remote:  # an outage says nothing of the file
                raise
            return shown, str(error)

    names = iter(names)
    with ThreadPoolExecutor(min(usable_cores(), MOST_THREADS)) as threads:
        ahead = [threads.submit(read, name) for name in islice(names, size)]
        while batch := ahead:
            ahead = [threads.submit(read, name) for name in islice(names, size)]
            yield [future.result() for future in batch]


def _walk(folder: Path, prefix: str, above: frozenset[Path]) -> Iterator[str]:
    real = folder.resolve()
    if any(each.is_relative_to(real) for each in above):  # a link back up
        return
    try:
        with storage_faults(folder), os.scandir(folder) as entries:
            while some := sorted(islice(entries, NAMES_AT_ONCE), key=lambda entry: entry.name):
                for entry in some:
                    if is_hidden(entry.name):
                        continue
                    if entry.is_dir():
                        yield from _walk(Path(entry), f"{prefix}{entry.name}/", above | {real})
                    elif entry.is_file() or (entry.is_symlink() and is_image_name(entry.name)):
                        yield prefix + entry.name  # also for a broken link, so that a lost picture gets a row
    except OSError as error:
        raise UserError(f"{folder} cannot be listed ({error.strerror}). Check its permissions.") from None
