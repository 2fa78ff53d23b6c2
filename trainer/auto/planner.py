"""The plan of `auto`, stage by stage. Each decision is recorded, so that a later command repeats it.

1. Screen the starts, each on as many samples as it encodes in the same short time.
2. Spend the rest of the time for encoding on the leaders.
3. Race their settings.
4. If there is time left, train the leader's top layers.
"""

import math
from itertools import chain, zip_longest
from typing import Any, TypedDict

from infra import cluster, console
from infra.cluster.connection import is_private
from infra.errors import UserError
from trainer.auto import budget, top_layers
from trainer.auto.contender import Contender
from trainer.auto.encoders import encoding_options, with_workers
from trainer.auto.moves import last_move
from trainer.auto.race import Proposal, Race, best_of
from trainer.auto.record import RaceRecord
from trainer.auto.screening import first_score, first_stage, screen
from trainer.auto.workload import Workload
from trainer.config import Config
from trainer.encoding.features import FeatureCache

HOPELESS = 5.0  # points behind the leader, from which a start gets no more samples
PASSES = 2  # over the moves. A later pass tries each one on the best of the pass before.
VAL_FOR_LATER_PASSES = 500  # samples. With fewer, those would only find luckier trials.


class Choice(TypedDict):
    """What the plan ends in, as race.json stores it."""

    winner: int | None  # its place among the candidates. With no val split there are none.
    config: dict[str, Any]  # of the run that trains it
    baseline: dict[str, Any] | None  # the `name` and `config` of the start that scored best untrained
    verdict_seconds: tuple[float, float]  # that the verdict takes for its prompts, and for each sample
    notes: list[str]  # for the user


