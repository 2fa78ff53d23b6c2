"""What a run stores with its model so that it can predict with no further settings, and the table that this gives."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Self

from PIL import Image
from torch import Tensor

from infra.storage import Location
from pipeline.formats.images import BadImage, load_image, read_file, to_jpeg
from trainer.model.classifier import Calibration, Classifier
from trainer.model.outliers import OutlierDetector
from trainer.model.tensors import checksum

UNLIKE = "unlike_training"
DETECTOR_TENSORS = ("mean", "directions", "weights")

Rows = list[list[object]]


@dataclass(frozen=True)
class Predictor:
    """Turns a model's image vectors into the rows of `predict`.

    Attributes:
        classifier: It has no classes if the model was validated on none.
        outliers: Flags the pictures that are unlike the training data.
        size: The short side of the stored pictures that both were fitted on, if they were fitted.
    """

    classifier: Classifier
    outliers: OutlierDetector | None = None
    size: int | None = None

    def as_stored(self, picture: Any, dicom: str) -> Image.Image:
        """Decode a picture to the pixels that a data set would store, since the calibration holds for those."""
        if self.size is None:
            return load_image(picture, dicom=dicom)
        if isinstance(picture, Image.Image) and picture.format == "JPEG" and min(picture.size) <= self.size:
            return load_image(picture)  # a data set stores such a file as it is
        if isinstance(picture, bytes | Image.Image):
            return load_image(to_jpeg(picture, size=self.size, dicom=dicom))
        try:
            return self.as_stored(read_file(Location(picture)), dicom)
        except BadImage as error:
            raise BadImage(error.reason, f"{picture}: {error.detail}") from error

    def columns(self, *others: str) -> list[str]:
        return self.classifier.columns(UNLIKE, *others) if self.outliers else self.classifier.columns(*others)

    def rows(self, ids: list[Any], vectors: Tensor, features: Tensor) -> Rows:
        """A row for each id, from its vector in the classifier's space and its image tower's features.

        A picture that is unlike the training data keeps its probabilities, but no class is predicted for it.
        """
        rows = self.classifier.rows(ids, self.classifier.scores(vectors))
        if not self.outliers:
            return rows
        scored, no_tags = 1 + len(self.classifier.classes), [""] * len(self.classifier.tags)
        flagged = zip(rows, self.outliers.flags(features).tolist(), strict=True)
        return [[*row[:scored], *no_tags, True] if is_unlike else [*row, False] for row, is_unlike in flagged]

    def state(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Its plain values and its tensors, from which `restore` makes it again."""
        classifier, outliers = self.classifier, self.outliers
        record = {
            "classes": classifier.classes,
            "calibration": asdict(classifier.calibration) if classifier.calibration else None,
            "outlier_threshold": outliers.threshold if outliers else None,
            "size": self.size,
        }
        tensors = {name: getattr(outliers, name) for name in DETECTOR_TENSORS} if outliers else {}
        return record, tensors | {"weight": classifier.weight, "bias": classifier.bias}

    def digest(self) -> str:
        record, tensors = self.state()
        return hashlib.sha256(json.dumps([record, checksum(tensors)]).encode()).hexdigest()[:16]

    @classmethod
    def restore(cls, record: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Self:
        calibration = Calibration(**record["calibration"]) if record["calibration"] else None
        classifier = Classifier(record["classes"], "embedding", tensors["weight"], tensors["bias"], calibration)
        threshold = record["outlier_threshold"]
        statistics = {name: tensors[name] for name in DETECTOR_TENSORS} if threshold is not None else None
        return cls(
            classifier, OutlierDetector(**statistics, threshold=threshold) if statistics else None, record["size"]
        )
