"""The faults that can make train.py hang or die. None has an effect after its process exits."""

from __future__ import annotations

import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
from typing import Callable

import torch
import torch.distributed as dist

SPIN_CYCLES = 200 * 10**9  # about two minutes, so that the GPU comes free even if nobody kills the job
SHORT_TIMEOUT = timedelta(seconds=5)


def is_the_last_rank() -> bool:
    return dist.get_rank() + 1 == dist.get_world_size()


def spin() -> None:
    sleep: Callable[[int], None] = torch.cuda._sleep
    sleep(SPIN_CYCLES)


def fill_the_gpu() -> list[torch.Tensor]:
    blocks, size = [], 1 << 34
    while size >= 1 << 20:
        try:
            blocks.append(torch.empty(size, dtype=torch.uint8, device="cuda"))
        except torch.cuda.OutOfMemoryError:
            size //= 2
    return blocks


def block_in_cuda() -> None:
    spin()
    torch.cuda.synchronize()


def block_in_a_collective() -> None:
    value = torch.zeros(1, device="cuda")
    spin()
    dist.all_reduce(value)
    torch.cuda.synchronize()


def stay_away() -> None:
    if is_the_last_rank():
        threading.Event().wait()


def exhaust_pytorch() -> None:
    torch.empty(2 * torch.cuda.mem_get_info()[1], dtype=torch.uint8, device="cuda")


def exhaust_cublas() -> None:
    square, product = torch.ones(2, 64, 64, device="cuda")
    _blocks = fill_the_gpu()
    with ThreadPoolExecutor() as pool:  # each thread has cuBLAS set up anew
        pool.submit(torch.mm, square, square, out=product).result()


def exhaust_triton() -> None:
    from kernel import WIDTH, normalize

    values = torch.ones(WIDTH, device="cuda")
    _blocks = fill_the_gpu()
    normalize[(1,)](values, WIDTH, num_warps=1)


def exhaust_nccl() -> None:
    blocks = fill_the_gpu()
    dist.all_reduce(blocks[-1], group=dist.new_group())


def choose_an_absent_gpu() -> None:
    torch.cuda.set_device(torch.cuda.device_count())


def index_out_of_range() -> None:
    torch.zeros(1, device="cuda")[torch.tensor([7], device="cuda")].item()


def outlast_a_collective() -> None:
    group, value = dist.new_group(timeout=SHORT_TIMEOUT), torch.zeros(1, device="cuda")
    dist.all_reduce(value, group=group)
    if is_the_last_rank():
        spin()
    dist.all_reduce(value, group=group, async_op=True)
    torch.cuda.synchronize()


def strike_once(fault: str) -> None:
    """Calls the function above that `fault` names, in the first launch only."""
    mark = Path(f"struck-{dist.get_rank()}")
    if not mark.exists():
        mark.touch()
        globals()[fault]()
