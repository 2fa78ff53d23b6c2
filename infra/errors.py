"""The ways a command can end that need a message and no traceback."""

import errno
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches

# What a disk or a mount reports of itself, whatever the file holds. ENOTCONN is a FUSE mount that has died.
STORAGE_FAULTS = (errno.EIO, errno.ESTALE, errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.ENOTCONN)


class Failure(Exception):
    """The work failed, and the message says all that there is to know."""

    exit_code = 1


class UserError(Failure, ValueError):
    """A mistake that the user can fix. The message says what is wrong and what to do."""

    exit_code = 2


class Damaged(UserError):
    """A file that we stored is no longer as it was written. Callers that can make it again catch this."""

    def __init__(self, file: object, cause: str, cure: str = "Restore it from a copy.") -> None:
        super().__init__(file, cause, cure)  # all three, so that it survives pickling
        self.file, self.cause, self.cure = file, cause, cure

    def __str__(self) -> str:
        return f"{self.file} is damaged ({self.cause}). {self.cure}"


class StorageError(Failure):
    """The storage failed, whatever the data holds. Not an OSError, so that no decoder's handler swallows it."""


class Refused(UserError, StorageError):
    """The storage refused the credentials or the name. It is a ValueError, so read a file before a parser's `try`."""


class Stopped(Failure):
    """Stopped and saved: the same command carries on."""

    exit_code = 75


@contextmanager
def storage_faults(place: object = None) -> Iterator[None]:
    """Raise StorageError for a failing or full disk, also when a library has wrapped that in an error of its own."""
    try:
        yield
    except Failure:
        raise
    except Exception as error:
        link: BaseException | None = error
        while link is not None:
            if (number := _error_number(link)) in STORAGE_FAULTS:
                where = getattr(link, "filename", None) or place
                subject = f"The storage failed at {where}" if where else "The storage failed"
                raise StorageError(f"{subject}: {os.strerror(number)}.") from error
            link = link.__cause__
        raise


def _error_number(error: BaseException) -> int:
    """The system's error number, or 0. safetensors, tokenizers and `shutil.copytree` give it only in their text."""
    if isinstance(error, OSError) and error.errno:
        return error.errno
    found = re.search(r"(?:\(os error|\[Errno) (\d+)", str(error))
    return int(found[1]) if found else 0


def unknown(what: str, given: object, known: Iterable[str]) -> UserError:
    """The error for a name that is not among `known`: with the nearest names, or with all if they are few."""
    names = list(known)
    if near := get_close_matches(str(given), names):
        cure = f"Did you mean {' or '.join(near)}?"
    elif len(names) <= 40:
        cure = f"Choose from: {', '.join(names)}."
    else:
        cure = "Check its spelling."
    return UserError(f"Unknown {what} {given!r}. {cure}")


def check_format(stored: dict, newest: int, what: object) -> None:
    """Raise UserError unless `stored["format"]` is from 1 to `newest`. `what` names the file in the message."""
    version = stored.get("format")
    if version not in range(1, newest + 1):
        raise UserError(
            f"{what} has format version {version!r}, and this release reads versions up to {newest}. "
            "If unireco wrote it, upgrade unireco."
        )
