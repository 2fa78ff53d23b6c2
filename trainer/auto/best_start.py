"""The first two stages of `auto` alone, for a sweep that names no model."""

from tempfile import TemporaryDirectory

from infra import console
from trainer.auto.contender import Contender
from trainer.auto.encoders import Encoders, encoding_options, with_workers
from trainer.auto.planner import Planner
from trainer.auto.record import RaceRecord
from trainer.auto.workload import Workload
from trainer.config import Config
from trainer.config.layers import Keys
from trainer.data.pinned import PinnedDataSets
from trainer.runs.folder import RunFolder


def best_start(config: Config) -> Keys:
    """The keys that train the frozen heads of the start which scores best on a sample. Its features stay stored."""
    workload, options = Workload(config, PinnedDataSets()), encoding_options(config)
    executor = options.executor()
    console.say("Choosing the model to start from. Scores are on val.")
    with TemporaryDirectory() as folder, with_workers(options, executor) as encoders:
        record = RaceRecord(RunFolder(folder), config)
        leader = _Screening(config, workload, record, options, executor, encoders.allocation).leader(encoders)
    console.say(f"The best is {leader.name}.\n")
    return {key: value for key, value in leader.keys.items() if key != "val.max_samples"}


class _Screening(Planner):
    def leader(self, encoders: Encoders) -> Contender:
        self._load(encoders)
        self._size()
        self._screen()
        return self._leader()
