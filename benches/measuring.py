"""Helpers that time a command and print the benchmarks' table."""

import contextlib
import math
import os
import subprocess
import time
from pathlib import Path


def run(folder: Path, *command: object) -> str:
    return subprocess.run([*map(str, command)], cwd=folder, check=True, capture_output=True, text=True).stdout


def timed(folder: Path, *command: object) -> float:
    began = time.perf_counter()
    run(folder, *command)
    return time.perf_counter() - began


def evict(files: list[Path]) -> None:
    for file in files:
        with file.open("rb") as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def peak_mebibytes(folder: Path, *command: str | Path) -> float:
    """Runs a command and samples its peak RSS. The figure from `wait` would include this interpreter's memory."""
    peak = 0
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with contextlib.suppress(IndexError):
                peak = int(Path(f"/proc/{process.pid}/status").read_text().split("VmHWM:")[1].split()[0])
            time.sleep(0.002)
    assert process.returncode == 0
    return peak / 1024


class Report:
    """A table of measurements, printed row by row. A row may have a target for its ratio."""

    def __init__(self) -> None:
        self.missed = False
        print("| Measure | trainctl | Baseline | Ratio | Target | |\n|---|---|---|---|---|---|")

    def row(
        self, name: str, ours: float, peers: float, unit: str, at_most: float = math.inf, at_least: float = 0
    ) -> None:
        ratio = ours / peers
        is_met = at_least <= ratio <= at_most
        self.missed |= not is_met
        target, verdict = "", ""
        if at_least or at_most < math.inf:
            target = f"≥ {at_least}" if at_least else f"≤ {at_most}"
            verdict = "met" if is_met else "MISSED"
        print(f"| {name} | {ours:.2f} {unit} | {peers:.2f} {unit} | {ratio:.3f} | {target} | {verdict} |", flush=True)
