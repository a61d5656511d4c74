"""Checks watching, stopping and resuming a healthy job."""

from __future__ import annotations

import re
from pathlib import Path

from ..gpus import query
from ..machine import Machine
from ..run import HOLD_AT
from ..screen import top_shows
from ..verdicts import expect


def is_alive(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_text().rsplit(") ", 1)[1][0] != "Z"
    except OSError:
        return False


def training(machine: Machine) -> str:
    return f"{len(machine.reference)} steps and their saves, on CUDA and NCCL under torchrun"


def watching(machine: Machine) -> str:
    run, status = machine.held()
    found = (status["state"], status["step"], status["stop_handler"], len(status["ranks"]))
    expect(found == ("training", HOLD_AT, "armed", len(machine.gpus)), f"`status` gives {status}")
    stacks = [rank["stack"] or "" for rank in run.ask("stacks")]
    expect(stacks and all(" in hold" in stack for stack in stacks), f"`stacks` gives {stacks}")
    top_shows(run, rf" {machine.gpus[0].index} +[1-9]\d*% +([3-9]|\d\d+)G")
    run.accepted()
    run.release()
    run.finished(attempt=1)
    return "`status`, `stacks`, `top` and `check` see a live job, and do not disturb it"


def busy_gpu_and_kill(machine: Machine) -> str:
    run, status = machine.held()
    pids, other = [rank["pid"] for rank in status["ranks"]], machine.run()
    problem = other.refused("MiB in use")
    # The driver may report pids from another pid namespace.
    is_listed = any([str(pid)] in query("pid", about="compute-apps") for pid in pids)
    expect(not is_listed or any(re.search(rf"\b{pid}\b", problem) for pid in pids), f"no rank is named in: {problem}")
    warnings = other.accepted("--ignore-other-jobs")
    expect(any("MiB in use" in warning for warning in warnings), f"--ignore-other-jobs gives no warning: {warnings}")
    run.do("kill")
    # Do not wait here, since a new launch could follow immediately.
    alive, busy = list(filter(is_alive, pids)), machine.busy_gpus()
    expect(not alive and not busy, f"after `kill`, the pids {alive} live and the GPUs {busy} are in use")
    other.accepted()
    holder = "names its holder" if is_listed else "nvidia-smi does not list its holder"
    return f"`check` refuses a GPU in use ({holder}), and its memory is free when `kill` returns"


def graceful_stop(machine: Machine) -> str:
    reference = machine.reference
    run, _ = machine.held()
    receipt = run.ask("graceful-stop")
    found = (receipt["outcome"], receipt["step"], receipt["steps_lost"])
    expect(found == ("saved", HOLD_AT, 0), f"the receipt is {receipt}")
    run.do("checkpoints", "verify", "--deep")
    run.release()
    run.do("start")
    run.resumed_exactly(receipt["step"], reference)
    return f"saved step {receipt['step']} in {receipt['seconds']:.1f} s, and resumed to the same losses"
