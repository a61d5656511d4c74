"""Measures hashing against b3sum, and how listing scales. Exits 1 if a ratio is outside its limit."""

from __future__ import annotations

import argparse
import json
import os
import pickle
import statistics
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

from measuring import Report, evict, peak_mebibytes, run, timed

MIB = 1 << 20
SHARDS = 8
ROUNDS = 9
CONFIG = 'name = "bench"\n[job]\nscript = "job.py"\n[checkpoints]\ndir = "ckpt"\nkeep_last = 3\nkeep_every = 100\n'


def make_run(root: Path, steps: int, shard_bytes: int) -> Path:
    """Creates a run with Megatron-Bridge checkpoints whose weights are random bytes."""
    folder = Path(tempfile.mkdtemp(dir=root))
    (folder / "trainctl.toml").write_text(CONFIG)
    names = [f"__{rank}_0.distcp" for rank in range(SHARDS)]
    pieces = {name: SimpleNamespace(relative_path=name, offset=0, length=shard_bytes) for name in names}
    metadata = pickle.dumps(SimpleNamespace(storage_data=pieces), 4)
    for step in range(1, steps + 1):
        checkpoint = folder / f"ckpt/iter_{step:07}"
        checkpoint.mkdir(parents=True)
        for name in names:
            (checkpoint / name).write_bytes(os.urandom(shard_bytes))
        (checkpoint / ".metadata").write_bytes(metadata)
        (checkpoint / "metadata.json").write_text("{}")
        (checkpoint / "run_config.yaml").write_text("checkpoint:\n  save_interval: 1\n")
        (checkpoint / "train_state.pt").write_text(f"step {step}")
    (folder / "ckpt/latest_train_state.pt").write_text(f"step {steps}")
    (folder / "ckpt/latest_checkpointed_iteration.txt").write_text(str(steps))
    os.sync()
    return folder


def hashing(trainctl: Path, b3sum: Path, root: Path, report: Report) -> None:
    small, large = (make_run(root, 1, total * MIB // SHARDS) for total in (256, 4096))
    files = sorted((large / "ckpt/iter_0000001").iterdir())
    verify = (trainctl, "checkpoints", "verify", "--deep")
    for folder in (small, large):
        run(folder, *verify)
    recorded = json.loads((large / "ckpt.trainctl/checksums/ckpt-iter_0000001.json").read_text())["files"]
    assert [file["blake3"] for file in recorded] == run(large, b3sum, "--no-names", *files).split()

    def speed(uncached: list[Path], *command: object) -> float:
        evict(uncached)
        return 4 / timed(large, *command)

    for cache, uncached in (("from the page cache", []), ("from the disk", files)):
        pairs = [(speed(uncached, *verify), speed(uncached, b3sum, *files)) for _ in range(ROUNDS)]
        ours, peers = (statistics.median(speeds) for speeds in zip(*pairs))
        report.row(f"`verify --deep` of 4 GiB {cache}, against `b3sum`", ours, peers, "GiB/s", at_least=0.9)
    peaks = [peak_mebibytes(folder, *verify) for folder in (large, small)]
    report.row("Peak RSS of verifying 4 GiB, against 256 MiB", peaks[0], peaks[1], "MiB", 1.25)


def listing(trainctl: Path, root: Path, report: Report) -> None:
    few, many = (make_run(root, steps, 16) for steps in (1000, 10_000))
    rows = json.loads(run(many, trainctl, "checkpoints", "list", "--json"))
    assert [row["health"] for row in rows] == ["complete"] * 10_000
    for line in ("checkpoints list", "prune --dry-run"):
        pairs = [(timed(many, trainctl, *line.split()), timed(few, trainctl, *line.split())) for _ in range(ROUNDS)]
        # Per checkpoint, so linear growth is a ratio of 1.
        large, small = (statistics.median(times) for times in zip(*pairs))
        report.row(f"`{line}` per checkpoint, of 10,000 against 1,000", large * 100, small * 1000, "µs", 1.2)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    for program in ("trainctl", "b3sum"):
        parser.add_argument(program, type=lambda path: Path(path).resolve())
    args = parser.parse_args()
    report = Report()
    # /tmp is often in memory.
    with tempfile.TemporaryDirectory(prefix="trainctl-bench-", dir="/var/tmp") as root:
        hashing(args.trainctl, args.b3sum, Path(root), report)
        listing(args.trainctl, Path(root), report)
    return int(report.missed)


if __name__ == "__main__":
    sys.exit(main())
