"""The file behind an address at which Label Studio or a web server shows a picture."""

import re
import unicodedata
from urllib.parse import unquote

from pipeline.sources.files import is_image_name

# Label Studio names a file of its local storage, and an upload that it keeps in a bucket, in the address's query.
IN_QUERY = re.compile(r"/(?:data/[\w-]+/?\?d|storage-data/uploaded/?\?filepath)=(.+)")
ON_THE_WEB = re.compile(r"https?://([^?#]+)", re.IGNORECASE)
# It stores an upload under its project's number, with eight random digits before the name.
UPLOAD = re.compile(r"(?:^|/)upload/(?:\d+/)?[0-9a-f]{8}-([^/]+)$")
UPLOAD_PREFIXES = re.compile(r"^(?:[0-9a-f]{8}-)+")


def path_behind(address: str) -> str | None:
    """The path that an address holds, of which only the end may be a path here. None if it is no such address."""
    if "?" not in address and "://" not in address:
        return unquote(address) if UPLOAD.search(address) else None
    found = IN_QUERY.search(address) or ON_THE_WEB.match(address)
    path = unquote(found[1]).replace("\\", "/").lstrip("/") if found else ""
    return path if is_image_name(path) else None


def uploaded_name(path: str) -> str | None:
    """The name that a file had before Label Studio stored it at `path`, but for what `upload_key` ignores."""
    found = UPLOAD.search(path)
    return found[1] if found else None


def upload_key(name: str) -> str:
    """What a name shares with that of its upload, in which spaces are underscores and punctuation is dropped."""
    return re.sub(r"[^-\w.]", "", unicodedata.normalize("NFD", name).replace(" ", "_")).casefold()
