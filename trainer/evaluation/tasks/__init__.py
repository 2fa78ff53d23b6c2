"""The tasks of `trainer.evaluate`. The command, its help and the tests all follow this list."""

from trainer.evaluation.task import Task
from trainer.evaluation.tasks.finetune import Finetune
from trainer.evaluation.tasks.precision import Precision
from trainer.evaluation.tasks.probe import Probe
from trainer.evaluation.tasks.retrieval import Retrieval
from trainer.evaluation.tasks.similarity import Similarity
from trainer.evaluation.tasks.zero_shot import ZeroShot

TASKS: dict[str, type[Task]] = {
    "retrieval": Retrieval,
    "precision": Precision,
    "zero-shot": ZeroShot,
    "probe": Probe,
    "finetune": Finetune,
    "similarity": Similarity,
}
