"""Tries on this machine's NVIDIA GPUs what trainctl assumes of the driver, nvidia-smi, PyTorch and NCCL.

Exits 0 if all that it could try held, 1 if something failed, and 2 if it could not begin. See docs/guides/gpu-check.md.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Iterator

from .checks import CHECKS, Check
from .gpus import find_gpus
from .machine import Machine
from .programs import output_of
from .verdicts import Failed, LeftOut, expect

NEVER_TRIED = "Never tried: memory and NVLink faults, a lost GPU, Fabric Manager going down, and several nodes."


def attempt(function: Check, machine: Machine) -> tuple[str, str]:
    before = len(machine.runs)
    try:
        try:
            return "held", function(machine)
        finally:
            for run in machine.runs[before:]:
                run.end()
    except LeftOut as why:
        return "left out", str(why)
    except Failed as why:
        return "FAILED", str(why)
    except Exception as error:  # such as JSON of another shape, which must not cost the other checks
        return "FAILED", repr(error)


def find_program(name: str, option: str) -> str:
    found = shutil.which(name)
    expect(found, f"cannot run `{name}`; name the program with {option}")
    return os.path.abspath(found or name)


@contextlib.contextmanager
def working_folder(keep: bool) -> Iterator[Path]:
    folder = Path(tempfile.mkdtemp(prefix="gpu-check-")).resolve()
    try:
        yield folder
    finally:
        if keep:
            print(f"The runs are in {folder}.")
        else:
            shutil.rmtree(folder)


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"The checks: {', '.join(CHECKS)}.")
    parser.add_argument("checks", nargs="*", metavar="CHECK", help="run only these")
    parser.add_argument("--trainctl", default="trainctl", metavar="FILE", help="the binary (default: on PATH)")
    parser.add_argument("--python", default="python3", metavar="FILE", help="the jobs' Python (default: python3)")
    parser.add_argument("--image", help="run every job in this Docker image")
    parser.add_argument("--keep", action="store_true", help="keep the runs' folders, with their logs")
    given = parser.parse_args()
    for name in set(given.checks) - set(CHECKS):
        parser.error(f"there is no check `{name}`; --help lists them")
    return given


def run_checks(given: argparse.Namespace) -> int:
    gpus, trainctl = find_gpus(), find_program(given.trainctl, "--trainctl")
    python = given.python if given.image else find_program(given.python, "--python")
    expect(not given.image or shutil.which("docker"), "--image needs the `docker` command")
    version = output_of([trainctl, "--version"]).strip()
    verdicts = []
    with working_folder(given.keep) as folder:
        machine = Machine(trainctl, python, given.image, gpus, folder)
        busy = ", ".join(machine.busy_gpus())
        expect(not busy, f"GPU {busy} is in use; choose idle ones with CUDA_VISIBLE_DEVICES")
        print(f"{version} on {len(gpus)} x {gpus[0].name}, driver {gpus[0].driver}, with {given.image or python}")
        for name in (name for name in CHECKS if name in (given.checks or CHECKS)):
            began, first_run = time.monotonic(), len(machine.runs)
            verdict, detail = attempt(CHECKS[name], machine)
            verdicts.append(verdict)
            if given.keep and verdict == "FAILED" and machine.runs[first_run:]:
                detail = f"{detail.rstrip()}\nSee {machine.runs[-1].folder}"
            detail = detail.strip().replace("\n", "\n    ")
            print(f"{verdict:<9}{name:<22}{time.monotonic() - began:4.0f} s  {detail}", flush=True)
    print(NEVER_TRIED)
    print(f"{verdicts.count('held')} held, {verdicts.count('FAILED')} failed, {verdicts.count('left out')} left out.")
    return int("FAILED" in verdicts)


def main() -> int:
    for number in (signal.SIGTERM, signal.SIGHUP):  # or the jobs would stay on the GPUs
        signal.signal(number, signal.default_int_handler)
    try:
        return run_checks(arguments())
    except (Failed, subprocess.TimeoutExpired) as why:
        print(f"gpu-check: {why}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
