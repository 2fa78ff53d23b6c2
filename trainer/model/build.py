"""A model at the start of training, from its settings. This is the only place that downloads."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from tokenizers import Tokenizer
from torch import nn

from infra.errors import UserError, unknown
from trainer import plugins
from trainer.config import InputsConfig, ModelConfig
from trainer.model import towers
from trainer.model.blueprint import Blueprint, Tower
from trainer.model.dual import DualEncoder
from trainer.model.folder import load_model
from trainer.model.pictures import Preprocess
from trainer.model.tokens import TextReader

IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}


def build_model(config: ModelConfig, inputs: InputsConfig, dicom: str = "window") -> DualEncoder:
    if config.init:
        return _adapt(open_model(config.init, trust_code=_names_code(config)), inputs, dicom)
    image_tower, image, mean, std = _image_tower(config, inputs.image_size)
    text_tower, text, tokenizer = _text_tower(config)
    _check_context(text_tower, inputs.max_tokens)
    preprocess = Preprocess(inputs.image_size, inputs.resize, mean, std, dicom=dicom)
    blueprint = Blueprint(
        image_tower, text_tower, config.head, config.dim, config.text_pooling, inputs.max_tokens, preprocess
    )
    return DualEncoder(blueprint, image, text, tokenizer)


def open_model(name: str, *, trust_code: bool = False) -> DualEncoder:
    """Anything that `model.init` takes."""
    return load_model(name, trust_code=trust_code)


def freeze(model: DualEncoder, config: ModelConfig) -> None:
    for kind, count in (("image", config.frozen_image_layers), ("text", config.frozen_text_layers)):
        tower = getattr(model, kind)
        if config.freeze in (kind, "both"):
            tower.requires_grad_(False)
        elif count and not hasattr(tower, "lower_layers"):
            raise UserError(f"This {kind} tower has no lower_layers method. Set model.frozen_{kind}_layers to 0.")
        elif count:
            for parameter in tower.lower_layers(count):
                parameter.requires_grad_(False)


def _names_code(config: ModelConfig) -> bool:
    return plugins.is_plugin(config.image) or plugins.is_plugin(config.text)


def _adapt(model: DualEncoder, inputs: InputsConfig, dicom: str) -> DualEncoder:
    """Make a finished model take this run's inputs."""
    was = model.blueprint
    _check_context(was.text, inputs.max_tokens)
    preprocess = replace(was.preprocess, size=inputs.image_size, resize=inputs.resize, dicom=dicom)
    model.blueprint = replace(was, preprocess=preprocess, max_tokens=inputs.max_tokens)
    model.tokenize = TextReader(model.tokenize.tokenizer, inputs.max_tokens)
    try:
        with torch.no_grad():
            model.image_features(torch.zeros(1, 3, inputs.image_size, inputs.image_size))
    except (AssertionError, RuntimeError, ValueError):
        raise UserError(f"model.init takes only its own image size. Set inputs.image_size {was.preprocess.size}.") from None
    return model


def _image_tower(config: ModelConfig, size: int) -> tuple[Tower, nn.Module, list[float], list[float]]:
    if plugins.is_plugin(config.image):
        tower = Tower("python", config.image, config.image_options)
        module = towers.rebuild(tower, towers.IMAGE_TOWERS)
        mean, std = (list(getattr(module, name, default)) for name, default in IMAGENET.items())
        return tower, module, mean, std

    import timm

    name = config.image.removeprefix("timm/")
    if not timm.is_model(name):
        raise unknown("timm model (model.image)", name, timm.list_models())
    try:
        published = timm.get_pretrained_cfg(name)
    except RuntimeError:
        tagged = timm.list_pretrained(name.partition(".")[0] + ".*")
        raise unknown("timm weights (model.image)", name, tagged) from None
    if config.pretrained and not (published and published.hf_hub_id):
        raise UserError(f"The model hub has no weights for {name}. Choose another, or set model.pretrained false.")
    options = ({"img_size": size} if published and published.fixed_input_size else {}) | config.image_options
    with _from_hub("model.image", name):
        try:
            module = towers.TimmTower(name, options, config.pretrained)
        except TypeError as error:
            raise UserError(f"{name} does not take these model.image_options: {error}.") from None
    mean, std = (list(getattr(published, name, default)) for name, default in IMAGENET.items())
    return Tower("timm", name, options), module, mean, std


def _text_tower(config: ModelConfig) -> tuple[Tower, nn.Module, Tokenizer]:
    if plugins.is_plugin(config.text):
        tower = Tower("python", config.text, config.text_options)
        module = towers.rebuild(tower, towers.TEXT_TOWERS)
        if not isinstance(name := getattr(module, "tokenizer", None), str):
            raise UserError(f"{config.text} needs an attribute `tokenizer`: a transformers name or folder.")
        return tower, module, _tokenizer(name)

    from transformers import AutoConfig, AutoModel
    from transformers.utils import logging

    logging.disable_progress_bar()
    with _from_hub("model.text", config.text):
        settings = AutoConfig.from_pretrained(config.text, trust_remote_code=False)
    for key, value in config.text_options.items():
        if not hasattr(settings, key):
            raise unknown("key in model.text_options", key, settings.to_dict())
        setattr(settings, key, value)
    options = {key: value for key, value in settings.to_dict().items() if key not in _NOT_ARCHITECTURE}
    tower = Tower("transformers", settings.model_type, options)
    if config.pretrained:
        with _from_hub("model.text", config.text):
            module = towers.TransformersTower(AutoModel.from_pretrained(config.text, config=settings, dtype="float32"))
    else:
        module = towers.rebuild(tower, towers.TEXT_TOWERS)
    return tower, module, _tokenizer(config.text)


_NOT_ARCHITECTURE = ("_name_or_path", "architectures", "dtype", "model_type", "transformers_version")


def _tokenizer(name: str) -> Tokenizer:
    from transformers import AutoTokenizer

    with _from_hub("model.text", name):
        loaded: Any = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    if not hasattr(loaded, "backend_tokenizer"):
        raise UserError(f"The tokenizer of {name} cannot be stored as a tokenizer.json. Choose another model.text.")
    return loaded.backend_tokenizer


def _check_context(text: Tower, max_tokens: int) -> None:
    if positions := text.options.get("max_position_embeddings"):
        context = positions - towers.FIRST_POSITION.get(text.name, 0)
        if max_tokens > context:
            raise UserError(f"The text encoder reads at most {context} tokens. Lower inputs.max_tokens.")


@contextmanager
def _from_hub(key: str, name: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except (OSError, ValueError) as error:
        raise UserError(
            f"Cannot load {key} {name!r}: {str(error).strip().splitlines()[0].rstrip('.')}. Check the name. "
            "If this machine has no internet, run the same command with --prepare on one that shares its HF_HOME."
        ) from error
