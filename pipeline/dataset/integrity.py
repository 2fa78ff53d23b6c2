"""Check a data set's whole files against the checksums in its manifest."""

from collections.abc import Collection

from infra import console
from infra.checksums import sha256_of
from infra.storage import Location
from pipeline.dataset.manifest import (
    INDEX,
    MANIFEST,
    SHARDS,
    checksums_of,
    damaged,
    locate,
    locate_signatures,
    read_manifest,
)
from pipeline.dataset.reader import DataSet
from pipeline.formats.fetch import read_ahead


def verify_small_files(dataset: DataSet) -> None:
    """Raise Damaged for the first file, other than a shard, that is not as it was written."""
    folder, manifest = dataset.location, dataset.manifest
    checksums = {locate(folder, manifest, name): sha256 for name, sha256 in checksums_of(manifest).items()}
    for shard in manifest["shards"]:
        if "signatures" in shard:
            checksums[locate_signatures(folder, shard)] = shard["signatures"]
    _verify(checksums)


def verify_shards(dataset: DataSet) -> None:
    """Read every shard, and raise Damaged for the first that is not as it was written."""
    _verify({dataset.shard_file(number): shard["sha256"] for number, shard in enumerate(dataset.manifest["shards"])})


def verify_own_tars(tars: Collection[Location]) -> None:
    """As `verify_shards`, for those of these tars that are a data set's shards. Any other has no checksum."""
    for folder in sorted({tar.parent for tar in tars if tar.parent.name == SHARDS}):
        if (folder.parent / MANIFEST).is_file() and (folder.parent / INDEX).is_file():
            names = {tar.name for tar in tars if tar.parent == folder}
            shards = read_manifest(folder.parent)["shards"]
            _verify({folder / shard["name"]: shard["sha256"] for shard in shards if shard["name"] in names})


def _verify(checksums: dict[Location, str]) -> None:
    found = read_ahead(sha256_of, checksums, remote=any(file.is_remote for file in checksums))
    with console.progress("Checking", len(checksums)) as report:
        for done, (file, sha256) in enumerate(zip(checksums, found, strict=True), 1):
            if sha256 != checksums[file]:
                raise damaged(file, "its checksum is not the manifest's" if sha256 else "it is missing")
            report(done)
