"""An image-text model trained with unireco, for transformers' AutoModel and AutoProcessor.

    model = AutoModel.from_pretrained(folder, trust_remote_code=True)
    processor = AutoProcessor.from_pretrained(folder, trust_remote_code=True)
    output = model(**processor(images=pictures, text=texts, padding=True, truncation=True, return_tensors="pt"))

It needs torch, transformers and Pillow, and timm if config.json names a tower of timm's.
"""

import importlib
import inspect
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image, ImageOps
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import BaseImageProcessor, BatchFeature, PreTrainedConfig, PreTrainedModel
from transformers.utils import ModelOutput


class UnirecoConfig(PreTrainedConfig):
    """Holds `image_tower` and `text_tower`, each with its encoder, pooling and head, and `tau` and `bias`."""

    model_type = "unireco"


@dataclass
class UnirecoOutput(ModelOutput):
    """As CLIP's output: embeddings as unit vectors, and their cosines divided by the temperature, plus the bias."""

    image_embeds: Tensor | None = None
    text_embeds: Tensor | None = None
    logits_per_image: Tensor | None = None
    logits_per_text: Tensor | None = None


class UnirecoModel(PreTrainedModel):
    """Two encoders, and a head on each. Give it pictures, texts, or both."""

    config_class = UnirecoConfig
    main_input_name = "pixel_values"
    _supports_sdpa = True

    def __init__(self, config: UnirecoConfig) -> None:
        super().__init__(config)
        self.image, self.image_head = _encoder(config.image_tower), _head(**config.image_tower["head"])
        self.text, self.text_head = _encoder(config.text_tower), _head(**config.text_tower["head"])
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        """Every weight comes from the checkpoint."""

    def forward(
        self, pixel_values: Tensor | None = None, input_ids: Tensor | None = None, attention_mask: Tensor | None = None
    ) -> UnirecoOutput:
        images = texts = None
        if pixel_values is not None:
            images = F.normalize(self.image_head(self._image_features(pixel_values.to(self.dtype))), dim=1)
        if input_ids is not None:
            mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
            texts = F.normalize(self.text_head(self._text_features(input_ids, mask.bool())), dim=1)
        if images is None or texts is None:
            return UnirecoOutput(images, texts)
        logits = images @ texts.T / self.config.tau + self.config.bias
        return UnirecoOutput(images, texts, logits, logits.T)

    def _image_features(self, pixels: Tensor) -> Tensor:
        pooling = self.config.image_tower["pooling"]
        if pooling == "timm":
            return self.image(pixels)
        any_size = "interpolate_pos_encoding" in inspect.signature(self.image.forward).parameters
        output = self.image(pixel_values=pixels, **{"interpolate_pos_encoding": True} if any_size else {})
        states = output.last_hidden_state
        first_patch = (pooling != "mean") + getattr(self.image.config, "num_register_tokens", 0)
        if grid := self.config.image_tower["grid"]:
            if states.ndim == 3:
                side = math.isqrt(states.shape[1] - first_patch)
                states = states[:, -side * side :].mT.unflatten(2, (side, side))
            edge = round(self.config.image_tower["margin"] * states.shape[2])
            return F.adaptive_avg_pool2d(F.pad(states, [-edge] * 4), grid).flatten(1)
        if pooling == "cls and mean":
            return torch.cat([states[:, 0], states[:, first_patch:].mean(1)], dim=1)
        if (pooled := getattr(output, "pooler_output", None)) is not None:
            return pooled.flatten(1)
        if states.ndim == 4:
            return states.mean((2, 3))
        return states[:, 0] if pooling == "cls" else states.mean(1)

    def _text_features(self, ids: Tensor, mask: Tensor) -> Tensor:
        pooling, config = self.config.text_tower["pooling"], self.text.config
        if pooling == "siglip":  # it was trained on texts padded to its whole context, with no mask
            room, padding = config.max_position_embeddings - ids.shape[1], config.pad_token_id
            return self.text(input_ids=F.pad(ids.masked_fill(~mask, padding), (0, room), value=padding)).pooler_output
        states = self.text(input_ids=ids, attention_mask=mask.long()).last_hidden_state
        if pooling == "mean":
            return states.masked_fill(~mask[..., None], 0).sum(1) / mask.sum(1, keepdim=True)
        if pooling == "max":
            return states.masked_fill(~mask[..., None], -torch.inf).amax(1)
        return states[:, 0] if pooling == "cls" else states[torch.arange(len(ids)), mask.sum(1) - 1]


