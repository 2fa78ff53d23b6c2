"""The name that results carry of the model that made them."""

import hashlib
import json

import torch
from torch import nn

from infra.settings import as_stored
from trainer.model.dual_encoder import DualEncoder


def fingerprint(model: DualEncoder) -> str:
    """The same wherever the model is stored, and another after any change to its weights or preprocessing."""
    parts = [as_stored(model.architecture), model.tokenize.tokenizer.to_str(), weights_digest(model)]
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()


def weights_digest(module: nn.Module) -> str:
    digest = hashlib.sha256()
    for name, tensor in sorted(module.state_dict().items()):
        digest.update(name.encode())
        digest.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()
