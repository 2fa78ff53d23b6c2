"""A sample as WebDataset members. Written by hand so that the bytes are reproducible and the offsets known."""

import json
import tarfile
from dataclasses import dataclass, field

BLOCK = tarfile.BLOCKSIZE
END_OF_TAR = bytes(2 * BLOCK)
_SIZE_FIELD = slice(124, 135)


@dataclass(frozen=True)
class Sample:
    """A study or a picture, as a data set holds it.

    Attributes:
        id: The source's own name for it.
        group: Its patient, or else its id.
        texts: Its captions, or the sentences of its report.
        classes: Its class ids, or None if it was not labelled.
        uncertain: The class ids that its labeller was unsure of.
        images: JPEG files, a frontal view first.
        extra: Its value in each kept column, or None where it has none.
    """

    id: str
    group: str
    texts: list[str]
    classes: list[str] | None
    uncertain: list[str]
    images: list[bytes]
    extra: dict[str, str | None] = field(default_factory=dict)


def pack(key: str, images: list[bytes], text: str, class_number: int | None, facts: dict) -> bytes:
    """The tar members of one sample. The images come first and the JSON last, which `unpack` relies on."""
    members = {f"{number}.jpg" if number else "jpg": image for number, image in enumerate(images)}
    members["txt"] = text.encode()
    if class_number is not None:
        members["cls"] = str(class_number).encode()
    members["json"] = json.dumps(facts, ensure_ascii=False).encode()

    blocks = []
    for suffix, content in members.items():
        header = tarfile.TarInfo(f"{key}.{suffix}")  # no time and no owner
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
