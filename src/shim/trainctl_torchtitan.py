"""Makes torchtitan save a checkpoint and exit when any one rank receives a signal.

The probe loads this module if `job.save_on_signal` is set. It relies on private names in torchtitan 0.2 to 0.4. If one
of them is missing, it installs no handler, so the job is not armed and trainctl sends no signal.
"""

from __future__ import annotations

import inspect
import signal
from typing import Any

import torch
import torch.distributed as dist


def calling_trainer() -> Any:
    """Finds the trainer on the call stack, because in 0.4 the checkpoint manager has no reference to it."""
    frame = inspect.currentframe()
    while frame and not hasattr(frame.f_locals.get("self"), "should_continue_training"):
        frame = frame.f_back
    return frame.f_locals["self"] if frame else None


def install(manager: Any, signal_number: int) -> None:
    """Installs the signal handler, and wraps `manager.save`, which the training loop calls after every step."""
    state = manager.states["train_state"]
    trainer = state if hasattr(state, "should_continue_training") else calling_trainer()
    save = manager.save
    device = state.device
    wait_for_the_save = getattr(manager, "maybe_wait_for_saving", None) or manager._async_wait
    if trainer is None or not hasattr(manager, "_should_save"):
        return
    stop_requested = False

    def request_stop(*_: Any) -> None:
        nonlocal stop_requested
        stop_requested = True

    def save_and_maybe_stop(step: int, last_step: bool = False) -> Any:
        # All ranks must agree to save, although only one of them may have received the signal.
        any_rank_requested = torch.tensor([int(stop_requested)], dtype=torch.int32, device=device)
        dist.all_reduce(any_rank_requested, op=dist.ReduceOp.MAX)
        if last_step or not any_rank_requested.item():
            return save(step, last_step=last_step)
        # Force an ordinary save. A save with `last_step=True` would hold only the model, and could not be resumed.
        manager._should_save = lambda *_, **__: True
        print(f"trainctl: saving step {step} to leave", flush=True)
        saved = save(step, last_step=False)
        wait_for_the_save()
        print(f"trainctl: leaving after step {step}", flush=True)
        trainer.should_continue_training = lambda: False
        return saved

    manager.save = save_and_maybe_stop
    signal.signal(signal_number, request_stop)
