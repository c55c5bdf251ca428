"""An encoder that logs its training steps and waits for leave, so a fault can hit a chosen one."""

import os
import time
from pathlib import Path

import torch


class Paced(torch.nn.Linear):
    def forward(self, views):
        if self.training and (folder := os.environ.get("PACE")):
            steps, allowed = Path(folder, "steps"), Path(folder, "allowed")
            name = f"{os.environ.get('NODE')}:{os.getpid()}"
            Path(folder, f"{name}.actor").touch()
            while len(steps.read_text().split()) >= int(allowed.read_text() or 0):
                time.sleep(0.02)
            with steps.open("a") as log:
                print(name, file=log)
        return super().forward(views.flatten(1))


def encoder():
    return Paced(3 * 8 * 8, 8)
