"""Small invented inputs and tiny towers, under the names that 477af60's manual gives them."""

import re
import shutil
from pathlib import Path

import layouts
import numpy as np
import tiny
from layouts import as_csv, as_tar, encode, write
from transformers import AutoConfig, AutoModel

COUNT = 60
COLOURS = list(tiny.COLOURS)[:2]
FINDINGS = ("Atelectasis", "Cardiomegaly", "Consolidation", "Edema", "Pleural Effusion")
HEADINGS = (*FINDINGS, "Opacity", "Pulmonary Atelectasis")
COVID_FINDINGS = ("ARDS", "COVID-19", "Klebsiella", "Pneumocystis", "SARS", "todo")
HINGE = """
import torch

class Hinge(torch.nn.Module):
    def __init__(self, margin=0.2):
        super().__init__()
        self.margin = margin

    def forward(self, image, text, labels):
        return (self.margin - torch.cosine_similarity(image, text)).relu().mean()
"""


def examples():
    """The content of each example, by the name of its file."""
    _, *parts = re.split(r"^### (.*)\n", Path(__file__).with_name("documented_examples.txt").read_text(), flags=re.M)
    return dict(zip(parts[::2], parts[1::2], strict=True))


def write_all(root):
    write(root, examples() | {"my_losses.py": HINGE, "my-templates.txt": "a photo of a {}"})
    for name in ("docs", "benchmarks"):
        (root / name).symlink_to(layouts.REPOSITORY / name)
    write_towers(root)
    write_photos(root)
    write_films(root)
    write_chexpert(root)
    tiny.make_set(root / "sets/labelled", captions=False, classes=True)


def write_towers(root):
    """A folder here takes the place of the hub's repository of that name."""
    bert = tiny.write_text_encoder(root / "sentence-transformers/all-MiniLM-L6-v2")
    config = AutoConfig.from_pretrained(bert, num_hidden_layers=7, max_position_embeddings=128)
    AutoModel.from_config(config).save_pretrained(bert)
    for name in ("emilyalsentzer/Bio_ClinicalBERT", "bert-base-cased", "openai-community/gpt2"):
        shutil.copytree(bert, root / name)
    gpt2 = AutoConfig.for_model("gpt2", vocab_size=128, n_layer=1, n_inner=16, n_embd=16, n_head=2)
    gpt2.save_pretrained(root / "openai-community/gpt2")
    for size in ("small", "base"):
        tiny.write_image_encoder(root / f"facebook/dinov2-{size}", num_hidden_layers=7)
    tiny.write_siglip(root / "google/siglip2-base-patch16-224")


def photos(names, mode="RGB"):
    """A picture of its own under each name, so that none is taken for a copy."""
    return {name: encode(layouts.scene(name).convert(mode), "PNG" if "png" in name else "JPEG") for name in names}


def films(names):
    return photos(names, "L")


def caption(number):
    return f"a {COLOURS[number % 2]} {tiny.SHAPES[number % 3]} number {number}"


def findings_of(number, findings=FINDINGS):
    return [name for place, name in enumerate(findings) if (number + place) % 3 == 0]


def write_photos(root):
    numbers = range(COUNT)
    rows = [(f"pictures/{n}.jpg", caption(n), caption(n), COLOURS[n % 2]) for n in numbers]
    write(root, {"photos.csv": as_csv(("image", "caption", "alt", "label"), *rows), **photos(row[0] for row in rows)})
    write(root, photos(["dog.jpg", "query.jpg", "new-photos/1.jpg", "new-photos/2.jpg"]))
    for name in ("photos", "bucket/raw", "shared/raw"):
        tiny.write_folder(root / name, captions=True, classes=True)
    for name, splits in (("imagenet", ("train", "val")), ("cifar10", ("train", "test"))):
        write(root, photos(f"{name}/{split}/{COLOURS[n % 2]}/{n}.jpg" for split in splits for n in numbers))
    for name in ("flickr30k", "flickr8k", "Flickr8k"):
        lines = [f"{name}{n}.jpg#0\t{caption(n)}" for n in numbers]
        write(root / name, {"results_20130124.token": "\n".join(lines), **photos(f"{name}{n}.jpg" for n in numbers)})
    layouts.coco(root / "coco")
    for name in ("gcc15m", "cc3m"):
        for shard in range(2):
            members = photos(f"{n}.jpg" for n in numbers[shard::2]) | {
                f"{n}.txt": caption(n) for n in numbers[shard::2]
            }
            write(root / name, {f"{shard:05d}.tar": as_tar(dict(sorted(members.items())))})
    write(root / "cc3m", photos(["00000/0.jpg"]) | {"00000/0.txt": caption(0)})


