"""Find and train the best model for --data within --minutes, or carry on a run. With no flags, train the demo.

With --config, --steps, --epochs or a model. key, nothing is raced, and the run is as you set it.
"""

from typing import Any

from infra import cli
from infra.parser import Parser
from trainer.config import flags

COMMON = (*flags.COMMON, "minutes", "watch", "exclude", "model.init")


def train(*, prepare: bool = False, **given: Any) -> None:
    """Train, and print the scores and what to do next.

    Args:
        prepare: Download and check everything, but do not train.
        given: --config, and the training keys.
    """
    layers = flags.layers_from(given.get("config"), flags.given_keys(given))

    from trainer.auto.command import run

    run(layers, prepare=prepare)


def add_flags(parser: Parser) -> None:
    flags.add_training_flags(parser, COMMON)
    parser.add_flags(train)


main = cli.Command("train", __doc__, add_flags, train)

if __name__ == "__main__":
    cli.run(main)
