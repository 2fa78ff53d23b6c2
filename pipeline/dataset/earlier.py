"""The states that a data set had before each append or update, which its manifest lists for the runs that began on one.

An append only adds to the end, so the state before it is the start of the next. An update keeps the whole manifest.
"""

from infra.errors import UserError
from infra.storage import Location
from pipeline.dataset.manifest import MANIFEST, copy_of, count_samples, read_manifest


def fingerprints(manifest: dict) -> list[str]:
    """Those of its earlier states, oldest first, and then its own."""
    return [state["fingerprint"] for state in (*manifest.get("earlier", []), manifest)]


def states_after(manifest: dict, *, added: bool, removed: bool) -> list[dict]:
    """The `earlier` of the manifest that replaces this one, which is empty for a new data set."""
    states = manifest.get("earlier", [])
    if removed:
        return [*states, {"fingerprint": manifest["fingerprint"], "updated": True}]
    if not (manifest and added):
        return states
    state = {key: manifest[key] for key in ("fingerprint", "kept", "classes", "retired") if key in manifest}
    return [*states, state | {"shards": len(manifest["shards"])}]


def stored_manifest(folder: Location, manifest: dict, fingerprint: str) -> dict:
    """The manifest that only appends have changed since an earlier state: this one, or one that an update has kept.

    Raises:
        UserError: The data set never had that fingerprint, or what the update kept has been deleted.
    """
    if fingerprint not in (known := fingerprints(manifest)):
        had = ", ".join(each[:12] for each in known)
        raise UserError(f"{folder} never had the fingerprint {fingerprint[:12]}, only {had}.")
    since = manifest["earlier"][known.index(fingerprint) :]
    if not (kept := next((state["fingerprint"] for state in since if state.get("updated")), None)):
        return manifest
    if not copy_of(folder, MANIFEST, kept).is_file():
        raise UserError(
            f"{folder} has been updated since it had the fingerprint {fingerprint[:12]}, and its folder earlier/ has "
            "been deleted. Restore that, or start a new run with another --out."
        )
    return read_manifest(folder, kept)


def before_appends(manifest: dict, fingerprint: str) -> dict:
    """The manifest without what has been appended since it had this fingerprint. Its `files` stay as they are."""
    if manifest["fingerprint"] == fingerprint:
        return manifest
    states, number = manifest["earlier"], fingerprints(manifest).index(fingerprint)
    shards = manifest["shards"][: states[number]["shards"]]
    return manifest | states[number] | {"shards": shards, "samples": count_samples(shards), "earlier": states[:number]}
