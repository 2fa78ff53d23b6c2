"""Score each picture of a data set, a folder or a file for each class, into a CSV."""

from infra import cli


def main(argv: list[str]) -> None:
    from trainer.evaluation.workers import WorkerOptions
    from trainer.inference.prediction import predict

    parser = cli.Parser("trainer.predict", __doc__)
    parser.add_flags(predict)
    parser.add_flags(WorkerOptions)
    predict(**parser.given(argv))


if __name__ == "__main__":
    cli.run(main)
