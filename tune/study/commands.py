"""The study that `sweep` or `compare` plans from its flags."""

from typing import Any

from infra.errors import UserError
from trainer.config import MAX_FOLDS, DataConfig
from trainer.config.flags import given_keys
from tune.study import flags
from tune.study.comparison import gather, train_and_compare
from tune.study.folds import FoldPlan, cross_validate
from tune.study.options import keys_for
from tune.study.plan import MAX_TRIALS, Arm, StudyPlan
from tune.study.sweep import sweep

SEEDS = 4
# As many of each, so that losses get equal budgets. The λ are those of the ReCo paper's ablation.
DEFAULTS = {
    "loss.lam": [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8],
    "loss.tau": [0.01, 0.02, 0.03, 0.05, 0.07, 0.1, 0.2, 0.4],
}
FOLD_DEFAULTS = {key: [0.03, 0.1, 0.3, 0.6] for key in DEFAULTS}  # fewer, since every fold tries each


def run_sweep(args: flags.Flags) -> dict[str, Any]:
    """Run the sweep that these SweepFlags and training keys ask for, and return its results."""
    axes = flags.read_axes(args, {"loss.lam": args.get("lam"), "loss.tau": args.get("tau")})
    arms = flags.read_arms(args, axes, files=False, choose_start=True)
    for arm in arms:
        loss = arm.config.loss.name
        held = keys_for(loss, flags.held_keys(args))  # such as by --loss.lam 0.3
        own = {key: values for key, values in keys_for(loss, DEFAULTS).items() if key not in held}
        arm.axes = own | arm.axes
    if len(arms) == 1 and not arms[0].axes:
        raise UserError(f"There is nothing to sweep for {arms[0].name}. Give --lam, --tau or --vary KEY VALUE ...")
    draws = args.get("trials")
    return sweep(StudyPlan(arms, draws, stop_early=args.get("stop_early", draws is not None)))


def run_comparison(args: flags.Flags) -> dict[str, Any]:
    """Run the comparison that these CompareFlags and training keys ask for, and return its results."""
    test_data = DataConfig.list_of(args.get("test_data"))

    if args.get("runs"):
        given = [
            *given_keys(args),
            *(key for key in ("losses", "seeds", "vary", "config", "folds", "lam", "tau") if args.get(key)),
        ]
        if unused := [key for key in given if key not in ("out", "local")]:
            raise UserError(f"--runs trains nothing, so --{unused[0]} has no effect. Drop one of them.")
        return gather(args["runs"], args.get("out"), test_data)

    if not args.get("losses"):
        raise UserError("Say what to compare: --losses infonce reco, or finished runs with --runs DIR ...")
    if not 1 <= (seeds := args.get("seeds", SEEDS)) <= MAX_TRIALS:
        raise UserError(f"--seeds must be from 1 to {MAX_TRIALS:,}, not {seeds}.")
    to_tune = {"loss.lam": args.get("lam"), "loss.tau": args.get("tau")}
    if (folds := args.get("folds")) is None and any(to_tune.values()):
        raise UserError(
            "--lam and --tau are tuned inside --folds. For a row for each value, give --vary loss.lam V ..."
        )
    axes = flags.read_axes(args, to_tune)
    if "seed" in axes:
        raise UserError("Give the number of seeds as --seeds, and the first as --seed.")
    arms = flags.read_arms(args, axes, files=True)
    for arm in arms:
        arm.axes["seed"] = [arms[0].config.seed + number for number in range(seeds)]
    if folds is None:
        return train_and_compare(StudyPlan(arms), test_data)
    if test_data:
        raise UserError("--folds tests the data sets that are validated on. Give them as --val.data, not --test_data.")
    return cross_validate(_fold_plan(args, arms, folds, [key for key, values in to_tune.items() if values]))


def _fold_plan(args: flags.Flags, arms: list[Arm], folds: int, given: list[str]) -> FoldPlan:
    """A loss's λ or τ is tuned unless a flag or a file sets it. `given` are the keys of --lam and --tau, if used."""
    if not 2 <= folds <= MAX_FOLDS:
        raise UserError(f"--folds must be from 2 to {MAX_FOLDS}, not {folds}.")
    if any(arm.config.fold or "fold" in arm.axes for arm in arms):
        raise UserError("--folds takes every fold in turn. Drop the key fold.")
    tuned = {}
    for entry, arm in zip(args["losses"], arms, strict=True):
        loss = arm.config.loss.name
        fixed = {*arm.axes, *keys_for(loss, flags.held_keys(args))}
        own = {key: v for key, v in keys_for(loss, FOLD_DEFAULTS).items() if entry == loss and key not in fixed}
        tuned[arm.name] = [*own, *keys_for(loss, dict.fromkeys(given))]
        arm.axes = own | arm.axes | {"fold": [f"{number}/{folds}" for number in range(1, folds + 1)]}
    return FoldPlan(arms, tuned=tuned)
