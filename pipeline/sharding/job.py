"""One run of `unireco shard`: plan, decode, group, write the shards, and finish the data set."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial

from infra import console
from infra.cluster import Executor
from infra.cluster.spill import Workspace
from infra.errors import UserError
from infra.storage import Location
from infra.wording import counted, first_few, plural
from pipeline.dataset.integrity import verify_shards, verify_small_files
from pipeline.dataset.manifest import INDEX, REJECTED, UNFINISHED
from pipeline.dataset.reader import DataSet
from pipeline.dataset.signatures import group_key, read_signatures
from pipeline.formats.record import EXCLUDED_PATIENT, Contents
from pipeline.sharding import appending, output, updating
from pipeline.sharding.checks import check_plan, count_reasons, too_many_rejected, warn_of_lookalikes
from pipeline.sharding.copies import EXAMPLES, find_copies
from pipeline.sharding.decoding import Decoded, Decoder, decode_all
from pipeline.sharding.dry_run import print_dry_run
from pipeline.sharding.grouping import Grouping
from pipeline.sharding.plan import ShardingPlan, describe_input, make_plan, shard_size
from pipeline.sharding.repeats import drop_repeats
from pipeline.sharding.request import Request
from pipeline.sharding.screen import STORED_OTHERWISE, Rejections
from pipeline.sharding.shuffle import Shuffled, cut_shards
from pipeline.sharding.stored import Stored
from pipeline.sharding.writing import ShardWriter, Written
from pipeline.sources.class_names import needs_name
from pipeline.sources.files import describe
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
            self._describe_change(plan, rejections, decoded.known, len(written), len(removal), stored)
            if new := [name for name in classes if name not in stored.classes]:
                self._say(f"New classes ({len(new):,}): {first_few(new, 10)}")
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
        facts |= origin | {
            "own_splits": sorted(plan.own_splits),
            "has_groups": decoded.has_groups or stored.has_groups(),
            "meanings": stored.meanings | contents.meanings,
            "findings": _summed([stored.manifest.get("findings", {}), findings, *(s.findings for s in written.shards)]),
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
            self._excluded,
            dicom_patients=contents.dicom_patients and settings.find_patients,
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
        if self._excluded and EXCLUDED_PATIENT not in count_reasons(plan.rejections + decoded.rejections):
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
            cure = "give --update, --append or another OUT"
            self._say(f"{self.folder} is already complete. If the input has changed since, {cure}.")
            return
        contents = self._read(workspace, stored)
        with console.progress("Comparing the input"):
            now = describe_input(contents, self.request.settings, self._excluded, workspace)
        if now != before:
            change = f"it had {before['samples']:,} samples, and has {now['samples']:,}"
            change = "some of its samples differ" if now["samples"] == before["samples"] else change
            raise UserError(
                f"{self.request.origin} has changed since it was sharded into {self.folder}: {change}. "
                "Give --append to add its new samples, --update to correct and remove samples too, or another OUT."
            )
        self._say(
            f"{self.folder} is already complete. Its input has the same names, texts, labels and sizes of files. "
            "--append compares the pictures too."
        )

    def _prepare(self, stack: ExitStack, stored: Stored) -> Location:
        """Join Ray and mark the folder, once: as late as can be, so that a wrong input costs and leaves nothing."""
        if not self._is_ready:
            stack.callback(output.clear_spill, self.folder)
            stack.enter_context(self.executor.start(self._inputs()[0], *self.request.source.places(), self.folder))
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

    def _inputs(self) -> list[Location]:
        inputs = self.request.source.inputs(self.request.origin)
        for each in inputs:
            if not each.exists():
                raise UserError(f"{each} does not exist. {describe(each.parent)}")
        return inputs

    def _read(self, workspace: Workspace | None, stored: Stored) -> Contents:
        """The source's contents, with the class map applied. Without a workspace, as much as a dry run reads."""
        inputs = self._inputs()
        with console.progress("Reading the input"):
            contents = (
                self.request.source.stream(self.request.origin, workspace)
                if workspace
                else self.request.source.read_part(self.request.origin)
            )
            if stored.manifest:
                first = self.request.source.inputs(Location(stored.manifest["settings"]["input"]))
                contents = appending.in_named_split(contents, inputs, first, stored, workspace or Workspace())
            if self.request.class_map:
                keep_bare, is_first = (
                    self.request.settings.keep_bare,
                    not stored.manifest,
                )  # new rows may hold few classes
                contents = self.request.class_map.apply(
                    contents, keep_bare, workspace or Workspace(), must_fit=is_first
                )
        return contents

    @cached_property
    def _excluded(self) -> frozenset[int]:
        """The keys of the groups of --exclude_patients, with those that copies joined to them."""
        others = self.request.others
        shards = (
            (other, number)
            for other in others
            for number, shard in enumerate(other.manifest["shards"])
            if "signatures" in shard
        )
        joined = (key for shard in shards for key in read_signatures(*shard).samples["patient"].tolist())
        return frozenset(joined).union(group_key(group) for other in others for group in other.groups())

    def _plan(self, contents: Contents, workspace: Workspace, stored: Stored) -> ShardingPlan:
        for note in contents.notes:
            self._say(note)
        appending.require_same_meanings(contents, stored)
        with console.progress("Planning"):
            stored.spill(workspace)
            plan = make_plan(contents, self.request.settings, self._excluded, workspace, stored, self.request.updates)
        with naming_unused(contents.unused):
            check_plan(
                plan, self.request.origin, self.request.settings, self.max_rejected, appends=bool(stored.manifest)
            )
        warn_of_lookalikes(plan.classes)
        if numbers := [class_id for class_id, names in plan.classes.items() if needs_name(names[0])]:
            flag = "--class_names" if "class_names" in self.request.marker else "--class_map"
            self._say(f"Prompts will have a number for {counted(numbers, 'class')}: give {flag}.")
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

    def _describe_change(
        self, plan: ShardingPlan, rejections: Rejections, known: int, written: int, cut: int, stored: Stored
    ) -> None:
        """`known` records were stored already, `written` samples are in new shards, and `cut` have left old ones."""
        if self.request.updates:
            corrected = cut - len(plan.missing)
            self._say(
                f"Added {written - corrected:,}, corrected {corrected:,} and removed {len(plan.missing):,} samples; "
                f"{len(stored) - cut:,} stay as they were."
            )
            return
        if changed := count_reasons(rejections)[STORED_OTHERWISE]:
            example = next(rejection.id for rejection in rejections if rejection.reason == STORED_OTHERWISE)
            console.warn(
                f"The source now differs for {plural(changed, 'stored sample')}, such as {example}. "
                "What is stored stays as it is, unless you give --update."
            )
        self._say(f"Adding {written:,} samples to {len(stored):,}; {known:,} were there already.")

    def _say(self, line: str) -> None:
        if not self.quiet:
            console.say(line)


def _summed(findings: Iterable[dict[str, dict]]) -> dict[str, dict]:
    """The findings of several parts of a data set as one."""
    total: dict[str, dict] = {}
    for kind, own in (item for each in findings for item in each.items()):
        before = total.get(kind, {"samples": 0, "examples": []})
        examples = [*before["examples"], *own["examples"]][:EXAMPLES]
        total[kind] = {"samples": before["samples"] + own["samples"], "examples": examples}
    return total
