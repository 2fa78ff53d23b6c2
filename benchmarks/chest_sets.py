"""The fixed data of `benchmarks.second_hospital`, from three folders.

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


def open_i_findings(raw: Path) -> pd.DataFrame:
    """A column of 0 and 1 for each finding, by the id of each study in the papers' list."""
    films, labels = (pd.read_csv(raw / "open-i-findings" / f"test_{kind}.csv") for kind in ("input", "label"))
    return labels.rename(columns=SPELLINGS).groupby(films["Path"].str.extract(r"CXR(\d+)_")[0]).max().astype(int)
