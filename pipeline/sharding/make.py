"""Make a data set from a source, or append to or update one, as the flags of `unireco shard` say."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any, Literal, overload

from infra import cluster, console, env, home
from infra.commands import spelled
from infra.errors import UserError
from infra.storage import Location
from pipeline.dataset.reader import DataSet
from pipeline.dataset.summary import can_train, print_summary
from pipeline.formats.given_pictures import PATHS
from pipeline.sharding.job import ShardingJob
from pipeline.sharding.output import DataSetFolder
from pipeline.sharding.request import make_request
from pipeline.sources.table.in_memory import put_aside

Place = str | os.PathLike[str] | Location


@overload
def make_dataset(source: str, input: object, out: Place, *, dry_run: Literal[True], **options: Any) -> None: ...
@overload
def make_dataset(source: str, input: object, out: Place, **options: Any) -> DataSet: ...
@env.applied()
def make_dataset(
    source: str,
    input: Place | Any,
    out: Place,
    *,
    local: bool = False,
    size: int | None = None,
    shard_size: int | None = None,
    val: int | float | None = None,
    test: int | float | None = None,
    max_rejected: float = 0.25,
    keep_bare: bool = False,
    dicom: str | None = None,
    exclude_patients: Annotated[Sequence[str | os.PathLike[str] | Location] | None, "DATASET"] = None,
    class_map: Annotated[str | os.PathLike[str] | Location | None, "FILE"] = None,
    append: bool = False,
    update: bool = False,
    max_removed: float = 0.1,
    dry_run: bool = False,
    quiet: bool = False,
    **source_options: Any,
) -> DataSet | None:
    """Make a data set, as `unireco shard` does. Each argument is the flag of that name.

    The same call again carries on from the decoded pictures or, if the data set is complete, checks and opens it.

    Args:
        source: The layout of the raw data, or module:Class for your own.
        input: The raw data: a path, or an s3:// or gs:// URI. From Python, the source table also takes a pandas
            DataFrame, an Arrow table or a Hugging Face Dataset.
        out: A new folder for the data set. The same command carries on in it.
        local: Run in this process, without Ray.
        size: The most pixels on an image's short side. Default: 256.
        shard_size: Samples in a shard. Default: 100 to 1,000, by the size of the data.
        val: If the source has no val split: a share, a count or 0. Default: a tenth, and 100 to 5,000.
        test: If the source has no test split: a share, a count or 0. Default: a tenth, and 100 to 5,000.
        max_rejected: Fail if more than this share of the samples is rejected.
        keep_bare: Keep images with neither text nor class, for embed and search.
        dicom: How DICOM becomes pixels. Default: window, but equalize for MIMIC-CXR-JPG, as it was made.
        exclude_patients: Leave out the groups that these data sets hold.
        class_map: A table with the columns from and to, that renames, merges or drops classes. For open-i also
            chexpert, a model-written map onto those 14 findings.
        append: If OUT is a complete data set, add the input's new samples to it, with its settings unless others
            are given. No stored sample moves.
        update: As --append, but INPUT is the whole source: also correct the samples that differ from it, and remove
            those that it no longer has.
        max_removed: Refuse an update that would remove more samples than this: a share up to 1, or a count.
        dry_run: Write nothing. Print the columns, splits and classes as they are understood, and three samples.
        quiet: Print only progress.
        source_options: The source's own flags.

    Returns:
        The complete data set, or None after a dry run.

    Raises:
        UserError: An argument or the input is wrong, too many samples are rejected, `out` holds something else, or
            the input has changed since `out` was made from it and neither `append` nor `update` is set.
        Damaged: `out` holds this data set, complete, and one of its files is not as it was written.
        StorageError: The disk or the store failed. The same call carries on.
    """
    if not 0 <= max_rejected <= 1:
        raise UserError(f"--max_rejected is {max_rejected}. Give a share from 0 to 1.")
    if not max_removed >= 0:
        raise UserError(f"--max_removed is {max_removed}. Give a share from 0 to 1, or a number of samples.")
    if append and update:
        raise UserError("--update also adds the new samples. Give it or --append, and not both.")
    folder = home.output(out)
    given = {
        "size": size,
        "shard_size": shard_size,
        "val": val,
        "test": test,
        "keep_bare": keep_bare or None,
        "dicom": dicom,
        "exclude_patients": exclude_patients,
        "class_map": class_map,
    }
    with ExitStack() as stack:
        if source == "table" and not isinstance(input, PATHS):
            stored = (folder.is_dir() and DataSetFolder(folder).read()) or {}
            source_options["images"] = source_options.get("images") or stored.get("images") or Path.cwd()
            input = stack.enter_context(put_aside(input, folder, (stored | source_options).get("image_column")))
        request = make_request(source, Location(input), folder, given, source_options, append, update)
        executor = cluster.make_executor(local, cpus_per_worker=1, gpus_per_worker=0)
        job = ShardingJob(request, folder, executor, max_rejected, max_removed, quiet)
        if dry_run:
            job.try_out()
            return None
        wrote = job.run()
    dataset = DataSet(folder)
    if wrote and not quiet:
        print_summary(dataset)
        console.say(f"Wrote {folder}. Next:")
        console.say(f"  {spelled('check', folder)}")
        if can_train(dataset):
            console.say(f"  {spelled('train', '--data', folder)}")
    return dataset
