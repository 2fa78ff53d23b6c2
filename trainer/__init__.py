"""Train a dual encoder with the ReCo and UniCL losses, and use it. The names here are the public ones."""

from trainer.config import Config
from trainer.launch.driver import train
from trainer.losses import make_loss
from trainer.model.folder import load_model

__all__ = ["Config", "load_model", "make_loss", "train"]
