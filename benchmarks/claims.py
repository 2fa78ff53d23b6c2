"""Test a paper's claim: tune each arm on val with one seed, repeat its winner with new seeds, and compare on test.

    python -m benchmarks.claims reco|rsicd|unicl RAW WORK [--seeds 5]

- reco: ReCo against InfoNCE on Open-i, with an image layer that trains, by retrieval precision.
- rsicd: the losses on SigLIP 2's heads, by mean recall on RSICD.
- unicl: captions and labels together against either alone, by zero-shot accuracy on four other data sets.

RAW holds the folders that `benchmarks.claims_sets` names, as they were downloaded. The tables are printed, and written
to WORK/CLAIM.csv. Unlike `unireco compare`, this keeps only each run's scores. What WORK holds is not run again.
"""

import argparse
import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks import claims_sets
from infra import console, env
from trainer.config import Config, DataConfig
from trainer.config.flags import config_from
from trainer.launch.driver import run_job
from trainer.launch.job import Job
from tune.reports import tables
from tune.reports.estimates import ComparisonRow, estimate_rows
from tune.study import heldout
from tune.study.folder import file_name
from tune.study.plan import Arm
from tune.study.trial import label

Keys = dict[str, Any]


@dataclass
class Claim:
    """The arms, of which the others are compared with the first, and data sets to test on besides those validated."""

    arms: list[Arm]
    also_tested: list[DataConfig] = field(default_factory=list)


def reco(raw: Path, sets: Path) -> Claim:
    claims_sets.open_i(raw, sets)
    entry = {"path": str(sets / "open-i"), "queries": str(sets / "open-i-queries.csv")}
    base = _recipe("reco", {"data": [entry]})
    return Claim([_loss("infonce", base, tau=[0.03, 0.1, 0.3]), _loss("reco", base, lam=[0.07, 0.2, 0.6])])


def rsicd(raw: Path, sets: Path) -> Claim:
    claims_sets.rsicd(raw, sets)
    base = _recipe("rsicd", {"data": [str(sets / "rsicd")]})
    return Claim([_loss("infonce", base, tau=[0.015, 0.04, 0.1, 0.2]), _loss("reco", base, lam=[0.2, 0.6, 1.8, 5.4])])


def unicl(raw: Path, sets: Path) -> Claim:
    claims_sets.transfer(raw, sets)
    captions, labels = str(sets / "captions"), str(sets / "labels")
    unseen = {"val.data": [str(sets / name) for name in claims_sets.UNSEEN]}
    both = _recipe("unicl", unseen | {"data": [captions, labels], "max_samples": 1500})
    taus = {"loss.tau": [0.02, 0.05, 0.1, 0.2]}
    arms = [
        Arm("both", both, taus),
        Arm("captions", _recipe("unicl", unseen | {"data": [captions]}), taus),
        Arm("labels", _recipe("unicl", unseen | {"data": [labels]}), taus),
        _loss("unireco", both, lam=[0.07, 0.2, 0.6, 1.8]),
    ]
    return Claim(arms, also_tested=both.data)


CLAIMS: dict[str, Callable[[Path, Path], Claim]] = {"reco": reco, "rsicd": rsicd, "unicl": unicl}


def _recipe(name: str, keys: Keys) -> Config:
    return config_from(str(Path(__file__).with_name(f"claims_{name}.yaml")), keys | {"local": True})


def _loss(name: str, base: Config, **options: list[float]) -> Arm:
    return Arm(name, base.changed({"loss.name": name}), {f"loss.{key}": values for key, values in options.items()})


def scores_of(arm: Arm, params: Keys, folder: Path, also_tested: list[DataConfig] | None = None) -> dict[str, float]:
    """Train one run, and return its scores on val. Only with a list as `also_tested` are test splits read."""
    name = label(arm.name, params)
    out = folder / file_name(name)
    if not (file := folder / f"{out.name}.json").exists():
        job = Job(arm.config.changed(params | {"out": str(out)}), keep_checkpoints=False)
        with console.quiet():
            scores = run_job(job, track=False)["metrics"]
            if also_tested is not None:
                scores |= heldout.score(job.run, job.config.scored_data(), job.pinned)
            if also_tested:  # they stay out of the mean, test/score
                scores = heldout.score(job.run, also_tested, job.pinned) | scores
        file.write_text(json.dumps(scores))
        shutil.rmtree(out)
    scores = json.loads(file.read_text())
    console.say(f"{scores[arm.config.val.metric]:5.1f} on val: {name}")
    return scores


def compare(claim: Claim, seeds: int, folder: Path) -> tables.Comparison:
    metric, rows = claim.arms[0].config.val.metric, []
    for arm in claim.arms:
        best = max(arm.grid(), key=lambda params: scores_of(arm, params | {"seed": 0}, folder)[metric])
        rows.append(ComparisonRow(arm.name, {}, {}, held=best))
    for seed in range(1, seeds + 1):
        for arm, row in zip(claim.arms, rows, strict=True):
            row.scores[seed] = scores_of(arm, row.held | {"seed": seed}, folder, claim.also_tested)
    return tables.Comparison(estimate_rows(rows), metric)


@env.applied()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("claim", choices=CLAIMS)
    parser.add_argument("raw", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--seeds", type=int, default=5)
    args = parser.parse_args()

    work = args.work.absolute()
    comparison = compare(CLAIMS[args.claim](args.raw.absolute(), work / "sets"), args.seeds, work / args.claim)
    (work / f"{args.claim}.csv").write_text(tables.csv_text(comparison.rows))
    tables.show(comparison)


if __name__ == "__main__":
    main()
