"""The folder of `predict --maps`: each picture under each class's heat map, as CLASS/ID.jpg."""

import hashlib
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import ClassVar

from PIL import Image

from infra import console, upgrade
from infra.errors import UserError
from infra.storage import Location
from infra.stored_folder import StoredFolder
from trainer.encoding.features import FeatureCache
from trainer.model.classifier import Classifier
from trainer.model.overlays import overlay

SIZE = 512  # the most pixels on an overlay's short side
MOST_CLASSES = 16  # for one picture: of more, those whose best region scores highest
LONGEST_NAME = 200  # bytes; file systems allow 255


class MapFolder(StoredFolder):
    """Heat maps. Each command draws all of them again, and they replace those of the one before."""

    WHAT, FLAG, FIRST, LAST, SEALED = "heat maps", "--maps", "maps.json", "maps.json", False
    FIRST_KEYS: ClassVar = {"classes": list}

    def upgraded(self, record: upgrade.Record) -> upgrade.Record:
        if "files" in record:
            return record
        return upgrade.maps(record, self.location.files(), [file_name(str(name)) for name in record["classes"]])


@contextmanager
def claim_maps(place: Location, source: Location, settings: dict[str, object]) -> Iterator[Location]:
    """Yield an empty folder to draw into. If the block ends well, its maps are those of `place`.

    `place` must be new, or hold the maps of this same input and these `settings`.
    """
    if f"{place}/".startswith(f"{source}/"):
        raise UserError(
            f"--maps lies inside {source}, where maps would be taken for pictures. Give a folder beside it."
        )
    folder, settings = MapFolder(place), {"input": source.uri, **settings}
    with folder.claim(settings), folder.writing(settings) as aside:
        yield Location(aside)
    console.say(f"Wrote {place}: a folder of heat maps for each class.")


def write_maps(
    folder: Location,
    features: FeatureCache,
    classifier: Classifier,
    pictures: Iterable[tuple[str, Image.Image]],
    total: int,
) -> None:
    """Draw where the classifier finds each class, in each (id, picture). `total` is their number."""
    if (count := len(classifier.classes)) > MOST_CLASSES:
        console.say(f"Each picture gets heat maps for the {MOST_CLASSES} of the {count:,} classes that fit it best.")
    with console.progress("Drawing heat maps", total) as report:
        for done, (name, picture) in enumerate(pictures, 1):
            regions = features.model.score_regions(picture, classifier.weight, classifier.space, features.encoder)
            best = regions.scores.amax((1, 2)) + classifier.bias
            for number in best.argsort(descending=True)[:MOST_CLASSES].tolist():
                file = folder / file_name(classifier.classes[number]) / f"{file_name(name)}.jpg"
                file.write_bytes(overlay(picture, regions.heat_map(number), SIZE, with_scale=True))
            report(done)


def file_name(text: str) -> str:
    """One part of a path, distinct for each id or class. What a path would read as more than text is %-escaped."""
    if text.casefold() == MapFolder.FIRST:
        return text.replace(".", "%2E")
    name = re.sub(r'^\.|[%/\\:*?"<>|\x00-\x1f]', lambda match: f"%{ord(match[0]):02X}", text).encode()
    if len(name) <= LONGEST_NAME:
        return name.decode()
    return f"{name[: LONGEST_NAME - 20].decode(errors='ignore')}-{hashlib.sha256(name).hexdigest()[:16]}"
