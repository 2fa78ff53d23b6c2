"""Copies of a data set with faults planted in them, for `benchmarks.check_planted`.

Pictures keep their bytes, so the feature store serves every copy.
"""

from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image, ImageDraw, ImageOps

from pipeline import DataSet, make_dataset
from pipeline.formats.images import load_image, to_jpeg


def crop(picture: Image.Image, rng: np.random.Generator) -> Image.Image:
    """80% of each side, which is 64% of the area, from a random place."""
    left, top = (rng.uniform(0, 0.2, 2) * picture.size).round()
    return picture.crop((left, top, left + round(0.8 * picture.width), top + round(0.8 * picture.height)))


def watermark(picture: Image.Image, rng: np.random.Generator) -> Image.Image:
    """Half-transparent white words across most of its width."""
    marked = picture.convert("RGB")
    place = picture.width / 2, rng.uniform(0.2, 0.9) * picture.height
    words = Image.new("L", picture.size)
    ImageDraw.Draw(words).text(place, "STOCK PHOTO", fill=160, anchor="mm", font_size=picture.width / 9)
    marked.paste("white", mask=words)
    return marked


def flip(picture: Image.Image, rng: np.random.Generator) -> Image.Image:
    return ImageOps.mirror(picture)


def tint(picture: Image.Image, rng: np.random.Generator) -> Image.Image:
    """A fifth of a strong colour is mixed in."""
    colour = Image.new("RGB", picture.size, f"hsv({rng.integers(360)},100%,100%)")
    return Image.blend(picture.convert("RGB"), colour, 0.2)


EDITS = {"crop": crop, "watermark": watermark, "flip": flip, "tint": tint}


def as_frame(dataset: DataSet) -> pd.DataFrame:
    samples = [dataset.read(row) for row in dataset.rows("all")]
    columns = {"id": [each.id for each in samples], "image": [each.images[0] for each in samples]}
    columns["split"] = dataset.index["split"].to_pylist()
    if dataset.classes:
        columns["label"] = [each.classes[0] for each in samples]
    if any(each.texts for each in samples):
        columns["text"] = [list(each.texts) for each in samples]
    return pd.DataFrame(columns)


def as_dataset(frame: pd.DataFrame, out: Path) -> DataSet:
    return make_dataset("table", frame, out, id_column="id", val=0, test=0, local=True, quiet=True)


def with_near_copies(frame: pd.DataFrame, count: int, rng: np.random.Generator) -> pd.DataFrame:
    """The copy of the sample ID is called EDIT:ID, and is in train."""
    copies = frame.iloc[rng.choice(len(frame), count, replace=False)].reset_index(drop=True).assign(split="train")
    names = [list(EDITS)[number % len(EDITS)] for number in range(count)]
    edited = (EDITS[name](load_image(jpeg), rng) for name, jpeg in zip(names, copies["image"], strict=True))
    copies["image"] = [to_jpeg(picture, size=256, dicom="window") for picture in edited]
    copies["id"] = [f"{name}:{own}" for name, own in zip(names, copies["id"], strict=True)]
    return pd.concat([frame, copies], ignore_index=True)


def with_wrong_labels(frame: pd.DataFrame, rows: np.ndarray, rng: np.random.Generator) -> pd.DataFrame:
    """These rows get one of the other classes, each as likely as the next."""
    classes, numbers = np.unique(frame["label"], return_inverse=True)
    numbers[rows] = (numbers[rows] + rng.integers(1, len(classes), len(rows))) % len(classes)
    return frame.assign(label=classes[numbers])


def with_swapped_texts(frame: pd.DataFrame, places: list[tuple[int, int | slice]]) -> pd.DataFrame:
    """Each place, a row and some of its texts, gets the texts of the place before it."""
    texts = [list(own) for own in frame["text"]]
    for (row, which), (other, theirs) in zip(places, [places[-1], *places], strict=False):
        texts[row][which] = frame["text"][other][theirs]
    return frame.assign(text=texts)
