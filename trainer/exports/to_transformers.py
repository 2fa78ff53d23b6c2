"""A folder that AutoModel and AutoProcessor open: transformers' own CLIP or SigLIP, or else with one file of code."""

from dataclasses import asdict, replace
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from tokenizers import Tokenizer
from torch import nn

from infra import console
from infra.errors import Failure, UserError
from infra.storage import Location
from trainer.exports import to_model
from trainer.exports.to_onnx import TOLERANCE, TRIAL_TEXTS
from trainer.exports.transformers_stock import stock_model
from trainer.model import pretrained, towers
from trainer.model.architecture import TowerSpec
from trainer.model.dual_encoder import DualEncoder
from trainer.model.folder import CARD
from trainer.model.heads import Landmarks
from trainer.model.options import configuration, describe
from trainer.runs.model_card import Usage, bare_card

LAST = "config.json"
MODULE = "modeling_unireco"
UNKNOWN_TAU = 0.07  # what CLIP starts from (Radford et al. 2021, section 2.5)
EXAMPLE = """\
```python
from PIL import Image
from transformers import AutoModel, AutoProcessor

model = AutoModel.from_pretrained("this-folder"{trust})
processor = AutoProcessor.from_pretrained("this-folder"{trust})
inputs = processor(
    images=[Image.open("photo.jpg")], text=["a dog on a beach"], padding={padding}, truncation=True, return_tensors="pt"
)
output = model(**inputs)
cosines = output.text_embeds @ output.image_embeds.T
```
"""


def use(folder: str) -> str:
    """Where the user reads how to open the export."""
    return f"with AutoModel and AutoProcessor, as {folder}/README.md shows"


def write_history(model: DualEncoder, name: str, folder: Path) -> None:
    """Add the lineage of the model `name`, and a card that shows how to use the export that `write` has made."""
    import transformers

    has_code = (folder / f"{MODULE}.py").exists()
    text = EXAMPLE.format(trust=", trust_remote_code=True" if has_code else "", padding=repr(_padding(model)))
    text += f"\nIt was exported and checked with transformers {transformers.__version__}."
    if has_code and model.architecture.image.library == "timm":
        text += " It also needs timm."
    if model.defaults.tau is None:
        text += f" Its logits assume a temperature of {UNKNOWN_TAU}."
    usage = Usage("transformers", text + "\n")
    (folder / CARD).write_text(bare_card(usage), "utf-8")  # which stays if no run has trained the model
    to_model.write_history(model, name, folder, usage)


