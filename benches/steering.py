"""Measures what the probe adds to a step of Megatron-Bridge when nothing is requested. Exits 1 if it is 1% or more."""

from __future__ import annotations

import argparse
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from measuring import Report, run
from recovery import attempt_logs, steps_in
from supervision import RIG

STEPS = 600
WARM_UP_STEPS = 100
ARGUMENTS = [".", f"train.train_iters={STEPS}", "checkpoint.save_interval=5000", "validation.eval_interval=5000"]


def step_milliseconds(trainctl: Path, has_probe: bool) -> float:
    """Runs the job once, and returns the median time of a step."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        subprocess.run(["cp", RIG / "bridge_job.py", RIG / "cpu_shim.py", folder], check=True)
        run(folder, sys.executable, "bridge_job.py", ".", "--make-data")
        job = f'script = "bridge_job.py"\npython = "{sys.executable}"\nnproc_per_node = 2\nargs = {ARGUMENTS}'
        (folder / "trainctl.toml").write_text(
            f'name = "bench"\n[job]\nframework = "megatron-bridge"\n{job}\nprobe = {str(has_probe).lower()}\n'
        )
        run(folder, trainctl, "start", "--foreground")
        events = "".join(file.read_text() for file in folder.glob(".runtime/trainctl/attempts/*/node0/probe.events"))
        assert (" steerable\n" in events) == has_probe
        return 1000 * statistics.median(seconds for _, seconds in steps_in(attempt_logs(folder))[WARM_UP_STEPS:])


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("trainctl", type=lambda path: Path(path).resolve())
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    # The two kinds of run alternate, so that a drift in the machine's speed affects both alike.
    rounds = [[step_milliseconds(args.trainctl, has_probe) for has_probe in (True, False)] for _ in range(args.rounds)]
    with_probe, without = zip(*rounds, strict=True)
    report = Report()
    name = "A step with the probe and its steering hook, against `job.probe = false`"
    report.row(name, statistics.median(with_probe), statistics.median(without), "ms", at_most=1.01)
    print(f"Single runs took {min(with_probe):.1f} to {max(with_probe):.1f} ms with the probe,", end=" ")
    print(f"and {min(without):.1f} to {max(without):.1f} ms without it.")
    sys.exit(report.missed)


if __name__ == "__main__":
    main()
