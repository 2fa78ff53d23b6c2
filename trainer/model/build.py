"""Building the model that a run starts from, out of two encoders or a finished model. It may download them."""

import re
import textwrap
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cache
from typing import Any, TypeVar

import torch
from tokenizers import Tokenizer
from torch import nn

from infra import plugins
from infra.checksums import read_sealed
from infra.errors import UserError, unknown
from infra.storage import Location
from trainer.config import InputsConfig, ModelConfig
from trainer.model import hub, lora, options, pretrained, sentence_transformers, towers
from trainer.model.architecture import Architecture, Defaults, TowerSpec
from trainer.model.dual_encoder import DualEncoder, batch_norms
from trainer.model.folder import CONFIG, load_weights, read_config, read_model
from trainer.model.importers import clip, open_clip, peft_adapter, siglip
from trainer.model.pooling import Dense
from trainer.model.preprocess import Preprocess
from trainer.model.tokens import TextTokenizer

Imported = TypeVar("Imported")
IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
IMPORTERS = {"clip": clip.from_transformers, "siglip": siglip.from_transformers}  # by transformers' model_type


def build_model(config: ModelConfig, inputs: InputsConfig, dicom: str = "window") -> DualEncoder:
    """The model of step 0, with nothing frozen yet. `dicom` is how the run's data sets turned DICOM files to pixels."""
    if config.init:
        return _adapt(open_model(config.init, trust_code=names_code(config)), inputs, dicom)
    image_spec, image, preprocess = image_tower(config, inputs, dicom)
    text_spec, text, tokenizer = _text_tower(config)
    _check_context(text, inputs.max_tokens)
    architecture = Architecture(
        image_spec, text_spec, config.head, config.dim, config.text_pooling, inputs.max_tokens, preprocess
    )
    model = DualEncoder(replace(architecture, text_landmarks=config.landmarks()), image, text, tokenizer)
    model.defaults = Defaults(revisions=hub.revisions(_image_repository(config, image_spec, image), config.text))
    return model


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Inside the block, new weights depend only on `seed`. Outside, torch's generator goes on undisturbed."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def open_model(name: str, *, trust_code: bool = False) -> DualEncoder:
    """Anything that `model.init` takes: a model folder, or a CLIP or SigLIP of transformers or open_clip."""
    if not (model := _import(str(name), _from_transformers)):
        return read_model(Location(name), trust_code)
    model.defaults = replace(model.defaults, revisions=hub.revisions(str(name).removeprefix(open_clip.HUB_PREFIX)))
    return model


def read_init_config(config: ModelConfig) -> tuple[Architecture, Defaults]:
    """The architecture and defaults of `config.init`. Those of a model folder or a SigLIP cost no load of weights."""
    name = str(config.init)
    read = _read_published_config if _is_on_hub(name) else _read_config
    return read(name, names_code(config))


def _read_config(name: str, trust_code: bool) -> tuple[Architecture, Defaults]:
    with torch.random.fork_rng(devices=[]):
        found = _import(name, _describe_transformers) or read_config(Location(name), trust_code)
    return found.architecture, found.defaults


# A run asks several times, and a sweep once for each trial. A folder is read again, since it may have been rewritten.
_read_published_config = cache(_read_config)


def _is_on_hub(name: str) -> bool:
    """Whether `name` is a repository of transformers, and not a mistyped path."""
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)) and not Location(name).parent.exists()


def _import(name: str, from_transformers: Callable[[str], Imported]) -> DualEncoder | Imported | None:
    """Another library's model, or None if `name` can only be a folder of ours."""
    if name.startswith((open_clip.PREFIX, open_clip.HUB_PREFIX, open_clip.FOLDER_PREFIX)):
        return open_clip.read(name)
    if _is_on_hub(name):
        with peft_adapter.merged(name) as plain:
            return from_transformers(plain)
    place = Location(name)
    if place.is_file():
        raise UserError(f"{place} is a file. Give a model's folder or, for open_clip, open_clip:ARCHITECTURE:{place}.")
    stored = read_sealed(place / CONFIG) if (place / CONFIG).is_file() else {}
    if "blueprint" in stored:  # whatever else it holds, it gets the checks of a model folder
        return None
    if (place / open_clip.CONFIG).is_file():
        with place.local_folder() as folder:
            return open_clip.read(f"{open_clip.FOLDER_PREFIX}{folder}")
    if "model_type" in stored or (place / pretrained.ADAPTER_CONFIG).is_file():
        with place.local_folder() as folder, peft_adapter.merged(str(folder)) as plain:
            return from_transformers(plain)
    return None


