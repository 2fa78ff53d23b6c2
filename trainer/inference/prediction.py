"""What `unireco predict` does: a CSV with each picture's score for each class, written as the scores come."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from infra import console
from infra.commands import spelled
from infra.errors import UserError
from infra.spreadsheet import write_rows
from infra.storage import Location
from infra.wording import plural
from pipeline.dataset.manifest import MANIFEST, SHARDS, UNFINISHED
from pipeline.dataset.reader import DataSet
from pipeline.formats.images import load_image
from trainer.config.encoding import EncodingOptions
from trainer.data.preview import warn_if_enlarged
from trainer.data.prompts import prompts_for
from trainer.encoding.workers import ModelHandle
from trainer.evaluation.classifiers.stored import ClassifierOrigin, load_classifier
from trainer.evaluation.labels import find_classes, has_class
from trainer.evaluation.task import ROWS_AT_ONCE, Split, Views, in_space
from trainer.evaluation.tasks.zero_shot import zero_shot_classifier
from trainer.inference.map_folder import claim_maps, write_maps
from trainer.inference.picture_files import decode_batches, file_names, picture_names
from trainer.inference.predictions_file import claim_predictions
from trainer.model.backbone import is_backbone
from trainer.model.classifier import Classifier
from trainer.model.predictor import UNLIKE, Predictor, Rows
from trainer.model.prompts import Prompts, prompts_for_names

FILES_AT_ONCE = 256
REASONS_SHOWN = 3


class Classes(NamedTuple):
    """What to score: `names` by their `prompts`, or the classifier in an evaluation's folder. Default: the model's."""

    names: list[str] | None
    prompts: str | None
    classifier: Location | None


def write_predictions(
    model: str,
    options: EncodingOptions,
    place: Location,
    file: Location,
    classes: Classes,
    *,
    split: str | None,
    views: Views | None,
    maps: Location | None,
) -> None:
    """Score the pictures in `place` into `file`. The arguments are those of `unireco predict`."""
    stored, origin = load_classifier(classes.classifier) if classes.classifier else (None, None)
    samples = None
    if (place / SHARDS).is_dir() and ((place / MANIFEST).is_file() or (place / UNFINISHED).is_dir()):
        samples = Split.of(DataSet(place), split or "all", views=views or (origin.views if origin else "first"))
    else:
        _check_files(place, {"split": split, "views": views, "workers": options.workers})
        options = options.local_by_default()

    handle = ModelHandle(model, options, origin.backbone if origin and is_backbone(model) else None)
    dicom = origin.dicom if origin else handle.model.architecture.preprocess.dicom
    if maps and handle.model.architecture.image.grid:
        handle.model.usual_features()  # to refuse before the work
        console.warn(
            "On chest X-rays, the maps of a model with an image_grid point at a finding less often than a fixed map "
            f"does. Check this one's with `{spelled('evaluate', 'grounding')}` before you rely on them."
        )
    if samples:
        warn_if_enlarged(samples.dataset, handle.model.architecture.preprocess.size)
    if stored and origin:
        _check_origin(handle, stored, origin)
        predictor = Predictor(stored, size=origin.size)  # it may have been fitted on other data than the model was
    else:
        predictor = _predictor(handle, classes, samples.dataset if samples else None)
    chosen, fitted_views = predictor.classifier, origin.views if origin else "first"
    if chosen.calibration and fitted_views != (samples.views if samples else "first"):
        console.warn(
            f"The classifier was calibrated with --views {fitted_views}, and this input is scored otherwise. "
            "Its probabilities may be too high or too low."
        )
    with ExitStack() as claims:
        if maps:
            weights = hashlib.sha256(chosen.weight.numpy().tobytes()).hexdigest()[:16] if stored else None
            settings = {"model": handle.fingerprint, "classes": chosen.classes, "prompts": classes.prompts}
            maps = claims.enter_context(claim_maps(maps, place, {**settings, "classifier": weights}))
        header = predictor.columns() if samples else predictor.columns("error")
        claims.enter_context(claim_predictions(file, header, predictor))
        # The CSV takes its name last, so that a command that fails leaves an earlier one as it was.
        with file.writing() as unfinished:
            if samples:
                rows = _score_samples(handle, predictor, samples)
            else:
                rows = _score_files(handle, predictor, place, dicom)
            count, unlike = _write_scores(unfinished, header, rows, place)
            if maps:
                _draw_maps(maps, handle, predictor, samples, place, dicom)
    kind = "probabilities" if chosen.calibration else "scores, which rise with a class but are not probabilities"
    console.say(f"Wrote {file}: {count:,} rows of {len(chosen.classes):,} {kind}.")
    if unlike:
        console.say(
            f"Pictures unlike the model's training data: {unlike:,} of {count:,}, where about 1% is usual. "
            f"The column {UNLIKE} marks them. They get no predicted class, and their scores cannot be trusted."
        )


def _predictor(handle: ModelHandle, classes: Classes, dataset: DataSet | None) -> Predictor:
    """The model's own, unless the user or the data set asks for other classes or prompts."""
    own = handle.model.predictor
    if own and own.classifier.classes and not (classes.names or classes.prompts):
        if not dataset or dataset.classes.keys() <= set(own.classifier.classes):
            return own
        console.say(f"The model was calibrated on other classes than those of {dataset.name}, so it scores by prompts.")
    classifier = _zero_shot(handle, classes.names, classes.prompts, dataset)
    return replace(own, classifier=classifier) if own else Predictor(classifier)


