"""Train a dual encoder with the ReCo and UniCL losses, and use it. The names here are the public ones."""

from typing import TYPE_CHECKING

from infra import lazy

if TYPE_CHECKING:
    from trainer.auto.entry import train
    from trainer.config import Config
    from trainer.evaluate import score
    from trainer.inference.searcher import Searcher
    from trainer.losses import make_loss
    from trainer.model.loading import load_model

__all__ = ["Config", "Searcher", "load_model", "make_loss", "score", "train"]
__getattr__, __dir__ = lazy.exports(
    __name__,
    {
        "Config": "trainer.config",
        "Searcher": "trainer.inference.searcher",
        "load_model": "trainer.model.loading",
        "make_loss": "trainer.losses",
        "score": "trainer.evaluate",
        "train": "trainer.auto.entry",
    },
)
