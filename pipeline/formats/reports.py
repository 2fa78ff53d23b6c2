"""A MIMIC-CXR report to its findings and impression."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from pipeline.formats.record import Reading
from pipeline.formats.sentences import has_words, paragraphs, read_prose

BANNER = re.compile(r"^ *FINAL REPORT *$", re.MULTILINE)
RULE = re.compile(r"^ *_{20,} *$", re.MULTILINE)  # `___` alone stands for a name or a date
HEADING = re.compile(r" *(?P<name>[A-Za-z][A-Za-z0-9 ()/,&#-]{1,70}):(?!\d\d)(?P<rest>.*)")
WET_READ = re.compile(r" *(?P<name>WET READ)\b(?P<rest>.*)")  # a version and a time may stand where the colon would
# In the order in which they are tried. The misspellings all occur.
KINDS = {
    "impression": r"(FINDINGS? ?(AND|&|/) ?)?IMPRESSIONS?|CONCLUSIONS?"
    r"|IMPRESSON|IMPESSION|IMPRESION|IMPRESSOIN|IMPRSSION|IMPERSSION|IMPRRESSION|IMORESSION|MPRESSION",
    "findings": r"FINDINGS?|FINDINS|FINDNGS|FINIDNGS|FINDINDGS|FINDGINGS|FINDNINGS",
    "comparison": r"COMPARISONS?( (EXAM|STUD|FILM)\w*)?|COMPARISON\(S\)|REFERENCE EXAM\w*",
    "preamble": r"(TYPE OF )?EXAM(INATION)?|TECHNIQUE|(CLINICAL |PATIENT )?(INDICATIONS?|HISTORY|INFORMATION)"
    r"|REASON .*|DATE|STUDY|PROCEDURE",
    "aside": r"NOTIFICATIONS?|RECOMMENDATIONS?(\(S\))?|ADDENDUM|COMMENTS?|WET READ|PFI|PROVISIONAL .*",
    "view": r".*\b(CHEST|PORTABLE|VIEWS?|AP|PA|FRONTAL|LATERAL|UPRIGHT|SUPINE|RADIOGRAPHS?|CXR)\b.*",
    "anatomy": r".*\b(LUNG|PLEURA|HEART|CARDI|MEDIASTIN|HIL[AU]|BON[EY]|OSSEOUS|RIB|SPINE|SOFT TISSUE|ABDOM|LINES"
    r"|TUBE|DEVICE|OTHER).*",
}
READING = ("findings", "impression")
LEAST_WORDS_OF_A_READING = 12  # a comparison that only lists earlier films is shorter


class Report(NamedTuple):
    findings: str
    impression: str


@dataclass
class _Section:
    kind: str
    lines: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "\n".join(self.lines).strip()


def read_report(text: str) -> Reading:
    return read_prose("\n\n".join(parse_report(text)))


def parse_report(text: str) -> Report:
    """The last findings and impression that are not empty. With neither, the reading that has no heading."""
    sections = _sections(_final_report(text))
    last = {section.kind: section.text for section in sections if has_words(section.text)}
    findings = last.get("findings") or last.get("view") or last.get("anatomy") or ""
    impression = last.get("impression", "")
    return Report(findings, impression) if findings or impression else Report(_unheaded(sections), "")


def _final_report(text: str) -> str:
    """Addenda and wet reads stand apart from the report, behind a line of underscores."""
    parts = [part for part in RULE.split("\n".join(text.splitlines())) if part.strip()] or [""]
    report = next((part for part in reversed(parts) if BANNER.search(part)), parts[-1])
    return BANNER.split(report)[-1]


def _sections(text: str) -> list[_Section]:
    sections = [_Section("top")]
    opens_paragraph = True
    for line in text.split("\n"):
        heading = WET_READ.fullmatch(line) or HEADING.fullmatch(line)
        kind = _kind_started(heading["name"], sections, opens_paragraph) if heading else None
        if heading and kind:
            sections.append(_Section(kind, [heading["rest"]]))
        else:
            sections[-1].lines.append(line)
        opens_paragraph = not line.strip()
    return sections


def _kind_started(name: str, sections: list[_Section], opens_paragraph: bool) -> str | None:
    """The kind of section that these words before a colon start, or None if they belong to the current one."""
    words = " ".join(name.upper().split())
    kind = next((kind for kind, pattern in KINDS.items() if re.fullmatch(pattern, words)), "unknown")
    if not name.isupper():
        return kind if kind in READING and opens_paragraph and name[0].isupper() else None
    current = sections[-1]
    repeated = kind in READING and any(section.kind == kind and has_words(section.text) for section in sections)
    if repeated and current.kind in READING and not opens_paragraph:
        return None  # pasted into a paragraph, where it must not replace what was written
    if kind in ("view", "anatomy", "unknown") and current.kind in (*READING, "view", "anatomy"):
        # Inside a reading these are sub-headings, or capitals that the wrapping has put at the start of a line.
        written = any(map(str.strip, current.lines))
        if current.kind in ("view", "anatomy") and not written:
            return kind
        return "unknown" if kind == "unknown" and opens_paragraph and written else None
    return kind


def _unheaded(sections: list[_Section]) -> str:
    """What follows the first paragraph of the last opening section or, failing that, a long comparison."""
    last = next(
        section for section in reversed(sections) if section.kind in ("top", "preamble", "comparison", "unknown")
    )
    found = paragraphs(last.text)
    found = [text for text in found if not text.isupper()] if last.kind == "top" else found[1:]
    if any(map(has_words, found)):
        return "\n\n".join(found)
    comparison = " ".join(section.text for section in sections if section.kind == "comparison")
    return comparison if sum(map(has_words, comparison.split())) >= LEAST_WORDS_OF_A_READING else ""
