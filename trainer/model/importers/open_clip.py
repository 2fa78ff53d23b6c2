"""Reading open_clip's checkpoints of the original CLIP architectures: its ResNets and vision transformers."""

import logging
import pickle
from dataclasses import asdict
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from tokenizers import Regex, Tokenizer, normalizers
from torch import Tensor

from infra.errors import UserError, unknown
from trainer.model import hub
from trainer.model.architecture import TowerSpec
from trainer.model.dual_encoder import DualEncoder
from trainer.model.importers import clip
from trainer.model.preprocess import Preprocess

PREFIX, HUB_PREFIX, FOLDER_PREFIX = "open_clip:", "hf-hub:", "local-dir:"
CONFIG = "open_clip_config.json"
RANDOM = "random"

# Any other setting must have open_clip's default, or the architecture is not one that our towers can hold.
KNOWN_TOP = {"embed_dim", "quick_gelu", "vision_cfg", "text_cfg", "init_logit_scale", "init_logit_bias"}
KNOWN_VISION = {"image_size", "layers", "width", "head_width", "mlp_ratio", "patch_size", "patch_dropout"}
KNOWN_TEXT = {"context_length", "vocab_size", "layers", "width", "heads", "mlp_ratio"}
RESNETS = {
    (3, 4, 6, 3): "resnet50_clip",
    (3, 4, 23, 3): "resnet101_clip",
    (4, 6, 10, 6): "resnet50x4_clip",
    (6, 8, 18, 8): "resnet50x16_clip",
    (3, 15, 36, 10): "resnet50x64_clip",
}
RESIZE = {"shortest": "crop", "longest": "pad", "squash": "squash"}
TO_TRANSFORMERS = {
    "token_embedding": "embeddings.token_embedding",
    "positional_embedding": "embeddings.position_embedding.weight",
    "ln_final": "final_layer_norm",
    "transformer.resblocks": "encoder.layers",
    "ln_": "layer_norm",
    "attn.": "self_attn.",
    "c_fc": "fc1",
    "c_proj": "fc2",
}
# The part of open_clip's text cleaning that everyday text meets, and that a tokenizer.json can hold.
CLEANING = {
    "&amp;": "&",
    "&lt;": "<",
    "&gt;": ">",
    "&quot;|[\u201c-\u201f]": '"',
    "&#39;|[\u02bc\u2018-\u201b]": "'",
}


def read(name: str) -> DualEncoder:
    """`name` is open_clip:ARCHITECTURE:WEIGHTS, hf-hub:REPOSITORY or local-dir:FOLDER."""
    try:
        import open_clip
    except ImportError:
        raise UserError(f"Reading {name} needs open_clip. Install it: pip install open_clip_torch") from None
    logging.getLogger("open_clip").setLevel(logging.CRITICAL)  # it logs each error before it raises it

    architecture, weights, tag = _parse(name) if name.startswith(PREFIX) else (name, None, {})
    if weights == RANDOM:
        settings = _settings(architecture)
        defaults = asdict(open_clip.transform.PreprocessCfg())
        return _assemble(settings, defaults)

    with hub.loading("the model", weights if weights and not tag else name.removeprefix(FOLDER_PREFIX)):
        settings = _settings(architecture)
        # open_clip itself only warns when a tag's weights were trained with another activation than the name says.
        settings["quick_gelu"] = settings.get("quick_gelu") or tag.get("quick_gelu", False)
        try:
            source = open_clip.create_model(
                architecture, weights, force_quick_gelu=settings["quick_gelu"], require_pretrained=True
            )
        except (RuntimeError, EOFError, pickle.UnpicklingError, SafetensorError) as error:
            raise OSError(error) from error
    model = _assemble(settings, open_clip.get_model_preprocess_cfg(source))
    state = source.state_dict()
    image, heads = _image_weights(state, model)
    return clip.fill(model, image, _text_weights(state), heads | {"text_head.weight": state["text_projection"].T}, name)


def _parse(name: str) -> tuple[str, str, dict[str, Any]]:
    """The architecture, the weights, and what open_clip knows of them if they are a published tag."""
    import open_clip

    architecture, _, weights = name.removeprefix(PREFIX).partition(":")
    if architecture not in open_clip.list_models():
        raise unknown("open_clip architecture", architecture, open_clip.list_models())
    tag = open_clip.get_pretrained_cfg(architecture, weights)
    if not (tag.get("hf_hub") or weights == RANDOM or Path(weights).is_absolute()):
        tags = open_clip.list_pretrained_tags_by_model(architecture)
        on_hub = [tag for tag in tags if open_clip.get_pretrained_cfg(architecture, tag).get("hf_hub")]
        raise UserError(
            f"{name} names no weights. Write {PREFIX}{architecture}:WEIGHTS, where WEIGHTS is the absolute path "
            f"of a checkpoint, or one of: {', '.join([*on_hub, RANDOM])}."
        )
    return architecture, weights, tag


