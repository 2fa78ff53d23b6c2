"""The settings that every source shares."""

from dataclasses import dataclass

from infra.errors import UserError, unknown
from pipeline.formats.images import DICOM_RECIPES


@dataclass(frozen=True)
class Settings:
    """All that decides a data set's bytes, besides the source.

    Attributes:
        val, test: A share, a count, 0 or unset.
        stratify: Whether the first draw is by class, and holds out enough to judge.
        find_patients: Whether patients are also found in DICOM headers and under all their usual names.
        find_attributes: Whether several label columns may be attributes.
        find_exports: Whether the ways of labelling tools and shops are known, and HTML and NUL leave the texts.
    """

    size: int = 256
    shard_size: int | None = None
    val: float | None = None
    test: float | None = None
    keep_bare: bool = False
    dicom: str = "window"
    stratify: bool = True
    find_patients: bool = True
    find_attributes: bool = True
    find_exports: bool = True

    def __post_init__(self) -> None:
        if self.size < 1:
            raise UserError(f"--size is {self.size}. Give the short side in pixels, such as 256.")
        if self.shard_size is not None and self.shard_size < 1:
            raise UserError(f"--shard_size is {self.shard_size}. Give a number of samples, such as 1000.")
        if self.dicom not in DICOM_RECIPES:
            raise unknown("--dicom", self.dicom, DICOM_RECIPES)
        for name, amount in (("val", self.val), ("test", self.test)):
            if amount is not None and not (0 <= amount < 1 or (amount >= 1 and float(amount).is_integer())):
                raise UserError(f"--{name} is {amount}. Give a share below 1, a whole number of samples, or 0.")
        if sum(amount for amount in (self.val, self.test) if amount and amount < 1) > 1:
            raise UserError("--val and --test add up to more than all the samples. Lower one of them.")
