"""Every training key. A Config that exists is valid: unknown keys and impossible values are refused as it is made."""

from trainer.config.dotted import flatten, override
from trainer.config.groups import (
    DataConfig,
    Default,
    InputsConfig,
    LossConfig,
    ModelConfig,
    OptimConfig,
    ValConfig,
    demo_dataset,
)
from trainer.config.resources import Resources
from trainer.config.top import MACHINE_KEYS, MAX_FOLDS, Config, parse_fold

__all__ = [
    "MACHINE_KEYS",
    "MAX_FOLDS",
    "Config",
    "DataConfig",
    "Default",
    "InputsConfig",
    "LossConfig",
    "ModelConfig",
    "OptimConfig",
    "Resources",
    "ValConfig",
    "demo_dataset",
    "flatten",
    "override",
    "parse_fold",
]
