"""Write a model in a form that other programs load."""

from infra import cli

FORMS = "timm: the image backbone; onnx: both towers, with a script to run them; mlflow: a model to serve"


def main(argv: list[str]) -> None:
    parser = cli.Parser("trainer.export", __doc__)
    add = parser.add_argument
    add("model", metavar="MODEL", help="a model folder, or anything that model.init takes")
    add("out", metavar="OUT", help="a new folder")
    add("--to", required=True, choices=("timm", "onnx", "mlflow"), help=FORMS)
    add("--trust_code", action="store_true", help="import the module:Class towers that the model names")
    args = parser.parse_args(argv)

    from trainer.exports.command import export

    export(**args.as_dict())


if __name__ == "__main__":
    cli.run(main)
