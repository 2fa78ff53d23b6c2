"""Make a data set from a source: plan it here, write its shards on Ray Data, and finish it here."""

import os
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Annotated, Any, Literal, overload

import numpy as np
import pyarrow as pa

from infra import cluster, console, env, home
from infra.cluster.parallel import map_plans
from infra.commands import spelled
from infra.errors import UserError
from infra.settings import as_stored
from infra.storage import Location
from pipeline.dataset.integrity import verify_shards, verify_small_files
from pipeline.dataset.manifest import MANIFEST, REJECTED
from pipeline.dataset.reader import EXTRA, INDEX_SCHEMA, DataSet
from pipeline.dataset.summary import can_train, print_summary
from pipeline.formats.record import EXCLUDED_PATIENT, Rejection
from pipeline.formats.tables import whole_number
from pipeline.sharding import output
from pipeline.sharding.checks import check_plan, count_reasons, too_many_rejected, warn_of_lookalikes
from pipeline.sharding.class_map import load_class_map
from pipeline.sharding.dry_run import print_dry_run
from pipeline.sharding.plan import ShardingPlan, make_plan
from pipeline.sharding.settings import Settings
from pipeline.sharding.writer import Receipt, ShardWriter
from pipeline.sources import make_source
from pipeline.sources.files import describe
from pipeline.sources.unused import naming_unused

Place = str | os.PathLike[str] | Location


@overload
def make_dataset(source: str, input: Place, out: Place, *, dry_run: Literal[True], **options: Any) -> None: ...
@overload
def make_dataset(source: str, input: Place, out: Place, **options: Any) -> DataSet: ...
@env.applied()
def make_dataset(
    source: str,
    input: Place,
    out: Place,
    *,
    local: bool = False,
    size: int = 256,
    shard_size: int | None = None,
    val: int | float | None = None,
    test: int | float | None = None,
    max_rejected: float = 0.5,
    keep_bare: bool = False,
    dicom: str | None = None,
    exclude_patients: Annotated[Sequence[str | os.PathLike[str] | Location] | None, "DATASET"] = None,
    class_map: Annotated[str | os.PathLike[str] | Location | None, "FILE"] = None,
    dry_run: bool = False,
    quiet: bool = False,
    **source_options: Any,
) -> DataSet | None:
    """Make a data set, as `python -m pipeline.shard` does. Each argument is the flag of that name.

    The same call again carries on from the finished shards or, if the data set is complete, checks and opens it.

    Args:
        source: The layout of the raw data.
        input: The raw data: a path, or an s3:// or gs:// URI.
        out: A new folder for the data set. The same command carries on in it.
        local: Run in this process, without Ray.
        size: The most pixels on an image's short side.
        shard_size: Samples in a shard. Default: 100 to 1,000, by the size of the data.
        val: If the source has no val split: a share, a count or 0. Default: a tenth, at most 5,000.
        test: If the source has no test split: a share, a count or 0. Default: a tenth, at most 5,000.
        max_rejected: Fail if more than this share of the samples is rejected.
        keep_bare: Keep images with neither text nor class, for embed and search.
        dicom: How DICOM becomes pixels. Default: equalize for mimic-cxr, otherwise window.
        exclude_patients: Leave out the groups that these data sets hold.
        class_map: A table with the columns from and to, that renames, merges or drops classes. For open-i also
            chexpert, a model-written map onto those 14 findings.
        dry_run: Write nothing. Print the columns, splits and classes as they are understood, and three samples.
        quiet: Print only progress.
        source_options: The source's own flags.

    Returns:
        The complete data set, or None after a dry run.

    Raises:
        UserError: An argument or the input is wrong, too many samples are rejected, or `out` holds something else.
        Damaged: `out` holds this data set, complete, and one of its files is not as it was written.
        StorageError: The disk or the store failed. The same call carries on.
    """
    reader = make_source(source, source_options)
    settings = Settings(size, shard_size, val, test, keep_bare, dicom or reader.DICOM)
    if not 0 <= max_rejected <= 1:
        raise UserError(f"--max_rejected is {max_rejected}. Give a share from 0 to 1.")
    origin, folder = Location(input), home.output(out)
    stored = {"source": source, "input": origin.uri, **as_stored(settings), **reader.options()}
    others = [DataSet(path) for path in exclude_patients or []]
    stored["exclude_patients"] = [other.fingerprint for other in others] or None
    mapping = load_class_map(class_map, source) if class_map else None
    if mapping:
        stored["class_map"] = mapping.name

    with nullcontext() if dry_run else output.DataSetDir(folder).claim(stored):
        if not dry_run and (folder / MANIFEST).is_file():
            return _open_complete(folder, quiet)
        inputs = reader.inputs(origin)
        for each in inputs:
            if not each.exists():
                raise UserError(f"{each} does not exist. {describe(each.parent)}")

        with console.progress("Reading the input"):
            contents = reader.read_part(origin) if dry_run else reader.read(origin)
            if mapping:
                contents = mapping.apply(contents, keep_bare)
            if not quiet:
                for note in contents.notes:
                    console.say(note)
            plan = make_plan(contents, settings, {group for other in others for group in _spellings(other.groups())})
        if others and all(rejection.reason != EXCLUDED_PATIENT for rejection in plan.rejections):
            console.warn("--exclude_patients left nothing out: no group here has the id of one there.")
        with naming_unused(contents.unused):
            check_plan(plan, origin, settings, max_rejected)
        warn_of_lookalikes(plan.classes)
        if dry_run:
            if complaint := too_many_rejected(*print_dry_run(plan, settings, contents.unused), max_rejected):
                raise UserError(f"Of those that were opened, {complaint}")
            return None
        queries = output.query_files(contents.queries, settings)

        with nullcontext() if local else cluster.connect():
            if not local:
                cluster.require(1, {"CPU": 1})
                cluster.require_shared(inputs[0], *reader.places(), folder)
            output.claim(folder, stored)
            shards, index, rejections = _write_shards(plan, ShardWriter(folder, settings, plan.classes), local)

        output.write_rejections(folder, rejections)
        if complaint := too_many_rejected(rejections, len(index), max_rejected):
            output.claim(folder, None)
            with naming_unused(contents.unused):
                raise UserError(f"{complaint} Each is listed in {folder / REJECTED}.")
        reasons = count_reasons(rejections)
        facts = {"rejected": reasons.total(), "reasons": dict(reasons.most_common()), "classes": plan.classes}
        facts |= {"unused": list(contents.unused)} if contents.unused else {}
        output.finish(folder, shards, index, queries, facts | {"settings": stored})

    dataset = DataSet(folder)
    if not quiet:
        print_summary(dataset)
        console.say(f"Wrote {folder}. Next:")
        console.say(f"  {spelled('pipeline.check', folder)}")
        if can_train(dataset):
            for recipe, machine in (("align", "a laptop"), ("finetune-siglip", "a GPU")):
                console.say(f"  {spelled('trainer.run', '--config', recipe, '--data', folder)}  # on {machine}")
    return dataset


