"""What a sharding job tells the user of its input, and of the change to a data set."""

from collections.abc import Iterable, Mapping

from infra import console
from infra.errors import UserError
from infra.storage import Location
from infra.wording import counted, first_few, plural
from pipeline.formats.record import Rejection
from pipeline.sharding.screen import STORED_OTHERWISE
from pipeline.sources.class_names import needs_name


def unnamed_classes(classes: Mapping[str, list[str]], flag: str) -> list[str]:
    numbers = [class_id for class_id, names in classes.items() if needs_name(names[0])]
    return [f"Prompts will have a number for {counted(numbers, 'class')}: give {flag}."] if numbers else []


def new_classes(classes: Iterable[str], stored: Mapping[str, list[str]]) -> list[str]:
    new = [name for name in classes if name not in stored]
    return [f"New classes ({len(new):,}): {first_few(new, 10)}"] if new else []


def updated(stored: int, written: int, cut: int, missing: int) -> str:
    """`written` samples are in new shards, and `cut` have left old ones. The source no longer has `missing` of them."""
    corrected = cut - missing
    return (
        f"Added {written - corrected:,}, corrected {corrected:,} and removed {missing:,} samples; "
        f"{stored - cut:,} stay as they were."
    )


def warn_of_changed_samples(rejections: Iterable[Rejection]) -> None:
    if ids := [rejection.id for rejection in rejections if rejection.reason == STORED_OTHERWISE]:
        console.warn(
            f"The source now differs for {plural(len(ids), 'stored sample')}, such as {ids[0]}. "
            "What is stored stays as it is, unless you give --update."
        )


def already_complete(folder: Location, *, compared: bool) -> str:
    if not compared:
        return f"{folder} is already complete. If the input has changed since, give --update, --append or another OUT."
    return (
        f"{folder} is already complete. Its input has the same names, texts, labels and sizes of files. "
        "--append compares the pictures too."
    )


def input_has_changed(origin: Location, folder: Location, before: int, now: int) -> UserError:
    """`before` and `now` are its numbers of samples."""
    change = "some of its samples differ" if now == before else f"it had {before:,} samples, and has {now:,}"
    return UserError(
        f"{origin} has changed since it was sharded into {folder}: {change}. "
        "Give --append to add its new samples, --update to correct and remove samples too, or another OUT."
    )