@torch.no_grad()
def write(model: DualEncoder, folder: Path) -> None:
    """Write the export into an empty folder, and check it.

    Raises:
        UserError: A tower is the user's own class.
        Failure: transformers does not give the model's embeddings.
    """
    from transformers.utils import logging

    for tower in (model.architecture.image, model.architecture.text):
        if tower.library == "python":
            raise UserError(f"The tower {tower.name} is your own code, which this export lacks. Export it --to onnx.")
        if tower.dense:
            raise UserError(
                f"The tower {tower.name} ends in Dense layers, which this export lacks. Export it --to onnx."
            )
    logging.disable_progress_bar()
    tau, bias = model.defaults.tau or UNKNOWN_TAU, model.defaults.bias or 0.0
    if stock := stock_model(model, tau, bias):
        _save(model, stock, _stock_processor(model, stock), folder)
        if (largest := _difference(model, folder)) <= TOLERANCE:
            console.say(f"It is a {type(stock).__name__}, whose embeddings are within {largest:.0e} of the model's.")
            return
        for file in folder.iterdir():
            file.unlink()

    pictures = {
        "processor_class": "VisionTextDualEncoderProcessor",
        "image_processor_type": "UnirecoImageProcessor",
        "auto_map": {"AutoImageProcessor": f"{MODULE}.UnirecoImageProcessor"},
        "settings": asdict(model.architecture.preprocess),
    }
    try:
        _save(model, _own_model(model, tau, bias), pictures, folder)
        (folder / f"{MODULE}.py").write_bytes((resources.files(__package__) / "transformers_modeling.py").read_bytes())
        largest = _difference(model, folder)
    except (ValueError, RuntimeError, TypeError, AttributeError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise Failure(f"transformers cannot run this model ({cause}). Nothing was written; try --to onnx.") from error
    if not largest <= TOLERANCE:
        raise Failure(f"transformers' embeddings are off by {largest:.1e}. Nothing was written; try --to onnx.")
    console.say(
        f"transformers has no class for this model, so the export includes {MODULE}.py. "
        f"Its embeddings are within {largest:.0e} of the model's."
    )


def _own_model(model: Any, tau: float, bias: float) -> Any:
    from trainer.exports.transformers_modeling import UnirecoConfig, UnirecoModel

    architecture, image = model.architecture, model.image
    if isinstance(image, towers.TransformersImageTower):
        image_spec, image_pooling = (
            replace(describe(image.encoder.config), grid=image.grid, margin=image.margin),
            "cls" if image.has_class_token else "mean",
        )
        image_pooling = "cls and mean" if image_spec.name in towers.DINO_TYPES else image_pooling
    else:
        image_spec, image_pooling = architecture.image, "timm"
    text_pooling = "siglip" if isinstance(model.text, towers.SiglipTextTower) else architecture.text_pooling
    config = UnirecoConfig(
        image_tower=_tower(image_spec, image.encoder, image_pooling, model.image_head),
        text_tower=_tower(architecture.text, model.text.encoder, text_pooling, model.text_head),
        tau=tau,
        bias=bias,
        auto_map={"AutoConfig": f"{MODULE}.UnirecoConfig", "AutoModel": f"{MODULE}.UnirecoModel"},
    )
    own = UnirecoModel(config)
    buffers = dict(image.encoder.named_buffers()) if image_pooling == "timm" else {}
    # Not strict: if a tensor that matters is missing, the check of the embeddings fails.
    own.image.load_state_dict(buffers | image.encoder.state_dict(), strict=False)
    own.text.load_state_dict(model.text.encoder.state_dict())
    own.image_head.load_state_dict(model.image_head.state_dict())
    own.text_head.load_state_dict(model.text_head.state_dict())
    return own


def _tower(spec: TowerSpec, encoder: Any, pooling: str, head: Any) -> dict[str, Any]:
    """One side, as config.json describes it to the file of code."""
    weights = [layer.weight for layer in head.modules() if isinstance(layer, nn.Linear | Landmarks)]
    widths = [weights[0].shape[1], *map(len, weights)]
    activation = type(head[-2]).__name__ if len(weights) > 1 else None
    tower = asdict(spec) | {"pooling": pooling, "head": {"widths": widths, "activation": activation}}
    if spec.library == "transformers":
        config = configuration(spec.name, spec.options)
        tower["options"], tower["class"] = describe(config).options, pretrained.model_class(config).__name__
        tower["pooler"] = getattr(encoder, "pooler", None) is not None
    return tower


def _stock_processor(model: DualEncoder, stock: Any) -> dict[str, Any]:
    preprocess, family = model.architecture.preprocess, type(stock).__name__.removesuffix("Model")
    square, crops = {"height": preprocess.size, "width": preprocess.size}, preprocess.resize == "crop"
    return {
        "processor_class": f"{family}Processor",
        "image_processor_type": f"{'CLIP' if crops else family}ImageProcessor",  # SigLIP's does not crop
        "size": {"shortest_edge": preprocess.short_side} if crops else square,
        "do_center_crop": crops,
        "crop_size": square,
        "do_convert_rgb": True,
        "resample": Image.Resampling[preprocess.interpolation.upper()].value,
        "image_mean": preprocess.mean,
        "image_std": preprocess.std,
    }


def _save(model: DualEncoder, exported: Any, pictures: dict[str, Any], folder: Path) -> None:
    from transformers import PreTrainedTokenizerFast

    exported.save_pretrained(folder)
    Location(folder / "preprocessor_config.json").write_json(pictures)
    tokenizer = Tokenizer.from_str(model.tokenize.tokenizer.to_str())
    tokenizer.no_truncation()
    is_siglip = isinstance(model.text, towers.SiglipTextTower)
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token=tokenizer.id_to_token(_padding_id(model)),
        model_max_length=model.architecture.max_tokens,
        model_input_names=["input_ids"] if is_siglip else ["input_ids", "attention_mask"],  # SigLIP takes no mask
    ).save_pretrained(folder)


def _padding_id(model: Any) -> int:
    """transformers makes the padding token special, which would change how an ordinary one is split from a text."""
    named = getattr(model.text.encoder.config, "pad_token_id", None) or 0
    added = model.tokenize.tokenizer.get_added_tokens_decoder()
    special = [number for number, token in added.items() if token.special]
    return named if named in special or isinstance(model.text, towers.SiglipTextTower) else max(special, default=named)


def _padding(model: DualEncoder) -> bool | str:
    return "max_length" if isinstance(model.text, towers.SiglipTextTower) else True


def _difference(model: DualEncoder, folder: Path) -> float:
    """How far the export is from the model, when it is opened as its recipient will. NaN if it gives that.

    The pictures have the model's size, since transformers' own processors resize with other rounding than Pillow.
    """
    from transformers import AutoModel, AutoProcessor

    rng, size = np.random.default_rng(0), model.architecture.preprocess.size
    pictures = [Image.fromarray(rng.integers(0, 256, (size, size, 3), np.uint8)) for _ in range(2)]
    processor = AutoProcessor.from_pretrained(folder, trust_remote_code=True)  # the only code there is ours
    inputs = processor(images=pictures, text=TRIAL_TEXTS, padding=_padding(model), truncation=True, return_tensors="pt")
    output = AutoModel.from_pretrained(folder, trust_remote_code=True)(**inputs)
    expected = torch.cat([model.embed_images(pictures), model.embed_texts(TRIAL_TEXTS)])
    return (torch.cat([output.image_embeds, output.text_embeds]) - expected).abs().max().item()
