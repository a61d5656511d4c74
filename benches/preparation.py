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
MEGATRON_BYTES = 160_000_000
MB_PER_MIB = 1.048576


def medians(*measures: Callable[[], float], rounds: int = ROUNDS) -> list[float]:
    """Returns the median of each measure. They take turns, so that a busy moment affects all of them alike."""
    return [statistics.median(values) for values in zip(*([measure() for measure in measures] for _ in range(rounds)))]


def cpu_seconds(folder: Path, *command: object) -> float:
    before = sum(os.times()[2:4])
    run(folder, *command)
    return sum(os.times()[2:4]) - before


def own_figure(folder: Path, *command: object) -> float:
    return float(run(folder, *command).split()[-1])


def megabytes_of_text(jsonl: Path) -> float:
    with jsonl.open("rb") as lines:
        return sum(len(json.loads(line)["text"].encode()) for line in lines) / 1e6


class Tokenizing:
    """Runs trainctl and its peers in one folder, with one tokenizer."""

    def __init__(self, trainctl: Path, tokenizer: Path, folder: Path) -> None:
        self.trainctl, self.tokenizer, self.folder = trainctl, tokenizer, folder
        self.tiny = folder / "tiny.jsonl"
        self.tiny.write_text('{"text": "a"}')

    def ours(self, source: Path) -> list[str | Path]:
        flags: list[str | Path] = ["--tokenizer-model", self.tokenizer, "--append-eod", "--workers", "2"]
        return [self.trainctl, "data", "tokenize", "--output-prefix", "ours", *flags, "--input", source]

    def peer(self, name: str, jsonl: Path) -> list[str | Path]:
        return [sys.executable, PEERS, name, jsonl, self.tokenizer, name]

    def afresh(self, command: list[str | Path], measure: Callable[..., float] = timed) -> Callable[[], float]:
        def once() -> float:
            for file in [*self.folder.glob("ours*"), *self.folder.glob("gigatoken*")]:
                file.unlink()
            os.sync()
            return measure(self.folder, *command)

        return once

    def assert_same_bytes(self, source: Path, *files: str) -> None:
        run(self.folder, *self.ours(source))
        for file in files:
            ours = self.folder / f"ours_text_document{Path(file).suffix}"
            assert filecmp.cmp(ours, self.folder / file, shallow=False)

    def compare(self, label: str, jsonl: Path, parquet: Path | None, rounds: int, report: Report) -> None:
        """Megatron's method is run on at most MEGATRON_BYTES of the text, since it is slow."""
        megabytes, head = megabytes_of_text(jsonl), self.folder / "head.jsonl"
        with jsonl.open("rb") as lines:
            head.write_bytes(b"".join(lines.readlines(MEGATRON_BYTES)))
        upstream = megabytes_of_text(head) / own_figure(self.folder, *self.peer("upstream", head))
        self.assert_same_bytes(head, "upstream.bin", "upstream.idx")
        run(self.folder, *self.peer("gigatoken", jsonl))
        sources = {"JSON Lines": jsonl, **({"parquet": parquet} if parquet else {})}
        for source in sources.values():
            self.assert_same_bytes(source, "gigatoken.bin")

        measures = [self.afresh(self.ours(file), cpu_seconds) for file in (*sources.values(), self.tiny)]
        *wholes, start = medians(*measures, rounds=rounds)
        for kind, whole in zip(sources, wholes):
            name = f"{label}: text per CPU-second from {kind}, against Megatron's method"
            report.row(name, megabytes / (whole - start), upstream, "MB", at_least=40)
        pair = self.afresh(self.ours(jsonl)), self.afresh(self.peer("gigatoken", jsonl), own_figure)
        mine, theirs = medians(*pair, rounds=rounds)
        name = f"{label}: text per second including start-up, against gigatoken"
        report.row(name, megabytes / mine, megabytes / theirs, "MB", at_least=1)
        (peak,) = medians(self.afresh(self.ours(jsonl), peak_mebibytes), rounds=3)
        report.row(f"{label}: peak RSS, against the limit", peak * MB_PER_MIB, 400, "MB", 1)

    def scaling(self, jsonl: Path, report: Report) -> None:
        tenfold = self.folder / "tenfold.jsonl"
        with tenfold.open("wb") as copies:
            for _ in range(10):
                copies.write(jsonl.read_bytes())
        peaks = medians(*(self.afresh(self.ours(file), peak_mebibytes) for file in (jsonl, tenfold)), rounds=3)
        once, ten = (peak * MB_PER_MIB for peak in peaks)
        report.row("Peak RSS for ten times the text, against the limit", ten, 400, "MB", 1)
        report.row("Peak RSS for ten times the text, against the original text", ten, once, "MB", 1.1)
        once, ten = medians(self.afresh(self.ours(jsonl)), self.afresh(self.ours(tenfold)), rounds=3)
        report.row("Time per copy for ten times the text, against the original text", ten / 10, once, "s", 1.1)


def reading_ahead(trainctl: Path, vmtouch: Path, folder: Path, report: Report) -> None:
    """Measures the page-cache prewarm on the dataset that was tokenized last."""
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
        tokenizing, short = Tokenizing(args.trainctl, args.tokenizer, Path(folder)), args.corpus / "c.jsonl"
        tokenizing.compare("Long", args.corpus / "long.jsonl", None, 5, report)
        tokenizing.compare("Short", short, args.corpus / "c.zstd.parquet", ROUNDS, report)
        tokenizing.scaling(short, report)
        reading_ahead(args.trainctl, args.vmtouch, Path(folder), report)
    return int(report.missed)


if __name__ == "__main__":
    sys.exit(main())