def _spellings(groups: set[str]) -> set[str]:
    """A data set may hold the patient 102 as 102.0."""
    return groups | set(map(whole_number, groups))


def _open_complete(folder: Location, quiet: bool) -> DataSet:
    """Check a data set before calling it complete. Remote shards are checked as they are fetched, and not here."""
    dataset = DataSet(folder)
    verify_small_files(dataset)
    if not folder.is_remote:
        verify_shards(dataset)
    if not quiet:
        console.say(f"{folder} is already complete. If the input has changed since, give another OUT.")
    return dataset


def _write_shards(plan: ShardingPlan, writer: ShardWriter, local: bool) -> tuple[list[dict], pa.Table, list[Rejection]]:
    """Run the plan. Returns the manifest's list of shards, the index and every rejection."""
    planned = {shard.name: shard for shard in plan.shards}
    results: dict[str, tuple[Receipt, pa.Table]] = {}
    done = 0
    with console.progress("Sharding", sum(shard.count for shard in plan.shards)) as report:
        for receipt in map_plans(writer, plan.shards, local=local):
            results[receipt.name] = receipt, _as_table(receipt.rows)
            receipt.rows = []
            done += planned[receipt.name].count
            report(done)
    if reused := sum(receipt.reused for receipt, _ in results.values()):
        console.say(f"Carried on: {reused:,} of {len(planned):,} shards were already written.")

    # A shard that the gate emptied is kept if others follow it, so that a range of names in braces has no gap.
    last_filled = {shard.split: shard.name for shard in plan.shards if len(results[shard.name][1])}
    shards: list[dict] = []
    tables, rejections = [INDEX_SCHEMA.empty_table()], list(plan.rejections)
    for shard in plan.shards:
        receipt, rows = results[shard.name]
        rejections += receipt.rejections
        if shard.name <= last_filled.get(shard.split, ""):
            numbers = pa.array(np.full(len(rows), len(shards), np.int32))
            tables.append(rows.set_column(INDEX_SCHEMA.get_field_index("shard"), "shard", numbers))
            facts = {"samples": len(rows), "bytes": receipt.bytes, "sha256": receipt.sha256}
            shards.append({"name": shard.name, "split": shard.split, **facts})
    return shards, _join(tables), rejections


def _as_table(rows: list[dict]) -> pa.Table:
    """A shard's part of the index, with a column of its own for each that its samples keep."""
    table = pa.Table.from_pylist(rows, INDEX_SCHEMA)
    for name in dict.fromkeys(name for row in rows for name in row[EXTRA]):
        table = table.append_column(f"{EXTRA}.{name}", pa.array([row[EXTRA].get(name) for row in rows], pa.string()))
    return table


def _join(tables: list[pa.Table]) -> pa.Table:
    """The whole index. A kept column that some shards lack is null there."""
    joined = pa.concat_tables(tables, promote_options="default").combine_chunks()
    index, kept = joined.select(INDEX_SCHEMA.names), joined.drop_columns(INDEX_SCHEMA.names)
    if not kept.column_names:
        return index
    names = [name.removeprefix(f"{EXTRA}.") for name in kept.column_names]
    return index.append_column(EXTRA, kept.rename_columns(names).to_struct_array())
