"""Write a model in a form that other programs load."""

from infra import cli


def main(argv: list[str]) -> None:
    from trainer.exports.command import FORMS, export

    parser = cli.Parser("trainer.export", __doc__)
    parser.add_flags(export, choices={"to": FORMS})
    export(**parser.given(argv))


if __name__ == "__main__":
    cli.run(main)
