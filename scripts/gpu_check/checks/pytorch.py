"""Checks what PyTorch can do with the GPUs where trainctl runs its preparation commands and prewarms."""

from __future__ import annotations

import json

from ..machine import Machine
from ..verdicts import Failed, expect


def pytorch(machine: Machine) -> str:
    if isinstance(machine.software, Failed) and "No module named 'torch'" not in str(machine.software):
        raise machine.software
    software, listed = machine.needs_pytorch(), [gpu.uuid for gpu in machine.gpus]
    expect(software["uuids"] == listed, f"CUDA numbers the GPUs {software['uuids']}, and nvidia-smi {listed}")
    return f"PyTorch {software['torch']}, with NCCL {software['nccl']}, sees the GPUs in nvidia-smi's order"


def prewarm(machine: Machine) -> str:
    machine.needs_pytorch()
    run = machine.run({"prewarm": [{"kind": "command", "command": [machine.python, "describe.py", "seen.json"]}]})
    run.do("prewarm")
    seen = json.loads((run.folder / "seen.json").read_text())["uuids"]
    expect(not seen, f"a prewarm was given {seen}")
    return "PyTorch loads there, and sees no GPU"


def shared_tensor(machine: Machine) -> str:
    machine.needs_pytorch()
    seen = machine.prepared("share.py", {"job.env.PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"})
    expect(seen["is_expandable"], "PyTorch took no notice of expandable_segments")
    expect(seen["received"] == seen["sent"], f"the worker read another tensor: {seen}")
    return "with expandable_segments, a worker gets a GPU tensor, as a background save needs"
