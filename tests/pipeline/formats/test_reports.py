import csv
import re
import textwrap

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.formats.reports import parse_report, read_report
from pipeline.formats.sentences import read_prose

RULE = "_" * 78


def wrap(*paragraphs):
    """As MIMIC-CXR lays a report out."""
    blocks = ["\n".join(f" {line}" for line in textwrap.wrap(text, 78, break_on_hyphens=False)) for text in paragraphs]
    return " " * 33 + "FINAL REPORT\n" + "\n \n".join(blocks) + "\n"


def sections(text):
    return tuple(" ".join(section.split()) for section in parse_report(text))


@pytest.mark.parametrize(
    ("paragraphs", "findings", "impression"),
    [
        (["HISTORY:  Cough.", "FINDINGS:", "Clear.", "No edema.", "IMPRESSION:  Fine."], "Clear. No edema.", "Fine."),
        (["FINDINGS:  Clear."], "Clear.", ""),
        (["FINDINGS:  Clear.", "IMPRESSION:", "___"], "Clear.", ""),
        (["FINDINS:  Clear.", "IMPRESSOIN:  Fine."], "Clear.", "Fine."),
        (["Findings:  Clear.", "Conclusion:  Fine."], "Clear.", "Fine."),
        (["FINDINGS/ IMPRESSION:  Fine.", "NOTIFICATION:  Told Dr. ___."], "", "Fine."),
        (["FINDINGS AND IMPRESSION:  Fine.", "RECOMMENDATION(S):  CT."], "", "Fine."),
        (["CHEST, TWO VIEWS:  Clear.", "IMPRESSION:  Fine."], "Clear.", "Fine."),
        (["PORTABLE AP CHEST RADIOGRAPH:", "INDICATION:  Cough.", "FINDINGS:  Clear."], "Clear.", ""),
        (["IMPRESSION:  Old.", "IMPRESSION:  New.", "IMPRESSION:"], "", "New."),
        (["FINDINGS:", "LUNGS:  Clear.", "HEART:  Small."], "LUNGS: Clear. HEART: Small.", ""),
        (["IMPRESSION:", "AP CHEST:  Fine.", "DICTATED BY:  ___"], "", "AP CHEST: Fine."),
        (["IMPRESSION:  Fine.", "WET READ VERSION #1 ___ 9:40 PM:  Bad."], "", "Fine."),
        (["IMPRESSION:  Fine.", "AP CHEST 5:10 A.M. shows more."], "", "Fine. AP CHEST 5:10 A.M. shows more."),
        (["PORTABLE CHEST, ___", "COMPARISON:  ___.", "Tube is in.", "NOTIFICATION:  Told."], "Tube is in.", ""),
        (["PORTABLE CHEST, ___", "Tube is in."], "Tube is in.", ""),
        (["COMPARISON:  " + "The tube has moved. " * 3], ("The tube has moved. " * 3).strip(), ""),
        (["INDICATION:  Cough.", "COMPARISON:  Chest film of ___."], "", ""),
        ([], "", ""),
        (["FINDINGS:  Clear.", "FINAL IMPRESSION:  Fine."], "Clear.", "Fine."),
        (["FINDINGS:  Clear.", "IMPRESSION/PLAN:  Fine."], "Clear.", "Fine."),
        (["HISTORY:  Cough.", "FINDINGS AND CONCLUSION:  Clear."], "Clear.", ""),
        (["CARDIAC HISTORY:  Bypass.", "IMPRESSION:  Fine."], "", "Fine."),
        (["HISTORY OF CHEST PAIN:  Two days.", "COMPARISON CHEST FILM:  None.", "IMPRESSION:  Fine."], "", "Fine."),
        (["IMPRESSION:  Fine.", "CHEST ADDENDUM:  Told."], "", "Fine."),
        (["FINDINGS:  Clear.", "These findings suggest:  rest."], "Clear. These findings suggest: rest.", ""),
    ],
)
def test_sections(paragraphs, findings, impression):
    assert sections(wrap(*paragraphs)) == (findings, impression)
    assert sections(wrap(*paragraphs).replace("\n", "\r\n")) == (findings, impression)


def test_a_heading_that_the_wrapping_repeats_replaces_nothing():
    report = " FINDINGS:  Clear.\n IMPRESSION:  Fine.\n FINDINGS:  Pasted.\n IMPRESSION:  Again."
    assert sections(report) == ("Clear.", "Fine. FINDINGS: Pasted. IMPRESSION: Again.")


def test_an_addendum_is_no_part_of_the_reading():
    addendum = f" FINAL ADDENDUM\n ADDENDUM:  Told.\n \n IMPRESSION:  Later.\n {RULE}\n"
    assert sections(addendum + wrap("COMPARISON:  ___.", "Lungs are clear.")) == ("Lungs are clear.", "")
    assert sections(addendum + " FINDINGS:  Clear.") == ("Clear.", "")


@pytest.mark.parametrize(
    ("text", "sentences"),
    [
        (
            "A 1.5 cm patch on the film\n of ___.  Sharp angles.",
            ["A 1.5 cm patch on the film of ___.", "Sharp angles."],
        ),
        ("Dr. Lee heard at 9:40 a.m. on ___. Done.", ["Dr. Lee heard at 9:40 a.m. on ___.", "Done."]),
        (" 1.  Pneumonia.\n 2.  Dry pleura.", ["Pneumonia.", "Dry pleura."]),
        ("1. Cardiomegaly 2. Edema 3) Nodule", ["Cardiomegaly", "Edema", "Nodule"]),
        ("A break in rib\n 5. Heart is small.", ["A break in rib 5.", "Heart is small."]),
        ("Clear apex.There is no edema. .", ["Clear apex.", "There is no edema."]),
        ("- Edema\n- Nodule", ["Edema", "Nodule"]),
        ("___. ", []),
    ],
)
def test_sentences(text, sentences):
    assert read_prose(text).texts == sentences


@given(st.lists(st.sampled_from(["Heart", "is", "big", ".", " ", "\n", "Dr.", "(", '"', "∯", "?", "[", "a.m."])))
def test_no_letter_is_lost_or_invented(pieces):
    text = "".join(pieces)
    assert re.findall("[A-Za-z]", "".join(read_prose(text).texts)) == re.findall("[A-Za-z]", text)


def test_the_longest_allowed_text_is_split_whole():
    assert len(read_report("FINDINGS: " + "The heart is big. " * 5000).texts) == 5000
    assert read_prose("See this.[" + "111 " * 40 + "]. Done.").texts[-1] == "Done."


def test_every_open_i_report_comes_back_from_mimics_layout(real_data):
    with (real_data / "open-i-reports/indiana_reports.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 3851
    for number, row in enumerate(rows):
        paragraphs = []
        for name in ("indication", "comparison", "findings", "impression"):
            heading = f"{name.upper()}:"
            paragraphs += [heading, row[name]] if number % 2 else [f"{heading}  {row[name]}"]
        expected = tuple(" ".join(row[name].split()) for name in ("findings", "impression"))
        assert sections(wrap(*paragraphs)) == expected, row["uid"]
