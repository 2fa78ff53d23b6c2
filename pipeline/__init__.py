"""Raw data in, a data set of WebDataset shards out. The names here are the public ones."""

from typing import TYPE_CHECKING

from infra import lazy

if TYPE_CHECKING:
    from pipeline.dataset.reader import DataSet
    from pipeline.sharding.make import make_dataset

__all__ = ["DataSet", "make_dataset"]
__getattr__, __dir__ = lazy.exports(
    __name__, {"DataSet": "pipeline.dataset.reader", "make_dataset": "pipeline.sharding.make"}
)
