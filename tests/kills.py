"""The states in which a kill can leave a data set."""

import shutil
from contextlib import contextmanager

import pytest

from infra.storage import Location


@contextmanager
def states_of(out, copies):
    """Yield a list that gets a copy of `out`, in the folder `copies`, before each file is written there."""
    writing, moments = Location.writing, []

    def copy_first(file):  # a file appears in one step, so these are all the states that a kill can leave
        if file.uri.startswith(f"{out}/"):
            moments.append(shutil.copytree(out, copies / f"killed{len(moments)}", ignore=shutil.ignore_patterns(".*")))
        return writing(file)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Location, "writing", copy_first)
        yield moments
