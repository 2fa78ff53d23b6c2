"""Score a model on a data set."""

import os
from collections.abc import Callable
from dataclasses import fields
from functools import partial
from typing import Annotated, Any

from infra import cli, env, flags, home
from infra.errors import UserError, unknown
from infra.parser import Parser
from pipeline.dataset.reader import DataSet
from trainer.config.encoding import COMMON_FLAGS, AnyModel, BackboneOptions, EncodingOptions
from trainer.evaluation.task import Split, Task, Views
from trainer.evaluation.tasks import TASKS

COMMON = ("split", "by", "against", "out")
RARE_OPTIONS = {
    "uncertain",
    "min_positives",
    "multi_label_share",
    "draws",
    "seed",
    "steps",
    "batch_size",
    "augment",
    "head_lr",
    "frozen_image_layers",
    "frozen_batch_norm",
}


Place = str | os.PathLike[str]


@env.applied()
def score(
    task: str,
    model: AnyModel,
    dataset: Place | list[Place],
    *,
    split: str = "test",
    views: Views = "first",
    by: Annotated[str | None, "COLUMN"] = None,
    against: Annotated[AnyModel | None, "OTHER"] = None,
    as_published: bool = False,
    out: Place | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Score a model on a data set, as `unireco evaluate` does. In Python, a model may be one that `load_model` gave.

    Args:
        task: What to score: zero-shot, retrieval, probe, or another task of the command.
        model: A model folder, or anything that model.init takes. For probe, finetune, precision and similarity, also
            a timm name for a bare backbone.
        dataset: A folder that `unireco shard` wrote. Several get a row each, and their mean.
        split: train, val, test or all.
        views: Score a sample by its first image, or by the mean of all its images.
        by: Also score each value of this kept column, with its gap to the commonest value.
        against: Also score this model on the same samples, and give MODEL's gap to it with a paired interval.
        as_published: Score the split whole, by the benchmark's own hit rule, to compare with papers. Otherwise the
            samples that the model has trained on are left out.
        out: The folder for the results. Default: one in UNIRECO_HOME/evaluations.
        options: The task's own flags, and those of EncodingOptions and BackboneOptions.

    Returns:
        What results.json holds.

    Raises:
        UserError: The data cannot support the task, or `out` holds something else.
    """
    if task not in TASKS:
        raise unknown("task", task, TASKS)

    def take(kind: type) -> dict[str, Any]:
        names = [key.name for key in fields(kind) if key.name != "batch_size"]
        return {name: options.pop(name) for name in names if name in options}

    location, backbone = home.output(out) if out else None, take(BackboneOptions)
    how = EncodingOptions(**take(EncodingOptions)).local_by_default()
    if as_published and "as_published" in [option.name for option in fields(TASKS[task])]:
        options["as_published"] = True
    make_job: Callable[[Split], Task] = partial(TASKS[task], **options)
    places = dataset if isinstance(dataset, list | tuple) else [dataset]
    if not places:
        raise UserError("Give at least one data set.")
    jobs = [make_job(Split.of(DataSet(place), split, views=views)) for place in places]

    from trainer.evaluation.command import Entrant, Evaluation, Models, without_leaks
    from trainer.evaluation.several import run_several

    models, evaluations = Models(model, against, how, backbone), []
    for whole in jobs:
        own, other = models.handles(whole.split.dataset)
        job, leaks = without_leaks(whole, make_job, own.name, other.name if other else None, as_published)
        rival = Entrant(make_job(job.split), other) if other else None
        evaluations.append(Evaluation(task, Entrant(job, own), rival, leaks, by))
    return run_several(evaluations, location) if len(evaluations) > 1 else evaluations[0].run(location)


def add_flags(parser: Parser) -> None:
    summaries = {name: flags.summary(task).partition("\n\n")[0] for name, task in TASKS.items()}
    parser.add_subcommands("task", summaries, _add_task_flags)


def _add_task_flags(parser: Parser, name: str) -> None:
    if name not in TASKS:
        raise unknown("task", name, TASKS)
    task = TASKS[name]
    parser.description = flags.summary(task)
    parser.add_flags(
        task, common={option.name for option in fields(task)} - RARE_OPTIONS, skip=["split", "as_published"]
    )
    parser.add_flags(score, common=COMMON, skip=["task"])
    parser.add_flags(EncodingOptions, common=COMMON_FLAGS, skip=["batch_size"])  # which tasks that train have
    if task.takes_backbone:
        parser.add_flags(BackboneOptions, common=())


main = cli.Command("evaluate", __doc__, add_flags, score)

if __name__ == "__main__":
    cli.run(main)