def _write_scores(file: Path, header: list[str], batches: Iterator[Rows], place: Location) -> tuple[int, int]:
    """Returns the number of rows, and of those that are flagged as unlike. Raises UserError if none has scores."""
    count, unlike, errors = 0, 0, Counter[str]()
    with file.open("w", encoding="utf-8", newline="") as text:
        write_rows(text, [header])
        for rows in batches:
            write_rows(text, rows)
            count += len(rows)
            unlike += sum(row[header.index(UNLIKE)] is True for row in rows) if UNLIKE in header else 0
            errors.update(str(row[-1]).partition(":")[0] for row in rows if row[1] == "")
    if errors.total() == count:
        reasons = ", ".join(f"{reason} ({files:,})" for reason, files in errors.most_common(REASONS_SHOWN))
        raise UserError(f"No picture of {place} can be read, so nothing was written. The reasons: {reasons}.")
    if errors:
        console.warn(
            f"{errors.total():,} of {count:,} files cannot be read. Their rows have no scores, and `error` says why."
        )
    return count, unlike


def _draw_maps(
    folder: Location, handle: ModelHandle, predictor: Predictor, samples: Split | None, place: Location, dicom: str
) -> None:
    """In this process: for a sample's first image, or for each file that can be read."""
    features, classifier = handle.features, predictor.classifier
    if samples:
        read = map(samples.dataset.read, samples.rows)
        write_maps(folder, features, classifier, ((s.id, load_image(s.images[0])) for s in read), len(samples.rows))
        return
    root, names, total = _files(place)
    batches = decode_batches(root, names, partial(predictor.as_stored, dicom=dicom), 1)
    pictures = ((name, picture) for ((name, picture),) in batches if isinstance(picture, Image.Image))
    write_maps(folder, features, classifier, pictures, total)


def _files(place: Location) -> tuple[Location, Iterable[str], int]:
    """The folder, its pictures' names, and their number. A folder is listed twice, so that no list is held."""
    if place.is_file():
        return place.parent, [place.name], 1
    return place, picture_names(place), sum(1 for _ in picture_names(place))


def _check_files(place: Location, flags: dict[str, Any]) -> None:
    if not place.exists():
        raise UserError(f"{place} does not exist. Give a data set, a folder of pictures, or one picture.")
    if given := [name for name, value in flags.items() if value is not None]:
        raise UserError(f"--{given[0]} is for a data set, and {place} is not one. Drop it, or shard the pictures.")
    if place.is_dir() and not any(picture_names(place)):
        raise UserError(f"There is no picture or DICOM file below {place}.")


