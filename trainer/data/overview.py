"""What each data set gives to training, in words. A run prints it before its first step."""

from collections.abc import Callable

import numpy as np

from pipeline.dataset.reader import Sample
from trainer.config import Config
from trainer.data.mix import Member
from trainer.data.triplets import class_prompt

EXAMPLE_CHARACTERS = 80


def describe(member: Member, config: Config) -> list[str]:
    """Lines that say how many texts and prompts an epoch of this data set has, with an example of each."""
    tally, share, samples = member.train.tally, member.prompt_share, len(member.train)
    prompts = round(tally.class_only.sum() + share * tally.both.sum())

    lines = [f"{member.name} fills {member.sampler.slots} of each batch. An epoch of its {samples:,} samples gives"]
    if (with_text := tally.text_only + tally.both * (share < 1)).any():
        example = _first(member, with_text, lambda text, classed: text & ~(classed & (share == 1))).texts[0]
        total = tally.texts.sum() - tally.texts_of_both.sum() * (share == 1)
        lines.append(f"  {samples - prompts:,} texts (of {total:,}), such as {_quoted(example)}")
    else:
        lines.append("  no texts")
    if (with_prompt := tally.class_only + tally.both * (share > 0)).any():
        classes = _first(member, with_prompt, lambda text, classed: classed & ~(text & (share == 0))).classes
        # The longest template shows best whether the templates suit the pictures.
        example = class_prompt(member, classes or [], max(member.templates, key=len))
        lines.append(f"  {prompts:,} prompts, such as {_quoted(example)}")
    else:
        lines.append("  no prompts")
    unused = tally.both.sum() * (share == 0)
    if unused and config.inputs.positives != "classes":
        lines.append(f"  The classes of {unused:,} samples are not used, since those have texts and prompt_share is 0.")
    return lines


def _first(member: Member, counts: np.ndarray, fits: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> Sample:
    """The first sample that `fits(has a text, has a class)`, given how many do in each shard."""
    rows = member.train.of_shard(np.flatnonzero(counts)[0])
    return member.dataset.read(rows[fits(*member.train.kinds(rows))][0])


def _quoted(text: str) -> str:
    return repr(text if len(text) <= EXAMPLE_CHARACTERS else f"{text[: EXAMPLE_CHARACTERS - 1]}…")
