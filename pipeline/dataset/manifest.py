"""The names of a data set's files, and the manifest that lists them with their checksums."""

import hashlib
import json

from infra import console, upgrade
from infra.checksums import read_record
from infra.commands import spelled
from infra.errors import Damaged, UserError
from infra.storage import Location

SPLITS = ("train", "val", "test")
MANIFEST = "manifest.json"
INDEX = "index.parquet"
REJECTED = "rejected.jsonl"
QUERIES = "queries.jsonl"
SHARDS = "shards"
SIZES = f"{SHARDS}/sizes.json"
DIGESTS = "digests.bin"
SIGNATURES = "signatures"
EARLIER = "earlier"
UNFINISHED = "unfinished"

CURE = "Restore it from a copy, or shard the data again into a new folder."
KEYS = {
    "fingerprint": str,
    **dict.fromkeys(("read", "kept", "rejected"), int),
    **dict.fromkeys(("samples", "reasons", "classes", "settings", "files"), dict),
    "shards": list,
}
SHARD_KEYS = {"name": str, "split": str, "samples": int, "bytes": int, "sha256": str}


def read_manifest(folder: Location, fingerprint: str | None = None) -> dict:
    """The manifest of the data set in `folder` or, given its `fingerprint`, one that an update has replaced.

    Raises:
        UserError: The folder holds no data set, an unfinished one, or one of a later format.
        Damaged: The manifest is not as it was written.
    """
    file = folder / MANIFEST
    if not file.is_file():
        if (folder / UNFINISHED).exists():
            raise UserError(
                f"The data set {folder} is unfinished: it has no {MANIFEST}. "
                f"Run its `{spelled('shard')}` command again; it carries on where it stopped."
            )
        cause = f"it has no {MANIFEST}" if folder.exists() else "it does not exist"
        raise UserError(f"{folder} is not a data set: {cause}. Give the OUT of `{spelled('shard')} SOURCE INPUT OUT`.")
    file = copy_of(folder, MANIFEST, fingerprint) if fingerprint else file
    manifest = read_record(file, KEYS, CURE)
    # These two matter for a manifest that has no checksum of its own.
    if not _is_consistent(manifest):
        raise damaged(file, "its entries do not agree with each other")
    if fingerprint_of(manifest) != manifest["fingerprint"]:
        console.warn(f"{file} does not match its fingerprint. Unless you edited it, it is damaged. {CURE}")
    return manifest | {"settings": upgrade.data_set_settings(manifest["settings"])}


def fingerprint_of(manifest: dict) -> str:
    """A hash of all that a model can learn or be scored on: the shards, queries, classes and DICOM choice."""
    content = [
        [(shard["name"], shard["sha256"]) for shard in manifest["shards"]],
        {name: sha256 for name, sha256 in manifest["files"].items() if name not in (INDEX, REJECTED, SIZES)},
        manifest["classes"],
        manifest["settings"]["dicom"],
    ]
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()


def checksums_of(manifest: dict) -> dict[str, str]:
    """The SHA-256 of each file but the shards. DIGESTS is not among the `files`, which the fingerprint covers."""
    return manifest["files"] | ({DIGESTS: manifest["digests"]} if "digests" in manifest else {})


def signatures_name(shard: str) -> str:
    """The file that holds the signatures of the shard of this name."""
    return f"{SIGNATURES}/{shard.removesuffix('.tar')}.bin"


def copy_of(folder: Location, name: str, sha256: str) -> Location:
    """Where an append or an update keeps this version of a file before it replaces it."""
    return folder / EARLIER / f"{sha256[:16]}-{name.rpartition('/')[2]}"


def shard_copy(folder: Location, shard: dict) -> Location:
    """Where an update keeps a shard before it cuts samples out. No search for *.tar finds it."""
    return copy_of(folder, f"{shard['name']}.old", shard["sha256"])


def locate_signatures(folder: Location, shard: dict) -> Location:
    """As `locate`, for the signatures of one of the manifest's shards."""
    name = signatures_name(shard["name"])
    return copy if (copy := copy_of(folder, name, shard["signatures"])).is_file() else folder / name


def locate(folder: Location, manifest: dict, name: str) -> Location:
    """Where a file is as this manifest knows it, even if an append has replaced it since, or was killed doing so."""
    sha256 = checksums_of(manifest).get(name)
    return copy if sha256 and (copy := copy_of(folder, name, sha256)).is_file() else folder / name


def read_checked(file: Location, sha256: str) -> bytes:
    """The bytes of one of a data set's files. Raises Damaged unless they have the manifest's checksum."""
    try:
        data = file.read_bytes()
    except FileNotFoundError:
        raise damaged(file, "it is missing") from None
    if hashlib.sha256(data).hexdigest() != sha256:
        raise damaged(file, "its checksum is not the manifest's")
    return data


def count_samples(shards: list[dict]) -> dict[str, int]:
    """The number of samples in each split."""
    return {split: sum(shard["samples"] for shard in shards if shard["split"] == split) for split in SPLITS}


def damaged(file: Location, cause: str) -> Damaged:
    """The error for one of a data set's files."""
    return Damaged(file, cause, CURE)


def _is_consistent(manifest: dict) -> bool:
    shards = manifest["shards"]
    return (
        all(
            isinstance(each, dict) and isinstance(each.get(key), kind)
            for each in shards
            for key, kind in SHARD_KEYS.items()
        )
        and manifest["samples"] == count_samples(shards)
        and manifest["kept"] == sum(manifest["samples"].values()) == manifest["read"] - manifest["rejected"]
        and all(isinstance(names, list) and names for names in manifest["classes"].values())
        and manifest["settings"].keys() >= {"source", "size", "dicom"}
        and INDEX in manifest["files"]
    )
