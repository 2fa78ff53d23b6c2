"""A sample as WebDataset members. Written by hand so that the bytes are reproducible and the offsets known."""

import json
import tarfile
from dataclasses import dataclass

BLOCK = tarfile.BLOCKSIZE
END_OF_TAR = bytes(2 * BLOCK)
_SIZE_FIELD = slice(124, 135)


@dataclass(frozen=True)
class Sample:
    """A study or a picture. `classes` is None if it was not labelled, and `images` are JPEG files."""

    id: str
    group: str
    texts: list[str]
    classes: list[str] | None
    uncertain: list[str]
    images: list[bytes]


def pack(key: str, images: list[bytes], text: str, class_number: int | None, facts: dict) -> bytes:
    """The tar members of one sample. The images come first and the JSON last, which `unpack` relies on."""
    members = {f"{number}.jpg" if number else "jpg": image for number, image in enumerate(images)}
    members["txt"] = text.encode()
    if class_number is not None:
        members["cls"] = str(class_number).encode()
    members["json"] = json.dumps(facts, ensure_ascii=False).encode()

    blocks = []
    for field, content in members.items():
        header = tarfile.TarInfo(f"{key}.{field}")  # no time and no owner
        header.size = len(content)
        blocks += [header.tobuf(tarfile.USTAR_FORMAT), content, bytes(-len(content) % BLOCK)]
    return b"".join(blocks)


def unpack(data: bytes) -> Sample:
    contents = []
    position = 0
    while position < len(data):
        size = int(data[position : position + BLOCK][_SIZE_FIELD], 8)
        if size < 0:
            raise ValueError("a member's size is negative")
        position += BLOCK
        contents.append(data[position : position + size])
        position += size + -size % BLOCK
    facts = json.loads(contents[-1])
    images = contents[: len(facts["images"])]
    return Sample(facts["id"], facts["group"], facts["texts"], facts["classes"], facts.get("uncertain", []), images)
