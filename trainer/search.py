"""Find the samples of a data set whose first image is nearest to a text or an image."""

from infra import cli


def main(argv: list[str]) -> None:
    parser = cli.Parser("trainer.search", __doc__)
    add = parser.add_argument
    add("model", metavar="MODEL", help="a model folder, or anything that model.init takes")
    add("dataset", metavar="DATASET", help="a folder that pipeline.shard wrote")
    add("--text", help="the words to look for")
    add("--image", help="instead of --text, a picture or a DICOM file to look for")
    add("--top", type=int, default=10, help="how many samples to list")
    add("--split", default="all", help="train, val, test or all")
    add("--out", metavar="PAGE.html", help="also write the pictures to this self-contained page")
    add("--embeddings", metavar="DIR", help="what trainer.embed wrote for this model and data; unset: compute them")
    add("--trust_code", action="store_true", help="import the module:Class towers that the model names")
    args = parser.parse_args(argv)

    from trainer.inference.nearest import search

    search(**args.as_dict())


if __name__ == "__main__":
    cli.run(main)
