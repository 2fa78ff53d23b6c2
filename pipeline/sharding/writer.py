"""Write one planned shard, and a receipt by which a later run knows that it is done."""

import hashlib
import json
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from infra.settings import as_stored
from infra.storage import Location
from pipeline.dataset.reader import EXTRA, FORMAT, SHARDS, UNFINISHED
from pipeline.formats import tars
from pipeline.formats.fetch import any_remote, read_ahead
from pipeline.formats.record import Rejection
from pipeline.sharding import gate
from pipeline.sharding.plan import ShardPlan, key_of
from pipeline.sharding.settings import Settings

RECORDS_AT_ONCE = 1000


@dataclass
class Receipt:
    """A finished shard. `inputs` is a digest of all that it was made from, and `rows` are its part of the index."""

    name: str
    inputs: str
    bytes: int
    sha256: str
    rows: list[dict]
    rejections: list[Rejection]
    reused: bool = False


class ShardWriter:
    """The work that runs on the cluster. Running it twice writes the same bytes twice."""

    def __init__(self, out: Location, settings: Settings, classes: dict[str, list[str]]) -> None:
        self.out, self.settings, self.classes = out, settings, classes
        self.class_numbers = {name: number for number, name in enumerate(classes)}
        self.recipe = json.dumps([FORMAT, as_stored(settings), classes]).encode()

    def __call__(self, plan: ShardPlan) -> Receipt:
        shard, receipt_file = self.out / SHARDS / plan.name, self.out / UNFINISHED / f"{plan.name}.json"
        inputs = self._digest_inputs(plan)
        if receipt_file.is_file():
            receipt = Receipt(**receipt_file.read_json() | {"reused": True})
            if receipt.inputs == inputs and _size(shard.uri) == receipt.bytes:
                receipt.rejections = [Rejection(*fields) for fields in receipt.rejections]
                return receipt
            receipt_file.remove()

        rows, rejections, checksum = [], [], hashlib.sha256()
        with shard.writing() as partial, partial.open("wb") as tar:
            for outcome in self._through_gate(plan):
                if isinstance(outcome, Rejection):
                    rejections.append(outcome)
                    continue
                data = self._pack(outcome)
                rows.append(_index_row(outcome, data) | {"split": plan.split, "offset": tar.tell()})
                tar.write(data)
                checksum.update(data)
            tar.write(tars.END_OF_TAR)
            checksum.update(tars.END_OF_TAR)
            receipt = Receipt(plan.name, inputs, tar.tell(), checksum.hexdigest(), rows, rejections)
        receipt_file.write_text(json.dumps(vars(receipt)))
        return receipt

    def _digest_inputs(self, plan: ShardPlan) -> str:
        """The settings, the records and the size of every file, so a file that is mended or added is noticed."""
        uris: set[str] = set()
        for record in plan.records():
            uris.update(image.uri for image in record.images)
            if record.document and record.document.uri:
                uris.add(record.document.uri)
        sizes = list(read_ahead(_size, sorted(uris), remote=any_remote(uris)))
        return hashlib.sha256(self.recipe + plan.packed_records + json.dumps(sizes).encode()).hexdigest()

    def _through_gate(self, plan: ShardPlan) -> Iterator[gate.Admitted | Rejection]:
        records = plan.records()
        while some := list(islice(records, RECORDS_AT_ONCE)):
            yield from gate.admit(some, self.settings)

    def _pack(self, sample: gate.Admitted) -> bytes:
        record = sample.record
        facts = {
            "id": record.id,
            "group": record.group,
            "texts": sample.reading.texts,
            "classes": record.classes,
            "images": [{"name": image.name, "view": image.view} for image in sample.images],
        }
        if record.uncertain is not None:
            facts["uncertain"] = record.uncertain
        if record.extra:
            facts[EXTRA] = {name: value or None for name, value in record.extra.items()}
        classes = record.classes or []
        text = sample.reading.whole or ", ".join(self.classes[name][0] for name in classes)
        number = self.class_numbers[classes[0]] if len(classes) == 1 else None
        return tars.pack(key_of(record.id), list(sample.images.values()), text, number, facts)


def _index_row(sample: gate.Admitted, data: bytes) -> dict:
    record = sample.record
    known = {"view": next(iter(sample.images)).view, **record.traits}
    extra = {name: value for name, value in known.items() if value} | record.extra
    return {
        "size": len(data),
        "crc32": zlib.crc32(data),
        "id": record.id,
        "group": record.group,
        "classes": record.classes,
        "uncertain": record.uncertain or [],
        "texts": len(sample.reading.texts),
        "images": len(sample.images),
        EXTRA: {name: value or None for name, value in extra.items()},
    }


def _size(uri: str) -> int | None:
    try:
        return Location(uri).size()
    except FileNotFoundError:
        return None
