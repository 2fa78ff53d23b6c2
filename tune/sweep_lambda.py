"""Find the best λ or τ of each loss. With neither --config nor --data, sweep the demo.

With --data but no recipe or model. key, it trains the frozen heads of the start that scores best on a sample.
"""

from dataclasses import dataclass
from typing import Annotated, Any

from infra import cli
from infra.parser import Parser
from trainer.config import flags


@dataclass
class SweepFlags:
    """The flags of `sweep`, besides the training keys.

    Args:
        losses: The losses to sweep. Default: the config's loss.
        lam: Values of λ. Default: 0.1 to 0.8.
        tau: Values of τ. Default: 0.01 to 0.4.
        trials: Search between the values with this many trials, instead of a grid of them.
        stop_early: Give up poor trials. Default: only with --trials.
        vary: Another training key, and its values. Give it again for more keys.
    """

    losses: Annotated[list[str] | None, "NAME"] = None
    lam: Annotated[list[float] | None, "V"] = None
    tau: Annotated[list[float] | None, "V"] = None
    trials: Annotated[int | None, "N"] = None
    stop_early: bool | None = None
    vary: Annotated[list[list[str]] | None, "KEY", "VALUE"] = None


def add_flags(parser: Parser) -> None:
    parser.add_flags(SweepFlags, common=["losses", "lam", "tau", "trials", "vary"])
    flags.add_training_flags(parser)


def sweep(**given: Any) -> dict[str, Any]:
    from tune.study.commands import run_sweep

    return run_sweep(given)


main = cli.Command("sweep", __doc__, add_flags, sweep)

if __name__ == "__main__":
    cli.run(main)
