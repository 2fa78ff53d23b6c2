"""One run of `pipeline.shard`: plan, write the shards, and finish the data set."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial

from infra import cluster, console
from infra.cluster.spill import Workspace
from infra.errors import UserError
from infra.storage import Location
from pipeline.dataset.integrity import verify_shards, verify_small_files
from pipeline.dataset.manifest import INDEX, MANIFEST, REJECTED, UNFINISHED
from pipeline.dataset.reader import DataSet
from pipeline.formats.record import EXCLUDED_PATIENT, Contents
from pipeline.formats.tables import whole_number
from pipeline.sharding import appending, output
from pipeline.sharding.checks import check_plan, count_reasons, too_many_rejected, warn_of_lookalikes
from pipeline.sharding.class_map import ClassMap
from pipeline.sharding.dry_run import print_dry_run
from pipeline.sharding.plan import ShardingPlan, describe_input, make_plan
from pipeline.sharding.screen import STORED_OTHERWISE
from pipeline.sharding.settings import Settings
from pipeline.sharding.stored import Stored
from pipeline.sharding.writer import ShardWriter
from pipeline.sharding.writing import Written, write_shards
from pipeline.sources.base import Source
from pipeline.sources.class_names import needs_name
from pipeline.sources.files import describe
from pipeline.sources.unused import counted, naming_unused

WHERE = ("input", "images", "tables", "split_lists", "reports")  # the settings that may differ in an append
LARGE_DATA_SET = 100_000  # samples


@dataclass
class ShardingJob:
    """What `make_dataset` was asked for. `marker` is all the settings, as the data set stores them."""

    source: Source
    origin: Location
    folder: Location
    settings: Settings
    marker: dict
    class_map: ClassMap | None
    others: Sequence[DataSet]
    max_rejected: float
    append: bool
    local: bool
    quiet: bool
    _is_ready: bool = field(default=False, init=False)

    def try_out(self) -> None:
        """A dry run."""
        stored = self._open_stored() if self.append else Stored()
        contents = self._read(None, stored)
        plan = self._plan(contents, Workspace(), stored)
        if plan.known:
            self._say(f"The data set already holds {plan.known:,} of the samples. These are the others.")
        rejected, kept = print_dry_run(plan, self.settings, contents.unused)
        if plan.shards and (complaint := too_many_rejected(rejected, kept + plan.known, self.max_rejected)):
            raise UserError(f"Of those that were opened, {complaint}")

    def run(self) -> bool:
        """Leave the data set complete. Returns whether it was written to."""
        place = output.DataSetDir(self.folder)
        with place.claim() as begun, ExitStack() as stack:
            stored = self._open_stored()
            if begun and not stored.manifest:
                place.require_same(begun, self.marker)
            prepare = partial(self._prepare, stack, stored)
            if stored.manifest and not self.append:
                self._confirm_complete(stored, Workspace(prepare, self.local))
                return False

            workspace = Workspace(prepare, self.local, besides=len(stored))
            if len(stored) > LARGE_DATA_SET:
                workspace.spread()
            with self._open_to_any_settings(not begun):
                contents = self._read(workspace, stored)
                plan = self._plan(contents, workspace, stored)
                queries = {} if stored.manifest else output.query_files(contents.queries, self.settings)
            if plan.shards:
                prepare()
            writer = ShardWriter(self.folder, self.settings, plan.classes)
            probes = appending.probes_of(DataSet(self.folder)) if stored.manifest and plan.shards else frozenset()
            written = write_shards(plan.shards, writer, workspace.spill, self.local, probes)
            if complaint := appending.repeats(written, probes):
                output.keep_only(self.folder, stored.shards)
                output.clear_unfinished(self.folder)
                raise UserError(complaint)
            return self._finish(contents, plan, written, queries, stored)

    def _open_stored(self) -> Stored:
        """The complete data set in the folder, checked, or else an empty one."""
        if not (self.folder / MANIFEST).is_file():
            return Stored()
        dataset = DataSet(self.folder)
        manifest, marker = dataset.manifest, self.marker
        inputs = manifest.get("inputs", {})
        if self.append or (self.origin.uri in inputs and ("earlier" in manifest or len(inputs) > 1)):
            marker = marker | {key: manifest["settings"].get(key) for key in WHERE}
        if self._others_have_grown(then := manifest["settings"].get("exclude_patients") or []):
            marker = marker | {"exclude_patients": then}
            if shared := self._excluded().intersection(map(whole_number, dataset.groups())):
                console.warn(
                    f"{self.folder} holds {len(shared):,} group(s), such as {min(shared)}, that have since been "
                    "appended to a data set of --exclude_patients. They stay in both."
                )
        output.DataSetDir(self.folder).require_same(manifest["settings"], marker)
        verify_small_files(dataset)
        if not self.append and not self.folder.is_remote:  # remote shards are checked as they are fetched
            verify_shards(dataset)
        return Stored(self.folder, manifest)

    def _others_have_grown(self, fingerprints: list[str]) -> bool:
        """Whether the data sets of --exclude_patients had these fingerprints, and have been appended to since."""
        return (
            len(fingerprints) == len(self.others)
            and fingerprints != [other.fingerprint for other in self.others]
            and all(each in other.fingerprints for each, other in zip(fingerprints, self.others, strict=True))
        )

    def _confirm_complete(self, stored: Stored, workspace: Workspace) -> None:
        """Refuse to call a data set complete if its input has changed."""
        before = stored.inputs.get(self.origin.uri)
        if not before or not any(each.exists() for each in self.source.inputs(self.origin)):
            cure = "give --append for its new samples, or another OUT"
            self._say(f"{self.folder} is already complete. If the input has changed since, {cure}.")
            return
        contents = self._read(workspace, stored)
        with console.progress("Comparing the input"):
            now = describe_input(contents, self.settings, self._excluded(), workspace)
        if now != before:
            change = f"it had {before['samples']:,} samples, and has {now['samples']:,}"
            change = "some of its samples differ" if now["samples"] == before["samples"] else change
            raise UserError(
                f"{self.origin} has changed since it was sharded into {self.folder}: {change}. "
                "Give --append to add its new samples, or another OUT to shard it afresh."
            )
        self._say(f"{self.folder} is already complete, and its input has not changed.")

    def _prepare(self, stack: ExitStack, stored: Stored) -> Location:
        """Join Ray and mark the folder, once: as late as can be, so that a wrong input costs and leaves nothing."""
        if not self._is_ready:
            stack.callback(output.clear_spill, self.folder)
            if not self.local:
                stack.enter_context(cluster.connect())
                cluster.require(1, {"CPU": 1})
                cluster.require_shared(self._inputs()[0], *self.source.places(), self.folder)
            if not stored.manifest:
                output.claim(self.folder, self.marker)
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
                output.claim(self.folder, None)
            raise

    def _inputs(self) -> list[Location]:
        inputs = self.source.inputs(self.origin)
        for each in inputs:
            if not each.exists():
                raise UserError(f"{each} does not exist. {describe(each.parent)}")
        return inputs

    def _read(self, workspace: Workspace | None, stored: Stored) -> Contents:
        """The source's contents, with the class map applied. Without a workspace, as much as a dry run reads."""
        inputs = self._inputs()
        with console.progress("Reading the input"):
            contents = self.source.stream(self.origin, workspace) if workspace else self.source.read_part(self.origin)
            if stored.manifest:
                first = self.source.inputs(Location(stored.manifest["settings"]["input"]))
                contents = appending.in_named_split(contents, inputs, first, stored, workspace or Workspace())
            if self.class_map:
                keep_bare, is_first = self.settings.keep_bare, not stored.manifest  # new rows may hold few classes
                contents = self.class_map.apply(contents, keep_bare, workspace or Workspace(), must_fit=is_first)
        return contents

    def _excluded(self) -> set[str]:
        """A data set may hold the patient 102 as 102.0."""
        groups = {group for other in self.others for group in other.groups()}
        return groups | set(map(whole_number, groups))

    def _plan(self, contents: Contents, workspace: Workspace, stored: Stored) -> ShardingPlan:
        for note in contents.notes:
            self._say(note)
        with console.progress("Planning"):
            plan = make_plan(contents, self.settings, self._excluded(), workspace, stored)
        if self.others and all(rejection.reason != EXCLUDED_PATIENT for rejection in plan.rejections):
            console.warn("--exclude_patients left nothing out: no group here has the id of one there.")
        with naming_unused(contents.unused):
            check_plan(plan, self.origin, self.settings, self.max_rejected, appends=bool(stored.manifest))
        if stored.manifest:
            appending.check_append(contents, plan, stored, is_new_input=self.origin.uri not in stored.inputs)
        warn_of_lookalikes(plan.classes)
        if numbers := [class_id for class_id, names in plan.classes.items() if needs_name(names[0])]:
            flag = "--class_names" if "class_names" in self.marker else "--class_map"
            self._say(f"Prompts will have a number for {counted(numbers, 'class', 'classes')}: give {flag}.")
        return plan

    def _finish(
        self, contents: Contents, plan: ShardingPlan, written: Written, queries: dict[str, bytes], stored: Stored
    ) -> bool:
        rejections = plan.rejections + written.rejections
        if complaint := too_many_rejected(rejections, plan.known + len(written), self.max_rejected):
            listing = self.folder / UNFINISHED / REJECTED if stored.manifest else self.folder / REJECTED
            output.write_rejections(listing, rejections)
            if stored.manifest:
                output.keep_only(self.folder, stored.shards)
            else:
                output.claim(self.folder, None)
            with naming_unused(contents.unused):
                raise UserError(f"{complaint} Each is listed in {listing}.")

        inputs = stored.inputs | {self.origin.uri: plan.input}
        if stored.manifest:
            if changed := count_reasons(rejections)[STORED_OTHERWISE]:
                example = next(rejection.id for rejection in rejections if rejection.reason == STORED_OTHERWISE)
                console.warn(f"{changed:,} sample(s), such as {example}, differ from the stored ones, which stay.")
            self._say(f"Adding {len(written):,} samples to {len(stored):,}; {plan.known:,} were there already.")
            if written.shards and (new := [name for name in plan.classes if name not in stored.classes]):
                self._say(f"New classes ({len(new):,}): {', '.join(new[:10])}{', …' * (len(new) > 10)}")
            was_cut_short = stored.files[INDEX] != self.folder / INDEX
            if not written.shards and inputs == stored.inputs and not was_cut_short:
                output.keep_only(self.folder, stored.shards)
                output.clear_unfinished(self.folder)
                return False

        rejections = plan.earlier_rejections + rejections
        reasons = count_reasons(rejections)
        facts = {"rejected": reasons.total(), "reasons": dict(reasons.most_common())}
        facts["classes"] = plan.classes if written.shards else stored.classes
        facts |= {"unused": list(contents.unused)} if contents.unused else {}
        facts |= {"settings": stored.manifest.get("settings", self.marker), "inputs": inputs}
        facts |= {"own_splits": sorted(plan.own_splits), "meanings": stored.meanings | contents.meanings}
        output.finish(self.folder, stored, written, rejections, queries, facts)
        return True

    def _say(self, line: str) -> None:
        if not self.quiet:
            console.say(line)
