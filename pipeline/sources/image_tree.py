"""The images of a published data set, whose names are unique wherever people put them."""

from collections.abc import Iterable

from infra.storage import Location
from infra.wording import counted
from pipeline.formats.names import name_key
from pipeline.formats.record import ImageRef
from pipeline.sources.files import base_name, image_at, is_image_name, list_files, two_candidates

BYTES_TO_COMPARE = 4096
MOST_COPIES = 16


class ImageTree:
    """The images below a folder, found by the end of their path, since people move and rename what lies above.

    Attributes:
        names: The images by their `key`, the least deep first.
    """

    def __init__(self, folder: Location, names: Iterable[str] | None = None) -> None:
        self.folder = folder
        self.names: dict[str, list[str]] = {}
        self._asked_for: set[str] = set()
        for name in sorted(list_files(folder) if names is None else names, key=lambda name: name.count("/")):
            if is_image_name(name):
                self.names.setdefault(self.key(name), []).append(name)
        self._shared = {name for own in self.names.values() if len(own) > 1 for name in own}  # with another file

    def __contains__(self, name: str) -> bool:
        return self.key(name) in self.names

    def find(self, name: str, view: str | None = None) -> ImageRef:
        """The image of this name. If there is none, a reference that the gate will reject as missing.

        Raises:
            BadImage: The name cannot be a file's, or different images have it.
        """
        self._asked_for.add(self.key(name))
        found = [name] if name in self._shared else self.names.get(self.key(name))
        if not found:
            return image_at(self.folder, name, view)
        if 1 < len(found) <= MOST_COPIES:
            found = [each for each in found if each.endswith(f"/{name}")] or found
        if len(found) > 1 and not self.are_copies(found):
            raise two_candidates(found)
        return ImageRef(name, (self.folder / found[0]).uri, view)

    def key(self, name: str) -> str:
        """The end of a path by which its image is known."""
        return name_key(base_name(name))

    def are_copies(self, names: list[str]) -> bool:
        """Whether these files are one image, as where Kaggle unpacks a folder twice. Their sizes and ends decide."""
        files = [self.folder / name for name in names[:MOST_COPIES]]
        if len(names) > MOST_COPIES or len(sizes := {file.size() for file in files}) > 1:
            return False
        start = max(sizes.pop() - BYTES_TO_COMPARE, 0)
        return len({file.read_range(start, BYTES_TO_COMPARE) for file in files}) == 1

    def unused(self, named_by: str) -> list[str]:
        """A line for the user on the images that `find` was never asked for, if there are any."""
        names = [own[0] for key, own in self.names.items() if key not in self._asked_for]
        return [f"{counted(names, 'image')}: not named by {named_by}."] if names else []
