"""Raw data in, a data set of WebDataset shards out."""

from pipeline.dataset import DataSet
from pipeline.make import make_dataset

__all__ = ["DataSet", "make_dataset"]