def freeze(model: DualEncoder, config: ModelConfig) -> None:
    """Stop the gradients of all that `config` freezes, and add LoRA's adapters to the rest if it asks for them."""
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
    if config.lora:
        for tower in (model.image, model.text):
            lora.add_adapters(tower, config.lora)
        if not any(weight.requires_grad for tower in (model.image, model.text) for weight in tower.parameters()):
            raise UserError("model.lora finds no layer to adapt, since all are frozen. Freeze fewer, or set it to 0.")


def names_code(config: ModelConfig) -> bool:
    """Whether the user names a module:Class tower, and so trusts a model folder that has one."""
    return plugins.is_plugin(config.image) or plugins.is_plugin(config.text)


def is_transformers_image(name: str) -> bool:
    """Whether `model.image` is a name or folder of transformers. No name of timm has a slash, but for its prefix."""
    return "/" in name.removeprefix("timm/")


def _from_transformers(name: str) -> DualEncoder:
    config = _transformers_config(name)
    return IMPORTERS[config.model_type](name, config)


def _describe_transformers(name: str) -> DualEncoder | siglip.Description:
    """A CLIP is loaded whole, since OpenAI's keep their temperature in a pickle with all the weights."""
    config = _transformers_config(name)
    read = siglip.read_description if config.model_type == "siglip" else clip.from_transformers
    return read(name, config)


def _transformers_config(name: str) -> Any:
    config = pretrained.read_config("the model", name)
    if config.model_type == "siglip2":
        raise UserError(f"{name} takes pictures of any shape (NaFlex). Choose a SigLIP 2 of one size, such as 224.")
    if config.model_type not in IMPORTERS:
        raise UserError(
            f"{name} is a {config.model_type} model. Give a model folder, a CLIP or a SigLIP. "
            "A single encoder goes in model.image or model.text."
        )
    return config


def _adapt(model: DualEncoder, inputs: InputsConfig, dicom: str) -> DualEncoder:
    """Make a finished model take this run's inputs."""
    before = model.architecture
    _check_context(model.text, inputs.max_tokens)
    towers.check_patches(model.image, inputs.image_size)
    preprocess = replace(before.preprocess, size=inputs.image_size, resize=inputs.resize, dicom=dicom)
    model.architecture = replace(before, preprocess=preprocess, max_tokens=inputs.max_tokens)
    model.tokenize = TextTokenizer(model.tokenize.tokenizer, inputs.max_tokens)
    try:
        with torch.no_grad():
            model.image_features(torch.zeros(1, 3, inputs.image_size, inputs.image_size))
    except (AssertionError, RuntimeError, ValueError):
        raise UserError(
            f"model.init takes only its own image size. Set inputs.image_size {before.preprocess.size}."
        ) from None
    return model


def image_tower(
    config: ModelConfig, inputs: InputsConfig, dicom: str = "window"
) -> tuple[TowerSpec, nn.Module, Preprocess]:
    """The encoder that `model.image` names, and its preprocessing at the size and shape of `inputs`."""
    if is_transformers_image(config.image):
        spec, module = _transformers_image(config)
        towers.check_patches(module, inputs.image_size)
        own = pretrained.read_preprocess("model.image", config.image)
    elif plugins.is_plugin(config.image):
        spec = TowerSpec("python", config.image, config.image_options)
        module = towers.rebuild(spec, towers.IMAGE_TOWERS)
        own = _normalised_as(module)
    else:
        spec, module, published = _timm_image(config, inputs.image_size)
        own = _normalised_as(published)
        if published and config.as_published:
            own = replace(own, interpolation=published.interpolation, crop_pct=published.crop_pct)
    crop_pct = own.crop_pct if config.as_published and inputs.resize == "crop" else 1.0
    preprocess = replace(own, size=inputs.image_size, resize=inputs.resize, dicom=dicom, crop_pct=crop_pct)
    if config.image_grid:
        spec = replace(spec, grid=config.image_grid, margin=config.grid_margin)
    return spec, towers.with_grid(module, spec), preprocess


