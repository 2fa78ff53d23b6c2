"""Which of a table's columns hold the images, the texts, the labels, the group, the split and the id."""

import re
from collections.abc import Iterable, Mapping, Sequence

from infra.errors import UserError
from pipeline.formats.delimited import is_id
from pipeline.formats.tables import TableFile, fold
from pipeline.formats.tables.base import listed

PATIENT_NAMES = [
    *("patient_id", "patient", "subject_id", "mrn", "medical_record_number", "empi"),
    *(
        f"{before}{who}_{what}"
        for before in ("", "anon_", "deid_", "unique_")
        for who in ("patient", "subject", "participant", "person", "pat", "pt", "subj")
        for what in ("id", "no", "nr", "num", "number", "code", "key", "uid", "identifier", "mrn", "name")
    ),
    *("subject", "participant", "hospital_number", "nhs_number", "case_id"),
]
FIRST_GROUP_NAMES = ["patient_id", "patient", "subject_id", "group", "group_id"]  # without Settings.find_patients
# In order of preference. An id column is never guessed: a row number would cut one image into several samples.
USUAL_NAMES = {
    "image": [
        *("image", "images", "image_path", "img_path", "filepath", "filename", "image_name", "img", "path", "file"),
        *("image_paths", "file_names", "image_file", "image_index", "image_id"),
        *("captioning", "image_src", "image_url", "image_base64"),
    ],
    "text": ["caption", "captions", "text", "texts", "report", "clinical_notes", "description", "title", "sentence"],
    "label": ["label", "labels", "class", "classes", "category", "finding", "finding_labels", "diagnosis"],
    "group": [*PATIENT_NAMES, "group", "group_id"],
    "split": ["split"],
    "id": [],
}
SECTIONS = (("findings", "section_findings"), ("impression", "impressions", "section_impression"))
NUMBERED_TEXT = re.compile(r"(caption|text|sentence|description|comment)\d+")

Roles = dict[str, list[str]]


def expected_names(given: Mapping[str, Sequence[str] | None]) -> list[str]:
    """The names by which a header is known."""
    usual = [*USUAL_NAMES.values(), *SECTIONS, ["caption_0", "caption_1"]]
    return [name for names in (*given.values(), *usual) for name in names or []]


def numbers_given(given: Mapping[str, Sequence[str] | None]) -> list[str]:
    """The columns that were asked for, if they are all numbers and the images' is among them."""
    names = [name for names in given.values() for name in names or []]
    return names if given["image"] and all(map(str.isdecimal, names)) else []


def choose_columns(table: TableFile, given: Mapping[str, Sequence[str] | None], find_patients: bool) -> Roles:
    """The columns of each role: those that are `given`, by name or by number from 0, or for None the usual ones."""
    if not any(map(fold, table.columns)):
        raise UserError(f"{table.file} is empty: it has no header and no rows. Export it again.")
    roles = {}
    for role, names in given.items():
        if names:
            roles[role] = list(dict.fromkeys(_given(table, role, name) for name in names))
        elif role == "image":
            roles[role] = [table.require(*USUAL_NAMES[role], *_json_key(table), cure=_cure(table, role))]
        elif names is None and role == "group":
            # `subject` may be the column of texts or labels.
            taken = {fold(name) for own in (*roles.values(), *given.values()) for name in own or []}
            usual = [name for name in USUAL_NAMES[role] if fold(name) not in taken]
            roles[role] = _found(table, [usual if find_patients else FIRST_GROUP_NAMES])
        elif names is None:
            roles[role] = _usual_texts(table, given) if role == "text" else _found(table, [USUAL_NAMES[role]])
        else:
            roles[role] = []
    return roles


def may_hold_html(column: str) -> bool:
    """Whether a column of texts is named as a shop's descriptions are. In any other, a tag is text."""
    return bool(re.search("html|description|^body", fold(column)))


def is_report(columns: Sequence[str], were_given: bool) -> bool:
    """Whether these text columns are the sections of one report. One column that is asked for is taken as it is."""
    sections = {fold(name) for names in SECTIONS for name in names}
    return (len(columns) > 1 or not were_given) and any(fold(column) in sections for column in columns)


def describe(table: TableFile, roles: Roles) -> list[str]:
    """Lines for the user on which columns are used, and which are not."""
    used = ", ".join(f"{role} from {' + '.join(map(repr, columns))}" for role, columns in roles.items() if columns)
    others = other_columns(table, roles)
    if not roles["text"] and not roles["label"]:
        cure = "Name one or several with --text_column or --label_column."
        return [f"Columns: {used}.", f"No text or label column among: {listed(others)}. {cure}"]
    return [f"Columns: {used}." + (f" Not used: {listed(others)}." if others else "")]


def other_columns(table: TableFile, roles: Roles) -> list[str]:
    used = {column for columns in roles.values() for column in columns}
    return [column for column in table.columns if column and column not in used]


def _given(table: TableFile, role: str, name: str) -> str:
    if name.isdecimal() and not table.find(name) and int(name) < len(table.columns):
        name = table.columns[int(name)]
        if not name:
            raise UserError(f"The {role} column of {table.file} has no name in its header. Give it one.")
    return table.require(name, cure=_cure(table, role))


def _cure(table: TableFile, role: str) -> str:
    cure = f"Name the right one with --{role}_column."
    if any(is_id(column) and not column.isdecimal() for column in table.columns[:2]):
        cure += " If it has no header, give every column by its number, as in --image_column 0 --text_column 1."
    return cure


def _json_key(table: TableFile) -> list[str]:
    """A JSON object whose keys are the images has them as its first column."""
    return ["key"] if table.columns[:1] == ["key"] else []


def _usual_texts(table: TableFile, given: Mapping[str, Sequence[str] | None]) -> list[str]:
    """A usual column with its numbered fellows (caption_0, caption_1), or else the sections of a report."""
    usual = _found(table, [USUAL_NAMES["text"]])
    numbered = [(match[1], column) for column in table.columns if (match := NUMBERED_TEXT.fullmatch(fold(column)))]
    stem = fold(usual[0]) if usual else numbered[0][0] if numbered else None
    taken = {fold(name) for names in given.values() for name in names or []}  # `findings` may be the labels
    more = [column for own, column in numbered if own == stem] if stem else _found(table, SECTIONS)
    return usual + [column for column in more if fold(column) not in taken]


def _found(table: TableFile, choices: Iterable[Sequence[str]]) -> list[str]:
    return [column for names in choices if (column := table.find(*names))]