class Planner:
    """Chooses the keys of a run.

    Args:
        config: What the user asked for.
        workload: Its data.
        record: Its decisions so far, and its clock.

    Attributes:
        leader, baseline: Once it has planned, the features of those starts, which the verdict can use.
    """

    def __init__(self, config: Config, workload: Workload, record: RaceRecord) -> None:
        self.config, self.workload, self.record = config, workload, record
        self.contenders: dict[str, Contender] = {}
        self.leader: FeatureCache | None = None
        self.baseline: FeatureCache | None = None

    def plan(self, executor: cluster.Executor) -> Choice:
        """Go through the stages. The towers run on `executor`."""
        record = self.record
        with with_workers(encoding_options(self.config), executor) as encoders:
            ranked = screen(self.config, self.workload, record, encoders)
            self.contenders = {each.name: each for each in ranked}
            racing = [each for each in ranked if first_score(ranked[0], record) - first_score(each, record) < HOPELESS]
            for contender in racing:
                contender.encode_within(record.left - self._for_the_race() - self._to_finish(ranked[0]), record, "all")
        if racing[0].validator.names:
            self._race(racing)
            leader = self._leader()
            seconds = record.left - self._to_finish(leader)
            top_layers.try_within(seconds, leader, record, self.config, executor, encoders.allocation)
        choice, baseline = self._choice(), self._baseline()
        self.leader, self.baseline = self._leader().features, baseline.features if baseline else None
        self.contenders.clear()  # which frees the other models, and all training features
        return choice

    def _race(self, racing: list[Contender]) -> None:
        if "raced" in self.record.decisions:
            return
        proposals = [Proposal(each, move, required=True) for each in racing for move in each.first_moves()]
        by_start = [[Proposal(each, move) for move in each.moves()] for each in racing]
        val = self.workload.val.count(racing[0].keys["val.max_samples"])
        passes = PASSES if val >= VAL_FOR_LATER_PASSES else min(PASSES, 1)
        proposals += passes * list(filter(None, chain.from_iterable(zip_longest(*by_start))))
        proposals += [Proposal(each, last_move(each.first_keys("heads"))) for each in racing]
        executor = cluster.make_executor(not self._races_on_ray(), gpus_per_worker=0, wait=self.config.wait)
        reserve, for_layers = self._to_finish(racing[0]), top_layers.least_seconds(racing[0])
        if self.record.left - reserve - for_layers >= self._for_the_race() / 2:  # they gain more than late trials do
            reserve += for_layers
        with console.progress("Racing settings"):
            Race(self.record, "race", proposals, reserve).run(executor)
        self.record.decide("raced", lambda: True)

    def _leader(self) -> Contender:
        """The start of the best candidate. With no val split there is only one."""
        if best := best_of(self.record.candidates):
            return self.contenders[best.start]
        if self.record.candidates:
            raise UserError("Every trial failed. Change the loss. and optim. keys that you have set, or drop them.")
        return next(iter(self.contenders.values()))

    def _baseline(self) -> Contender | None:
        """The start that scored best untrained."""
        if best := best_of([each for each in self.record.candidates if each.kind == "untrained"]):
            return self.contenders[best.start]
        return next((each for each in self.contenders.values() if each.is_joint), None)

    def _races_on_ray(self) -> bool:
        """A Ray of our own is not started for a race so short that the start would cost more than it saves."""
        is_short = budget.FOR_THE_RACE * self.record.limit < 3 * budget.SECONDS_FOR_RAY
        return not (self.config.local or (is_short and is_private()))

    def _for_the_race(self) -> float:
        return budget.FOR_THE_RACE * self.record.limit + (budget.SECONDS_FOR_RAY if self._races_on_ray() else 0)

    def _verdict_seconds(self, winner: Contender) -> tuple[float, float]:
        """What the verdict takes for the prompts of the watched data sets, and for each sample."""
        load, paces = self.workload, [each.pace for each in {winner, self._baseline()} if each]
        return sum(load.watched_prompts * pace.text for pace in paces), sum(map(load.test.seconds_each, paces))

    def _to_finish(self, winner: Contender) -> float:
        """The seconds to keep for the winner's run and its verdict."""
        limit, (prompts, each) = self.record.limit, self._verdict_seconds(winner)
        scoring = min(self.workload.test.count(self.config.val.max_samples) * each, budget.FOR_THE_VERDICT * limit)
        best = best_of([each for each in self.record.of_start(winner.name) if each.kind != "layers"])
        training = budget.FOR_AUGMENTING * limit if winner.must_augment else best.seconds if best else 0
        return training + budget.seconds_to_save(winner) + prompts + scoring

    def _choice(self) -> Choice:
        leader, baseline, winner = self._leader(), self._baseline(), best_of(self.record.candidates)
        if winner is None:
            keys = leader.first_keys(leader.first_moves()[0].kind)
        else:
            keys = leader.first_keys("untrained") if winner.kind == "untrained" else winner.keys
        config, notes = leader.config_with(keys), self._more_time(leader)
        prompts, each = self._verdict_seconds(leader)
        if winner and winner.kind == "layers":
            each += self.workload.test.seconds_each(leader.pace) if leader is baseline else 0
        elif leader.must_augment:
            seconds = self.record.left - self._to_finish(leader) + budget.FOR_AUGMENTING * self.record.limit
            config = leader.with_steps_for(config, seconds)
            notes.append(
                "Trials run on cached features, and so without inputs.augment. The winner was then trained with it, "
                f"for the {config.steps:,} steps that its length and the time allowed."
            )
        return {
            "winner": self.record.candidates.index(winner) if winner else None,
            "config": config.to_dict(),
            "baseline": {"name": baseline.name, "config": baseline.config.to_dict()} if baseline else None,
            "verdict_seconds": (prompts, each),
            "notes": notes,
        }

    def _more_time(self, leader: Contender) -> list[str]:
        """What more time would buy, in words."""
        train = self.workload.train
        if leader.limit >= leader.most:
            return []
        more = train.seconds(leader.pace, leader.most) - train.seconds(leader.pace, leader.limit)
        minutes = math.ceil((self.record.limit + more / (1 - budget.FOR_THE_RACE)) / 60)
        note = (
            f"There was time to encode {leader.samples:,} of the {train.count(None):,} training samples. "
            f"With --minutes {minutes:,} and a new --out it would have {train.count(leader.most):,}."
        )
        trials = [each for each in self.record.of_start(leader.name) if each.samples and each.score is not None]
        few = best_of([each for each in trials if each.slot[0] == first_stage(leader)])
        if few and (many := next((t for t in trials if t.kind == few.kind and t.samples > few.samples), None)):
            note += f" From {few.samples:,} to {many.samples:,}, val went from {few.score:.1f} to {many.score:.1f}."
        return [note]
