"""Classify each picture of a data set, a folder or a file, into a CSV."""

from typing import Annotated, Any

from infra import cli, home
from infra.errors import UserError
from infra.parser import Parser
from infra.storage import Location
from trainer.config.encoding import COMMON_FLAGS, EncodingOptions
from trainer.evaluation.task import Views


def predict(
    model: str,
    input: str,
    out: Annotated[str, "OUT.csv"],
    *,
    classes: Annotated[list[str] | None, "NAME"] = None,
    prompts: str | None = None,
    classifier: Annotated[str | None, "DIR"] = None,
    split: str | None = None,
    views: Views | None = None,
    maps: Annotated[str | None, "DIR"] = None,
    **options: Any,
) -> None:
    """Write each picture's probability for each class, the predicted class, and whether it is unlike the training data.

    Args:
        model: A model folder, or anything that model.init takes.
        input: A data set, a folder of pictures and DICOM files, or one such file.
        out: The CSV to write.
        classes: Other classes, which get scores by their prompts and no probabilities. Default: the model's own, or
            those of a data set that has others.
        prompts: photo, chest, chest-pairs, chest-reports, or a file with a template a line. Default: the model's own,
            or else those that suit the data set or the class names.
        classifier: Instead of classes and prompts, the --out of a zero-shot, probe or finetune evaluation of this
            model. Its thresholds suit screening, so it names more rare classes than the model's own would.
        split: Of a data set: train, val, test or all. Default: all.
        views: Score a data set's sample by its first image, or by all of them. Default: as the classifier was
            fitted, or else first.
        maps: Also draw each class's heat map over each picture, into this folder. A picture costs 25 embeddings.
        options: The fields of EncodingOptions.

    Raises:
        UserError: The classes are not given, the classifier is another model's, or `out` holds something else.
    """
    file, place = home.output(out), Location(input)
    if not file.name.lower().endswith(".csv"):
        raise UserError(f"OUT is {file}. Give the name of a .csv file.")
    if classifier and (classes or prompts):
        raise UserError(f"--classifier has its own classes and prompts. Drop --{'classes' if classes else 'prompts'}.")
    how, folder = EncodingOptions(**options), home.output(maps) if maps else None

    from trainer.inference.prediction import Classes, write_predictions

    wanted = Classes(classes, prompts, Location(classifier) if classifier else None)
    write_predictions(model, how, place, file, wanted, split=split, views=views, maps=folder)


def add_flags(parser: Parser) -> None:
    parser.add_flags(predict)
    parser.add_flags(EncodingOptions, common=COMMON_FLAGS)


main = cli.Command("predict", __doc__, add_flags, predict)

if __name__ == "__main__":
    cli.run(main)
