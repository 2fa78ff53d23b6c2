"""Train each loss over several seeds, or gather finished runs, and tell a difference from noise."""

from typing import Any

from infra import cli
from tune.study import flags
from tune.study.commands import CompareFlags, run_comparison


def main(argv: list[str]) -> dict[str, Any]:
    return run_comparison(flags.parse("tune.compare", CompareFlags, argv))


if __name__ == "__main__":
    cli.run(main)
