"""One run of `unireco shard`: plan, decode, group, write the shards, and finish the data set."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial

from infra import console
from infra.cluster import Executor
from infra.cluster.spill import Workspace
from infra.errors import UserError
from infra.storage import Location
from pipeline.dataset.integrity import verify_shards, verify_small_files
from pipeline.dataset.manifest import INDEX, REJECTED, UNFINISHED
from pipeline.dataset.reader import DataSet
from pipeline.formats.record import EXCLUDED_PATIENT, Contents
from pipeline.sharding import appending, messages, output, updating
from pipeline.sharding.checks import check_plan, count_reasons, too_many_rejected, warn_of_lookalikes
from pipeline.sharding.copies import find_copies
from pipeline.sharding.decoding import Decoded, Decoder, decode_all
from pipeline.sharding.dry_run import print_dry_run
from pipeline.sharding.grouping import Grouping
from pipeline.sharding.plan import ShardingPlan, describe_input, make_plan, shard_size
from pipeline.sharding.repeats import drop_repeats
from pipeline.sharding.request import Request
from pipeline.sharding.screen import Rejections
from pipeline.sharding.shuffle import Shuffled, cut_shards
from pipeline.sharding.stored import Stored
from pipeline.sharding.writing import ShardWriter, Written, summed_findings
from pipeline.sources.unused import naming_unused

LARGE_DATA_SET = 40_000  # samples. Fewer are grouped and shuffled by the driver, which is quicker than tasks.


@dataclass
class ShardingJob:
    """Makes the data set in `folder` what `request` asks for."""

    request: Request
    folder: Location
    executor: Executor
    max_rejected: float
    max_removed: float
    quiet: bool
    _is_ready: bool = field(default=False, init=False)

    def try_out(self) -> None:
        """A dry run."""
        stored, workspace = self._open_stored() if self.request.append else Stored(), Workspace()
        contents = self._read(None, stored)
        plan = self._plan(contents, workspace, stored)
        rejected, kept = print_dry_run(plan, self.request.settings, stored, contents.unused)
        if rejected and (complaint := too_many_rejected(rejected, kept, self.max_rejected)):
            raise UserError(f"Of those that were opened, {complaint}")

    def run(self) -> bool:
        """Leave the data set complete. Returns whether it was written to."""
        place = output.DataSetFolder(self.folder)
        with place.claim() as begun, ExitStack() as stack:
            if begun:
                place.require_same(begun, self.request.compared_with(begun))
            stored = self._open_stored()
            prepare = partial(self._prepare, stack, stored)
            if stored.manifest and not self.request.append:
                self._confirm_complete(stored, Workspace(prepare, self.executor))
                return False

            if stored.dataset is not None:
                updating.restore_shards(stored.dataset)
            workspace = Workspace(prepare, self.executor, besides=len(stored))
            if len(stored) > LARGE_DATA_SET:
                workspace.spread()
            with self._open_to_any_settings(not begun):
                contents = self._read(workspace, stored)
                plan = self._plan(contents, workspace, stored)
                if self.request.updates:
                    updating.require_whole_source(plan, stored, self.max_removed)
                queries = {} if stored.manifest else output.query_files(contents.queries, self.request.settings)
            prepare()
            return self._make(contents, plan, queries, workspace, stored)

    def _make(
        self, contents: Contents, plan: ShardingPlan, queries: dict[str, bytes], workspace: Workspace, stored: Stored
    ) -> bool:
        """The steps from the plan to the manifest."""
        attributes = appending.attributes_of(contents, plan.classes, stored)
        decoded = self._decode(contents, plan, workspace, stored)
        rejections = plan.rejections + decoded.rejections
        self._require_enough(rejections, decoded.known + decoded.count, contents, stored)
        with console.progress("Drawing the splits"):
            shuffled, findings = self._shuffle(plan, decoded, workspace, stored)
        rejections += shuffled.rejections
        sizes = [shard.size for shard in shuffled.shards]
        self._require_enough(rejections, decoded.known + sum(sizes), contents, stored)

        classes = plan.classes
        if stored.manifest:  # a class that only rejected rows have is not added
            kept = {*stored.classes, *shuffled.classes, *(contents.classes if sizes else ())}
            classes = {name: names for name, names in classes.items() if name in kept}
        writer = ShardWriter(self.folder, workspace.spill, classes, list(classes) != list(plan.classes)[: len(classes)])
        written = Written(workspace.run("Writing shards", writer, shuffled.shards, sizes))

        # A new sample with a stored one's id is its correction.
        removal = updating.Removal.of(stored, [*plan.missing, *written.ids()] if self.request.updates else [])
        remaining = removal.cut_shards(stored, workspace)

        origin = self._origin(contents, plan, stored)
        if stored.manifest:
            if self.request.updates:
                self._say(messages.updated(len(stored), len(written), len(removal), len(plan.missing)))
            else:
                messages.warn_of_changed_samples(rejections)
                self._say(f"Adding {len(written):,} samples to {len(stored):,}; {decoded.known:,} were there already.")
            self._say(*messages.new_classes(classes, stored.classes))
            was_cut_short = stored.files[INDEX] != self.folder / INDEX
            is_same = all(origin[key] == stored.manifest.get(key) for key in ("inputs", "settings"))
            if is_same and not written.shards and not len(removal) and not was_cut_short:
                output.keep_only(self.folder, stored.shards)
                output.clear_unfinished(self.folder)
                return False

        rejections = plan.earlier_rejections + rejections
        reasons = count_reasons(rejections)
        facts = {"rejected": reasons.total(), "reasons": dict(reasons.most_common()), "classes": classes}
        facts |= {"attributes": attributes} if attributes else {}
        facts |= {"unused": list(contents.unused)} if contents.unused else {}
        found = [stored.manifest.get("findings", {}), findings, *(shard.findings for shard in written.shards)]
        facts |= origin | {
            "own_splits": sorted(plan.own_splits),
            "has_groups": decoded.has_groups or stored.has_groups(),
            "meanings": stored.meanings | contents.meanings,
            "findings": summed_findings(found),
        }
        output.finish(self.folder, stored, removal, remaining, written, rejections, queries, facts)
        return True

    def _origin(self, contents: Contents, plan: ShardingPlan, stored: Stored) -> dict:
        """What the manifest says of the source. An append adds to that, and an update replaces it."""
        request, before = self.request, {} if self.request.updates else stored.manifest
        unnamed = [name for name in stored.classes if name not in contents.classes]
        return {
            "settings": before.get("settings", request.marker),
            "paths": before.get("paths") or request.paths,
            "inputs": before.get("inputs", {}) | {request.origin.uri: plan.input},
            "retired": unnamed if request.updates else before.get("retired", []),
        }

    def _decode(self, contents: Contents, plan: ShardingPlan, workspace: Workspace, stored: Stored) -> Decoded:
        """The samples that are sound, and that the data set lacks."""
        if plan.counts.read > LARGE_DATA_SET:
            workspace.spread()
        settings = self.request.settings
        decoder = Decoder(
            self.folder / UNFINISHED,
            workspace.spill,
            settings,
            plan.classes,
            plan.respelled,
            self.request.excluded,
            infer_groups=contents.infer_groups and settings.find_patients,
            updates=self.request.updates,
        )
        decoded = decode_all(plan.batches, decoder, workspace)
        # In an update, each id is a sample, even if another has the same content.
        if decoded.count and (contents.filed_by_class or (stored.manifest and not self.request.updates)):
            decoded = drop_repeats(
                decoded, stored.blocks, len(stored), plan.missing, contents.filed_by_class, workspace
            )
        try:
            # If most of a whole source is as it was stored, it still names its groups.
            if not (self.request.updates and decoded.known > decoded.count):
                appending.require_groups(decoded, stored)
        except UserError:
            output.clear_unfinished(self.folder)
            raise
        if self.request.excluded and EXCLUDED_PATIENT not in count_reasons(plan.rejections + decoded.rejections):
            self._say("--exclude_patients left nothing out: no group here has the id of one there.")
        return decoded

    def _shuffle(
        self, plan: ShardingPlan, decoded: Decoded, workspace: Workspace, stored: Stored
    ) -> tuple[Shuffled, dict[str, dict]]:
        """The new shards, and what was found of copies."""
        if not decoded.count:
            return Shuffled([], Rejections(), set()), {}
        settings = self.request.settings
        copies = find_copies(decoded.blocks, stored.blocks, decoded.count + len(stored), workspace)
        buckets = workspace.buckets(decoded.count)
        grouping = Grouping(workspace.spill, buckets, copies.joins, plan.rarity(), plan.own_splits)
        assignments = grouping.assign(workspace, decoded.blocks, stored.blocks, plan.draw(settings, stored))
        existing = Counter(shard["split"] for shard in stored.shards)
        size = shard_size(settings, decoded.count + len(stored))
        return cut_shards(workspace, grouping, assignments, size, existing), copies.findings

    def _open_stored(self) -> Stored:
        """The complete data set in the folder, checked, or else an empty one."""
        if not output.DataSetFolder(self.folder).is_finished():
            return Stored()
        dataset = DataSet(self.folder)
        verify_small_files(dataset)
        if not self.request.append and not self.folder.is_remote:  # remote shards are checked as they are fetched
            verify_shards(dataset)
        return Stored(dataset)

    def _confirm_complete(self, stored: Stored, workspace: Workspace) -> None:
        """Refuse to call a data set complete if its input has changed."""
        before = stored.inputs.get(self.request.origin.uri)
        if not before or not any(each.exists() for each in self.request.source.inputs(self.request.origin)):
            self._say(messages.already_complete(self.folder, compared=False))
            return
        contents = self._read(workspace, stored)
        with console.progress("Comparing the input"):
            now = describe_input(contents, self.request.settings, self.request.excluded, workspace)
        if now != before:
            raise messages.input_has_changed(self.request.origin, self.folder, before["samples"], now["samples"])
        self._say(messages.already_complete(self.folder, compared=True))

    def _prepare(self, stack: ExitStack, stored: Stored) -> Location:
        """Join Ray and mark the folder, once: as late as can be, so that a wrong input costs and leaves nothing."""
        if not self._is_ready:
            stack.callback(output.clear_spill, self.folder)
            stack.enter_context(
                self.executor.start(self.request.inputs()[0], *self.request.source.places(), self.folder)
            )
            if not stored.manifest:
                output.DataSetFolder(self.folder).begin(self.request.marker)
            output.clear_spill(self.folder)  # of a killed attempt
            self._is_ready = True
        return self.folder / UNFINISHED

    @contextmanager
    def _open_to_any_settings(self, is_new: bool) -> Iterator[None]:
        """A large input marks a new folder in order to spill. If it is then refused, the mended command may use it."""
        try:
            yield
        except UserError:
            if is_new and self._is_ready:
                output.DataSetFolder(self.folder).allow_any_settings()
            raise

    def _read(self, workspace: Workspace | None, stored: Stored) -> Contents:
        """The source's contents, with the class map applied. Without a workspace, as much as a dry run reads."""
        request, inputs, tasks = self.request, self.request.inputs(), workspace or Workspace()
        source, keep_bare = request.source, request.settings.keep_bare
        with console.progress("Reading the input"):
            contents = source.stream(request.origin, workspace) if workspace else source.read_part(request.origin)
            if stored.manifest:
                first = source.inputs(Location(stored.manifest["settings"]["input"]))
                contents = appending.in_named_split(contents, inputs, first, stored, tasks)
            if request.class_map:  # rows that are appended may hold few of its classes
                contents = request.class_map.apply(contents, keep_bare, tasks, must_fit=not stored.manifest)
        return contents

    def _plan(self, contents: Contents, workspace: Workspace, stored: Stored) -> ShardingPlan:
        request = self.request
        self._say(*contents.notes)
        appending.require_same_meanings(contents, stored)
        with console.progress("Planning"):
            stored.spill(workspace)
            plan = make_plan(contents, request.settings, request.excluded, workspace, stored, request.updates)
        with naming_unused(contents.unused):
            check_plan(plan, request.origin, request.settings, self.max_rejected, appends=bool(stored.manifest))
        warn_of_lookalikes(plan.classes)
        flag = "--class_names" if "class_names" in request.marker else "--class_map"
        self._say(*messages.unnamed_classes(plan.classes, flag))
        return plan

    def _require_enough(self, rejections: Rejections, kept: int, contents: Contents, stored: Stored) -> None:
        """Fail if too many samples are rejected. A new data set keeps what was decoded, for the mended command."""
        if complaint := too_many_rejected(rejections, kept, self.max_rejected):
            listing = self.folder / UNFINISHED / REJECTED if stored.manifest else self.folder / REJECTED
            output.write_rejections(listing, rejections)
            if stored.manifest:
                output.clear_decoded(self.folder)
            else:
                output.DataSetFolder(self.folder).allow_any_settings()
            with naming_unused(contents.unused):
                raise UserError(f"{complaint} Each is listed in {listing}.")

    def _say(self, *lines: str) -> None:
        if lines and not self.quiet:
            console.say(*lines)
