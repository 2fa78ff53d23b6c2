"""Both towers as ONNX graphs for any batch and length, with all that it takes to run them."""

import logging
import shlex
import warnings
from dataclasses import asdict
from importlib import resources
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from tokenizers import Tokenizer
from torch import Tensor, nn

from infra import console
from infra.checksums import write_record
from infra.errors import Failure, UserError
from infra.storage import Location
from trainer.losses import normalize
from trainer.model.classifier import Classifier
from trainer.model.dual_encoder import DualEncoder
from trainer.model.predictor import UNLIKE

PREPROCESS, CLASSIFIER = "preprocess.json", "classifier.json"
EMBEDDINGS = "embeddings"  # "embedding" would clash with the name of that operation
LAST = PREPROCESS
PACKAGES = ("onnx", "onnxruntime", "onnxscript")
TOLERANCE, PROBABILITY_TOLERANCE = 1e-4, 1e-2  # a calibration's slope magnifies an error about a hundred times
TRIAL_TEXTS = ["a", "a photo of the red one .", "the text that goes on and on . " * 200]


class _Images(nn.Module):
    """From uint8 pixels [N, H, W, 3] to unit embeddings [N, dim], and then to what the model's predictor gives."""

    def __init__(self, model: DualEncoder) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixels: Tensor) -> dict[str, Tensor]:
        features, predictor = self.model.image_features(pixels.permute(0, 3, 1, 2).float()), self.model.predictor
        outputs = {EMBEDDINGS: normalize(self.model.image_head(features))}
        if predictor and predictor.classifier.classes:
            outputs["probabilities"], outputs["predicted"] = _classify(predictor.classifier, outputs[EMBEDDINGS])
        if predictor and predictor.outliers:
            outputs[UNLIKE] = predictor.outliers.flags(features)
            if "predicted" in outputs:
                outputs["predicted"] = outputs["predicted"] & ~outputs[UNLIKE][:, None]
        return outputs


class _Texts(_Images):
    """From token ids and their mask, both [N, L], to unit embeddings [N, dim]."""

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> dict[str, Tensor]:  # type: ignore[override]
        mask = attention_mask.bool()
        return {EMBEDDINGS: normalize(self.model.text_head(self.model.pool(self.model.text(input_ids, mask), mask)))}


def _classify(classifier: Classifier, embeddings: Tensor) -> tuple[Tensor, Tensor]:
    """The probabilities and the decisions of a `Calibration`, [N, classes], in operations that can be traced."""
    calibration, count = classifier.calibration, len(classifier.classes)
    assert calibration
    scores = embeddings @ classifier.weight.float().T + classifier.bias.float()
    logits = scores * torch.tensor(calibration.slopes) + torch.tensor(calibration.offsets)
    probabilities = logits.sigmoid()
    decided = probabilities >= torch.tensor(calibration.thresholds or [0.0] * count)
    for group in calibration.exclusive_groups:
        inside = torch.tensor(np.isin(np.arange(count), group).tolist())
        own = logits.masked_fill(~inside, -torch.inf)
        probabilities = torch.where(inside, own.softmax(1), probabilities)
        decided = (decided & ~inside) | (own >= own.amax(1, keepdim=True))
    return probabilities, decided


def use(folder: str) -> str:
    return shlex.join(["python", f"{folder}/embed.py", "PICTURE", "TEXT"])


def write(model: DualEncoder, folder: Path) -> None:
    """Write both graphs, the tokenizer, the preprocessing, any classes and embed.py into an empty folder.

    Raises:
        Failure: A tower cannot be traced, or ONNX Runtime's embeddings are not PyTorch's.
    """
    if missing := [name for name in PACKAGES if not find_spec(name)]:
        raise UserError(f"This export needs more packages. Install them: pip install {' '.join(missing)}")
    architecture = model.architecture
    size, length = architecture.preprocess.size, min(architecture.max_tokens, 5)
    # Two rows, one of them padded, so that the graph takes no shortcut for a batch of one or a full mask.
    ids, mask = torch.ones(2, length, dtype=torch.int64), torch.ones(2, length, dtype=torch.int64)
    mask[0, -1] = 0
    pixels = torch.zeros(2, size, size, 3, dtype=torch.uint8)
    _write_graph(_Images(model), {"pixels": pixels}, {0: "batch"}, folder / "image.onnx")
    tokens = {"input_ids": ids, "attention_mask": mask}
    _write_graph(_Texts(model), tokens, {0: "batch", 1: "length"}, folder / "text.onnx")

    tokenizer = Tokenizer.from_str(model.tokenize.tokenizer.to_str())
    tokenizer.enable_padding(pad_id=0, pad_token=tokenizer.id_to_token(0))
    tokenizer.save(str(folder / "tokenizer.json"))
    # The graph normalises by itself, and a recipient who saw mean and std might do it again.
    pictures = {key: value for key, value in asdict(architecture.preprocess).items() if key not in ("mean", "std")}
    write_record(Location(folder / PREPROCESS), pictures | {"max_tokens": architecture.max_tokens}, sealed=False)
    if (predictor := model.predictor) and (classifier := predictor.classifier).classes:
        record = {"columns": predictor.columns()[1:], "tags": classifier.tags, "stored_size": predictor.size}
        write_record(Location(folder / CLASSIFIER), record | {"classes": classifier.classes}, sealed=False)
    (folder / "embed.py").write_bytes((resources.files(__package__) / "onnx_embed.py").read_bytes())
    _check(model, folder)


def _write_graph(module: nn.Module, inputs: dict[str, Tensor], free: dict[int, str], file: Path) -> None:
    console.say(f"Tracing {file.name}")
    for name in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(name).setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                module.eval(),
                tuple(inputs.values()),
                input_names=list(inputs),
                output_names=list(module(*inputs.values())),
                dynamic_shapes=[free] * len(inputs),
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise Failure(f"PyTorch cannot make {file.name} of this tower ({cause}). Export it --to mlflow.") from error
    assert program
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    program.save(file)


def _check(model: DualEncoder, folder: Path) -> None:
    """Run the export as its recipient will, at other sizes than it was traced at."""
    from trainer.exports.onnx_embed import Model

    rng = np.random.default_rng(0)
    pictures = [Image.fromarray(rng.integers(0, 256, (side, 48, 3), np.uint8)) for side in (40, 48, 67)]
    try:
        exported = Model(folder)
        found = np.concatenate([exported.embed_images(pictures), exported.embed_texts(TRIAL_TEXTS)])
        rows = exported.predict(pictures) if exported.classifier else []
    except Exception as error:  # ONNX Runtime's errors share no narrower class
        raise Failure(f"ONNX Runtime cannot run this model ({error}). Nothing was written; try --to mlflow.") from error
    expected = torch.cat([model.embed_images(pictures), model.embed_texts(TRIAL_TEXTS)]).numpy()
    if not (largest := np.abs(found - expected).max()) <= TOLERANCE:
        raise Failure(f"ONNX Runtime's embeddings are off by {largest:.1e}. Nothing was written; try --to mlflow.")
    if rows:
        classes = exported.classifier["columns"][: len(exported.classifier["classes"])]
        theirs = [[row[name] for name in classes] for row in rows]
        if not np.allclose(theirs, model.predict(pictures)[classes], atol=PROBABILITY_TOLERANCE):
            raise Failure("ONNX Runtime's probabilities are not the model's. Nothing was written; try --to mlflow.")
    console.say(f"ONNX Runtime's embeddings are within {largest:.0e} of PyTorch's.")
