"""A model at the start of training, from its settings. This is the only place that downloads."""

import re
from contextlib import nullcontext
from dataclasses import replace

import torch
from tokenizers import Tokenizer
from torch import nn

from infra import plugins
from infra.errors import UserError, unknown
from infra.storage import Location
from trainer.config import InputsConfig, ModelConfig
from trainer.model import hub, towers
from trainer.model.architecture import Architecture, TowerSpec
from trainer.model.dual_encoder import DualEncoder, batch_norms
from trainer.model.folder import CONFIG, load_model
from trainer.model.importers import clip, open_clip
from trainer.model.preprocess import Preprocess
from trainer.model.tokens import TextTokenizer

IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
WHERE_WEIGHTS_ARE = ("cache_dir", "checkpoint_path", "pretrained_cfg_overlay")  # timm options that hold local paths


def build_model(config: ModelConfig, inputs: InputsConfig, dicom: str = "window") -> DualEncoder:
    if config.init:
        return _adapt(open_model(config.init, trust_code=_names_code(config)), inputs, dicom)
    image_tower, image, mean, std = _image_tower(config, inputs.image_size)
    text_tower, text, tokenizer = _text_tower(config)
    _check_context(text, inputs.max_tokens)
    preprocess = Preprocess(inputs.image_size, inputs.resize, mean, std, dicom=dicom)
    architecture = Architecture(
        image_tower, text_tower, config.head, config.dim, config.text_pooling, inputs.max_tokens, preprocess
    )
    return DualEncoder(architecture, image, text, tokenizer)


def open_model(name: str, *, trust_code: bool = False) -> DualEncoder:
    """Anything that `model.init` takes: a model folder, or a CLIP of transformers or open_clip."""
    name = str(name)
    if name.startswith((open_clip.PREFIX, open_clip.HUB_PREFIX, open_clip.FOLDER_PREFIX)):
        return open_clip.read(name)
    place = Location(name)
    if re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not place.parent.exists():  # on the hub, and not a mistyped path
        return clip.from_transformers(name)
    if place.is_file():
        raise UserError(f"{place} is a file. Give a model's folder or, for open_clip, open_clip:ARCHITECTURE:{place}.")
    if (place / open_clip.CONFIG).is_file():
        with place.local_folder() as folder:
            return open_clip.read(f"{open_clip.FOLDER_PREFIX}{folder}")
    if (place / CONFIG).is_file() and "model_type" in (place / CONFIG).read_json():
        with place.local_folder() as folder:
            return clip.from_transformers(str(folder))
    return load_model(place, trust_code=trust_code)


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
    if config.frozen_batch_norm:
        for norm in batch_norms(model):
            norm.requires_grad_(False)


def _names_code(config: ModelConfig) -> bool:
    return plugins.is_plugin(config.image) or plugins.is_plugin(config.text)


def _adapt(model: DualEncoder, inputs: InputsConfig, dicom: str) -> DualEncoder:
    """Make a finished model take this run's inputs."""
    was = model.architecture
    _check_context(model.text, inputs.max_tokens)
    preprocess = replace(was.preprocess, size=inputs.image_size, resize=inputs.resize, dicom=dicom)
    model.architecture = replace(was, preprocess=preprocess, max_tokens=inputs.max_tokens)
    model.tokenize = TextTokenizer(model.tokenize.tokenizer, inputs.max_tokens)
    try:
        with torch.no_grad():
            model.image_features(torch.zeros(1, 3, inputs.image_size, inputs.image_size))
    except (AssertionError, RuntimeError, ValueError):
        raise UserError(
            f"model.init takes only its own image size. Set inputs.image_size {was.preprocess.size}."
        ) from None
    return model


def _image_tower(config: ModelConfig, size: int) -> tuple[TowerSpec, nn.Module, list[float], list[float]]:
    if plugins.is_plugin(config.image):
        tower = TowerSpec("python", config.image, config.image_options)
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
    if config.pretrained and not (
        (published and published.hf_hub_id) or "pretrained_cfg_overlay" in config.image_options
    ):
        raise UserError(f"The model hub has no weights for {name}. Choose another, or set model.pretrained false.")
    options = ({"img_size": size} if published and published.fixed_input_size else {}) | config.image_options
    with hub.loading("model.image", name) if config.pretrained else nullcontext():
        try:
            module = towers.TimmTower(name, options, config.pretrained)
        except TypeError as error:
            raise UserError(f"{name} does not take these model.image_options: {error}.") from None
    mean, std = (list(getattr(published, name, default)) for name, default in IMAGENET.items())
    architecture = {key: value for key, value in options.items() if key not in WHERE_WEIGHTS_ARE}
    return TowerSpec("timm", name, architecture), module, mean, std


def _text_tower(config: ModelConfig) -> tuple[TowerSpec, nn.Module, Tokenizer]:
    if plugins.is_plugin(config.text):
        tower = TowerSpec("python", config.text, config.text_options)
        module = towers.rebuild(tower, towers.TEXT_TOWERS)
        if not isinstance(name := getattr(module, "tokenizer", None), str):
            raise UserError(f"{config.text} needs an attribute `tokenizer`: a transformers name or folder.")
        return tower, module, hub.tokenizer("model.text", name)

    from transformers import AutoConfig, AutoModel

    with hub.loading("model.text", config.text):
        settings = AutoConfig.from_pretrained(config.text, trust_remote_code=False)
    for key, value in config.text_options.items():
        if not hasattr(settings, key):
            raise unknown("key in model.text_options", key, settings.to_dict())
        setattr(settings, key, value)
    if settings.sub_configs:
        raise UserError(f"{config.text} is not a plain text encoder. If it is a CLIP, give it as model.init.")
    tower = towers.describe(settings)
    if config.pretrained:
        with hub.loading("model.text", config.text):
            module = towers.TransformersTower(AutoModel.from_pretrained(config.text, config=settings, dtype="float32"))
    else:
        module = towers.rebuild(tower, towers.TEXT_TOWERS)
    return tower, module, hub.tokenizer("model.text", config.text)


def _check_context(text: nn.Module, max_tokens: int) -> None:
    if (context := getattr(text, "context", None)) and max_tokens > context:
        raise UserError(f"The text encoder reads at most {context} tokens. Lower inputs.max_tokens.")
