"""A small language model that learns to count, and stops the way Megatron does.

The signal handler only sets a flag. The ranks compare flags after each step, save together, and exit.
"""

from __future__ import annotations

import os
import signal
import sys
import time
import warnings
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save

STEPS = 150
SAVE_INTERVAL = 25
VOCABULARY = 64
SECONDS_PER_STEP = 0.05  # slow enough to watch, and to stop half-way


def batch(step: int, weights: torch.Tensor, datasets: list[torch.Tensor]) -> torch.Tensor:
    """Samples a batch that depends only on the step and the rank, so that a resumed run sees the same data."""
    random = torch.Generator().manual_seed(step * dist.get_world_size() + dist.get_rank())
    chosen = [datasets[int(index)] for index in torch.multinomial(weights, 16, replacement=True, generator=random)]
    return torch.stack([ids[torch.randint(len(ids) - 17, (1,), generator=random) + torch.arange(17)] for ids in chosen])


def state_of(model: nn.Module, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    weights, moments = get_state_dict(model, optimizer)
    return {"model": weights, "optimizer": moments}


def resume(folder: Path, model: nn.Module, optimizer: torch.optim.Optimizer) -> int:
    """Loads the newest complete checkpoint and returns its step, or returns 0 if there is none."""
    step = max((int(mark.parent.name.split("-")[1]) for mark in folder.glob("step-*/.metadata")), default=0)
    if step:
        state = state_of(model, optimizer)
        load(state, checkpoint_id=folder / f"step-{step}")
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    return step


def main(folder: Path, blend: list[str]) -> None:
    weights = torch.tensor([float(weight) for weight in blend[::2]])
    files = [bytearray(Path(f"{prefix}.bin").read_bytes()) for prefix in blend[1::2]]
    datasets = [torch.frombuffer(file, dtype=torch.int16).long() for file in files]
    stop_requested = torch.zeros(1)
    signal.signal(signal.SIGINT, lambda *_: stop_requested.fill_(1))
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Embedding(VOCABULARY, 32), nn.Linear(32, 64), nn.GELU(), nn.Linear(64, VOCABULARY))
    model = nn.parallel.DistributedDataParallel(layers)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

    for step in range(resume(folder, model, optimizer) + 1, STEPS + 1):
        tokens = batch(step, weights, datasets)
        loss = nn.functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
        torch.autograd.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        time.sleep(SECONDS_PER_STEP)
        if dist.get_rank() == 0:
            print(f"step {step}/{STEPS} loss {loss.item():.4f}")

        stopping = stop_requested.clone()
        dist.all_reduce(stopping)
        if stopping or step % SAVE_INTERVAL == 0:
            save(state_of(model, optimizer), checkpoint_id=folder / f"step-{step}")
        if stopping:
            break
    dist.barrier()
    # Exit without cleaning up, because destroying the gloo process group can deadlock while the model holds it.
    sys.stdout.flush()
    os._exit(0)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main(Path(sys.argv[1]), sys.argv[2:])
