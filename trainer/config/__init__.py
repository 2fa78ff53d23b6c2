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
from trainer.config.top import MACHINE_KEYS, Config

__all__ = [
    "MACHINE_KEYS",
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
]
