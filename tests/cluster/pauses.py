"""Lets a test hold training still at a chosen step, on whichever machine it runs."""

import os
import time
from pathlib import Path

import torch

import trainer


class Pausing(torch.nn.Module):
    """ReCo. While `folder/STEP` exists, each worker waits in that step, and leaves a file there named by its pid."""

    def __init__(self, folder):
        super().__init__()
        self.folder, self.reco = Path(folder), trainer.make_loss("reco")
        self.register_buffer("step", torch.tensor(0))  # a checkpoint keeps it

    def forward(self, image, text, labels):
        self.step += 1
        if (pause := self.folder / str(int(self.step))).exists():
            (pause / str(os.getpid())).write_text(trainer.__file__)
        while pause.exists():
            time.sleep(0.05)
        return self.reco(image, text, labels)
