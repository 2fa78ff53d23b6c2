"""What labelling tools, shops and file servers export, as it comes."""

import zipfile

import pytest
from layouts import as_csv, classes, picture, pictures, reasons, write

from infra.errors import UserError
from infra.storage import Location
from trainer.inference.picture_files import picture_names


def labelled(raw, *images):
    return write(raw, {"export.csv": as_csv(("image", "label"), *((image, "x") for image in images))}) / "export.csv"


@pytest.mark.parametrize(
    ("address", "file"),
    [
        ("/data/upload/3/a442b546-mug.jpg", "photos/mug.jpg"),
        ("/data/upload/3/a442b546-mug.jpg", "media/a442b546-mug.jpg"),
        ("upload/3/a442b546-My_mug_2.jpg", "photos/My mug (2).jpg"),
        ("/data/upload/3/a442b546-20240311-th%C3%A9.jpg", "20240311-the\u0301.jpg"),
        ("http://localhost:8080/data/upload/3/a442b546-mug.jpg", "mug.jpg"),
        ("/storage-data/uploaded/?filepath=upload/3/a442b546-mug.jpg", "mug.jpg"),
        ("/data/local-files/?d=home/me/mugs/a%20b.jpg", "mugs/a b.jpg"),
        ("/data/local-files/?d=Users%5Cme%5Cmugs%5C1.jpg", "mugs/1.jpg"),
        ("/data/local-files?d=mug.jpg", "photos/mug.jpg"),
        ("https://cdn.example.invalid/files/mug.jpg?v=17", "images/mug.jpg"),
    ],
)
def test_an_address_finds_its_file(raw, shard, address, file):
    write(raw, pictures(file, "jugs/1.jpg"))
    assert list(classes(shard("table", labelled(raw, address)))) == [file]


def test_uploads_of_one_name_are_not_guessed(raw, shard):
    write(raw, pictures("cat/1.jpg", "dog/1.jpg", "2.jpg", "3.jpg"))
    uploads = [f"/data/upload/1/0000000{n}-{name}.jpg" for n, name in enumerate("1223")]
    dataset = shard("table", labelled(raw, *uploads), max_rejected=1)
    assert list(classes(dataset)) == ["3.jpg"]
    assert list(reasons(dataset).values()) == ["ambiguous name"] * 3


@pytest.mark.parametrize("folder", ["cat/@eaDir/1.jpg", "#recycle/cat", "@Recycle", "$RECYCLE.BIN/S-1", "__MACOSX/cat"])
def test_a_file_servers_own_folders_hold_no_samples(raw, shard, folder):
    write(raw, pictures("cat/1.jpg", "dog/1.jpg", f"{folder}/thumbnail.jpg"))
    assert classes(shard("folder", raw)) == {"cat/1.jpg": ["cat"], "dog/1.jpg": ["dog"]}
    assert list(picture_names(Location(raw))) == ["cat/1.jpg", "dog/1.jpg"]


@pytest.mark.parametrize("source", ["folder", "table"])
def test_a_zip_is_to_be_unpacked(raw, shard, source):
    with zipfile.ZipFile(raw / "photos.zip", "w") as archive:
        archive.writestr("cat/1.jpg", picture())
    with pytest.raises(UserError, match=r"(?i)photos\.zip.*unpack it"):
        shard(source, raw / "photos.zip")
