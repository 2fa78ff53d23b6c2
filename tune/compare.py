"""Train each loss over several seeds, or gather finished runs, and tell a difference from noise."""

from typing import Any

from infra import cli
from infra.errors import UserError
from trainer.config import DataConfig
from trainer.config.flags import given_keys
from tune.study import flags
from tune.study.comparison import gather, train_and_compare
from tune.study.plan import MAX_TRIALS, StudyPlan

SEEDS = 4


def main(argv: list[str]) -> dict[str, Any]:
    parser = cli.Parser("tune.compare", __doc__)
    parser.add_argument(
        "--losses",
        type=str,
        nargs="+",
        metavar="NAME|FILE",
        help="Losses, or YAML files such as a sweep's best.yaml. The others are compared with the first.",
    )
    parser.add_argument("--seeds", type=int, metavar="N", help=f"Runs of each, from --seed up. Default: {SEEDS}.")
    parser.add_argument(
        "--runs", type=str, nargs="+", metavar="DIR", help="Gather these finished runs, and train none."
    )
    parser.add_argument(
        "--test_data", type=str, nargs="+", metavar="DATASET", help="Whose test splits to score. Default: val.data."
    )
    flags.add_shared_flags(parser)
    args = parser.parse_args(argv, defaults=False)
    test_data = DataConfig.list_of(args.get("test_data"))

    if args.get("runs"):
        given = [*given_keys(args), *(key for key in ("losses", "seeds", "vary", "config") if args.get(key))]
        if unused := [key for key in given if key != "out"]:
            raise UserError(f"--runs trains nothing, so --{unused[0]} has no effect. Drop one of them.")
        return gather(args["runs"], args.get("out"), test_data)

    if not args.get("losses"):
        raise UserError("Say what to compare: --losses infonce reco, or finished runs with --runs DIR ...")
    if not 1 <= (seeds := args.get("seeds", SEEDS)) <= MAX_TRIALS:
        raise UserError(f"--seeds must be from 1 to {MAX_TRIALS:,}, not {seeds}.")
    axes = flags.read_axes(args, {})
    if "seed" in axes:
        raise UserError("Give the number of seeds as --seeds, and the first as --seed.")
    arms = flags.read_arms(args, axes, files=True)
    for arm in arms:
        arm.axes["seed"] = [arms[0].config.seed + number for number in range(seeds)]
    return train_and_compare(StudyPlan(arms), test_data)


if __name__ == "__main__":
    cli.run(main)
