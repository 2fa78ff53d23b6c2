import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from infra import home
from infra.errors import StorageError, UserError
from infra.storage import Location

NAMES = st.text("abé .-+%", min_size=1, max_size=6).filter(lambda name: name not in (".", ".."))


@given(st.sampled_from(["/", "s3://bucket", "gs://bucket/"]), st.lists(NAMES, min_size=1, max_size=4))
def test_a_name_leads_down_and_parent_leads_back(root, names):
    place = Location(root)
    for name in names:
        assert (place / name).name == name and (place / name).parent == place
        place /= name
    assert place == Location(root) / "/".join(names) == pickle.loads(pickle.dumps(place))


@pytest.mark.parametrize("spelling", ["s3://b/a/c/", "S3://b/a/c", "s3://b//a//c", "s3://b/./a/x/../c"])
def test_a_uri_has_one_spelling(spelling):
    assert Location(spelling).uri == "s3://b/a/c"


def test_nothing_lies_above_a_bucket():
    assert Location("s3://b").parent == Location("s3://b/../..") == Location("s3://b")


@pytest.mark.parametrize(
    ("uri", "message"),
    [
        ("https://me:hunter2@host/a", "https:// is not supported"),
        ("s3://me:hunter2@bucket/a", "go in the environment"),
        ("s3://me:hunter2/x@bucket/a", "go in the environment"),
        ("s3://", "names no bucket"),
    ],
)
def test_a_bad_uri_is_refused_without_repeating_its_secret(uri, message):
    with pytest.raises(UserError, match=message) as caught:
        Location(uri)
    assert "hunter2" not in str(caught.value)


def test_a_file_gets_its_name_only_when_whole(tmp_path):
    file = Location(tmp_path / "new/file")
    file.write_text("old")
    with pytest.raises(KeyboardInterrupt), file.writing() as partial:
        partial.write_text("half")
        assert file.read_text() == "old"
        raise KeyboardInterrupt
    assert Location(tmp_path).files() == {"new/file": 3}


def test_a_missing_file_differs_from_a_failing_disk(tmp_path):
    file = Location(tmp_path / "file")
    with pytest.raises(FileNotFoundError):
        file.read_bytes()
    assert not file.exists() and file.children() == []
    file.write_text("")
    with pytest.raises(StorageError, match="Could not write"):
        (file / "inside").write_text("")


def test_removing_takes_a_folder_whole_and_follows_no_link(tmp_path):
    root = Location(tmp_path)
    (root / "kept/file").write_text("x")
    (root / "gone/deep/file").write_text("x")
    (tmp_path / "gone/link").symlink_to(tmp_path / "kept")
    for _ in range(2):
        (root / "gone").remove()
    assert root.files() == {"kept/file": 1}


def test_a_job_may_not_write_into_its_working_folder(monkeypatch):
    assert home.output("run") == Location("run")
    monkeypatch.setenv(home.JOB_CONFIG, "{}")
    for path in ("run", "/tmp/ray/session/runtime_resources/working_dir_files/run"):
        with pytest.raises(UserError, match="which Ray deletes"):
            home.output(path)
    assert home.output("s3://bucket/run") == Location("s3://bucket/run")


@pytest.mark.parametrize(
    ("place", "in_job", "warns"),
    [
        ("/no-mount/run", True, True),
        ("/no-mount/run", False, False),
        ("/proc/run", True, False),
        ("s3://b", True, False),
    ],
)
def test_a_job_warns_of_what_will_vanish(place, in_job, warns, monkeypatch, capsys):
    if in_job:
        monkeypatch.setenv(home.JOB_CONFIG, "{}")
    home.warn_if_fleeting(Location(place), "The run folder", "Move it.")
    assert ("will vanish" in capsys.readouterr().err) == warns