class UnirecoImageProcessor(BaseImageProcessor):
    """Turns Pillow images into the pixels that the model was trained on, as `settings` says."""

    settings: dict[str, Any]

    def preprocess(self, images: Any, return_tensors: str | None = None, **_: Any) -> BatchFeature:
        pictures = images if isinstance(images, list | tuple) else [images]
        pixels = np.stack([np.asarray(square(flatten(picture), self.settings), np.float32) for picture in pictures])
        scaled = (pixels / 255 - np.float32(self.settings["mean"])) / np.float32(self.settings["std"])
        return BatchFeature({"pixel_values": scaled.transpose(0, 3, 1, 2)}, tensor_type=return_tensors)


def flatten(picture: Image.Image) -> Image.Image:
    """Upright RGB. Transparent pixels become white, and a 16-bit or float image is scaled to 8 bits."""
    picture = ImageOps.exif_transpose(picture)
    if picture.mode.startswith(("I", "F")):
        values = np.asarray(picture, np.float64)
        picture = Image.fromarray(np.rint((values - values.min()) * (255 / (np.ptp(values) or 1))).astype(np.uint8))
    layered, flat = picture.convert("RGBA"), Image.new("RGB", picture.size, "white")
    flat.paste(layered, mask=layered)
    return flat


def square(picture: Image.Image, settings: dict[str, Any]) -> Image.Image:
    """The picture at the model's size: squashed, padded or cropped."""
    size, method = settings["size"], Image.Resampling[settings["interpolation"].upper()]
    if settings["resize"] == "squash":
        return picture.resize((size, size), method)
    if settings["resize"] == "pad":
        sides = [max(round(side / max(picture.size) * size), 1) for side in picture.size]
        left, top = (round((side - size) / 2) for side in sides)
        return picture.resize(sides, method).crop((left, top, left + size, top + size))
    short_side = math.floor(size / settings["crop_pct"] + 1e-6)
    sides = [short_side * side // min(picture.size) for side in picture.size]
    if max(sides) > 16 * size:
        return ImageOps.fit(picture, (size, size), method)
    whole = math.floor if settings["crop_rounding"] == "down" else round
    left, top = (whole((side - size) / 2) for side in sides)
    return picture.resize(sides, method).crop((left, top, left + size, top + size))


def _encoder(tower: dict[str, Any]) -> Any:
    if tower["library"] == "timm":
        timm = importlib.import_module("timm")  # an import statement would make transformers demand it of everyone
        # transformers builds on the meta device, and leaves a buffer empty unless the checkpoint has it.
        with torch.device("cpu"):
            encoder = timm.create_model(tower["name"], num_classes=0, **tower["options"])
        for module in encoder.modules():
            for name, buffer in list(module.named_buffers(recurse=False)):
                module.register_buffer(name, buffer, persistent=True)
        return encoder
    config = transformers.AutoConfig.for_model(tower["name"], **tower["options"])
    encoder = getattr(transformers, tower["class"])(config)
    if not tower["pooler"]:
        encoder.pooler = None
    return encoder.get_encoder() if config.is_encoder_decoder else encoder


class UnirecoLandmarks(nn.Linear):
    """A text's likeness to each of some typical texts, by a Gaussian kernel on unit vectors."""

    def forward(self, input: Tensor) -> Tensor:
        return (4 * (super().forward(F.normalize(input, dim=1)) - 1)).exp()


def _head(widths: list[int], activation: str | None) -> nn.Module:
    if activation is None:
        return nn.Linear(widths[0], widths[1])
    if activation == "Landmarks":
        return nn.Sequential(UnirecoLandmarks(widths[0], widths[1], bias=False), nn.Linear(widths[1], widths[2]))
    between = {"GELU": nn.GELU, "ReLU": nn.ReLU}[activation]()
    return nn.Sequential(nn.Linear(widths[0], widths[1]), between, nn.Linear(widths[1], widths[2]))
