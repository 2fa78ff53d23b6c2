"""Rename, merge and drop a source's classes, as --class_map says."""

import hashlib
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from infra import console
from infra.cluster.spill import Workspace
from infra.errors import UserError
from infra.storage import Location
from infra.wording import first_few, plural
from pipeline.formats.attributes import attribute_of, class_of, value_of
from pipeline.formats.names import name_key
from pipeline.formats.record import DROPPED_CLASS, Contents, Record, Rejection
from pipeline.formats.stream import Placed, RecordStream
from pipeline.formats.tables import read_rows
from pipeline.sources.chest import CLASSES

OTHERS = "*"
# Model-written. Each of CheXpert's findings, with the headings of Open-i that mean it. A heading has lost its
# qualifiers, so three are near fits: most Cardiac Shadow is enlarged, Mediastinum prominent and Thickening pleural.
OPEN_I_HEADINGS = {
    "No Finding": ["normal"],
    "Enlarged Cardiomediastinum": ["Mediastinum"],
    "Cardiomegaly": ["Cardiomegaly", "Cardiac Shadow"],
    "Lung Opacity": ["Opacity", "Airspace Disease", "Infiltrate"],
    "Lung Lesion": ["Nodule", "Mass"],
    "Edema": ["Pulmonary Edema", "Pulmonary Congestion"],
    "Consolidation": ["Consolidation"],
    "Pneumonia": ["Pneumonia"],
    "Atelectasis": ["Pulmonary Atelectasis"],
    "Pneumothorax": ["Pneumothorax", "Hydropneumothorax", "Hemopneumothorax"],
    "Pleural Effusion": ["Pleural Effusion"],
    "Pleural Other": ["Thickening"],
    "Fracture": ["Fractures, Bone"],
    "Support Devices": [
        "Catheters, Indwelling",
        "Tube, Inserted",
        "Implanted Medical Device",
        "Medical Device",
        "Stents",
    ],
}
BUILT_IN = {("open-i", "chexpert"): OPEN_I_HEADINGS}


