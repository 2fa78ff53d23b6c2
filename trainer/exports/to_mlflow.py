"""An MLflow model. It carries our code, so a server decodes images as training did, with no unireco installed."""

import base64
import shlex
import tempfile
import warnings
from collections.abc import Iterable
from functools import cache
from importlib import metadata, resources
from pathlib import Path
from typing import Any

import numpy as np

from infra.devices import choose_device
from infra.errors import UserError
from infra.storage import Location
from trainer.model.dual_encoder import DualEncoder
from trainer.model.folder import read_config, save_model
from trainer.model.loading import load_model
from trainer.model.prompts import TEMPLATES, Prompts, prompts_for_names

LAST = "MLmodel"
COLUMNS = ("text", "image", "classes", "prompts")
MAX_PROMPTS = 20_000  # classes × templates in a row; ImageNet with "photo" has 12,000
CODE = ("infra", "pipeline", "trainer")
REQUIREMENTS = (
    "filelock",
    "numpy",
    "pandas",
    "pillow",
    "pyarrow",
    "pydicom",
    "pyyaml",
    "rich",
    "safetensors",
    "timm",
    "tokenizers",
    "torch",
    "torchvision",
    "transformers",
)


def use(folder: str) -> str:
    return f"mlflow models serve -m {shlex.quote(folder)} --env-manager local"


def write(model: DualEncoder, folder: Path) -> None:
    with tempfile.TemporaryDirectory(prefix="unireco-") as scratch:
        save_model(model, Location(scratch) / "model", predictor=model.predictor)
        package(Location(scratch) / "model", folder)


def package(model: Location, folder: Path) -> None:
    """Write a pyfunc model with our packages, this model folder and pinned requirements into an empty folder."""
    import mlflow.pyfunc
    from mlflow.models import ModelSignature
    from mlflow.types import ColSpec, DataType, ParamSchema, ParamSpec, Schema, TensorSpec
    from mlflow.types.schema import Array

    dim = read_config(model, trust_code=True).architecture.dim
    kinds = dict.fromkeys(COLUMNS, DataType.string) | {"classes": Array(DataType.string)}
    signature = ModelSignature(
        inputs=Schema([ColSpec(kind, name, required=False) for name, kind in kinds.items()]),
        outputs=Schema([TensorSpec(np.dtype(np.float32), (-1, dim))]),
        params=ParamSchema([ParamSpec("predict", DataType.boolean, False)]),
    )
    with model.local_folder() as data, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*input example")  # the signature is written out, and needs none
        mlflow.pyfunc.save_model(
            str(folder),
            loader_module=__name__,
            data_path=str(data),
            code_paths=[str(resources.files(name)) for name in CODE],
            signature=signature,
            # Without a build's suffix, such as +cpu, which PyPI does not know.
            pip_requirements=[f"{name}=={metadata.version(name).partition('+')[0]}" for name in REQUIREMENTS],
        )


class Served:
    """The model that MLflow serves.

    Each row holds either a `text`, or an `image`: a file's bytes in base64, and never a path or an address. Its
    answer is an embedding. An image with `classes`, and perhaps `prompts`, gets a score for each class instead.
    With the parameter `predict`, each image gets its row of `DualEncoder.predict`.
    """

    def __init__(self, model: DualEncoder) -> None:
        self.model = model

    def predict(self, rows: Any, params: dict[str, Any] | None = None) -> Any:
        from mlflow.exceptions import MlflowException

        answer = self._predict if params and params.get("predict") else self._answer
        try:
            return answer(rows.reindex(columns=COLUMNS))
        except UserError as error:
            raise MlflowException.invalid_parameter_value(str(error)) from None  # status 400

    def _predict(self, rows: Any) -> Any:
        if not len(rows) or rows["image"].isna().any() or rows.drop(columns="image").notna().any(axis=None):
            raise UserError('With "predict", each row needs an "image" and nothing else.')
        return self.model.predict(_files(rows["image"])).drop(columns="id")

    def _answer(self, rows: Any) -> np.ndarray | list[Any]:
        has_classes, has_prompts = rows["classes"].notna().to_numpy(), rows["prompts"].notna().to_numpy()
        if (has_classes & rows["image"].isna().to_numpy()).any() or (has_prompts & ~has_classes).any():
            raise UserError('"classes" goes with an "image", and "prompts" with "classes".')
        embeddings = self._embed(rows)
        if not has_classes.any():
            return embeddings
        answers, weights_of = embeddings.tolist(), cache(self._class_weights)
        for number in np.flatnonzero(has_classes):
            row = rows.iloc[number]
            classes = tuple(map(str, row["classes"]))
            scores = weights_of(classes, row["prompts"] if has_prompts[number] else None) @ embeddings[number]
            answers[number] = dict(zip(classes, scores.tolist(), strict=True))
        return answers

    def _class_weights(self, classes: tuple[str, ...], choice: str | None) -> np.ndarray:
        """`choice` is the name of a set of prompts, or templates, one a line. It never names a file of the server."""
        if not classes or not all(name.strip() for name in classes):
            raise UserError('"classes" needs a name for each class, such as ["dog", "cat"].')
        if choice is not None and choice not in TEMPLATES and "{}" not in choice:
            raise UserError(f'"prompts" must be {", ".join(TEMPLATES)}, or templates with {{}}, one a line.')
        if choice is None:
            prompts = prompts_for_names(classes, self.model.defaults.prompts)
        else:
            prompts = Prompts.of(choice if choice in TEMPLATES else choice.splitlines())
        if len(classes) * len(prompts.lines) > MAX_PROMPTS:
            raise UserError(f"A row may have at most {MAX_PROMPTS:,} classes × templates. Give fewer.")
        return prompts.class_weights(classes, self.model.embed_texts).numpy()

    def _embed(self, rows: Any) -> np.ndarray:
        is_text, is_image = rows["text"].notna().to_numpy(), rows["image"].notna().to_numpy()
        if not len(rows) or (is_text == is_image).any():
            raise UserError('A row needs either "text" or "image", as in {"dataframe_records": [{"text": "a dog"}]}.')
        embeddings = np.empty((len(rows), self.model.architecture.dim), np.float32)
        embeddings[is_text] = self.model.embed_texts(rows["text"][is_text]).numpy()
        embeddings[is_image] = self.model.embed_images(_files(rows["image"][is_image])).numpy()
        return embeddings


def _files(images: Iterable[str]) -> list[bytes]:
    try:
        return [base64.b64decode("".join(image.split()), validate=True) for image in images]
    except ValueError as error:
        raise UserError(f'"image" must be a file\'s bytes in base64 ({error}).') from None


def _load_pyfunc(path: str) -> Served:
    """MLflow calls this by name. Whoever loads an MLflow model has already chosen to run its code."""
    return Served(load_model(path, device=choose_device(), trust_code=True))
