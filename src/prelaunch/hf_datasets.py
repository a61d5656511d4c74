"""hf_datasets.py REQUEST: has Hugging Face's `datasets` convert a dataset into its cache, as the job would ask."""

from __future__ import annotations

import fcntl
import importlib
import inspect
import json
import os
import shutil
import sys
from pathlib import Path
from typing import Any

# How much larger than its source the cache is at least.
GROWTH = {".gz": 2.0, ".zst": 2.0, ".parquet": 1.2}


def report(**fields: Any) -> None:
    os.write(1, f"\ntrainctl-report {json.dumps(fields)}\n".encode())


def clear_what_a_killed_conversion_left(cache: Path) -> None:
    """Waits its turn at the library's own lock, which is never deleted: that would let a second holder in."""
    lock = Path(f"{cache}_builder.lock")
    lock.parent.mkdir(parents=True, exist_ok=True)
    with lock.open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            report(waits_for=str(lock))
            fcntl.flock(file, fcntl.LOCK_EX)
        except OSError:  # with no locks here, it may be somebody's work in progress
            return
        shutil.rmtree(f"{cache}.incomplete", ignore_errors=True)


def check_room(cache: Path, sources: list[Path]) -> None:
    needed = int(sum(file.stat().st_size * GROWTH.get(file.suffix, 0.8) for file in sources))
    free = shutil.disk_usage(cache.parent).free
    if needed > free:
        room = f"takes over {needed >> 20} MiB, and {cache.parent} has {free >> 20} MiB free"
        report(error=f"the cache {room}; make room, or set job.env.HF_DATASETS_CACHE")
        sys.exit(1)


def main(path: str, options: dict[str, Any], rebuild: bool) -> None:
    datasets: Any = importlib.import_module("datasets")
    loading, building = (
        inspect.signature(f).parameters for f in (datasets.load_dataset, datasets.load_dataset_builder)
    )
    for_the_builder = {key: value for key, value in options.items() if key in building or key not in loading}
    builder = datasets.load_dataset_builder(path, **for_the_builder)
    cache = Path(builder.cache_dir).absolute()
    clear_what_a_killed_conversion_left(cache)
    was_there = (cache / "dataset_info.json").exists()
    if rebuild or not was_there:
        files = [Path(file) for split in (builder.config.data_files or {}).values() for file in split]
        check_room(cache, [file for file in files if file.is_file()])
        # It is not in the cache's key.
        options.setdefault("num_proc", min(len(files), len(os.sched_getaffinity(0)), 32) if len(files) > 3 else None)
    loaded = datasets.load_dataset(path, download_mode="reuse_cache_if_exists" if rebuild else None, **options)
    rows = loaded.num_rows
    report(
        cache=str(cache), rows=sum(rows.values()) if isinstance(rows, dict) else rows, built=rebuild or not was_there
    )


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
