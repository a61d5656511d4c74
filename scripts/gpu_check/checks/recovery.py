"""Checks the evidence and the restart after a job is killed or hangs."""

from __future__ import annotations

import os
import re
import signal

from ..machine import Machine
from ..run import SAVE_INTERVAL
from ..verdicts import expect

WATCHFUL = {"watchdog.stall_timeout": "8s", "restart.max_without_progress": 1}


def killed_rank(machine: Machine) -> str:
    reference = machine.reference
    run, status = machine.held({"restart.max_without_progress": 1})
    os.kill(status["ranks"][-1]["pid"], signal.SIGKILL)
    run.status_when("second attempt", lambda status: status["attempt"] == 2)
    run.release()
    run.resumed_exactly(SAVE_INTERVAL, reference)
    run.explained("sigkill")
    return "called sigkill, and restarted to the same losses"


def hang_in_cuda(machine: Machine) -> str:
    reference, run = machine.reference, machine.struck_by("block_in_cuda", WATCHFUL)
    run.resumed_exactly(SAVE_INTERVAL, reference)
    run.explained("hang")
    report = run.hang_report()
    expect(" in block_in_cuda" in report, f"hang.txt lacks the blocked stack:\n{report}")
    expect(re.search(r"(?m)^\d+, [1-9]\d* %, \d+ MiB", report), f"hang.txt shows no GPU at work:\n{report}")
    return "hang.txt has the stack and the GPUs, and the job was restarted to the same losses"


def absent_rank(machine: Machine) -> str:
    machine.needs_several_gpus()
    reference, run = machine.reference, machine.struck_by("stay_away", WATCHFUL)
    run.resumed_exactly(SAVE_INTERVAL, reference)
    verdict, last = run.hang_report().splitlines()[0], len(machine.gpus) - 1
    expect(f"the odd one out: rank {last} is" in verdict, f"rank {last} stayed away, and hang.txt says: {verdict}")
    expect(f"flight recorder: rank {last} did not join" in run.hang_report(), f"hang.txt says:\n{run.hang_report()}")
    return "the rank that did not join a collective is named, and the job was restarted to the same losses"


def flight_recorder(machine: Machine) -> str:
    run = machine.struck_by("block_in_a_collective", WATCHFUL)
    run.resumed_exactly(SAVE_INTERVAL, machine.reference)
    evidence = "\n".join(run.ask("explain")["evidence"])
    expect("flight recorder: every rank joined nccl:all_reduce" in evidence, f"`explain` says:\n{evidence}")
    return "the ranks dumped their last collectives before the kill, and `explain` names the one that hung"
