"""The model folder: all that a model needs, with no pickle, no path and no sample's id."""

import os
from collections.abc import Mapping

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from torch import Tensor, nn

from infra.errors import StorageError, UserError, check_format
from infra.settings import as_stored
from infra.storage import Location
from trainer.model import towers
from trainer.model.architecture import Architecture
from trainer.model.dual_encoder import DualEncoder

FORMAT = 1
CONFIG, WEIGHTS, TOKENIZER, CARD = "config.json", "model.safetensors", "tokenizer.json", "README.md"


def load_model(
    folder: "str | os.PathLike[str] | Location", *, device: str | torch.device = "cpu", trust_code: bool = False
) -> DualEncoder:
    """The model in a folder that training wrote, ready for `embed_images` and `embed_texts`. It needs no network.

    A model with a `module:Class` tower imports that module, and so loads only with `trust_code`.
    """
    folder = Location(folder)
    architecture = _read_architecture(folder)
    if not trust_code and (code := [t.name for t in (architecture.image, architecture.text) if t.library == "python"]):
        raise UserError(
            f"{folder} needs to import {' and '.join(code)}. If you trust that code, pass trust_code=True to "
            "load_model or --trust_code to a command. For model.init, name it as model.image or model.text."
        )
    with torch.random.fork_rng(devices=[]):  # the weights that are about to be replaced draw random numbers
        image = towers.rebuild(architecture.image, towers.IMAGE_TOWERS)
        text = towers.rebuild(architecture.text, towers.TEXT_TOWERS)
        model = DualEncoder(architecture, image, text, _read_tokenizer(_part(folder, TOKENIZER)))
    load_weights(model, read_tensors(_part(folder, WEIGHTS)), folder)
    return model.to(device).eval()


def is_model_folder(folder: Location) -> bool:
    return (folder / CONFIG).is_file() and "blueprint" in (folder / CONFIG).read_json()


def save_model(
    model: DualEncoder, folder: Location, weights: Mapping[str, Tensor] | None = None, card: str | None = None
) -> None:
    """Write the model, or its architecture with other `weights`. config.json comes last, and marks the folder whole."""
    (folder / CONFIG).remove()
    write_tensors(folder / WEIGHTS, snapshot(model.state_dict()) if weights is None else weights)
    (folder / TOKENIZER).write_text(model.tokenize.tokenizer.to_str())
    if card:
        (folder / CARD).write_text(card)
    (folder / CONFIG).write_json({"format": FORMAT, "blueprint": as_stored(model.architecture)})


def snapshot(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Copies on the CPU, which training cannot change and safetensors can write."""
    layout = torch.contiguous_format
    return {name: tensor.detach().to("cpu", copy=True, memory_format=layout) for name, tensor in tensors.items()}


def write_tensors(file: Location, tensors: Mapping[str, Tensor]) -> None:
    with file.writing() as partial:
        partial.touch()
        mode = partial.stat().st_mode
        try:
            save_file(dict(tensors), partial)
        except SafetensorError as error:
            raise StorageError(f"Could not write {file}: {error}.") from error
        partial.chmod(mode)  # safetensors makes its files private, whatever the umask


def read_tensors(file: Location) -> dict[str, Tensor]:
    with file.local_file() as path:
        try:
            return load_file(path)
        except SafetensorError as error:
            raise UserError(f"{file} is damaged ({error}). Copy it again.") from None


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


def _read_architecture(folder: Location) -> Architecture:
    if not (folder / CONFIG).is_file():
        hint = f"Did you mean {folder / 'model'}?" if (folder / "model").is_dir() else "Give a run's model/ or best/."
        cause = f"it has no {CONFIG}" if folder.exists() else "it does not exist"
        raise UserError(f"{folder} is not a model folder: {cause}. {hint}")
    stored = (folder / CONFIG).read_json()
    if not isinstance(stored, dict) or not {"format", "blueprint"} & set(stored):
        raise UserError(f"{folder} is not a model folder that unireco wrote. A CLIP checkpoint goes in model.init.")
    check_format(stored, FORMAT, folder / CONFIG)
    try:
        return Architecture.from_dict(stored["blueprint"])
    except (KeyError, TypeError) as error:
        raise UserError(f"{folder / CONFIG} is damaged ({error}). Copy it again.") from None


def _read_tokenizer(file: Location) -> Tokenizer:
    text = file.read_text()
    try:
        return Tokenizer.from_str(text)
    except Exception as error:  # tokenizers raises nothing narrower
        raise UserError(f"{file} is damaged ({error}). Copy it again.") from None


def _part(folder: Location, name: str) -> Location:
    if not (folder / name).is_file():
        raise UserError(f"The model folder {folder} lacks {name}. Copy the whole folder.")
    return folder / name
