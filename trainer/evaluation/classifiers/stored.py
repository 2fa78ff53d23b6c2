"""A classifier in an evaluation's folder, from which `unireco predict --classifier` loads it."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

from infra import upgrade
from infra.checksums import read_record, write_record
from infra.errors import UserError
from infra.storage import Location
from trainer.evaluation.folder import BEGUN, RESULTS
from trainer.model.classifier import Calibration, Classifier
from trainer.model.tensors import read_tensors, snapshot, write_tensors

CLASSIFIER, WEIGHTS = "classifier.json", "classifier.safetensors"
KEYS = {"classes": list, "space": str, "calibration": dict, "origin": dict}
TOWER = "image."


@dataclass(frozen=True)
class ClassifierOrigin:
    """What a classifier was fitted with, and so must be used with.

    Attributes:
        model: The model's fingerprint.
        backbone: The BackboneOptions that were given, if the model is a bare backbone.
        views: Which of a sample's images were scored.
        size: The data set's --size, at which files are decoded too.
        dicom: The data set's --dicom.
    """

    model: str
    backbone: dict[str, Any]
    views: Literal["first", "all"]
    size: int
    dicom: str


def save_classifier(folder: Location, classifier: Classifier, origin: ClassifierOrigin) -> None:
    """Write a calibrated classifier's two files."""
    assert classifier.calibration
    tower = {TOWER + name: tensor for name, tensor in classifier.tower.items()}
    write_tensors(folder / WEIGHTS, snapshot({"weight": classifier.weight, "bias": classifier.bias}) | tower)
    record = {"classes": classifier.classes, "space": classifier.space}
    write_record(
        folder / CLASSIFIER, record | {"calibration": asdict(classifier.calibration), "origin": asdict(origin)}
    )


def load_classifier(folder: Location) -> tuple[Classifier, ClassifierOrigin]:
    """Read what `save_classifier` wrote.

    Raises:
        UserError: The folder holds no classifier, or a damaged one.
    """
    if not folder.exists():
        raise UserError(f"--classifier {folder} does not exist. Give the --out of an evaluation.")
    if not (folder / CLASSIFIER).is_file():
        raise UserError(f"{folder} holds no classifier. {_why_none(folder)}")
    record, tensors = read_record(folder / CLASSIFIER, KEYS), read_tensors(folder / WEIGHTS)
    weight, bias, calibration = tensors.pop("weight"), tensors.pop("bias"), Calibration(**record["calibration"])
    tower = {name.removeprefix(TOWER): tensor for name, tensor in tensors.items()}
    classifier = Classifier(record["classes"], record["space"], weight, bias, calibration, tower)
    return classifier, ClassifierOrigin(**upgrade.classifier(record)["origin"])


def _why_none(folder: Location) -> str:
    if (folder / BEGUN).is_file():
        return "Its evaluation is unfinished: run that command again."
    if (folder / RESULTS).is_file():
        return "Run zero-shot, probe or finetune with a new --out, on a data set whose val split has labels."
    return "Give the --out of a zero-shot, probe or finetune evaluation."