def _check_origin(handle: ModelHandle, stored: Classifier, origin: ClassifierOrigin) -> None:
    """Give the model what the classifier was fitted with, and refuse another model."""
    if handle.fingerprint != origin.model:
        raise UserError(
            f"The classifier was fitted on another model than {handle.name}. Give the one in its results.json."
        )
    handle.image_weights = stored.tower


def _zero_shot(
    handle: ModelHandle, classes: list[str] | None, prompts: str | None, dataset: DataSet | None
) -> Classifier:
    """A class of the data set or of the model is prompted by its first name, as in the evaluation."""
    own = handle.model.defaults
    known = {class_id: names[0] for class_id, names in dataset.classes.items()} if dataset else {}
    columns = list(classes or sorted(known or own.classes))
    if not columns or not all(name.strip() for name in columns):
        raise UserError("Say what to score: --classes NAME ..., or --classifier with the --out of an evaluation.")
    if len(set(columns)) < len(columns):
        raise UserError(f"--classes has {max(columns, key=columns.count)!r} twice. Give it once.")
    if dataset:
        known |= {name: known[find_classes(dataset, [name])[0]] for name in classes or [] if has_class(dataset, name)}
    names = [known.get(column) or own.classes.get(column, column) for column in columns]
    if dataset:
        templates = prompts_for(dataset, prompts, own.prompts)
    else:
        templates = Prompts.of(prompts) if prompts else prompts_for_names(names, own.prompts)
    console.say(f"The prompts are {prompts or templates}.")
    return zero_shot_classifier(handle.features, columns, names, templates)


@dataclass
class _Scorer:
    """Sent to each worker. It scores the samples from one place on."""

    handle: ModelHandle
    predictor: Predictor
    samples: Split

    def __call__(self, start: int) -> tuple[int, Rows]:
        part, features = self.samples.part(slice(start, start + ROWS_AT_ONCE)), self.handle.features
        images = part.encode(features)
        vectors = part.vectors(features.model, images, self.predictor.classifier.space)
        if part.views == "all":  # the threshold for unlike pictures was set on first images
            images = images[np.cumsum(part.image_counts()) - part.image_counts()]
        return start, self.predictor.rows(part.column("id"), vectors, images)


def _score_samples(handle: ModelHandle, predictor: Predictor, samples: Split) -> Iterator[Rows]:
    """In the data set's order. The batches are those of an evaluation of the same split, and so are the scores."""
    total, done, early = len(samples.rows), 0, {}
    with (
        handle.running(f"Scoring {total:,} samples", samples.dataset.location),
        console.progress("Scoring", total) as report,
    ):
        for start, rows in handle.map(_Scorer(handle, predictor, samples), range(0, total, ROWS_AT_ONCE)):
            early[start] = rows
            while done in early:
                yield early.pop(done)
                done += ROWS_AT_ONCE
                report(min(done, total))


def _score_files(handle: ModelHandle, predictor: Predictor, place: Location, dicom: str) -> Iterator[Rows]:
    """A file that cannot be read gets empty scores, and the reason."""
    preprocess = handle.model.architecture.preprocess
    root, names, total = _files(place)
    if place.is_dir() and (others := sum(1 for _ in file_names(place)) - total):
        console.say(f"Passing over {plural(others, 'file')}. Only pictures and DICOM files are scored.")

    def decode(data: bytes) -> Image.Image:
        return preprocess.square(predictor.as_stored(data, dicom))

    blank, done = [""] * len(predictor.columns()[1:]), 0
    title = f"Scoring {plural(total, 'file')}"
    with handle.running(title) as features, console.progress("Scoring", total) as report:
        for batch in decode_batches(root, names, decode, FILES_AT_ONCE):
            read = {name: picture for name, picture in batch if isinstance(picture, Image.Image)}
            scored: Iterator[list[object]] = iter(())
            if read:
                images = features.squares(list(read.values()))
                vectors = in_space(features.model, images, predictor.classifier.space)
                scored = iter(predictor.rows(list(read), vectors, images))
            yield [[*next(scored), ""] if name in read else [name, *blank, why] for name, why in batch]
            done += len(batch)
            report(done)
