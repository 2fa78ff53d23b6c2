from dataclasses import dataclass
from typing import Annotated, Literal

import pytest

from infra import cli
from infra.errors import UserError


@dataclass
class Copying:
    """Copy rows.

    Args:
        source: From here.
        out: To here.
        columns: The columns to keep,
            100% of them by default.
        ignore: Labels to drop.
        local: Stay here.
        share: How much.
        mode: How.
        note: Any words.
    """

    source: str
    out: str
    columns: str | list[str] | None = None
    ignore: Annotated[list[str] | None, "LABEL"] = None
    local: bool = False
    share: int | float | None = None
    mode: Literal["fast", "slow"] = "fast"
    note: str | None = None


def parse(*words):
    parser = cli.Parser("copy", cli.summary(Copying))
    parser.add_flags(Copying)
    return parser.given(list(words))


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("a b", {}),
        ("--local a b", {"local": True}),
        ("--loc a b", {"local": True}),
        ("a --local false b", {"local": False}),
        ("a b --local --share 3", {"local": True, "share": 3}),
        ("--columns x a b", {"columns": ["x"]}),
        ("--share 0.5 a --columns x b --mode=slow", {"columns": ["x"], "share": 0.5, "mode": "slow"}),
        ("a b --columns x y 3", {"columns": ["x", "y", "3"]}),
        ("--columns x y --local a b", {"columns": ["x", "y"], "local": True}),
    ],
)
def test_flags_may_stand_before_between_and_after_the_positionals(line, expected):
    assert parse(*line.split()) == {"source": "a", "out": "b"} | expected


@pytest.mark.parametrize("word", ["", "null", "1e3", "no", "a: b", "[x]"])
def test_a_word_stays_as_it_was_typed(word):
    given = parse(word, "b", "--note", word, "--ignore", word)
    assert given == {"source": word, "out": "b", "note": word, "ignore": [word]}


@pytest.mark.parametrize("line", ["a --ignore x y", "a b --mode quick", "a b --share half", "a b --nothing"])
def test_a_mistake_is_a_user_error(line):
    with pytest.raises(UserError, match="--help"):
        parse(*line.split())


def test_the_help_is_the_docstring(capsys):
    with pytest.raises(SystemExit):
        parse("--help")
    page = " ".join(capsys.readouterr().out.split())
    assert "Copy rows." in page and "Args" not in page and "null" not in page
    assert "to keep, 100% of them" in page and "--ignore LABEL" in page and "{fast,slow} How. Default: fast." in page
