"""The model folder: all that a model needs, with no pickle, no path and no sample's id."""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, fields
from typing import Any, NamedTuple

import torch
from tokenizers import Tokenizer
from torch import Tensor, nn

from infra import upgrade
from infra.checksums import read_sealed
from infra.errors import Damaged, UserError
from infra.storage import Location
from infra.stored_folder import StoredFolder
from trainer.model import checks, hub, lora, towers
from trainer.model.architecture import Architecture, Defaults
from trainer.model.dual_encoder import DualEncoder
from trainer.model.predictor import Predictor
from trainer.model.tensors import read_tensors, snapshot, write_tensors

CONFIG, WEIGHTS, TOKENIZER, CARD = "config.json", "model.safetensors", "tokenizer.json", "README.md"
PREDICTOR = "predictor.safetensors"
TOKENIZER_SUM = "tokenizer_sha256"  # kept in config.json, since the tokenizers library refuses a key of ours


class ModelFolder(StoredFolder):
    """A model folder. It is written inside a run or an export, which holds the lease."""

    WHAT, FIRST, LAST, KEEPS_FIRST = "a model", CONFIG, CONFIG, False

    def upgraded(self, record: upgrade.Record) -> upgrade.Record:
        return upgrade.model(record)


class StoredModel(NamedTuple):
    """What config.json holds."""

    architecture: Architecture
    defaults: Defaults
    tokenizer_sha256: str | None
    predictor: dict[str, Any] | None


def read_model(folder: Location, trust_code: bool = False) -> DualEncoder:
    """The model in a folder that unireco wrote, on the CPU and in eval mode. `load_model` lists what is refused.

    Unless `trust_code` is set, this runs none of the folder's code, unpickles nothing and needs no network.
    """
    architecture, defaults, tokenizer_sha256, predictor = read_config(folder, trust_code)
    weights = read_tensors(folder / WEIGHTS)
    tokenizer = _read_tokenizer(folder / TOKENIZER, tokenizer_sha256)
    is_own_code = "python" in (architecture.image.library, architecture.text.library)
    # The weights that are about to be replaced draw random numbers.
    with torch.random.fork_rng(devices=[]), nullcontext() if is_own_code else hub.offline(), _naming(folder / CONFIG):
        checks.check_sizes(architecture, lora.without_adapters(weights))
        with nullcontext() if is_own_code else checks.building():
            with nullcontext() if is_own_code else towers.ZeroWeights():
                image = towers.rebuild(architecture.image, towers.IMAGE_TOWERS)
                text = towers.rebuild(architecture.text, towers.TEXT_TOWERS)
            with checks.no_larger_than(weights):
                model = DualEncoder(architecture, image, text, tokenizer)
        with checks.building():
            weights = lora.merged(weights, model)
    load_weights(model, weights, folder)
    model.defaults = defaults
    model.predictor = _read_predictor(folder, predictor, model) if predictor else None
    return model.eval()


def is_model_folder(folder: Location) -> bool:
    """Whether unireco wrote a model there, to the end."""
    return ModelFolder(folder).is_finished() and "blueprint" in (folder / CONFIG).read_json()


def save_model(
    model: DualEncoder,
    folder: Location,
    weights: Mapping[str, Tensor] | None = None,
    *,
    merge: bool = True,
    defaults: Defaults | None = None,
    predictor: Predictor | None = None,
) -> None:
    """Write a model folder. config.json comes last, and marks it whole.

    Args:
        model: The model.
        folder: Where to write.
        weights: A `snapshot` of the model's state dict, to write in place of its present one.
        merge: Add LoRA's adapters to their matrices. A checkpoint keeps them apart, to carry on exactly.
        defaults: The temperature and bias that go with `weights`, in place of the model's.
        predictor: What was fitted to these very weights. The model's own is not written, since they may have changed.
    """
    weights = snapshot(model.state_dict()) if weights is None else weights
    stored = ModelFolder(folder)
    stored.reopen()
    write_tensors(folder / WEIGHTS, lora.merged(weights, model) if merge else weights)
    tokenizer = model.tokenize.tokenizer.to_str().encode()
    (folder / TOKENIZER).write_bytes(tokenizer)
    record = {"blueprint": asdict(model.architecture), "defaults": asdict(defaults or model.defaults)}
    if predictor:
        record["predictor"], tensors = predictor.state()
        write_tensors(folder / PREDICTOR, snapshot(tensors))
    stored.finish(record | {TOKENIZER_SUM: hashlib.sha256(tokenizer).hexdigest()})


def load_weights(module: nn.Module, weights: Mapping[str, Tensor], origin: object) -> None:
    """Load exactly the module's tensors, so that none is left at a random value."""
    if mismatches := checks.mismatches(module.state_dict(), weights):
        raise UserError(f"The weights in {origin} do not fit its architecture: {mismatches}.")
    module.load_state_dict(weights)


def read_config(folder: Location, trust_code: bool) -> StoredModel:
    """The folder's config.json, checked as far as it can be without the weights."""
    if not any((folder / name).is_file() for name in (CONFIG, WEIGHTS)):
        hint = f"Did you mean {folder / 'model'}?" if (folder / "model").is_dir() else "Give a run's model/ or best/."
        cause = f"it has no {CONFIG}" if folder.exists() else "it does not exist"
        raise UserError(f"{folder} is not a model folder: {cause}. {hint}")
    if not {"format", "blueprint"} & set(read_sealed(folder / CONFIG, upgrade.FORMAT)):
        raise UserError(f"{folder} is not a model folder that unireco wrote. A CLIP checkpoint goes in model.init.")
    stored = ModelFolder(folder).read() or {}
    try:
        architecture = Architecture.from_dict(stored["blueprint"])
        defaults = Defaults(**{key.name: stored["defaults"][key.name] for key in fields(Defaults)})
    except (KeyError, TypeError) as error:
        raise Damaged(folder / CONFIG, str(error)) from None
    with _naming(folder / CONFIG), checks.building():
        checks.check_architecture(architecture, trust_code)
        checks.check_defaults(defaults)
    if not trust_code and (code := [t.name for t in (architecture.image, architecture.text) if t.library == "python"]):
        raise UserError(
            f"{folder} needs to import {' and '.join(code)}. If you trust that code, pass trust_code=True to "
            "load_model or --trust_code to a command. For model.init, name it as model.image or model.text."
        )
    return StoredModel(architecture, defaults, stored.get(TOKENIZER_SUM), stored.get("predictor"))


def _read_predictor(folder: Location, record: dict[str, Any], model: DualEncoder) -> Predictor:
    tensors = read_tensors(folder / PREDICTOR)
    try:
        predictor = Predictor.restore(record, tensors)
        (row,) = predictor.rows([""], torch.zeros(1, model.architecture.dim), torch.zeros(1, model.image_width))
        dict(zip(predictor.columns(), row, strict=True))
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise Damaged(folder / CONFIG, f'its "predictor" does not fit the model: {error}') from None
    return predictor


@contextmanager
def _naming(file: Location) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"Cannot use {file}. {error}") from error.__cause__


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
