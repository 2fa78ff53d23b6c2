"""SigLIP and SigLIP 2 checkpoints of transformers. Their towers stay whole, so both heads start as the identity."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import safe_open
from tokenizers import Tokenizer, normalizers

from infra.errors import UserError
from trainer.model import hub, pretrained, towers
from trainer.model.architecture import Architecture, Defaults
from trainer.model.dual_encoder import DualEncoder
from trainer.model.importers import clip
from trainer.model.options import describe

KEY = "the model"


class Description(NamedTuple):
    """What a run needs to know of a SigLIP before it starts."""

    architecture: Architecture
    defaults: Defaults


def read_description(name: str, config: Any) -> Description:
    """What the SigLIP `name` is, without its weights or its large tokenizer. So its padding token is `config`'s."""
    vision, text = config.vision_config, config.text_config
    preprocess = pretrained.read_preprocess(KEY, name)
    architecture = Architecture(
        describe(vision), describe(text), "linear", vision.hidden_size, "last", text.max_position_embeddings, preprocess
    )
    return Description(architecture, Defaults.of_logits(_scalar(name, "logit_scale"), _scalar(name, "logit_bias")))


def from_transformers(name: str, config: Any) -> DualEncoder:
    """The SigLIP `name`, whose configuration has been read."""
    vision, text = config.vision_config, config.text_config
    tokenizer, text.pad_token_id = _tokenizer(name)  # the configuration's own number is wrong in SigLIP 2
    architecture, defaults = read_description(name, config)
    image_tower = pretrained.load(KEY, name, vision, towers.TransformersImageTower)
    text_tower = pretrained.load(KEY, name, text, towers.SiglipTextTower)
    model = DualEncoder(
        architecture, image_tower, text_tower, tokenizer, (vision.hidden_size, text.projection_size)
    ).eval()
    for head in (model.image_head, model.text_head):
        head.load_state_dict(clip.identity(architecture.dim))
    model.defaults = defaults
    return model


def _tokenizer(name: str) -> tuple[Tokenizer, int]:
    """The tokenizer and its padding token. Read from the file, since AutoTokenizer needs sentencepiece for SigLIP 1."""
    tokenizer = Tokenizer.from_file(_file(name, "tokenizer.json"))
    settings = json.loads(Path(_file(name, "tokenizer_config.json")).read_bytes())
    if settings.get("do_lower_case", True):  # SigLIP 2 saw only lower case, and its tokenizer.json does not say so
        steps = [normalizers.Lowercase(), *filter(None, [tokenizer.normalizer])]
        tokenizer.normalizer = normalizers.Sequence(steps)
    token = settings.get("pad_token") or ""
    if (padding := tokenizer.token_to_id(token["content"] if isinstance(token, dict) else token)) is None:
        raise UserError(f'The tokenizer of {name} has no padding token. Set "pad_token" in its tokenizer_config.json.')
    return tokenizer, padding


def _scalar(name: str, weight: str) -> float:
    """One number of the checkpoint, without loading the rest."""
    from transformers.utils import cached_file

    with hub.loading(KEY, name):
        try:
            file = cached_file(name, "model.safetensors")
        except OSError:  # a large checkpoint is in several files
            index = json.loads(Path(_file(name, "model.safetensors.index.json")).read_bytes())
            file = _file(name, index["weight_map"].get(weight, "model.safetensors"))
    with pretrained.reading_weights(name), safe_open(file, "pt") as opened:
        if weight not in set(opened.keys()):
            raise UserError(f"The checkpoint {name} lacks {weight}. Give a whole SiglipModel.")
        return float(opened.get_tensor(weight))


def _file(name: str, file: str) -> str:
    from transformers.utils import cached_file

    with hub.loading(KEY, name):
        return cached_file(name, file)
