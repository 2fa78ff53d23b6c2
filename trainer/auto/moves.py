"""What the race tries: changes to a start's best trial so far, the most promising first."""

from typing import Any, NamedTuple

from trainer.config import Config, flatten
from trainer.config.layers import Keys

NO_TRAINING = {"steps": 1, "optim.head_lr": 0.0}  # the heads stay as they were downloaded, or solved
PROBE = {"model.probe": 0.3}
PENALTIES = (1.0, 0.1, 0.02, 3.0, 0.003)
WIDEST_FOR_MLP = 2048
SYMBOLS = {"loss.tau": "τ", "loss.lam": "λ", "model.probe": "penalty"}
ALWAYS_NAMED = {"probe": ("model.probe",), "heads": ("loss.tau", "loss.lam")}


class Move(NamedTuple):
    """Changes to the best trial of a kind: "probe" or "heads"."""

    kind: str
    changes: Keys


def first_moves(has_labels: bool) -> list[Move]:
    """The trials that every start gets."""
    return [Move("probe", {}), Move("heads", {})] if has_labels else [Move("heads", {})]


def moves_for(config: Config, *, has_labels: bool, has_both: bool, width: int, samples: int) -> list[Move]:
    """The moves for a start whose first trial of heads has this config.

    Args:
        config: That trial.
        has_labels: Whether there are classes to tell apart.
        has_both: Whether some samples have both texts and classes.
        width: Of the image features.
        samples: How many there are to train on.
    """
    model, rate, epochs = config.model, config.optim.head_lr or config.optim.lr, config.epochs or 1
    shares = [{"inputs.prompt_share": share} for share in (0.25, 0.5, 0.0) if has_both]
    ridges = [
        {key: float(f"{factor * ridge:.3g}")}
        for key, ridge in (
            ("model.cca_image_ridge", model.cca_image_ridge),
            ("model.cca_text_ridge", model.cca_text_ridge),
        )
        for factor in (3, 1 / 3)
        if model.head_init == "cca"
    ]
    heads: list[Keys] = [
        {"loss.name": "unireco" if has_labels else "reco", "loss.lam": 0.3},  # docs/results.md has the evidence
        *({"optim.head_lr": float(f"{factor * rate:.3g}")} for factor in (3, 1 / 3)),
        *_losses(config),
        *shares,
        *ridges,
        *({"batch_size": size} for size in (4 * config.batch_size,) if samples >= 4 * size),
        {"optim.head_lr": float(f"{10 * rate:.3g}")},
    ]
    if not model.init and width <= WIDEST_FOR_MLP:
        heads.append({"model.head": "mlp", "model.head_init": "random", "optim.head_lr": 1e-3, "epochs": 3 * epochs})
    probes = [*({"model.probe": penalty} for penalty in PENALTIES), *ridges[:2]] if has_labels else []
    return [*(Move("probe", each) for each in probes), *(Move("heads", each) for each in heads)]


def last_move(first: Keys) -> Move:
    """A longer training. It comes once, at the end, since every later trial would be as long."""
    return Move("heads", {"epochs": 3 * first["epochs"]})


def _losses(config: Config) -> list[Keys]:
    """Each loss, and then the λ and τ of whichever leads. A move that the leader has no option for is passed over."""
    # A model that was trained with a temperature has low cosines, and so mostly needs a low τ. On RSICD 0.2 was best.
    tau, bias, taus = (0.03, -5.0, (0.05, 0.015)) if config.model.init else (0.07, -10.0, (0.12, 0.2, 0.04))
    return [
        {"loss.name": "unicl", "loss.tau": tau},
        {"loss.name": "sigmoid", "loss.tau": tau, "loss.bias": bias},
        {"loss.name": "infonce", "loss.tau": 0.2 if config.model.init else tau},
        *({"loss.name": "reco", "loss.lam": lam} for lam in (0.3, 0.05)),
        *({"loss.tau": each} for each in taus),
        {"loss.lam": 1.0},
    ]


def in_words(config: Config, first: Config, kind: str) -> str:
    """A trial's settings: its loss or its probe, and the keys in which it differs from its start's `first` trial."""
    own, others = flatten(config.to_dict()), flatten(first.to_dict())
    plain = {*NO_TRAINING, *PROBE, "epochs"} if kind == "probe" else set()
    changed = [key for key in own if own[key] != others.get(key) and key not in plain and not key.startswith("loss.")]
    named = [key for key in (*ALWAYS_NAMED.get(kind, ()), *changed) if own.get(key) is not None]
    words = [f"{SYMBOLS.get(key, key.rpartition('.')[2])} {_spelled(own[key])}" for key in named]
    return ", ".join(["probe" if kind == "probe" else config.loss.name, *words])


def _spelled(value: Any) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value)
