"""What each data set gives to training, in words. A run prints it before its first step."""

import numpy as np
import pyarrow.compute as pc

from trainer.config import Config
from trainer.data.mix import Member
from trainer.data.triplets import class_prompt

EXAMPLE_CHARACTERS = 80


def describe(member: Member, config: Config) -> list[str]:
    """Lines that say how many texts and prompts an epoch of this data set has, with an example of each."""
    dataset, rows = member.dataset, member.rows
    has_text = dataset.column("texts")[rows] > 0
    has_class = pc.list_value_length(dataset.index["classes"]).fill_null(0).to_numpy()[rows] > 0
    prompt_chance = np.where(has_text, member.prompt_share, 1.0) * has_class
    prompts = round(prompt_chance.sum())

    lines = [f"{member.name} fills {member.sampler.slots} of each batch. An epoch of its {len(rows):,} samples gives"]
    if len(with_text := rows[prompt_chance < 1]):
        example, total = dataset.read(with_text[0]).texts[0], dataset.column("texts")[with_text].sum()
        lines.append(f"  {len(rows) - prompts:,} texts (of {total:,}), such as {_quoted(example)}")
    else:
        lines.append("  no texts")
    if len(with_prompt := rows[prompt_chance > 0]):
        # The longest template shows best whether the templates suit the pictures.
        example = class_prompt(member, dataset.read(with_prompt[0]).classes or [], max(member.templates, key=len))
        lines.append(f"  {prompts:,} prompts, such as {_quoted(example)}")
    else:
        lines.append("  no prompts")
    unused = int((has_class & (prompt_chance == 0)).sum())
    if unused and config.inputs.positives != "classes":
        lines.append(f"  The classes of {unused:,} samples are not used, since those have texts and prompt_share is 0.")
    return lines


def _quoted(text: str) -> str:
    return repr(text if len(text) <= EXAMPLE_CHARACTERS else f"{text[: EXAMPLE_CHARACTERS - 1]}…")
