"""One image-text model from reports, captions and labels. The names here are the public ones."""

from typing import TYPE_CHECKING

import pipeline
import trainer
from infra import lazy

if TYPE_CHECKING:
    from pipeline import Contents, DataSet, ImageRef, Record, Source, make_dataset
    from trainer import Config, Searcher, load_model, make_loss, score, train
    from trainer.exports.command import export

__all__ = [
    "Config",
    "Contents",
    "DataSet",
    "ImageRef",
    "Record",
    "Searcher",
    "Source",
    "export",
    "load_model",
    "make_dataset",
    "make_loss",
    "score",
    "train",
]
__getattr__, __dir__ = lazy.exports(
    __name__,
    dict.fromkeys(pipeline.__all__, "pipeline")
    | dict.fromkeys(trainer.__all__, "trainer")
    | {"export": "trainer.exports.command"},  # trainer.export is the command's module
)
