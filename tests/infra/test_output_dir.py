import pytest

from infra import lease, page
from infra.errors import UserError
from infra.output_dir import OutputDir, claim_page, remove_own
from infra.storage import Location, temporary_name


def plant(root, *names):
    for name in names:
        (root / name).write_text("mine")


@pytest.fixture
def out(tmp_path):
    return OutputDir(Location(tmp_path), "a thing", "thing.json", {"size": int}, reserved=[".ray"])


@pytest.mark.parametrize("name", [".DS_Store", "._a", "Thumbs.db", "desktop.ini", ".git/HEAD", ".movie.partial"])
def test_hidden_files_leave_a_folder_free_and_stay(out, name):
    plant(out.location, name)
    with out.claim() as stored:
        assert stored is None
    assert list(out.location.files()) == [name]


@pytest.mark.parametrize("name", ["thesis.docx", "movie.mp4.partial", "deep/er/file", ".ray/auth_token"])
def test_any_other_file_is_a_refusal(out, name):
    plant(out.location, name)
    with pytest.raises(UserError, match=f"holds something else \\({name.split('/')[0]}\\), not a thing"), out.claim():
        pass


@pytest.mark.parametrize(
    "text", ["", "{", "[]", "7", "{}", '{"format": 1}', '{"format": 1, "size": []}', '{"size": 1}']
)
def test_a_garbled_or_foreign_marker_is_named(out, text):
    (out.location / "thing.json").write_text(text)
    with pytest.raises(UserError, match=r"thing\.json is damaged .* give a new one as --out"):
        out.check()


def test_settings_must_be_the_same_but_for_those_not_known_yet(out):
    stored = {"format": 1, "size": 2, "model": "abc"}
    (out.location / "thing.json").write_json(stored)
    assert out.check({"format": 1, "size": 2}, unknown=["model"]) == stored
    with pytest.raises(UserError, match="size was 2 and is now 3"), out.claim(stored | {"size": 3}):
        pass


def test_only_our_own_dead_temporary_files_are_cleared(out):
    (out.location / "thing.json").write_json({"format": 1, "size": 2})
    kept = [f".{'0' * 32}.partial", "a.partial", f"x{temporary_name()}", f"busy/{temporary_name()}"]
    plant(out.location, *kept, temporary_name(), f"deep/{temporary_name()}")
    with lease.lease(out.location / "busy"), out.claim():
        pass
    assert set(out.location.files()) == {*kept, "thing.json"}


def test_removing_our_files_leaves_the_user_s_and_no_empty_folder(tmp_path):
    plant(Location(tmp_path), "a/1.tar", "a/2.tar", "a/mine.tar", "b/c/3.tar", f"b/{temporary_name()}")
    remove_own(Location(tmp_path / "a"), r"\d\.tar", keep=["2.tar"])
    remove_own(Location(tmp_path / "b"), r"c/\d\.tar")
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["2.tar", "a", "mine.tar"]


@pytest.mark.parametrize(
    ("text", "is_free"),
    [(page.render("Hits"), True), ("", True), (page.render("Report"), False), ("<title>Hits</title>", False)],
    ids=["our own", "empty", "another command's", "the user's"],
)
def test_a_page_is_overwritten_only_by_the_command_that_made_it(tmp_path, text, is_free):
    file = Location(tmp_path / "index.html")
    file.write_text(text)
    try:
        with claim_page(file, "a page of hits", sign="<title>Hits"):
            file.write_text("new")
    except UserError as error:
        assert "never overwritten" in str(error)
    assert file.read_text() == ("new" if is_free else text)
