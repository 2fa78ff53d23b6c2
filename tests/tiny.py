"""Tiny towers and generated data, which train in seconds with no download."""

import itertools
import math
import random
import shutil

from PIL import Image, ImageDraw

COLOURS = {"red": (220, 30, 30), "green": (30, 180, 30), "blue": (30, 30, 220), "yellow": (230, 220, 30)}
SHAPES = ("circle", "square", "bar")
WORDS = [*COLOURS, *SHAPES, "a", "photo", "of", "the", "is", "on", "grey", "number", ".", *map(str, range(100))]
LAYERS = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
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


def write_text_encoder(folder, words=WORDS):
    import torch
    from transformers import BertConfig, BertModel, BertTokenizer

    vocabulary = {word: number for number, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words])}
    BertTokenizer(vocab=vocabulary).save_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    torch.manual_seed(0)
    BertModel(BertConfig(vocab_size=len(vocabulary), max_position_embeddings=64, **sizes)).save_pretrained(folder)
    return folder


def write_image_encoder(folder, kind="dinov2", **options):
    """A vision model of transformers with two layers, for pictures of 32 px."""
    import torch
    from transformers import AutoConfig, AutoModel, BitImageProcessor

    sizes = {
        "swin": {"embed_dim": 8, "depths": [1, 1], "num_heads": [1, 2], "window_size": 2, "patch_size": 4},
        "resnet": {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]},
        "dinov2_with_registers": LAYERS | {"patch_size": 8, "num_register_tokens": 2},
    }.get(kind, LAYERS | {"patch_size": 8})
    torch.manual_seed(0)
    AutoModel.from_config(AutoConfig.for_model(kind, image_size=32, **sizes | options)).save_pretrained(folder)
    BitImageProcessor(size={"shortest_edge": 32}, crop_size=32, image_mean=[0.2, 0.5, 0.7]).save_pretrained(folder)
    return folder


def write_siglip(folder):
    """A SigLIP of 32 px and 12 tokens. As in SigLIP 2, only its tokenizer's settings tell its padding and casing."""
    import torch
    from tokenizers import Tokenizer, models, pre_tokenizers, processors
    from transformers import SiglipConfig, SiglipImageProcessor, SiglipModel

    vocabulary = {word: number for number, word in enumerate(["<unk>", "<eos>", "<pad>", *WORDS])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing("$A <eos>", special_tokens=[("<eos>", 1)])
    torch.manual_seed(0)
    text = LAYERS | {"vocab_size": len(vocabulary), "max_position_embeddings": 12}
    model = SiglipModel(SiglipConfig(text_config=text, vision_config=LAYERS | {"image_size": 32, "patch_size": 8}))
    model.logit_scale.data.fill_(math.log(125))
    model.logit_bias.data.fill_(-12)
    model.save_pretrained(folder)
    SiglipImageProcessor(size={"height": 32, "width": 32}, resample=2).save_pretrained(folder)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"do_lower_case": true, "pad_token": "<pad>"}')
    return folder


def write_other_encoder(folder, text_encoder, kind, layers=2):
    """An encoder of this transformers type, as narrow as `text_encoder` and with its tokenizer."""
    from transformers import AutoConfig, AutoModel

    shutil.copytree(text_encoder, folder)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": layers, "num_attention_heads": 2}
    config = AutoConfig.for_model(kind, vocab_size=128, max_position_embeddings=64, **sizes)
    AutoModel.from_config(config).save_pretrained(folder)
    return folder


def config(text_encoder, dataset):
    from trainer import Config

    return Config(
        data=[dataset],
        steps=6,
        batch_size=8,
        precision="fp32",
        keep="last",
        local=True,
        log_every=1,
        log_model=False,
        model={"image": "test_resnet", "text": str(text_encoder), "pretrained": False, "dim": 16},
        inputs={"image_size": 32, "max_tokens": 16},
        optim={"lr": 3e-3},
        val={"every": 0},
    )
