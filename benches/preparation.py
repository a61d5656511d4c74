"""Measures tokenizing against Megatron and gigatoken, and prewarming against vmtouch. Exits 1 if a target is missed."""

from __future__ import annotations

import argparse
import filecmp
import json
import os
import shutil
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from measuring import Report, evict, peak_mebibytes, run, timed

PEERS = Path(__file__).resolve().with_name("tokenizing_peers.py")
ROUNDS = 7


def medians(*measures: Callable[[], float], rounds: int = ROUNDS) -> list[float]:
    """Returns the median of each measure. They take turns, so that a busy moment affects all of them alike."""
    return [statistics.median(values) for values in zip(*([measure() for measure in measures] for _ in range(rounds)))]


def cpu_seconds(folder: Path, *command: object) -> float:
    before = sum(os.times()[2:4])
    run(folder, *command)
    return sum(os.times()[2:4]) - before


def own_figure(folder: Path, *command: object) -> float:
    return float(run(folder, *command).split()[-1])


def tokenizing(trainctl: Path, corpus: Path, tokenizer: Path, folder: Path, report: Report) -> None:
    jsonl, parquet = corpus / "c.jsonl", corpus / "c.zstd.parquet"
    with jsonl.open("rb") as lines:
        megabytes = sum(len(json.loads(line)["text"].encode()) for line in lines) / 1e6
    (folder / "tiny.jsonl").write_text('{"text": "a"}')

    def ours(*inputs: Path) -> list[str | Path]:
        flags: list[str | Path] = ["--tokenizer-model", tokenizer, "--append-eod", "--workers", "2"]
        return [trainctl, "data", "tokenize", "--output-prefix", "ours", *flags, "--input", *inputs]

    def peer(name: str) -> list[str | Path]:
        return [sys.executable, PEERS, name, jsonl, tokenizer, name]

    def afresh(command: list[str | Path], measure: Callable[..., float] = timed) -> Callable[[], float]:
        def once() -> float:
            for file in [*folder.glob("ours*"), *folder.glob("gigatoken*")]:
                file.unlink()
            os.sync()
            return measure(folder, *command)

        return once

    upstream = own_figure(folder, *peer("upstream"))
    run(folder, *peer("gigatoken"))
    for source in (jsonl, parquet):
        run(folder, *ours(source))
        for file in ("upstream.bin", "upstream.idx", "gigatoken.bin"):
            assert filecmp.cmp(folder / f"ours_text_document{Path(file).suffix}", folder / file, shallow=False)

    *wholes, start = medians(*(afresh(ours(file), cpu_seconds) for file in (jsonl, parquet, folder / "tiny.jsonl")))
    for kind, whole in zip(("JSON Lines", "parquet"), wholes):
        name = f"Text per CPU-second from {kind}, against Megatron's method"
        report.row(name, megabytes / (whole - start), megabytes / upstream, "MB", at_least=40)
    mine, theirs = medians(afresh(ours(jsonl)), afresh(peer("gigatoken"), own_figure))
    report.row(
        "Text per second including start-up, against gigatoken",
        megabytes / mine,
        megabytes / theirs,
        "MB",
        at_least=1,
    )

    tenfold = folder / "tenfold.jsonl"
    with tenfold.open("wb") as copies:
        for _ in range(10):
            copies.write(jsonl.read_bytes())
    peaks = medians(*(afresh(ours(file), peak_mebibytes) for file in (jsonl, tenfold)), rounds=3)
    once, ten = (peak * 1.048576 for peak in peaks)
    report.row("Peak RSS, against the limit", once, 400, "MB", 1)
    report.row("Peak RSS for ten times the text, against the limit", ten, 400, "MB", 1)
    report.row("Peak RSS for ten times the text, against the original text", ten, once, "MB", 1.1)
    once, ten = medians(afresh(ours(jsonl)), afresh(ours(tenfold)), rounds=3)
    report.row("Time per copy for ten times the text, against the original text", ten / 10, once, "s", 1.1)


def reading_ahead(trainctl: Path, vmtouch: Path, folder: Path, report: Report) -> None:
    """Measures the page-cache prewarm on the dataset that `tokenizing` wrote."""
    data = folder / "data"
    data.mkdir()
    files = [Path(shutil.move(file, data)) for file in folder.glob("ours*")]
    config = 'name = "bench"\n[job]\nscript = "job.py"\n[[prewarm]]\nkind = "page-cache"\npaths = ["data"]\n'
    (folder / "trainctl.toml").write_text(config)
    gigabytes = sum(file.stat().st_size for file in files) / 1e9

    def speed(*command: object) -> float:
        evict(files)
        return gigabytes / timed(folder, *command)

    ours, theirs = medians(lambda: speed(trainctl, "prewarm"), lambda: speed(vmtouch, "-t", "-m", "100G", data))
    report.row("The `page-cache` prewarm, against `vmtouch -t`", ours, theirs, "GB/s", at_least=1)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    for path in ("trainctl", "corpus", "tokenizer", "vmtouch"):
        parser.add_argument(path, type=lambda path: Path(path).resolve())
    args = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])  # gigatoken takes every core that it is given
    report = Report()
    with tempfile.TemporaryDirectory(prefix="trainctl-bench-", dir="/var/tmp") as folder:
        tokenizing(args.trainctl, args.corpus, args.tokenizer, Path(folder), report)
        reading_ahead(args.trainctl, args.vmtouch, Path(folder), report)
    return int(report.missed)


if __name__ == "__main__":
    sys.exit(main())
