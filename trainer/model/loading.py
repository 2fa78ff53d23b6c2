"""Open whatever a command takes as MODEL: a folder of ours, another library's model, or a bare backbone."""

import os
from typing import Any

import torch

from infra import env
from infra.devices import choose_device
from infra.errors import UserError, unknown
from infra.storage import Location
from trainer.config.encoding import BackboneOptions
from trainer.config.groups import absolute_if_there
from trainer.model.backbone import Backbone, is_backbone
from trainer.model.build import open_model
from trainer.model.devices import DTYPES
from trainer.model.dual_encoder import DualEncoder


@env.applied()
def load_model(
    folder: "str | os.PathLike[str] | Location",
    *,
    device: str | torch.device = "cpu",
    trust_code: bool = False,
    precision: str = "fp32",
) -> DualEncoder:
    """Load a model, ready for `predict`, `embed_images` and `embed_texts`.

    Unless `trust_code` is set, this runs none of the model's code. A folder of ours needs no network.

    Args:
        folder: A run's model/ or best/, a checkpoint, or a copy of one: a path, or an s3:// or gs:// URI. Or anything
            else that the commands take, such as "google/siglip2-base-patch16-224". A name whose first part is a
            folder here is a path, and never goes to the hub.
        device: Where the model computes: "cpu", "cuda", "mps", or "auto" for a GPU if there is one.
        trust_code: Import the module:Class encoders that the folder names.
        precision: What the encoders compute in: "fp32", "bf16", "fp16", or "auto" for the fastest that keeps a cosine
            of 0.99 to fp32.

    Returns:
        The model, with float32 weights and in eval mode.

    Raises:
        ValueError: It is not a model, a file is missing or damaged, config.json does not describe the weights, or it
            needs `trust_code`. The message names the file.
    """
    if precision not in ("auto", *DTYPES):
        raise unknown("precision", precision, ["auto", *DTYPES])
    name = folder if isinstance(folder, str) else str(Location(folder))
    model = open_any(name, trust_code, {})
    model.source, model.precision = absolute_if_there(name), precision
    return model.to(choose_device() if device == "auto" else device)


def open_any(name: str, trust_code: bool, backbone: dict[str, Any] | None) -> DualEncoder:
    """Open MODEL on the CPU, for inference.

    Args:
        name: What `model.init` takes, or a timm name.
        trust_code: Import the towers that the model names.
        backbone: The BackboneOptions that were given. With None, a timm name is refused.
    """
    if backbone is not None and is_backbone(name):
        return Backbone(name, BackboneOptions(**backbone)).eval()
    if backbone:
        raise UserError(f"--{next(iter(backbone))} is for a bare backbone, and {name} is not a timm name. Drop it.")
    with torch.random.fork_rng(devices=[]):  # the weights that are about to be replaced draw random numbers
        return open_model(name, trust_code=trust_code).eval()
