"""The fixed data sets of `benchmarks.second_hospital`, from three folders.

- open-i: as Kaggle has it.
- nih: films of NIH ChestX-ray14 in images/ (ours are those of github.com/adleberg/medical-ai), with
  Data_Entry_2017_v2020.csv and BBox_List_2017.csv.
- open-i-findings: Dataset/OpenI of github.com/WVeLong/VECL, which has the 18 findings that papers score.
"""

from pathlib import Path

import pandas as pd

from pipeline import DataSet, make_dataset

NIH_SPLITS = {0: "val", 2: "test"}  # by the patient's number modulo 4. Odd numbers are kept for later tests.
SPELLINGS = {"Atelectases": "Atelectasis"}


def nih(raw: Path, out: Path) -> DataSet:
    films = {file.stem: str(file) for file in (raw / "nih" / "images").iterdir()}
    table = pd.read_csv(raw / "nih" / "Data_Entry_2017_v2020.csv")
    rows = {
        "image": table["Image Index"].map(lambda name: films.get(Path(name).stem)),
        "id": table["Image Index"],
        "labels": table["Finding Labels"].map(lambda cell: [] if cell == "No Finding" else cell.split("|")),
        "patient_id": table["Patient ID"],
        "view": table["View Position"],
        "split": (table["Patient ID"] % 4).map(NIH_SPLITS),
    }
    return make_dataset("table", pd.DataFrame(rows).dropna(), out, id_column="id", keep_columns=["view"], local=True)


def open_i_findings(raw: Path, open_i: DataSet, out: Path) -> DataSet:
    """Each study's first film and report. Those that the papers' list lacks have no labels, and are only trained on."""
    films, labels = (pd.read_csv(raw / "open-i-findings" / f"test_{kind}.csv") for kind in ("input", "label"))
    studies = labels.rename(columns=SPELLINGS).groupby(films["Path"].str.extract(r"CXR(\d+)_")[0]).max()
    findings = {study: list(own.index[own == 1]) for study, own in studies.iterrows()}
    samples = map(open_i.read, open_i.rows("all"))
    rows = [(each.images[0], each.id, " ".join(each.texts), findings.get(each.id), each.group) for each in samples]
    table = pd.DataFrame(rows, columns=["image", "id", "findings", "labels", "patient_id"])
    return make_dataset("table", table, out, id_column="id", local=True)
