"""Raw data in, a data set of WebDataset shards out."""

from pipeline.dataset.reader import DataSet
from pipeline.sharding.make import make_dataset

__all__ = ["DataSet", "make_dataset"]
