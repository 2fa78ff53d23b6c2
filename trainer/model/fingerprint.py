"""The name that results carry of the model that made them."""

import hashlib
import json
from dataclasses import asdict

from trainer.data.features import weights_digest
from trainer.model.dual_encoder import DualEncoder


def fingerprint(model: DualEncoder) -> str:
    """The same wherever the model is stored, and another after any change to its weights or preprocessing."""
    parts = [asdict(model.architecture), model.tokenize.tokenizer.to_str(), weights_digest(model)]
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()
