"""Queries nvidia-smi directly, without trainctl."""

from __future__ import annotations

import os
import shutil
from dataclasses import dataclass

from .programs import output_of
from .verdicts import Failed, expect

IDLE_MEBIBYTES = 2048


def query(fields: str, about: str = "gpu") -> list[list[str]]:
    said = output_of(["nvidia-smi", f"--query-{about}={fields}", "--format=csv,noheader,nounits"])
    return [[cell.strip() for cell in line.split(",")] for line in said.splitlines()]


@dataclass(frozen=True)
class Gpu:
    index: str
    uuid: str
    name: str
    driver: str

    def is_busy(self) -> bool:
        used = {uuid: used for uuid, used in query("uuid,memory.used")}[self.uuid]
        return used.isdigit() and int(used) > IDLE_MEBIBYTES


def find_gpus() -> list[Gpu]:
    expect(shutil.which("nvidia-smi"), "this machine has no NVIDIA GPU: there is no nvidia-smi")
    try:
        gpus = [Gpu(*row) for row in query("index,uuid,name,driver_version")]
    except Failed as why:
        raise Failed(f"this machine has no NVIDIA GPU that answers: {why}") from None
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        names = filter(None, map(str.strip, os.environ["CUDA_VISIBLE_DEVICES"].split(",")))
        gpus = [gpu for name in names for gpu in gpus if name == gpu.index or gpu.uuid.startswith(name)]
    expect(gpus, "this machine has no NVIDIA GPU, or CUDA_VISIBLE_DEVICES names none")
    return gpus
