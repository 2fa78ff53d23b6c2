from dataclasses import dataclass

from infra.settings import added, as_stored, differences


@dataclass
class Released:
    size: int = 256


@dataclass
class Later(Released):
    encoding: str = added("utf-8")


@dataclass
class Outer:
    inner: list[Released]


def test_an_added_key_at_its_default_is_stored_as_the_release_stored_it():
    assert as_stored(Outer([Later()])) == as_stored(Outer([Released()])) == {"inner": [{"size": 256}]}
    assert not differences(as_stored(Released()), as_stored(Later()))


def test_an_added_key_that_is_set_differs_in_both_directions():
    plain, chosen = as_stored(Later()), as_stored(Later(encoding="cp1252"))
    assert differences(plain, chosen) == "encoding was unset and is now 'cp1252'"
    assert differences(chosen, plain) == "encoding was 'cp1252' and is now unset"
