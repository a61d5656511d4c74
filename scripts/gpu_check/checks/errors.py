"""Causes real errors in CUDA, its libraries and NCCL, and checks how `trainctl explain` classifies each."""

from __future__ import annotations

import contextlib
import os
import re

from ..machine import Machine
from ..run import Run
from ..verdicts import Failed, LeftOut, expect, wait_for


def death_by(machine: Machine, fault: str, words: str) -> Run:
    """Runs a job that dies of `fault`. `words` is the text which shows that this fault was the cause."""
    run = machine.struck_by(fault)
    state = run.ended()["state"]
    if state == "finished":
        raise LeftOut("the job got through without this error")
    expect(state == "failed" and re.search(words, run.log(1)), f"the run is {state}, with no /{words}/:\n{run.tail()}")
    return run


def classed(machine: Machine, fault: str, words: str, wanted: str) -> str:
    death_by(machine, fault, words).explained(wanted)
    return f"called {wanted}"


def pytorch_out_of_memory(machine: Machine) -> str:
    return classed(machine, "exhaust_pytorch", "OutOfMemoryError", "cuda_oom")


def cublas_out_of_memory(machine: Machine) -> str:
    return classed(machine, "exhaust_cublas", "CUBLAS_STATUS_", "cuda_oom")


def triton_out_of_memory(machine: Machine) -> str:
    if not machine.needs_pytorch()["triton"]:
        raise LeftOut("the jobs' Python has no Triton")
    return classed(machine, "exhaust_triton", "Triton Error", "cuda_oom")


def nccl_out_of_memory(machine: Machine) -> str:
    return classed(machine, "exhaust_nccl", "NCCL [Ee]rror", "cuda_oom")


def nccl_timeout(machine: Machine) -> str:
    return classed(machine, "outlast_a_collective", "(?i)timeout|timed out", "nccl_timeout")


def wrong_device(machine: Machine) -> str:
    return classed(machine, "choose_an_absent_gpu", "CUDA error", "import_config")


def device_side_assert(machine: Machine) -> str:
    explanation = death_by(machine, "index_out_of_range", "device-side assert").ask("explain")
    is_quoted = re.search("device-side assert|Assertion `", " ".join(explanation["evidence"]))
    expect(is_quoted and not explanation["class"].startswith(("gpu_", "nccl_")), f"`explain` says {explanation}")
    return f"called {explanation['class']}, with the assertion as its evidence"


def xid(machine: Machine) -> str:
    """Causes the only safe kind of Xid, that of a job's own mistake. Hardware Xids are logged in the same format."""
    try:
        kernel_log = os.open("/dev/kmsg", os.O_RDONLY | os.O_NONBLOCK)
    except OSError as error:
        raise LeftOut(f"/dev/kmsg cannot be read: {error.strerror}") from None

    def next_xid() -> str | None:
        with contextlib.suppress(BlockingIOError, BrokenPipeError):
            while record := os.read(kernel_log, 8192).decode(errors="replace"):
                if "Xid" in record:
                    return record.partition(";")[2].splitlines()[0]
        return None

    try:
        os.lseek(kernel_log, 0, os.SEEK_END)
        run = death_by(machine, "index_out_of_range", "device-side assert")
        try:
            line = wait_for("an Xid", next_xid, seconds=5)
        except Failed:
            raise LeftOut("the driver logged no Xid for a failed assertion") from None
    finally:
        os.close(kernel_log)
    expect(re.search(r"Xid \([^)]*\): \d+,", line), f"trainctl's signatures expect another form than: {line}")
    (run.folder / "kernel.log").write_text(line + "\n")
    found = run.ask("explain", "kernel.log")["class"]
    expect(not found.startswith("gpu_"), f"`explain` takes this for {found}: {line}")
    return f"not blamed on the hardware: {line}"
