"""A PEFT adapter of a CLIP or a SigLIP, merged into its base model."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from infra.errors import UserError
from infra.wording import some_of
from trainer.model import hub, pretrained

KEY = "the model"
# How the inputs are prepared. Each set of files is taken from the adapter if it has any, and otherwise from the base.
INPUT_FILES = (
    ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "vocab.json", "merges.txt"),
    ("preprocessor_config.json", "processor_config.json"),
)


@contextmanager
def merged(name: str) -> Iterator[str]:
    """The name of a plain model that computes as `name` does: a temporary folder for an adapter, or else `name`."""
    if not pretrained.is_adapter(KEY, name):
        yield name
        return
    with tempfile.TemporaryDirectory() as temporary:
        base, folder = _base_of(name, Path(temporary, "base")), Path(temporary, "merged")
        _merge(name, base).save_pretrained(folder)
        for files in INPUT_FILES:
            for file in _local_files(name, files) or _local_files(base, files):
                shutil.copy(file, folder)
        yield str(folder)


def _base_of(name: str, links: Path) -> str:
    """The whole model that lies in the adapter's folder, or else the one that the adapter names."""
    if Path(name, "config.json").is_file():
        links.mkdir()  # transformers would attach the adapter by itself, so it is shown only the other files
        for file in Path(name).absolute().iterdir():
            if not file.name.startswith("adapter_"):
                (links / file.name).symlink_to(file)
        return str(links)
    base = str(hub.read_json(KEY, name, pretrained.ADAPTER_CONFIG).get("base_model_name_or_path"))
    try:
        pretrained.read_config("its base model", base)
    except UserError as error:
        raise UserError(
            f"{name} is a PEFT adapter, and needs its base model. {error} "
            f'It is "base_model_name_or_path" in {pretrained.ADAPTER_CONFIG}, and may be a folder.'
        ) from None
    return base


def _merge(name: str, base: str) -> Any:
    from peft import PeftConfig, PeftModel

    model = pretrained.load(KEY, base, pretrained.read_config(KEY, base), lambda whole: whole)
    with hub.loading("the adapter", name), pretrained.reading_weights(name):
        settings = PeftConfig.from_pretrained(name)
        # With a megatron_config, peft imports whichever module the file names.
        if settings.is_prompt_learning or getattr(settings, "megatron_config", None):
            raise UserError(f"The adapter {name} is of a kind that cannot be merged. Give a LoRA, or a whole model.")
        adapted = PeftModel(model, settings)
        try:
            keys = adapted.load_adapter(name, "default", torch_device="cpu")
        except RuntimeError:
            raise UserError(f"The adapter {name} has other shapes than its base model. Check that base.") from None
        if odd := sorted([*keys.missing_keys, *keys.unexpected_keys]):
            raise UserError(
                f"The adapter {name} does not fit its base model: only one of them has {some_of(odd, 3)}. "
                "Merge it into the class that it was trained on, with peft's merge_and_unload()."
            )
        return adapted.merge_and_unload()


def _local_files(name: str, files: tuple[str, ...]) -> list[str]:
    return [found for file in files if (found := hub.optional_file(KEY, name, file))]
