"""An output folder belongs to the command that began it."""

from typing import Any

from infra.errors import UserError, check_format
from infra.storage import PARTIAL, Location

CURE = "and is never overwritten. Give a new or empty folder as OUT."


def require_free(claim: Location, settings: dict[str, Any]) -> None:
    """Refuse the folder of `claim`, unless it is empty or that file says that it was begun with these settings."""
    folder = claim.parent
    if folder.is_file():
        raise UserError(f"{folder} is a file, {CURE}")
    if not claim.is_file():
        if found := [child.name for child in folder.children() if not child.name.endswith(PARTIAL)]:
            raise UserError(f"{folder} holds something else ({', '.join(found[:5])}), {CURE}")
        return
    stored = claim.read_json()
    check_format(stored if isinstance(stored, dict) else {}, settings["format"], claim)
    if changed := [key for key, value in settings.items() if stored.get(key) != value]:
        raise UserError(f"{folder} was made with another {' and '.join(changed)}, {CURE}")


def sweep(folder: Location) -> None:
    """Clear away the half-written files of a killed attempt."""
    for name in folder.files():
        if name.endswith(PARTIAL):
            (folder / name).remove()
