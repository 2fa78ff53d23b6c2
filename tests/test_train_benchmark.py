"""That the benchmark is fair and still runs. No time is asserted."""

import pytest
import torch

from benchmarks import train
from benchmarks.turns import Schedule, take_turns
from benchmarks.workload import Workload, prepare

BERT = {"vocab_size": 99, "hidden_size": 24, "intermediate_size": 24, "num_hidden_layers": 6}


@pytest.mark.thorough
def test_open_clip_trains_the_same_weights_and_every_program_is_timed(tmp_path, capsys):
    config = prepare(Workload("small", "RGB", 0.3, BERT), tmp_path, batch_size=4)
    config = config.changed({"model.image": "test_resnet", "inputs.image_size": 32, "log_every": 1})
    device = torch.device("cpu")
    timings = take_turns(train.contenders(config, device, []), Schedule(rounds=2, steps=1), device)

    assert [len(timing.turns) for timing in timings.values()] == [2] * 4
    for name in ("open_clip, defaults", "open_clip, tuned"):  # it has a τ, and its two heads have no bias
        assert timings[name].parameters - 1 == timings["unireco"].parameters - 2 * config.model.dim
    train.report(timings, config.batch_size)
    assert "%" in capsys.readouterr().out
