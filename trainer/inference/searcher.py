"""Search of a data set's pictures, by a text or a picture."""

from __future__ import annotations

import os
from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from infra import env
from infra.errors import UserError
from infra.storage import Location
from pipeline.dataset.reader import DataSet
from pipeline.formats.given_pictures import as_picture
from pipeline.formats.images import load_image
from trainer.config.encoding import AnyModel, EncodingOptions
from trainer.data.preview import warn_if_enlarged
from trainer.encoding.neighbours import CELLS_SEARCHED, NeighbourIndex
from trainer.encoding.workers import ModelHandle
from trainer.evaluation.hubness import Hubness
from trainer.evaluation.task import Split, Views
from trainer.inference.columns import SampleFilter, Where, sample_columns
from trainer.inference.embeddings import stored_embeddings
from trainer.model.classifier import require_finite

if TYPE_CHECKING:
    import pandas as pd

SAMPLES_AT_ONCE = 2**16  # whose features are in memory
MOST_FOR_EXACT = 1_000_000  # samples that are held in memory
CELL_SHARE = 8  # one in so many is searched, since a text lies far from all pictures
SHORTLIST, LONGEST_SHORTLIST = 10, 3000  # for each hit, and in all
OWN_COLUMNS = ("id", "score", "texts")


class Hits(NamedTuple):
    """The samples that a search found, the best first.

    Attributes:
        rows: Their numbers in the data set.
        columns: id, score and texts, and then those of `sample_columns`. Each has a value for each hit.
    """

    rows: list[int]
    columns: dict[str, list[Any]]


