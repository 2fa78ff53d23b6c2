"""Tiny towers and generated data, which train in seconds with no download."""

import itertools
import random

from PIL import Image, ImageDraw

COLOURS = {"red": (220, 30, 30), "green": (30, 180, 30), "blue": (30, 30, 220), "yellow": (230, 220, 30)}
SHAPES = ("circle", "square", "bar")
WORDS = [*COLOURS, *SHAPES, "a", "photo", "of", "the", "is", "on", "grey", "number", ".", *map(str, range(100))]
SIZES = {"train": 48, "val": 12, "test": 12}


def draw(colour, shape, seed):
    rng = random.Random(seed)
    picture = Image.new("RGB", (rng.randint(40, 56), rng.randint(40, 56)), (rng.randint(100, 150),) * 3)
    left, top = rng.randint(4, 10), rng.randint(4, 10)
    box = (left, top + 10, left + 30, top + 18) if shape == "bar" else (left, top, left + 28, top + 28)
    pen = ImageDraw.Draw(picture)
    (pen.ellipse if shape == "circle" else pen.rectangle)(box, COLOURS[colour])
    return picture


def write_folder(root, *, captions, classes, sizes=SIZES, seed=0):
    kinds = itertools.cycle(itertools.product(SHAPES, COLOURS))
    for split, size in sizes.items():
        for number, (shape, colour) in enumerate(itertools.islice(kinds, size)):
            file = root / split / (colour if classes else "") / f"{number}.png"
            file.parent.mkdir(parents=True, exist_ok=True)
            draw(colour, shape, f"{seed}{split}{number}").save(file)
            if captions:
                lines = [f"a {colour} {shape}", f"the {shape} is {colour} .", f"{colour} {shape} number {number}"]
                file.with_suffix(".txt").write_text("\n".join(lines))
    return root


def make_set(out, *, shard_size=10, **contents):
    from pipeline import make_dataset

    raw = write_folder(out.with_name(f"{out.name}-raw"), **contents)
    make_dataset("folder", raw, out, local=True, shard_size=shard_size, val=0, test=0, quiet=True)
    return out


def write_text_encoder(folder):
    import torch
    from transformers import BertConfig, BertModel, BertTokenizer

    vocabulary = {word: number for number, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS])}
    BertTokenizer(vocab=vocabulary).save_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    torch.manual_seed(0)
    BertModel(BertConfig(vocab_size=len(vocabulary), max_position_embeddings=64, **sizes)).save_pretrained(folder)
    return folder


def config(text_encoder, dataset):
    from trainer import Config

    return Config(
        data=[dataset],
        steps=6,
        batch_size=8,
        precision="fp32",
        local=True,
        log_every=1,
        model={"image": "test_resnet", "text": str(text_encoder), "pretrained": False, "dim": 16},
        inputs={"image_size": 32, "max_tokens": 16},
        optim={"lr": 3e-3},
        val={"every": 0},
    )
