"""Find the findings and the impression in a MIMIC-CXR report."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from pipeline.formats.record import Reading
from pipeline.formats.sentences import has_words, paragraphs, read_prose

BANNER = re.compile(r"^ *FINAL REPORT *$", re.MULTILINE)
RULE = re.compile(r"^ *_{20,} *$", re.MULTILINE)  # `___` alone stands for a name or a date
HEADING = re.compile(r" *(?P<name>[A-Za-z][A-Za-z0-9 ()/,&#-]{1,70}):(?!\d\d)(?P<rest>.*)")
WET_READ = re.compile(r" *(?P<name>WET READ)\b(?P<rest>.*)")  # a version and a time may stand where the colon would
PLAIN_READING = re.compile(r"FINDINGS?|(FINDINGS? ?(AND|&|/) ?)?IMPRESSIONS?|CONCLUSIONS?")
# Each kind of section with its headings, in the order in which they are tried. As in MIT-LCP/mimic-cxr's
# section_parser.py, a heading that contains impression, findings, history, comparison or addendum is the first of those
# that it contains. The misspellings all occur.
KINDS = {
    "impression": r".*IMPRESSION.*|CONCLUSIONS?"
    r"|IMPRESSON|IMPESSION|IMPRESION|IMPRESSOIN|IMPRSSION|IMPERSSION|IMPRRESSION|IMORESSION|MPRESSION",
    "findings": r".*FINDINGS.*|FINDING|FINDINS|FINDNGS|FINIDNGS|FINDINDGS|FINDGINGS|FINDNINGS",
    "preamble": r".*HISTORY.*|(TYPE OF )?EXAM(INATION)?|TECHNIQUE|(CLINICAL |PATIENT )?(INDICATIONS?|INFORMATION)"
    r"|IDICATION|REASON .*|DATE|STUDY|PROCEDURE",
    "comparison": r".*COMPARISON.*|COMPARISIONS?|COMPARSION|COMPARRISON|REFERENCE EXAM\w*",
    "aside": r".*ADDENDUM.*|NOTIFICATIONS?|RECOMMENDATIONS?(\(S\))?|COMMENTS?|WET ?READ|PFI|PROVISIONAL .*",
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
    is_blank: bool = True

    def add(self, line: str) -> None:
        self.lines.append(line)
        self.is_blank = self.is_blank and not line.strip()

    @property
    def text(self) -> str:
        return "\n".join(self.lines).strip()


def read_report(text: str) -> Reading:
    """A report's findings and impression, as one text and as sentences."""
    return read_prose("\n\n".join(parse_report(text)))


def parse_report(text: str) -> Report:
    """The last findings and impression that are not empty. With neither, the reading that has no heading."""
    sections = _sections(_final_report(text))
    last = {section.kind: section.text for section in sections if has_words(section.text)}
    findings = last.get("findings") or last.get("view") or last.get("anatomy") or ""
    impression = last.get("impression", "")
    return Report(findings, impression) if findings or impression else Report(_unheaded(sections), "")


def _final_report(text: str) -> str:
    """The report without its addenda and wet reads, which a line of underscores sets apart."""
    parts = [part for part in RULE.split("\n".join(text.splitlines())) if part.strip()] or [""]
    report = next((part for part in reversed(parts) if BANNER.search(part)), parts[-1])
    return BANNER.split(report)[-1]


def _sections(text: str) -> list[_Section]:
    sections = [_Section("top")]
    kinds_with_words: set[str] = set()
    opens_paragraph = True
    for line in text.split("\n"):
        heading, content = WET_READ.fullmatch(line) or HEADING.fullmatch(line), line
        if heading and (kind := _kind_started(heading["name"], sections[-1], kinds_with_words, opens_paragraph)):
            sections.append(_Section(kind))
            content = heading["rest"]
        sections[-1].add(content)
        if has_words(content):
            kinds_with_words.add(sections[-1].kind)
        opens_paragraph = not line.strip()
    return sections


def _kind_started(name: str, current: _Section, kinds_with_words: set[str], opens_paragraph: bool) -> str | None:
    """The kind of section that these words before a colon start, or None if they belong to the current one."""
    words = " ".join(name.upper().split())
    kind = next((kind for kind, pattern in KINDS.items() if re.fullmatch(pattern, words)), "unknown")
    if not name.isupper():  # "These findings were discussed with:" is prose
        is_plain = " " not in words or PLAIN_READING.fullmatch(words)
        return kind if kind in READING and is_plain and opens_paragraph and name[0].isupper() else None
    repeated = kind in READING and kind in kinds_with_words
    if repeated and current.kind in READING and not opens_paragraph:
        return None  # pasted into a paragraph, where it must not replace what was written
    if kind in ("view", "anatomy", "unknown") and current.kind in (*READING, "view", "anatomy"):
        # Inside a reading these are sub-headings, or capitals that the wrapping has put at the start of a line.
        if current.kind in ("view", "anatomy") and current.is_blank:
            return kind
        return "unknown" if kind == "unknown" and opens_paragraph and not current.is_blank else None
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
