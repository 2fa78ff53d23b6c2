"""The model folder: all that a model needs, with no pickle, no path and no sample's id."""

import hashlib
import os
from collections.abc import Mapping
from typing import Any

import torch
from tokenizers import Tokenizer
from torch import Tensor, nn

from infra.checksums import read_sealed, write_sealed
from infra.errors import Damaged, UserError, check_format
from infra.settings import as_stored
from infra.storage import Location
from trainer.model import towers
from trainer.model.architecture import Architecture, Defaults
from trainer.model.dual_encoder import DualEncoder
from trainer.model.tensors import read_tensors, snapshot, write_tensors

FORMAT = 1
CONFIG, WEIGHTS, TOKENIZER, CARD = "config.json", "model.safetensors", "tokenizer.json", "README.md"
TOKENIZER_SUM = "tokenizer_sha256"  # kept in config.json, since the tokenizers library refuses a key of ours


def load_model(
    folder: "str | os.PathLike[str] | Location", *, device: str | torch.device = "cpu", trust_code: bool = False
) -> DualEncoder:
    """The model in a folder that training wrote, ready for `embed_images` and `embed_texts`. It needs no network.

    A model with a `module:Class` tower imports that module, and so loads only with `trust_code`.
    """
    folder = Location(folder)
    architecture, stored = _read_config(folder)
    if not trust_code and (code := [t.name for t in (architecture.image, architecture.text) if t.library == "python"]):
        raise UserError(
            f"{folder} needs to import {' and '.join(code)}. If you trust that code, pass trust_code=True to "
            "load_model or --trust_code to a command. For model.init, name it as model.image or model.text."
        )
    with torch.random.fork_rng(devices=[]):  # the weights that are about to be replaced draw random numbers
        image = towers.rebuild(architecture.image, towers.IMAGE_TOWERS)
        text = towers.rebuild(architecture.text, towers.TEXT_TOWERS)
        model = DualEncoder(architecture, image, text, _read_tokenizer(folder / TOKENIZER, stored.get(TOKENIZER_SUM)))
    load_weights(model, read_tensors(folder / WEIGHTS), folder)
    model.defaults = Defaults(**stored.get("defaults", {}))
    return model.to(device).eval()


def is_model_folder(folder: Location) -> bool:
    return (folder / CONFIG).is_file() and "blueprint" in (folder / CONFIG).read_json()


def save_model(
    model: DualEncoder, folder: Location, weights: Mapping[str, Tensor] | None = None, card: str | None = None
) -> None:
    """Write the model, or its architecture with other `weights`. config.json comes last, and marks the folder whole."""
    (folder / CONFIG).remove()
    write_tensors(folder / WEIGHTS, snapshot(model.state_dict()) if weights is None else weights)
    tokenizer = model.tokenize.tokenizer.to_str().encode()
    (folder / TOKENIZER).write_bytes(tokenizer)
    if card:
        (folder / CARD).write_text(card)
    stored = {"format": FORMAT, "blueprint": as_stored(model.architecture), "defaults": as_stored(model.defaults)}
    write_sealed(folder / CONFIG, stored | {TOKENIZER_SUM: hashlib.sha256(tokenizer).hexdigest()})


def load_weights(module: nn.Module, weights: Mapping[str, Tensor], origin: object) -> None:
    """Load exactly the module's tensors, so that none is left at a random value."""
    wanted = module.state_dict()
    faults = [f"{name} is missing" for name in wanted if name not in weights]
    for name, tensor in weights.items():
        if name not in wanted:
            faults.append(f"{name} is not part of the model")
        elif tensor.shape != wanted[name].shape:
            faults.append(f"{name} is {list(tensor.shape)} and not {list(wanted[name].shape)}")
    if faults:
        more = f"; and {len(faults) - 3} more" if len(faults) > 3 else ""
        raise UserError(f"The weights in {origin} do not fit its architecture: {'; '.join(faults[:3])}{more}.")
    module.load_state_dict(weights)


def _read_config(folder: Location) -> tuple[Architecture, dict[str, Any]]:
    """The architecture, and all that config.json holds."""
    if not any((folder / name).is_file() for name in (CONFIG, WEIGHTS)):
        hint = f"Did you mean {folder / 'model'}?" if (folder / "model").is_dir() else "Give a run's model/ or best/."
        cause = f"it has no {CONFIG}" if folder.exists() else "it does not exist"
        raise UserError(f"{folder} is not a model folder: {cause}. {hint}")
    stored = read_sealed(folder / CONFIG, FORMAT)
    if not {"format", "blueprint"} & set(stored):
        raise UserError(f"{folder} is not a model folder that unireco wrote. A CLIP checkpoint goes in model.init.")
    check_format(stored, FORMAT, folder / CONFIG)
    try:
        return Architecture.from_dict(stored["blueprint"]), stored
    except (KeyError, TypeError) as error:
        raise Damaged(folder / CONFIG, str(error)) from None


def _read_tokenizer(file: Location, sha256: str | None) -> Tokenizer:
    if not file.is_file():
        raise Damaged(file, "it is missing")
    content = file.read_bytes()
    if sha256 and hashlib.sha256(content).hexdigest() != sha256:
        raise Damaged(file, f'it does not match "{TOKENIZER_SUM}" in {CONFIG}')
    try:
        return Tokenizer.from_str(content.decode("utf-8-sig"))
    except Exception as error:  # tokenizers raises nothing narrower
        raise Damaged(file, str(error)) from None
