"""Run the ONNX model in this folder. It needs only: pip install numpy onnxruntime pillow tokenizers

python embed.py PICTURE TEXT [TEXT ...]     prints each text's cosine with the picture
python embed.py PICTURE                     prints its classes and their probabilities, as JSON

model = Model(folder)
model.embed_images(paths_or_pillow_images) @ model.embed_texts(texts).T
model.predict(paths_or_pillow_images)
"""

import io
import json
import math
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from onnxruntime import InferenceSession
from PIL import Image, ImageOps
from tokenizers import Tokenizer


class Model:
    """Embeddings are float32 unit vectors. Each call is one batch."""

    def __init__(self, folder: str | Path) -> None:
        self.settings = json.loads(Path(folder, "preprocess.json").read_text())
        classifier = Path(folder, "classifier.json")
        self.classifier = json.loads(classifier.read_text("utf-8")) if classifier.is_file() else {}
        self.tokenizer = Tokenizer.from_file(str(Path(folder, "tokenizer.json")))  # it truncates and pads by itself
        self.image, self.text = (
            InferenceSession(Path(folder, name), providers=["CPUExecutionProvider"])
            for name in ("image.onnx", "text.onnx")
        )

    def embed_images(self, images: Sequence[str | Path | Image.Image]) -> np.ndarray:
        return self._run([read(image) for image in images])[0]

    def predict(self, images: Sequence[str | Path | Image.Image]) -> list[dict]:
        """For each picture, the row that `unireco predict` gives: its probabilities and its predicted classes."""
        if not self.classifier:
            raise ValueError("This model has no classifier. Export the model of a run whose val split has labels.")
        _, *outputs = self._run([as_stored(image, self.classifier["stored_size"]) for image in images])
        rows = []
        for probabilities, predicted, *is_unlike in zip(*(output.tolist() for output in outputs), strict=True):
            tags = [
                "|".join(word for position, word in words.items() if predicted[int(position)])
                for words in self.classifier["tags"].values()
            ]
            rows.append(dict(zip(self.classifier["columns"], [*probabilities, *tags, *is_unlike], strict=True)))
        return rows

    def embed_texts(self, texts: Sequence[str]) -> np.ndarray:
        encodings = self.tokenizer.encode_batch(list(texts))
        ids = np.array([encoding.ids for encoding in encodings], np.int64)
        mask = np.array([encoding.attention_mask for encoding in encodings], np.int64)
        return self.text.run(None, {"input_ids": ids, "attention_mask": mask})[0]

    def _run(self, pictures: list[Image.Image]) -> list[np.ndarray]:
        pixels = np.stack([np.asarray(square(picture, self.settings)) for picture in pictures])
        return self.image.run(None, {"pixels": pixels})


def read(image: str | Path | Image.Image) -> Image.Image:
    """Upright RGB. Transparent pixels become white, and a 16-bit or float image is scaled to 8 bits."""
    picture = ImageOps.exif_transpose(image if isinstance(image, Image.Image) else Image.open(image))
    if picture.mode.startswith(("I", "F")):
        values = np.asarray(picture, np.float64)
        picture = Image.fromarray(np.rint((values - values.min()) * (255 / (np.ptp(values) or 1))).astype(np.uint8))
    layered, flat = picture.convert("RGBA"), Image.new("RGB", picture.size, "white")
    flat.paste(layered, mask=layered)
    return flat


def as_stored(image: str | Path | Image.Image, size: int) -> Image.Image:
    """`read`, and then shrunk and compressed as the training pictures were, since the probabilities hold for those."""
    opened = image if isinstance(image, Image.Image) else Image.open(image)
    scale = min(size / min(opened.size), 1)
    if opened.format == "JPEG" and scale == 1:
        return read(opened)
    sides = round(opened.width * scale), round(opened.height * scale)
    if opened is not image:
        opened.draft(None, sides)
    picture = read(opened)
    sides = sides if picture.size == opened.size else sides[::-1]  # it has been turned
    picture, jpeg = picture.resize(sides, Image.Resampling.HAMMING, reducing_gap=3.0), io.BytesIO()
    picture.save(jpeg, "JPEG", quality=95, subsampling="4:4:4" if min(sides) < 128 else "4:2:0")
    return Image.open(jpeg)


def square(picture: Image.Image, settings: dict) -> Image.Image:
    """The picture at the model's size, resized as preprocess.json says."""
    size, method = settings["size"], Image.Resampling[settings["interpolation"].upper()]
    if settings["resize"] == "squash":
        return picture.resize((size, size), method)
    if settings["resize"] == "pad":
        sides = [max(round(side / max(picture.size) * size), 1) for side in picture.size]
        left, top = (round((side - size) / 2) for side in sides)
        return picture.resize(sides, method).crop((left, top, left + size, top + size))
    short_side = math.floor(size / settings["crop_pct"] + 1e-6)
    sides = [short_side * side // min(picture.size) for side in picture.size]
    if max(sides) > 16 * size:
        return ImageOps.fit(picture, (size, size), method)
    whole = math.floor if settings["crop_rounding"] == "down" else round
    left, top = (whole((side - size) / 2) for side in sides)
    return picture.resize(sides, method).crop((left, top, left + size, top + size))


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    model, (file, *texts) = Model(Path(__file__).parent), sys.argv[1:]
    if not texts:
        print(json.dumps(model.predict([file])[0]))
        sys.exit()
    for cosine, text in zip(model.embed_texts(texts) @ model.embed_images([file])[0], texts, strict=True):
        print(f"{cosine:.3f}\t{text}")
