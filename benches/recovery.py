"""Measures what a failure costs Megatron-Bridge, against cold starts and other tools. Exits 1 if a target is missed."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import re
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from datetime import datetime
from pathlib import Path

from measuring import Report, run
from supervision import ENV, RIG, Run, bare_line, parent_of, proc, rank_zero_in, wait_for

ARGUMENTS = [".", "train.train_iters=5000", "checkpoint.save_interval=10", "validation.eval_interval=5000"]
# The shortest timeout that Bridge accepts. It is the baselines' only way to detect a hang.
ARGUMENTS += ["dist.distributed_timeout_minutes=1"]
STALL_TIMEOUT = "10s"
RUN_SECONDS = 120
CRASHES = {30: signal.SIGKILL, 60: signal.SIGKILL, 90: signal.SIGKILL}
WITH_HANGS = {30: signal.SIGKILL, 60: signal.SIGSTOP}
STEP_LINE = re.compile(r"iteration +(\d+)/.*?elapsed time per iteration \(ms\): ([\d.]+)")


def steps_in(logs: list[Path]) -> list[tuple[int, float]]:
    text = "".join(log.read_text(errors="replace") for log in logs if log.exists())
    return [(int(step), float(milliseconds) / 1000) for step, milliseconds in STEP_LINE.findall(text)]


def under_trainctl(trainctl: Path, folder: Path, image: str | None) -> Run:
    job = f'script = "bridge_job.py"\npython = "{sys.executable}"\nnproc_per_node = 2\nargs = {ARGUMENTS}'
    job += f'\nenv.STEP_SLEEP = "0.1"\n[watchdog]\nstall_timeout = "{STALL_TIMEOUT}"'
    return Run(trainctl, folder, image, job)


def attempt_logs(folder: Path) -> list[Path]:
    logs = folder.glob(".runtime/trainctl/attempts/*/node0/job.log")
    return sorted(logs, key=lambda log: int(log.parent.parent.name.split("-")[0]))


@contextlib.contextmanager
def bare(folder: Path, line: list[str], log: Path) -> Iterator[None]:
    with log.open("w") as output, subprocess.Popen(line, cwd=folder, stdout=output, stderr=output) as job:
        try:
            yield
        finally:
            ranks = [pid for pid in processes_in(folder) if pid != job.pid]
            job.terminate()
            for pid in ranks:
                with contextlib.suppress(OSError):
                    os.kill(pid, signal.SIGKILL)
    wait_for(lambda: not processes_in(folder))


def processes_in(folder: Path) -> list[int]:
    """Returns the processes that work in the temporary folder, which can only be this benchmark's jobs."""
    found = []
    for pid in (int(entry) for entry in os.listdir("/proc") if entry.isdigit()):
        with contextlib.suppress(OSError):
            found += [pid] if Path(f"/proc/{pid}/cwd").readlink() == folder and proc(pid, "cmdline") else []
    return found


def seconds_verifying(job: Run) -> float:
    events = json.loads(run(job.folder, job.trainctl, "events", "--json"))
    last = {event["event"]: datetime.fromisoformat(event["at"]).timestamp() for event in events}
    return last["resume_chosen"] - last["verifying"] if last.get("verifying", 0) > last["launching"] else 0.0


def seconds_to_restart(job: Run) -> float:
    def steps() -> int:
        return len(steps_in(attempt_logs(job.folder)[-1:]))

    with job.started():
        wait_for(lambda: steps() > 14)
        rank = rank_zero_in(job.folder)
        torchrun = Path(f"/proc/{parent_of(rank)}")
        os.kill(rank, signal.SIGKILL)
        wait_for(lambda: not torchrun.exists(), pause=0.002)
        began = time.perf_counter()
        wait_for(lambda: 0 < steps() < 14, pause=0.02)
        return time.perf_counter() - began


def restart(job: Run, image: str | None, rounds: int, report: Report) -> None:
    folder, ours, verifying, cold = job.folder, [], [], []
    for _ in range(rounds):
        took = seconds_to_restart(job)
        verifying.append(seconds_verifying(job))
        ours.append(took - verifying[-1])
        began = time.perf_counter()
        with bare(folder, bare_line(folder, image, ARGUMENTS), folder / "bare.log"):
            wait_for(lambda: steps_in([folder / "bare.log"]), pause=0.02)
            cold.append(time.perf_counter() - began)
    name = f"From torchrun's exit to the next step, against a cold start ({'Docker' if image else 'process'})"
    report.row(name, statistics.median(ours), statistics.median(cold), "s", 1.1)
    print(f"verifying the checkpoint, left out above: {1000 * statistics.median(verifying):.1f} ms", file=sys.stderr)


def kept_share(folder: Path, faults: dict[int, signal.Signals]) -> float:
    """Injects the faults, and returns the goodput: the percentage of time spent on steps that were kept."""
    began = time.monotonic()
    for second, fault in [*faults.items(), (RUN_SECONDS, None)]:
        time.sleep(max(0, began + second - time.monotonic()))
        if fault:
            with contextlib.suppress(LookupError):  # a peer that has given up
                os.kill(rank_zero_in(folder), fault)
    steps = steps_in([*attempt_logs(folder), folder / "bare.log", folder / "job.log"])
    return 100 * steps[-1][0] * statistics.median(seconds for _, seconds in steps) / RUN_SECONDS


def goodput(new_job: Callable[[], Run], name: str, faults: dict[int, signal.Signals], report: Report) -> None:
    job = new_job()
    with job.started():
        ours = kept_share(job.folder, faults)
    for peer in ("torchrun --max-restarts", "supervisord"):
        folder = new_job().folder
        line, log = bare_line(folder, None, ARGUMENTS), folder / "bare.log"
        if peer == "supervisord":
            program = (
                f"command = {' '.join(line)}\nautorestart = true\nredirect_stderr = true\nstdout_logfile = job.log"
            )
            (folder / "supervisord.conf").write_text(f"[supervisord]\nnodaemon = true\n[program:job]\n{program}")
            line = [str(ENV / "bin/supervisord"), "-c", "supervisord.conf"]
        else:
            line.insert(line.index("--standalone"), "--max-restarts=100")
        with bare(folder, line, log):
            theirs = kept_share(folder, faults)
        report.row(f"Goodput with {name}, against {peer}", ours, theirs, "%", at_least=1)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trainctl", type=lambda path: Path(path).resolve())
    parser.add_argument("--image", help="measure the restart in Docker too, with the test image")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    os.environ["STEP_SLEEP"] = "0.1"
    report = Report()
    with tempfile.TemporaryDirectory(prefix="trainctl-bench-") as root:
        template = Path(shutil.copytree(RIG, Path(root, "template")))
        run(template, sys.executable, "bridge_job.py", ".", "--make-data")

        def new_job(image: str | None = None) -> Run:
            folder = Path(shutil.copytree(template, tempfile.mkdtemp(dir=root), dirs_exist_ok=True))
            return under_trainctl(args.trainctl, folder, image)

        for image in [None, args.image] if args.image else [None]:
            restart(new_job(image), image, args.rounds, report)
        goodput(new_job, "three crashes", CRASHES, report)
        goodput(new_job, "a crash and a hang", WITH_HANGS, report)
    return int(report.missed)


if __name__ == "__main__":
    sys.exit(main())