class Searcher:
    """Searches the pictures of a data set. It loads the model and the embeddings once, for any number of queries.

    It searches the data set as it was when it was made, so make a new one after an update. The search is exact up to a
    million samples. Past that, `preload` also builds an index, which is quicker and may miss a few hits.

    Args:
        model: What `load_model` takes, or what it gave.
        dataset: A data set, or its folder.
        split: train, val, test or all.
        views: Compare with a sample's first image, or with the mean of all its images.
        embeddings: What `unireco embed` wrote for this model and data. Default: encode what the feature store lacks.
        preload: Hold the embeddings in memory, at 4 bytes a dimension. With False, each query reads them again.
        options: Where and how the pictures are encoded: the flags of `unireco search`, such as `precision`.

    Raises:
        ValueError: The model, the data set or the embeddings cannot be opened, or do not belong together.
    """

    @env.applied()
    def __init__(
        self,
        model: AnyModel,
        dataset: str | os.PathLike[str],
        *,
        split: str = "all",
        views: Views = "first",
        embeddings: str | os.PathLike[str] | None = None,
        preload: bool = True,
        **options: Any,
    ) -> None:
        self.samples = Split.of(DataSet(dataset), split, views=views)
        self.handle = ModelHandle(model, EncodingOptions(**options).local_by_default())
        self._stored, self._filter = Location(embeddings) if embeddings else None, SampleFilter(self.samples)
        self._held, self._index = None, None
        if preload and len(self.samples.rows) > MOST_FOR_EXACT:
            self._index = NeighbourIndex(torch.cat(list(self._read_embeddings())))
            self._held = list(self._index.vectors.split(SAMPLES_AT_ONCE))
        elif preload:  # stored by dimension, which halves the time of their product with a query
            self._held = [part.T.contiguous().T for part in self._read_embeddings()]

    def search(
        self,
        text: str | None = None,
        *,
        image: Any = None,
        top: int = 10,
        where: Where | None = None,
        hubness: bool = False,
    ) -> pd.DataFrame:
        """The samples whose pictures are nearest to a text or an image.

        Args:
            text: The words to look for.
            image: Instead of a text, a path, bytes, a Pillow image or a uint8 array.
            top: How many samples to give.
            where: Only samples with these values, such as {"gender": "Women", "colour": ["Red", "Blue"]}. A key is a
                kept column, an attribute or "class". A list means any of its values.
            hubness: For a text, lower the score of pictures that lie near to many texts of the train split.

        Returns:
            A row for each hit, the best first: `id`, `score` (the cosine), `texts`, each attribute or else `class`,
            and each kept column.

        Raises:
            ValueError: The query is missing or unreadable, or `where` names an unknown column.
        """
        import pandas as pd

        return pd.DataFrame(self.hits(self.query(text, image), top, where, hubness).columns)

    def query(self, text: str | None, image: Any) -> str | Image.Image:
        """The text, or else the image decoded as the data set's own pictures were."""
        if (text is None) == (image is None):
            raise UserError("Give either a text or an image to look for.")
        if image is not None:
            settings = self.samples.dataset.manifest["settings"]
            return load_image(as_picture(image), size=settings["size"], dicom=settings["dicom"])
        if not isinstance(text, str) or not text.strip():
            raise UserError(f"The text is empty or no string: {text!r}. Give the words to look for.")
        return text

    def hits(self, query: str | Image.Image, top: int, where: Where | None, hubness: bool) -> Hits:
        """`search`, for what `query` gave. Equal scores are in the data set's order."""
        if top < 1:
            raise UserError(f"top must be at least 1, not {top}.")
        if hubness and not isinstance(query, str):
            raise UserError("hubness corrects a search by text. Leave it out with an image.")
        passes, model = self._filter.passing(where or {}), self.handle.features.model
        (wanted,) = model.embed_texts([query]) if isinstance(query, str) else model.embed_images([query])
        require_finite(wanted[None])
        shortlist = None if hubness else self._from_index(wanted, top, passes)
        places, scores = shortlist or self._exact(wanted, top, passes, hubness)
        best = np.lexsort((places, -scores))[:top]

        found = self.samples.part(places[best])
        columns = {"id": found.column("id"), "score": scores[best].tolist(), "texts": found.texts}
        return Hits(found.rows.tolist(), columns | sample_columns(found.dataset, found.rows, OWN_COLUMNS))

    def _exact(self, wanted: Tensor, top: int, passes: np.ndarray, hubness: bool) -> tuple[np.ndarray, np.ndarray]:
        """The places and scores of the best samples that pass, with all that tie for the last place."""
        scores = np.concatenate([(part @ wanted).numpy() for part in self._held or self._read_embeddings()])
        if hubness:
            scores = scores - self._hub_bias
        passing = scores if passes.all() else scores.compress(passes)
        least = np.partition(passing, -top)[-top] if top < len(passing) else -np.inf
        places = np.flatnonzero((scores >= least) & passes)
        return places, scores[places]

    def _from_index(self, wanted: Tensor, top: int, passes: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        """As `_exact`, from the nearest of all samples. It is None if too few of those pass, or there is no index."""
        count = SHORTLIST * top * len(passes) // max(int(np.count_nonzero(passes)), 1)
        if self._index is None or count > LONGEST_SHORTLIST:
            return None
        found = self._index.search(wanted[None], count, max(self._index.cells // CELL_SHARE, CELLS_SEARCHED))
        places, scores = found.places[0].numpy(), found.scores[0].numpy()
        kept = np.isfinite(scores) & passes[places]
        return (places[kept], scores[kept]) if kept.sum() >= top else None

    @cached_property
    def _hub_bias(self) -> np.ndarray:
        hubness = Hubness(self.samples.dataset)
        with self.handle.running(None, self.samples.dataset.location) as features:
            bias_of = hubness.of_images(features)
        return np.concatenate([bias_of(part) for part in self._held or self._read_embeddings()])

    def _read_embeddings(self) -> Iterator[Tensor]:
        samples, handle = self.samples, self.handle
        warn_if_enlarged(samples.dataset, handle.model.architecture.preprocess.size)
        if self._stored:
            yield from stored_embeddings(self._stored, handle.fingerprint, samples)
            return
        with handle.running(None, samples.dataset.location) as features:
            for start in range(0, len(samples.rows), SAMPLES_AT_ONCE):
                require_finite(part := samples.part(slice(start, start + SAMPLES_AT_ONCE)).embed(features))
                yield part
