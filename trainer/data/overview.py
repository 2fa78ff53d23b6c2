"""What each data set gives to training, in words. A run prints it before its first step.

No sample's text is quoted, since it may be a patient's report, and Ray keeps what a job prints.
"""

import numpy as np

from infra.wording import plural
from trainer.config import InputsConfig
from trainer.data.mix import Member, Mix
from trainer.data.triplets import class_prompt, classes_in_batch

EXAMPLE_CHARACTERS = 80


def describe(member: Member, inputs: InputsConfig) -> list[str]:
    """Lines that say how many texts and prompts an epoch of this data set has, with an example of a prompt."""
    tally, share, samples = member.train.tally, member.prompt_share, len(member.train)
    prompts = round(tally.class_only.sum() + share * tally.both.sum())
    texts = tally.texts.sum() - (tally.texts_of_both.sum() if share == 1 else 0)

    lines = [f"{member.name} fills {member.sampler.slots} of each batch. An epoch of its {samples:,} samples gives"]
    lines.append(f"  {samples - prompts:,} texts (of {texts:,})" if texts else "  no texts")
    if classes := _first_prompted_classes(member):
        # The longest template shows best whether the templates suit the pictures.
        example = class_prompt(member, classes_in_batch(member, classes, 0), max(member.templates, key=len))
        lines.append(f"  {prompts:,} prompts, such as {_quoted(example)}")
    else:
        lines.append("  no prompts")
    if share == 0 and inputs.positives != "classes" and (unused := tally.both.sum()):
        lines.append(f"  The classes of {unused:,} samples are not used, since those have texts and prompt_share is 0.")
    return lines


def describe_exclusion(mix: Mix) -> list[str]:
    """Lines that say what became of the ids in the file of `exclude`, if there is one."""
    if not mix.exclusion:
        return []
    left_out = {member.dataset.fingerprint: member.train.left_out for member in mix.members}
    counts = " and ".join(f"{plural(each.train.left_out, 'training sample')} of {each.name}" for each in mix.members)
    lines = [f"{mix.exclusion['file']} leaves out {counts}."]
    if others := sum(map(len, mix.exclusion["rows"].values())) - sum(left_out.values()):
        lines.append(f"  It also names {plural(others, 'sample')} outside training. Val and test are scored whole.")
    if unmatched := mix.exclusion["unmatched"]:
        lines.append(f"  {plural(unmatched, 'id')} matched no sample.")
    return lines


def _first_prompted_classes(member: Member) -> list[str] | None:
    """The classes of the first sample that can get a prompt."""
    tally = member.train.tally
    counts = tally.class_only + tally.both if member.prompt_share else tally.class_only
    if not counts.any():
        return None
    rows = member.train.of_shard(np.flatnonzero(counts)[0])
    has_text, has_class = member.train.kinds(rows)
    prompted = has_class if member.prompt_share else has_class & ~has_text
    return member.dataset.take("classes", rows[prompted][:1])[0].as_py()


def _quoted(text: str) -> str:
    return repr(text if len(text) <= EXAMPLE_CHARACTERS else f"{text[: EXAMPLE_CHARACTERS - 1]}…")
