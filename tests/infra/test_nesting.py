import json

import pytest

from infra.checksums import read_sealed
from infra.errors import UserError
from infra.nesting import MAX_DEPTH, TooDeep, parse_json
from infra.storage import Location


def nested(depth):
    return '{"a":' + "[" * (depth - 1) + "1" + "]" * (depth - 1) + "}"


def test_the_limit_is_exact():
    assert parse_json(nested(MAX_DEPTH)) == json.loads(nested(MAX_DEPTH))
    with pytest.raises(TooDeep):
        parse_json(nested(MAX_DEPTH + 1))


@pytest.mark.parametrize("read", [Location.read_json, read_sealed])
@pytest.mark.parametrize(
    ("text", "cause"),
    [(nested(500), "limit is 100 levels"), (nested(5000), "limit is 100 levels"), ("9" * 5000, "digits")],
    ids=["500 deep", "5000 deep", "a long number"],
)
def test_a_file_past_a_limit_is_named(tmp_path, read, text, cause):
    (tmp_path / "manifest.json").write_text(text)
    with pytest.raises(UserError, match=rf"manifest\.json.*{cause}"):
        read(Location(tmp_path / "manifest.json"))
