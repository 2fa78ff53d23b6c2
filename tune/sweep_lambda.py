"""Find the best λ or τ of each loss."""

from typing import Any

from infra import cli
from tune.study import flags
from tune.study.commands import SweepFlags, run_sweep


def main(argv: list[str]) -> dict[str, Any]:
    return run_sweep(flags.parse("tune.sweep_lambda", SweepFlags, argv))


if __name__ == "__main__":
    cli.run(main)
