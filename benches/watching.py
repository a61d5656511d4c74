"""Measures the commands that show or use a run's history, on a log of 5 GB with a million steps.

Each must take under a second. The baseline is `grep` reading the log once. Exits 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import pty
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from datetime import datetime
from pathlib import Path

from browser import chromium
from measuring import Report, run, timed
from supervision import RIG, wait_for

STEPS = 1_000_000
ROUNDS = 5
ARGUMENTS = [
    "{{checkpoints.dir}}",
    f"--steps={2 * STEPS}",
    f"--quick-steps={STEPS}",
    "--step-time=1",
    "--save-interval=300000",
    "--all-fields",
    "--padding=4600",
    "--setting=seq_length: 4096",
]
CONFIG = f"""name = "bench"
job = {{ script = "trainer.py", python = "/usr/bin/python3", args = {ARGUMENTS} }}
checkpoints = {{ dir = "ckpt", keep_last = 2 }}
"""


def median_of(measure: Callable[[], float]) -> float:
    return statistics.median(measure() for _ in range(ROUNDS))


def top_seconds(folder: Path, trainctl: Path) -> float:
    """Returns the time until `top` has drawn the first dots of a curve."""
    ours, theirs = pty.openpty()
    began, screen = time.perf_counter(), b""
    command = ["sh", "-c", 'stty rows 40 cols 130; exec "$0" top', str(trainctl)]
    with subprocess.Popen(command, cwd=folder, stdin=theirs, stdout=theirs, start_new_session=True) as top:
        while not any("\u2801" <= character <= "\u28ff" for character in screen.decode(errors="ignore")):
            screen += os.read(ours, 1 << 16)
        seconds = time.perf_counter() - began
        top.terminate()
    os.close(ours)
    os.close(theirs)
    return seconds


def dashboard_seconds(folder: Path, trainctl: Path) -> tuple[float, float]:
    """Returns the time to open the run from the list of runs, and by its own link. Each is in a new browser."""
    runs = json.loads(run(folder, trainctl, "page-data", '{"what": "runs"}'))
    run_id = next(run_id for run_id, found in runs if found["config"] == str(folder / "trainctl.toml"))
    with subprocess.Popen(
        [trainctl, "dashboard"], cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as server:
        assert server.stdout
        link = server.stdout.readline().decode().strip()

        def seconds(is_from_the_list: bool) -> float:
            with chromium() as browser:
                if is_from_the_list:
                    browser.seconds_until(link, ".runs a")
                time.sleep(3)  # a browser is busy with itself at first
                return browser.seconds_until(f"{link}&runs={run_id}", ".drawn")

        try:
            return median_of(lambda: seconds(True)), median_of(lambda: seconds(False))
        finally:
            server.terminate()


def restart_seconds(folder: Path, trainctl: Path) -> float:
    """Crashes the job, and returns the time from its exit to the next launch."""
    (folder / "crash-once").touch()

    def time_of(name: str, attempt: int) -> float | None:
        events = json.loads(run(folder, trainctl, "events", "--json"))
        found = [event["at"] for event in events if event["event"] == name and event["attempt"] == attempt]
        return datetime.fromisoformat(found[0]).timestamp() if found else None

    wait_for(lambda: time_of("launched", 2), pause=0.5)
    return (time_of("launched", 2) or 0) - (time_of("exited", 1) or 0)


def measure(folder: Path, trainctl: Path) -> bool:
    log = Path(json.loads(run(folder, trainctl, "status", "--json"))["log_file"])
    store = log.parent.with_name("metrics.1")
    size, grep = log.stat().st_size, median_of(lambda: timed(folder, "grep", "-c", "lm loss", log))
    report = Report()

    def row(name: str, seconds: float) -> None:
        report.row(f"{name}, against `grep`", seconds, grep, "s", at_most=round(1 / grep, 3))

    for command in ("report", "report --json", "prune"):
        row(f"`{command}`", median_of(lambda: timed(folder, trainctl, *command.split())))  # noqa: B023
    row("`top`, until the loss is drawn", median_of(lambda: top_seconds(folder, trainctl)))
    from_the_list, by_link = dashboard_seconds(folder, trainctl)
    row("The dashboard, from the list of runs until the loss is drawn", from_the_list)
    row("The same by a link to the run, which includes loading the chart library", by_link)
    report.row(
        "`report --csv`, against `grep`", timed(folder, trainctl, "report", "--csv", "-o", "/dev/null"), grep, "s"
    )
    report.row(
        "The metrics store, against the log", sum(f.stat().st_size for f in store.iterdir()) / 1e6, size / 1e6, "MB"
    )
    shutil.rmtree(store)
    report.row(
        "`report` when it has to rebuild the store, against `grep`", timed(folder, trainctl, "report"), grep, "s"
    )

    row("From a crash to the next launch", restart_seconds(folder, trainctl))
    return report.missed


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("trainctl", type=lambda path: Path(path).resolve())
    trainctl = parser.parse_args().trainctl
    with tempfile.TemporaryDirectory(dir="/var/tmp") as name:
        folder = Path(name).resolve()
        shutil.copytree(RIG.with_name("scripted"), folder, dirs_exist_ok=True)
        (folder / "trainctl.toml").write_text(CONFIG + 'restart.backoff = "0s"\n')
        run(folder, trainctl, "start")
        try:
            wait_for(lambda: (json.loads(run(folder, trainctl, "status", "--json"))["step"] or 0) > STEPS + 45, pause=2)
            missed = measure(folder, trainctl)
        finally:
            with contextlib.suppress(subprocess.CalledProcessError):
                run(folder, trainctl, "kill")
                # The supervisor still writes to the folder for a moment after the job has gone.
                wait_for(lambda: json.loads(run(folder, trainctl, "status", "--json"))["supervisor_pid"] is None)
    sys.exit(missed)


if __name__ == "__main__":
    main()