def write_films(root):
    numbers = range(COUNT)
    dicom = layouts.dicom(np.arange(64, dtype=np.uint16).reshape(8, 8))
    write(root, {"film.dcm": dicom, "new-films/1.dcm": dicom, **films(["examples/rib.png"])})
    header = ("image", "report", "patient", "label", "site", "scanner", "sex")
    rows = [
        (f"films/{n}.jpg", caption(n), n, ("Edema", "Cardiomegaly")[n % 2], n % 3, n % 5, "FFMM"[n % 4])
        for n in numbers
    ]
    queries = as_csv(
        ("class", "text", "image"), ("Edema", "There is mild edema.", ""), ("Edema", "", "examples/rib.png")
    )
    write(root, {"films.csv": as_csv(header, *rows), "queries.csv": queries, **films(row[0] for row in rows)})

    reports = [
        (n, ";".join(findings_of(n, HEADINGS)), f"The heart is {n} cm wide.", "Clear.") for n in range(3 * COUNT)
    ]
    views = [(n, f"{n}_IM.png", "Frontal") for n in range(3 * COUNT)]
    tables = {
        "indiana_reports.csv": as_csv(("uid", "Problems", "findings", "impression"), *reports),
        "indiana_projections.csv": as_csv(("uid", "filename", "projection"), *views),
    }
    write(root / "open-i", tables | films(view[1] for view in views))

    studies = {f"files/p10/p{10_000_000 + n}/s{50_000_000 + n}": n for n in numbers}
    write(root / "mimic-cxr-jpg", films(f"{study}/{n}.jpg" for study, n in studies.items()))
    write(root / "reports", {f"{study}.txt": layouts.REPORT.format(n) for study, n in studies.items()})
    shutil.make_archive(root / "mimic-cxr-reports", "zip", root / "reports")

    rows = [(n, COVID_FINDINGS[n % 6], f"covid{n}.jpg", caption(n)) for n in range(3 * COUNT)]
    write(root / "covid", {"metadata.csv": as_csv(("patientid", "finding", "filename", "clinical_notes"), *rows)})
    write(root / "covid/images", films(row[2] for row in rows))

    rows = [(f"{n}_000.png", "Mass|Edema", n) for n in range(3)]
    lists = {"train_val_list.txt": "0_000.png\n1_000.png", "test_list.txt": "2_000.png"}
    write(root / "nih", lists | films(f"images_001/images/{row[0]}" for row in rows))
    write(root / "nih", {"Data_Entry_2017.csv": as_csv(("Image Index", "Finding Labels", "Patient ID"), *rows)})
    write(root / "vindr", {"train.csv": as_csv(("image_id", "class_name"), ("a1", "Edema")), "train/a1.dicom": dicom})
    write(
        root / "roco-dataset/data/train/radiology", {"captions.txt": "ROCO_1\t A film.", **films(["images/ROCO_1.jpg"])}
    )
    write(
        root / "chest_xray",
        films(f"{split}/{name}/1.jpeg" for split in ("train", "test") for name in ("NORMAL", "PNEUMONIA")),
    )


def write_chexpert(root):
    def table(names):
        labels = ({name.replace(" ", "_"): "1.0" for name in findings_of(n)} for n in range(len(names)))
        return as_csv(
            layouts.CHEXPERT_HEADER, *(layouts.chexpert_row(n, **own) for n, own in zip(names, labels, strict=True))
        )

    train = [layouts.film(n) for n in range(3 * COUNT)]
    valid = [layouts.film(n, "valid") for n in range(1000, 1000 + COUNT)]
    write(root / "CheXpert", {"train.csv": table(train), "valid.csv": table(valid), **films([*train, *valid])})
    shutil.copytree(root / "CheXpert", root / "CheXpert-v1.0-small")
    rows = [layouts.chexpert_row(name, **{("Edema", "Fracture")[n % 2]: "1.0"}) for n, name in enumerate(train[:COUNT])]
    files = {
        "image-retrieval/candidate.csv": as_csv(layouts.CHEXPERT_HEADER, *rows),
        "text-retrieval/candidate.csv": as_csv(layouts.CHEXPERT_HEADER, *rows),
        "image-retrieval/query.csv": f"Variable,Path\nEdema,CheXpert-v1.0-small/{train[-1]}",
        "text-retrieval/query.csv": "Variable,Text\nFracture,A rib is broken.",
    }
    write(root / "convirt", files)