def _settings(architecture: str) -> dict[str, Any]:
    """open_clip's settings for the architecture, with no default left unsaid."""
    import open_clip

    settings = open_clip.get_model_config(architecture)
    strange = [key for key, value in settings.items() if value and key not in KNOWN_TOP]
    for group, kind, known in (
        ("vision_cfg", open_clip.CLIPVisionCfg, KNOWN_VISION),
        ("text_cfg", open_clip.CLIPTextCfg, KNOWN_TEXT),
    ):
        defaults, given = asdict(kind()), settings.get(group, {})
        strange += [key for key, value in given.items() if key not in known and value != defaults.get(key)]
        settings[group] = defaults | given
    if not isinstance(layers := settings["vision_cfg"]["layers"], int) and tuple(layers) not in RESNETS:
        strange.append("layers")
    if not isinstance(settings["vision_cfg"]["image_size"], int):
        strange.append("image_size")
    if strange:
        raise UserError(
            f"{architecture} differs from the original CLIP in {', '.join(strange[:3])}, so it cannot be imported. "
            "Choose one of open_clip's RN or plain ViT models."
        )
    return settings


def _assemble(settings: dict[str, Any], pictures: dict[str, Any]) -> DualEncoder:
    from transformers import CLIPTextConfig

    vision, text = settings["vision_cfg"], settings["text_cfg"]
    size, activation = vision["image_size"], "quick_gelu" if settings.get("quick_gelu") else "gelu"
    if isinstance(vision["layers"], int):
        image = clip.vit(
            size=size,
            patch=vision["patch_size"],
            width=vision["width"],
            depth=vision["layers"],
            heads=vision["width"] // vision["head_width"],
            mlp_ratio=vision["mlp_ratio"],
            activation=activation,
        )
    else:
        image = TowerSpec("timm", RESNETS[tuple(vision["layers"])], {"img_size": size})
    text_config = CLIPTextConfig(
        vocab_size=text["vocab_size"],
        hidden_size=text["width"],
        intermediate_size=int(text["width"] * text["mlp_ratio"]),
        num_hidden_layers=text["layers"],
        num_attention_heads=text["heads"],
        max_position_embeddings=text["context_length"],
        hidden_act=activation,
    )
    mean, std = list(pictures["mean"]), list(pictures["std"])
    interpolation = "bilinear" if pictures["interpolation"] == "bilinear" else "bicubic"
    preprocess = Preprocess(size, RESIZE[pictures["resize_mode"]], mean, std, interpolation)
    return clip.assemble(image, text_config, tokenizer(), preprocess, settings["embed_dim"])


def tokenizer() -> Tokenizer:
    """open_clip's vocabulary and merges, as a tokenizer that can be stored."""
    from open_clip import SimpleTokenizer
    from transformers import CLIPTokenizer

    simple = SimpleTokenizer()
    start, end = (simple.decoder[number] for number in simple.all_special_ids)
    special = {"bos_token": start, "eos_token": end, "unk_token": end, "pad_token": end}
    stored = CLIPTokenizer(vocab=simple.encoder, merges=list(simple.bpe_ranks), **special).backend_tokenizer
    cleaning = [normalizers.Replace(Regex(pattern), plain) for pattern, plain in CLEANING.items()]
    stored.normalizer = normalizers.Sequence([*cleaning, stored.normalizer])
    return stored


def _image_weights(state: dict[str, Tensor], model: DualEncoder) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The tower's and the head's. timm converts them, and takes the projection for a classifier."""
    from timm.models import byobnet, vision_transformer

    family = byobnet if model.architecture.image.name in RESNETS.values() else vision_transformer
    tower = family.checkpoint_filter_fn(state, model.image.encoder)
    head = "head.proj" if family is byobnet else "head"
    heads = {f"image_head.{part}": tower.pop(f"{head}.{part}") for part in ("weight", "bias")}
    return tower, heads


def _text_weights(state: dict[str, Tensor]) -> dict[str, Tensor]:
    weights = {}
    for name, tensor in state.items():
        if not name.startswith(tuple(TO_TRANSFORMERS)):
            continue
        name = clip.renamed(name, TO_TRANSFORMERS)
        if "in_proj_" in name:
            for part, third in zip("qkv", tensor.chunk(3), strict=True):
                weights[name.replace("in_proj_", f"{part}_proj.")] = third
        else:
            weights[name] = tensor
    return weights
