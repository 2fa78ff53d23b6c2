"""Find the best λ or τ of each loss. With neither --config nor --data, sweep the demo."""

from typing import Any

from infra import cli
from infra.errors import UserError
from tune.study import flags
from tune.study.options import keys_for
from tune.study.plan import StudyPlan
from tune.study.sweep import sweep

# As many of each, so that losses get equal budgets. The λ are those of the ReCo paper's ablation.
DEFAULTS = {
    "loss.lam": [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8],
    "loss.tau": [0.01, 0.02, 0.03, 0.05, 0.07, 0.1, 0.2, 0.4],
}


def main(argv: list[str]) -> dict[str, Any]:
    parser = cli.Parser("tune.sweep_lambda", __doc__)
    parser.add_argument("--losses", type=str, nargs="+", metavar="NAME", help="Default: the config's loss.")
    parser.add_argument("--lam", type=float, nargs="+", metavar="V", help="Values of λ. Default: 0.1 to 0.8.")
    parser.add_argument("--tau", type=float, nargs="+", metavar="V", help="Values of τ. Default: 0.01 to 0.4.")
    parser.add_argument("--trials", type=int, metavar="N", help="Search between the values, instead of a grid of them.")
    parser.add_argument(
        "--stop_early", type=bool, nargs="?", const=True, help="Give up poor trials. Default: only with --trials."
    )
    flags.add_shared_flags(parser)
    args = parser.parse_args(argv, defaults=False)

    axes = flags.read_axes(args, {"loss.lam": args.get("lam"), "loss.tau": args.get("tau")})
    arms = flags.read_arms(args, axes, files=False)
    for arm in arms:
        loss = arm.config.loss.name
        held = keys_for(loss, flags.held_keys(args))  # such as by --loss.lam 0.3
        own = {key: values for key, values in keys_for(loss, DEFAULTS).items() if key not in held}
        arm.axes = own | arm.axes
    if len(arms) == 1 and not arms[0].axes:
        raise UserError(f"There is nothing to sweep for {arms[0].name}. Give --lam, --tau or --vary KEY VALUE ...")
    draws = args.get("trials")
    return sweep(StudyPlan(arms, draws, stop_early=args.get("stop_early", draws is not None)))


if __name__ == "__main__":
    cli.run(main)
