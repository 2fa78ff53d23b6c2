"""What `make_dataset` is asked to read, and how. An append takes the data set's settings unless it is given others."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from functools import cached_property
from typing import Any

from infra.errors import UserError
from infra.storage import Location
from pipeline.dataset.manifest import read_manifest
from pipeline.dataset.reader import DataSet
from pipeline.dataset.signatures import group_key, read_signatures
from pipeline.sharding.class_map import BUILT_IN, ClassMap, load_class_map
from pipeline.sharding.output import DataSetFolder
from pipeline.sharding.settings import Settings
from pipeline.sources import make_source, source_class
from pipeline.sources.base import SOURCE_RULES, Source
from pipeline.sources.files import describe

WHERE = ("images", "tables", "split_lists", "reports")  # options that belong to one input
PIXELS = ("size", "dicom")  # settings that all of a data set's pictures share
RULES = ("stratify", *SOURCE_RULES)  # settings with no flag, which a begun folder keeps


@dataclass(frozen=True)
class Request:
    """The settled arguments.

    Attributes:
        others: The data sets of --exclude_patients.
        marker: All the settings, as the data set stores them.
        paths: Where the class map and the other data sets are, for an append to find them.
        append: Whether a complete data set may be added to, as it is by an update too.
        extends: Whether INPUT is, or was, appended to a complete data set.
        updates: Whether a complete data set is to be made to match INPUT.
    """

    source: Source
    origin: Location
    settings: Settings
    class_map: ClassMap | None
    others: Sequence[DataSet]
    marker: dict
    paths: dict
    append: bool
    extends: bool
    updates: bool

    @cached_property
    def excluded(self) -> frozenset[int]:
        """The keys of the groups of --exclude_patients, with those that copies joined to them."""
        keys: set[int] = set()
        for other in self.others:
            keys.update(map(group_key, other.groups()))
            for number, shard in enumerate(other.manifest["shards"]):
                if "signatures" in shard:
                    keys.update(read_signatures(other, number).samples["patient"].tolist())
        return frozenset(keys)

    def inputs(self) -> list[Location]:
        """The files or folders that INPUT stands for. Raises UserError if one does not exist."""
        inputs = self.source.inputs(self.origin)
        for each in inputs:
            if not each.exists():
                raise UserError(f"{each} does not exist. {describe(each.parent)}")
        return inputs

    def compared_with(self, stored: dict) -> dict:
        """What must equal the `stored` settings, if this is to go on in their folder."""
        if self.extends:
            return stored | {key: self.marker[key] for key in PIXELS}
        # The other data sets may have grown. If that changes which samples are left out, the input's digest shows it.
        if stored.get("exclude_patients") and self.others:
            return self.marker | {"exclude_patients": stored["exclude_patients"]}
        return self.marker


def make_request(
    name: str,
    origin: Location,
    folder: Location,
    given: dict[str, Any],
    options: dict[str, Any],
    append: bool,
    update: bool,
) -> Request:
    """`given` are the shared arguments, with None for those that are unset, and `options` the source's own."""
    given = {key: value for key, value in given.items() if value is not None}
    place = DataSetFolder(folder)
    stored = (folder.is_dir() and place.read()) or {}
    manifest = read_manifest(folder) if place.is_finished() else {}
    inputs = manifest.get("inputs", {})
    was_appended = origin.uri in inputs and ("earlier" in manifest or len(inputs) > 1)
    extends = bool(manifest) and (append or update or was_appended)
    if extends:
        given = _stored_arguments(manifest, given) | given
        if stored["source"] == name:
            own = source_class(name).stored_options(manifest)
            is_whole = update or origin.uri == stored["input"]
            options = {key: value for key, value in own.items() if is_whole or key not in WHERE} | options

    source = make_source(name, options)
    class_map, others = given.pop("class_map", None), list(map(DataSet, given.pop("exclude_patients", ())))
    given["dicom"] = given.get("dicom") or stored.get("dicom") or source.default_dicom(origin)
    settings = Settings(**given | {key: stored[key] for key in RULES if key in stored})
    source.follow(settings)
    marker = {"source": name, "input": origin.uri, **asdict(settings), **source.options()}
    marker["exclude_patients"] = [other.fingerprint for other in others] or None
    paths: dict[str, Any] = {"exclude_patients": [other.location.uri for other in others]} if others else {}
    mapping = load_class_map(class_map, name, source.encoding) if class_map else None
    if mapping:
        marker["class_map"] = mapping.name
        paths["class_map"] = mapping.name if mapping.is_built_in else Location(class_map).uri
    return Request(
        source, origin, settings, mapping, others, marker, paths, append or update, extends, update and extends
    )


def _stored_arguments(manifest: dict, given: dict[str, Any]) -> dict[str, Any]:
    """The shared arguments that the data set was made with."""
    stored = manifest["settings"]
    arguments = {each.name: stored[each.name] for each in fields(Settings) if stored.get(each.name) is not None}
    if (stored["source"], stored.get("class_map")) in BUILT_IN:
        arguments["class_map"] = stored["class_map"]
    arguments |= manifest.get("paths", {})
    for key in ("class_map", "exclude_patients"):
        if stored.get(key) and key not in arguments | given:
            raise UserError(f"The data set was made with --{key}, and did not record where that is. Give it again.")
    return arguments
