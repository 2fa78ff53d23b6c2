import asyncio

import pytest

from infra import page
from infra.page import Html, tag

LONG = "unbroken_" * 12


@pytest.fixture
def written(tmp_path):
    def write(*body, **options):
        (tmp_path / "page.html").write_text(page.render(LONG, *body, **options), "utf-8")
        return tmp_path / "page.html"

    return write


def test_long_names_and_large_numbers_fit(browser, written, tmp_path):
    (tmp_path / "all of #1.csv").touch()
    tables = [
        page.table([LONG, *["95% interval"] * count], [[LONG, *["−100.0 to +100.0"] * count]], figures_from=1)
        for count in (1, 3, 6)
    ]
    counts = page.table(["class", "prompt", "train", "val", "test", ""], [[LONG, LONG, *[10**7] * 3, page.bar(1)]])
    cards = page.cards([page.card([], *[LONG] * 20)])
    text = browser.check(written(*tables, counts, cards, page.part_of(7, 2300, "copies", "all of #1.csv")))
    assert "These are 7 of 2,300 copies. The rest are in all of #1.csv." in text
    assert page.part_of(7, 7, "copies", "all.csv") == ""


def test_a_page_runs_its_own_script_and_no_other(browser, written):
    own = "document.querySelector('h1').textContent = 'ran';"
    assert browser.check(written(script=own)) == "ran"
    with pytest.raises(AssertionError, match="Content Security Policy"):
        browser.check(written(Html("<script>document.title = 'other'</script>"), script=own))


@pytest.mark.parametrize(
    "body, fault",
    [
        (tag("div", tag("div", "x", style="width: 500px"), style="overflow: auto"), "At 390 px, light.*clipped"),
        (page.link("absent.csv"), "leads nowhere"),
    ],
)
def test_the_browser_notices_faults(browser, written, body, fault):
    with pytest.raises(AssertionError, match=fault):
        browser.check(written(body))
    asyncio.run(asyncio.sleep(0))  # it leaves no event loop running for other tests to meet


def test_a_page_escapes_titles_attributes_and_cells():
    html = page.render("<i>", page.table(["<i>"], [["<i>"]]), page.card([page.picture(b"", '"><i>')], "<i>"))
    assert "<i>" not in html and html.count("&lt;i&gt;") == 8