@dataclass
class ClassMap:
    """What each class becomes. One that it does not name stays as it is, unless there is a rule for OTHERS.

    Attributes:
        name: What the data set's settings call it. For a file, that includes a digest of the rules.
        rules: The new ids of each class, by the `name_key` of its id. None at all drops it.
        classes: Classes that the result has, even if no sample does, with their names in prompts.
        is_built_in: It is ours, and so may name classes that this copy of the data lacks.
        attributes: Those of the source. A rule may then name a class by its value alone, and the new one stays in the
            old one's attribute.
    """

    name: str
    rules: dict[str, list[str]]
    classes: Mapping[str, list[str]] = field(default_factory=dict)
    is_built_in: bool = False
    attributes: Sequence[str] = ()

    def apply(self, contents: Contents, keep_bare: bool, workspace: Workspace, must_fit: bool) -> Contents:
        """The same contents with the new classes. With `must_fit`, raises UserError if the map names no old one."""
        if contents.attributes != self.attributes:
            return replace(self, attributes=contents.attributes).apply(contents, keep_bare, workspace, must_fit)
        stream, one_each = RecordStream.of(contents.records, workspace), True
        met: dict[str, int] = {}
        for own, has_one_each in stream.map(_survey):
            met |= {name: min(position, met.get(name, position)) for name, position in own.items()}
            one_each = one_each and has_one_each
        found = list(dict.fromkeys([*contents.classes, *sorted(met, key=met.__getitem__)]))
        if must_fit:
            self._check_against(found)

        classes = dict(self.classes)
        for new in self.mapped(contents.classes):
            classes.setdefault(new, contents.classes.get(new, []))
        note = f"The class map {self.name} turns {len(found):,} classes into {len({*classes, *self.mapped(found)}):,}."
        if self.is_built_in:
            note += " It is model-written, and no radiologist has checked it."
        return replace(
            contents,
            records=stream.each(partial(self._map_record, one_each, keep_bare)),
            classes=classes,
            queries=[each._replace(class_id=new) for each in contents.queries for new in self.mapped([each.class_id])],
            notes=[*contents.notes, note],
        )

    def mapped(self, classes: Iterable[str]) -> list[str]:
        """What these classes become, each once."""
        return list(dict.fromkeys(new for old in classes for new in self._map_class(old)))

    def _map_class(self, old: str) -> list[str]:
        keys = [name_key(old), *([name_key(value_of(old))] if self.attributes else []), OTHERS]
        found = next((self.rules[key] for key in keys if key in self.rules), [old])
        if not self.attributes:
            return found
        prefix = class_of(attribute_of(old), "")
        return [new if name_key(new).startswith(name_key(prefix)) else prefix + new for new in found]

    def _map_record(self, one_each: bool, keep_bare: bool, record: Record) -> Record | Rejection:
        if record.classes is None:
            return record
        old, record.classes = record.classes, self.mapped(record.classes)
        if record.uncertain is not None:
            record.uncertain = [name for name in self.mapped(record.uncertain) if name not in record.classes]
        # Among findings, a sample that has none left is a negative. Where each has one class, it has no label.
        if (one_each or self.attributes) and not record.classes:
            record.classes = None
        if record.classes is None and not (any(record.texts) or record.document or keep_bare):
            return Rejection(record.id, DROPPED_CLASS, f"the class map drops {old[0]}")
        return record

    def _check_against(self, found: Sequence[str]) -> None:
        named = [name for name in self.rules if name != OTHERS]
        known = set(map(name_key, [*found, *(map(value_of, found) if self.attributes else ())]))
        unmatched = [name for name in named if name not in known]
        if not found or (named and unmatched == named):
            raise UserError(
                f"The class map {self.name} names none of the source's classes, which are: "
                f"{first_few(found, 20) or 'none'}. Put those in its column `from`."
            )
        if unmatched and not self.is_built_in:
            console.warn(
                f"The class map names {plural(len(unmatched), 'class')} that no sample has: "
                f"{'; '.join(unmatched[:10])}."
            )


def load_class_map(given: str | os.PathLike[str] | Location, source: str, encoding: str) -> ClassMap:
    """The source's built-in map of this name, or else the table at this path, with the columns `from` and `to`."""
    if headings := BUILT_IN.get((source, str(given))):
        pairs = [(old, new) for new, olds in headings.items() for old in olds]
        return ClassMap(str(given), _rules([*pairs, (OTHERS, "")]), CLASSES, is_built_in=True)
    file = Location(given)
    if not file.is_file():
        built_in = ", ".join(f"{name} for the source {owner}" for owner, name in BUILT_IN)
        raise UserError(f"--class_map {given} is no file. Give a table with the columns from and to, or {built_in}.")
    rules = _rules((row["from"], row["to"]) for row in read_rows(file, ["from", "to"], encoding=encoding))
    if "" in rules or not rules:
        raise UserError(f"{file} needs a row for each class to change, with that class in the column `from`. Fix it.")
    return ClassMap(f"{file.name} ({hashlib.sha256(json.dumps(rules).encode()).hexdigest()[:12]})", rules)


def _survey(records: list[Placed]) -> tuple[dict[str, int], bool]:
    """The position at which each class is first met, and whether every labelled record has just one."""
    found: dict[str, int] = {}
    one_each = True
    for position, record in records:
        if isinstance(record, Record) and record.classes is not None:
            for name in (*record.classes, *(record.uncertain or [])):
                found.setdefault(name, position)
            one_each = one_each and len(record.classes) == 1 and record.uncertain is None
    return found, one_each


def _rules(pairs: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    rules: dict[str, list[str]] = {}
    for old, new in pairs:
        rules.setdefault(name_key(old), []).extend([new] if new else [])
    return rules