def _normalised_as(source: Any) -> Preprocess:
    """The usual preprocessing, with the `mean` and `std` of `source`, or else ImageNet's."""
    mean, std = (list(getattr(source, name, default)) for name, default in IMAGENET.items())
    return Preprocess(InputsConfig.image_size, InputsConfig.resize, mean, std)


def _image_repository(config: ModelConfig, spec: TowerSpec, tower: Any) -> str | None:
    """The name on the hub, or the path, that the image encoder came from."""
    if spec.library == "timm":
        return tower.encoder.pretrained_cfg.get("hf_hub_id") if config.pretrained else None
    return config.image


def _transformers_image(config: ModelConfig) -> tuple[TowerSpec, nn.Module]:
    settings = pretrained.read_config("model.image", config.image)
    settings = settings.vision_config if settings.model_type in IMPORTERS else settings
    pretrained.change(settings, "model.image", config.image_options)
    return _transformers_tower("model.image", config.image, settings, towers.TransformersImageTower, config.pretrained)


def _transformers_tower(
    key: str, name: str, settings: Any, kind: type[towers.TransformersEncoder], with_weights: bool
) -> tuple[TowerSpec, nn.Module]:
    spec = options.describe(settings)
    try:
        options.configuration(spec.name, spec.options)  # or the run would train a model that cannot be opened again
    except ValueError as error:
        raise UserError(f"{name} does not take these {key}_options: {error}") from None
    return spec, pretrained.load(key, name, settings, kind) if with_weights else kind.from_config(settings)


def _timm_image(config: ModelConfig, size: int) -> tuple[TowerSpec, nn.Module, Any]:
    """The tower, and what timm knows of its published weights."""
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
    arguments = ({"img_size": size} if published and published.fixed_input_size else {}) | config.image_options
    is_adapted = bool(set(config.image_options) - set(options.TIMM_LOADING))
    loading = hub.loading("model.image", name) if config.pretrained else nullcontext()
    with loading, pretrained.timm_loading_strictly(name, is_adapted):
        try:
            module = towers.TimmTower(name, arguments, config.pretrained)
        except TypeError as error:
            raise UserError(f"{name} does not take these model.image_options: {error}.") from None
        except RuntimeError as error:  # such as a tensor of another shape
            cause = textwrap.shorten(str(error), 400)
            raise UserError(f"Cannot load model.image {name}: {cause} Check its weights and options.") from None
    architecture = {key: value for key, value in arguments.items() if key not in options.TIMM_LOADING}
    return TowerSpec("timm", name, architecture), module, published


def _text_tower(config: ModelConfig) -> tuple[TowerSpec, nn.Module, Tokenizer]:
    if plugins.is_plugin(config.text):
        tower = TowerSpec("python", config.text, config.text_options)
        module = towers.rebuild(tower, towers.TEXT_TOWERS)
        if not isinstance(name := getattr(module, "tokenizer", None), str):
            raise UserError(f"{config.text} needs an attribute `tokenizer`: a transformers name or folder.")
        return tower, module, hub.tokenizer("model.text", name)

    settings = pretrained.read_config("model.text", config.text)
    pretrained.change(settings, "model.text", config.text_options)
    tower, module = _transformers_tower(
        "model.text", config.text, settings, towers.TransformersTower, config.pretrained
    )
    tokenizer = hub.tokenizer("model.text", config.text)
    if modules := config.as_published and sentence_transformers.read_modules(config.text):
        sentence_transformers.prepare_tokenizer(tokenizer, modules)
        if modules.dense:
            tower = replace(tower, dense={"pooling": config.text_pooling, "layers": list(modules.dense.values())})
            module.dense = dense = Dense(config.text_pooling, list(modules.dense.values()))
            for folder, linear in zip(modules.dense, dense.linears, strict=True) if config.pretrained else ():
                load_weights(linear, sentence_transformers.dense_weights(config.text, folder), config.text)
    return tower, module, tokenizer


def _check_context(text: nn.Module, max_tokens: int) -> None:
    if (context := getattr(text, "context", None)) and max_tokens > context:
        raise UserError(f"The text encoder reads at most {context} tokens. Lower inputs.max_tokens.")
