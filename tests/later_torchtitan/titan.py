"""titan.py CHECKPOINTS LAYOUT: a fake one-rank job with the names and log lines of torchtitan after 0.2.2.

It is copied over tests/scripted, whose empty `torch` it fills in.

`both-modules` still imports the manager by its old name, and `new-module` by its new one. `engine` is 0.4, where the
manager has no `enable`, and its `train_state` is not the trainer.
"""

import importlib
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist
from witness import note

folder, layout = Path(sys.argv[1]), sys.argv[2]
torch.int32, dist.ReduceOp = None, SimpleNamespace(MAX=None)
torch.tensor = lambda values, **_: SimpleNamespace(item=lambda: values[0])
dist.all_reduce = lambda *_, **__: note("reductions", "")


class Trainer:
    def __init__(self):
        self.step, self.device = 0, "cpu"
        module = "checkpoint" if layout == "both-modules" else "checkpointer.dcp"
        manager = importlib.import_module(f"torchtitan.components.{module}").CheckpointManager
        self.checkpointer = manager(folder, SimpleNamespace(device="cpu") if layout == "engine" else self)
        if layout != "engine":
            self.checkpointer.enable = True

    def should_continue_training(self):
        return True

    def train(self):
        self.checkpointer.load(step=-1)
        print("Training starts at step 1")
        while self.should_continue_training():
            time.sleep(0.02)
            self.step += 1
            note("trained", self.step)
            print(f"[titan] - INFO - step: {self.step}  loss: 1.0  grad_norm: 1.0")
            self.checkpointer.save(self.step, last_step=False)


Trainer().train()
