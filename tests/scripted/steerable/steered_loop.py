"""Runs the scripted trainer's steps through a fake Megatron-Bridge, so that the real probe can steer them."""

import itertools
import sys
from types import SimpleNamespace

import megatron.training.training  # noqa: F401
import torch.distributed
from megatron.bridge.training import train as bridge
from megatron.bridge.training.utils.sig_utils import DistributedSignalHandler
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from witness import note


class Store(dict):
    """Stands in for PyTorch's key-value store."""

    set = dict.__setitem__

    def add(self, key, amount):
        self[key] = self.get(key, 0) + amount
        return self[key]


class SteeredLoop:
    """Only rank 0 trains, so the job counts as one rank plus `ranks_without_hook`."""

    def __init__(self, on_signal, save, ranks_without_hook):
        store = Store()
        sys.modules["torch"].int32 = None
        torch.distributed.get_rank = lambda: 0
        torch.distributed.get_world_size = lambda: 1 + ranks_without_hook
        torch.distributed.distributed_c10d = SimpleNamespace(_get_default_store=lambda: store)
        self.signal_handler = DistributedSignalHandler(on_signal)
        self.save, self.decide = save, None
        self.train_state, self.cfg = SimpleNamespace(step=0), SimpleNamespace(dataset=None)
        self.scheduler = None

    def run(self, loop):
        self.scheduler = OptimizerParamScheduler()
        return bridge.train(loop)

    def note_rate(self, rate):
        note("treated", f"{self.train_state.step + 1} {rate}")

    def train_step(self, step):
        """Trains `step`, and returns whether it was skipped."""
        self.train_state.step = step - 1
        is_skipped = bridge.train_step(itertools.count(), self.scheduler, self)[1]
        if is_skipped:
            note("treated", f"{step} skipped")
        self.train_state.step = step
        return bool(is_skipped)

    def after_step(self, decide):
        """Saves if `decide` or a request calls for it, and returns whether the job is to exit."""
        self.decide = decide
        return bridge.checkpoint_and_decide_exit(self)
