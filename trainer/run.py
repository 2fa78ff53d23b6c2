"""Train a dual encoder, or carry on a run. With neither --config nor --data, train the demo."""

from infra import cli


def main(argv: list[str]) -> None:
    from trainer.config import flags
    from trainer.launch.command import run

    parser = cli.Parser("trainer.run", __doc__)
    flags.add_training_flags(parser)
    parser.add_flags(run, skip=["config"])
    given = parser.given(argv)
    run(flags.config_from(given.get("config"), flags.given_keys(given)), prepare=given.get("prepare", False))


if __name__ == "__main__":
    cli.run(main)
