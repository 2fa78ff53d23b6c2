"""CLIP checkpoints of transformers, moved into our own towers.

The image tower becomes a timm model and the text tower a transformers one. So a model that began as a CLIP is saved,
loaded and exported like any other.
"""

import re
from collections.abc import Mapping
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from infra.errors import UserError
from trainer.model import hub, pretrained, towers
from trainer.model.architecture import Architecture, Defaults, TowerSpec
from trainer.model.dual_encoder import DualEncoder
from trainer.model.folder import load_weights
from trainer.model.options import describe
from trainer.model.preprocess import Preprocess

VIT = "vit_base_patch16_clip_224"
TO_TIMM = {
    "embeddings.patch_embedding": "patch_embed.proj",
    "embeddings.class_embedding": "cls_token",
    "embeddings.position_embedding.weight": "pos_embed",
    "pre_layrnorm": "norm_pre",  # sic
    "post_layernorm": "norm",
    "encoder.layers": "blocks",
    "layer_norm": "norm",
    "self_attn.out_proj": "attn.proj",
    "self_attn.q_proj": "attn.qkv",
}


def from_transformers(name: str, config: Any) -> DualEncoder:
    """The CLIP `name`, whose configuration has been read."""
    from transformers import CLIPImageProcessor

    with hub.loading("the model", name):
        preprocess = _preprocess(CLIPImageProcessor.from_pretrained(name), config.vision_config.image_size, name)
    source = pretrained.load("the model", name, config, lambda whole: whole)
    vision = config.vision_config
    image = vit(
        size=vision.image_size,
        patch=vision.patch_size,
        width=vision.hidden_size,
        depth=vision.num_hidden_layers,
        heads=vision.num_attention_heads,
        mlp_ratio=vision.intermediate_size / vision.hidden_size,
        activation=vision.hidden_act,
    )
    text, dim = describe(config.text_config), config.projection_dim
    context = config.text_config.max_position_embeddings
    architecture = Architecture(image, text, "linear", dim, "last", context, preprocess)  # read at the end token
    modules = towers.rebuild(image, towers.IMAGE_TOWERS), towers.rebuild(text, towers.TEXT_TOWERS)
    model = DualEncoder(architecture, *modules, hub.tokenizer("the model", name)).eval()
    model.defaults = Defaults.of_logits(source.logit_scale.item(), None)

    weights: dict[str, Tensor] = {}
    for kind, tower, projection in (
        ("image", _vit_weights(source.vision_model.state_dict()), source.visual_projection),
        ("text", source.text_model.state_dict(), source.text_projection),
    ):
        weights |= {f"{kind}.encoder.{key}": tensor for key, tensor in tower.items()}
        weights |= {f"{kind}_head.weight": projection.weight, f"{kind}_head.bias": torch.zeros(dim)}
    load_weights(model, weights, name)
    return model


def vit(*, size: int, patch: int, width: int, depth: int, heads: int, mlp_ratio: float, activation: str) -> TowerSpec:
    """A CLIP vision transformer of any shape, as options of one of timm's."""
    shape = {"img_size": size, "patch_size": patch, "embed_dim": width, "depth": depth, "num_heads": heads}
    return TowerSpec("timm", VIT, shape | {"mlp_ratio": mlp_ratio, "act_layer": activation})


def identity(dim: int) -> dict[str, Tensor]:
    """The weights of a linear head that changes nothing."""
    return {"weight": torch.eye(dim), "bias": torch.zeros(dim)}


def renamed(name: str, names: Mapping[str, str]) -> str:
    """`name` with each part that is a key of `names` replaced by its value."""
    return re.sub("|".join(map(re.escape, names)), lambda found: names[found[0]], name)


def _vit_weights(source: Mapping[str, Tensor]) -> dict[str, Tensor]:
    weights = {}
    for name, tensor in source.items():
        if "q_proj" in name:
            tensor = torch.cat([source[name.replace("q_proj", f"{part}_proj")] for part in "qkv"])
        if "k_proj" not in name and "v_proj" not in name:
            weights[renamed(name, TO_TIMM)] = tensor
    return weights | {"cls_token": weights["cls_token"][None, None], "pos_embed": weights["pos_embed"][None]}


def _preprocess(processor: Any, size: int, name: str) -> Preprocess:
    if processor.do_center_crop and processor.size.get("shortest_edge") == size:
        resize = "crop"
    elif processor.size.get("height") == processor.size.get("width") == size:
        resize = "squash"
    else:
        raise UserError(f"{name} does not resize pictures to {size} px. Fix `size` in its preprocessor_config.json.")
    interpolation = Image.Resampling(processor.resample).name.lower()
    mean, std = list(processor.image_mean), list(processor.image_std)
    return Preprocess(size, resize, mean, std, interpolation, crop_rounding="down")
