"""The plan of `auto`, stage by stage. Each decision is recorded, so that a later command repeats it.

1. Load and time the starts, and size validation to the time.
2. Give each start the same time to encode training samples, and score its first trials. A quick one gets more samples.
3. Spend the rest of the time for encoding on the leaders.
4. Race their settings.
5. If there is time left, train the leader's top layers.
"""

import math
from dataclasses import asdict, replace
from itertools import chain, zip_longest
from typing import Any

from infra import cluster, console
from infra.errors import UserError
from infra.wording import plural
from trainer.auto import budget, top_layers
from trainer.auto.contender import Contender
from trainer.auto.encoders import Encoders, Pace, with_workers
from trainer.auto.race import Proposal, Race, best_of
from trainer.auto.record import COMPLETE, Candidate, RaceRecord
from trainer.auto.starts import Start, starts_for
from trainer.auto.workload import Workload
from trainer.config import Config
from trainer.config.encoding import EncodingOptions
from trainer.data.pinned import PinnedDataSets

HOPELESS = 5.0  # points behind the leader, from which a start gets no more samples
PASSES = 2  # over the moves. A later pass tries each one on the best of the pass before.


class Planner:
    """Chooses the keys of a run.

    Args:
        config: What the user asked for.
        workload: Its data.
        record: Its decisions so far, and its clock.
        options, executor, allocation: Where the towers run.
    """

    def __init__(
        self,
        config: Config,
        workload: Workload,
        record: RaceRecord,
        options: EncodingOptions,
        executor: cluster.Executor,
        allocation: cluster.Allocation,
    ) -> None:
        self.config, self.workload, self.record = config, workload, record
        self.options, self.executor, self.allocation = options, executor, allocation
        self.contenders: dict[str, Contender] = {}

    def plan(self) -> dict[str, Any]:
        """Go through the stages, and return what `_outcome` says."""
        with with_workers(self.options, self.executor) as encoders:
            self._load(encoders)
            self._size()
            self._screen()
            racing = self._grow()
        if racing[0].validator.names:
            self._race(racing)
            leader = self._leader()
            seconds = self.record.left - self._to_finish(leader)
            top_layers.try_within(seconds, leader, self.record, self.config, self.executor, self.allocation)
        outcome = self._outcome()
        self.contenders.clear()  # the winner's run loads its own model
        return outcome

    def _load(self, encoders: Encoders) -> None:
        errors = []
        for start in starts_for(self.config.starts, grey=self.workload.is_grey, gpu=bool(encoders.allocation.gpus)):
            sizes = self.record.decisions.get("sizes")
            if sizes and start.name not in sizes["starts"]:
                continue
            try:
                self.contenders[start.name] = self._timed(start, encoders)
            except UserError as error:
                if sizes or start.name in self.config.starts:
                    raise
                errors.append(error)
                console.say(f"{start.name} is left out. {str(error).partition('. ')[0]}.")
        if not self.contenders:
            raise errors[0]

    def _timed(self, start: Start, encoders: Encoders) -> Contender:
        record, load = self.record, self.workload
        with record.downloading(), console.progress(f"Loading {start.name}"):
            contender = Contender(start, self.config, load, encoders)
        pace = record.decide(
            f"pace of {start.name}", lambda: asdict(Pace.of(contender.features, load.some, load.texts))
        )
        contender.pace, contender.trial_seconds = Pace(**pace), budget.FOR_A_TRIAL * record.limit
        return contender

    def _size(self) -> None:
        """Keep the starts that the time allows, and give them all the same val samples and prompts."""
        loaded = list(self.contenders.values())
        sizes = self.record.decide("sizes", lambda: budget.sizes_for(loaded, self.workload, self.record.limit))
        for contender in loaded:
            verdict = "" if contender.name in sizes["starts"] else ", which is too few for this time"
            console.say(f"{contender.name} encodes {1 / contender.pace.picture:,.0f} pictures a second{verdict}.")
        self.contenders = {name: self.contenders[name] for name in sizes["starts"]}
        for contender in self.contenders.values():
            contender.keys["val.max_samples"] = sizes["val"]
            data = [
                entry
                if asked.prompts
                else replace(entry, prompts=entry.prompts and entry.prompts[: sizes["templates"]])
                for entry, asked in zip(contender.config.data, self.config.data, strict=True)
            ]
            contender.config = contender.config.changed({"data": data})

    def _screen(self) -> None:
        for contender in self.contenders.values():
            self.record.check_max_minutes()
            scores = contender.validator.score(contender.features)  # which also encodes val and the prompts
            stage = _first_stage(contender)
            if scores and contender.is_joint and not self._candidates(contender):
                untrained = Candidate(contender.name, "untrained", {}, (stage, -1), status=COMPLETE)
                untrained.lines, untrained.score = [{"step": 0} | scores], scores[self.config.val.metric]
                self.record.candidates.append(untrained)
                console.say(untrained.line())
            self._encode(contender, "first", budget.FOR_FIRST_SAMPLES * self.record.limit)
            if not scores:  # nothing can be compared, so the first start is taken
                return
            proposals = [Proposal(contender, move, required=True) for move in contender.first_moves()]
            Race(self.record, stage, proposals, 0).run(cluster.LocalExecutor(gpus_per_worker=0))

    def _grow(self) -> list[Contender]:
        """Encode more training samples, for the leader first. Returns the starts that go on to the race."""

        def score(contender: Contender) -> float:
            best = best_of([each for each in self._candidates(contender) if each.slot[0] == _first_stage(contender)])
            return (best and best.score) or 0

        ranked = sorted((each for each in self.contenders.values() if each.limit), key=score, reverse=True)
        racing = [each for each in ranked if score(ranked[0]) - score(each) < HOPELESS]
        for contender in racing:
            self.record.check_max_minutes()
            self._encode(contender, "all", self.record.left - self._for_the_race() - self._to_finish(ranked[0]))
        return racing

    def _encode(self, contender: Contender, stage: str, seconds: float) -> None:
        before, name = contender.samples, f"{stage} samples of {contender.name}"
        contender.encode(self.record.decide(name, lambda: contender.encode_for(seconds)))
        if contender.samples > before:
            console.say(f"{contender.name} has encoded {plural(contender.samples, 'training sample')}.")

    def _race(self, racing: list[Contender]) -> None:
        if "raced" in self.record.decisions:
            return
        proposals = [Proposal(each, move, required=True) for each in racing for move in each.first_moves()]
        by_start = [[Proposal(each, move) for move in each.moves()] for each in racing]
        proposals += PASSES * list(filter(None, chain.from_iterable(zip_longest(*by_start))))
        executor = cluster.make_executor(self.config.local, gpus_per_worker=0, wait=self.config.wait)
        reserve, for_layers = self._to_finish(racing[0]), top_layers.least_seconds(racing[0])
        if self.record.left - reserve - for_layers >= self._for_the_race() / 2:  # they gain more than late trials do
            reserve += for_layers
        with console.progress("Racing settings"):
            Race(self.record, "race", proposals, reserve).run(executor)
        self.record.decide("raced", lambda: True)

    def _candidates(self, contender: Contender) -> list[Candidate]:
        return [each for each in self.record.candidates if each.start == contender.name]

    def _leader(self) -> Contender:
        """The start of the best candidate. With no val split, it is the first."""
        if best := best_of(self.record.candidates):
            return self.contenders[best.start]
        if self.record.candidates:
            raise UserError("Every trial failed. Change the loss. and optim. keys that you have set, or drop them.")
        return next(iter(self.contenders.values()))

    def _baseline(self) -> Contender | None:
        """The start that scored best untrained."""
        best = best_of([each for each in self.record.candidates if each.kind == "untrained"])
        return self.contenders[best.start] if best else next((c for c in self.contenders.values() if c.is_joint), None)

    def _for_the_race(self) -> float:
        return budget.FOR_THE_RACE * self.record.limit + (0 if self.config.local else budget.SECONDS_FOR_RAY)

    def _verdict_pace(self, winner: Contender) -> float:
        """The seconds that the verdict takes for a sample."""
        return sum(self.workload.test.seconds_each(each.pace) for each in {winner, self._baseline()} if each)

    def _to_finish(self, winner: Contender) -> float:
        """The seconds to keep for the winner's run and its verdict."""
        scoring = self.workload.test.count(self.config.val.max_samples) * self._verdict_pace(winner)
        return budget.seconds_to_save(winner) + min(scoring, budget.FOR_THE_VERDICT * self.record.limit)

    def _outcome(self) -> dict[str, Any]:
        """The `winner`'s place among the candidates, its `config`, what the verdict needs, and `notes` for the user."""
        leader, baseline, winner = self._leader(), self._baseline(), best_of(self.record.candidates)
        if winner is None:
            keys = leader.first_keys(leader.first_moves()[0].kind)
        else:
            keys = leader.first_keys("untrained") if winner.kind == "untrained" else winner.keys
        config, pace = leader.config_with(keys), self._verdict_pace(leader)
        if winner and winner.kind == "layers":
            pace += self.workload.test.seconds_each(leader.pace) if leader is baseline else 0
        elif config.inputs.augment != "none":  # the user's wish, which the trials could not follow
            config = leader.with_steps_for(config, self.record.left - self._to_finish(leader))
        return {
            "winner": winner and self.record.candidates.index(winner),
            "config": config.to_dict(),
            "baseline": baseline and {"name": baseline.name, "config": baseline.config_with(baseline.keys).to_dict()},
            "seconds_a_test_sample": pace,
            "notes": self._what_time_would_buy(leader),
        }

    def _what_time_would_buy(self, leader: Contender) -> list[str]:
        train = self.workload.train
        if leader.limit >= leader.most:
            return []
        more = train.seconds(leader.pace, leader.most) - train.seconds(leader.pace, leader.limit)
        minutes = math.ceil((self.record.limit + more / (1 - budget.FOR_THE_RACE)) / 60)
        note = (
            f"There was time to encode {leader.samples:,} of the {train.count(None):,} training samples. "
            f"With --minutes {minutes:,} and a new --out it would have {train.count(leader.most):,}."
        )
        first = [each for each in self._candidates(leader) if each.samples and each.score is not None]
        few = best_of([each for each in first if each.slot[0] == _first_stage(leader)])
        if few and (many := next((c for c in first if c.kind == few.kind and c.samples > few.samples), None)):
            note += f" From {few.samples:,} to {many.samples:,}, val went from {few.score:.1f} to {many.score:.1f}."
        return [note]


def download_starts(config: Config) -> None:
    """Load each start that suits the data. Those for a GPU are included if `gpus_per_worker` asks for one."""
    workload = Workload(config, PinnedDataSets())
    with with_workers(EncodingOptions(gpus_per_worker=0), cluster.LocalExecutor(gpus_per_worker=0)) as encoders:
        for start in starts_for(config.starts, grey=workload.is_grey, gpu=bool(config.gpus_per_worker)):
            with console.progress(f"Loading {start.name}"):
                Contender(start, config, workload, encoders)


def _first_stage(contender: Contender) -> str:
    return f"first of {contender.name}"
