"""Has Hugging Face's `datasets` convert one dataset into its cache, with the same call that the job would make.

Usage: hf_datasets.py REQUEST

REQUEST is a JSON object with the arguments of `main`.
"""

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

# A lower bound for the size of the cache, as a multiple of a source file's size.
SIZE_FACTORS = {".gz": 2.0, ".zst": 2.0, ".parquet": 1.2}
DEFAULT_SIZE_FACTOR = 0.8


def report(**fields: Any) -> None:
    os.write(1, f"\ntrainctl-report {json.dumps(fields)}\n".encode())


def delete_incomplete_cache(cache: Path) -> None:
    """Deletes what a conversion that was killed has left, after waiting for any that is still running.

    It takes the library's own lock. The lock file is never deleted, because that would let a second holder in.
    """
    lock = Path(f"{cache}_builder.lock")
    lock.parent.mkdir(parents=True, exist_ok=True)
    with lock.open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            report(waits_for=str(lock))
            fcntl.flock(file, fcntl.LOCK_EX)
        except OSError:  # This file system has no locks, so another process may still be converting.
            return
        shutil.rmtree(f"{cache}.incomplete", ignore_errors=True)


def check_free_space(cache: Path, sources: list[Path]) -> None:
    """Exits with an error if the cache for `sources` certainly does not fit."""
    needed = int(sum(file.stat().st_size * SIZE_FACTORS.get(file.suffix, DEFAULT_SIZE_FACTOR) for file in sources))
    free = shutil.disk_usage(cache.parent).free
    if needed > free:
        shortage = f"takes over {needed >> 20} MiB, and {cache.parent} has {free >> 20} MiB free"
        report(error=f"the cache {shortage}; make room, or set job.env.HF_DATASETS_CACHE")
        sys.exit(1)


def main(path: str, options: dict[str, Any], rebuild: bool) -> None:
    """`path` and `options` are the arguments of `load_dataset()`. With `rebuild`, an existing cache is replaced."""
    datasets: Any = importlib.import_module("datasets")
    load_parameters = inspect.signature(datasets.load_dataset).parameters
    builder_parameters = inspect.signature(datasets.load_dataset_builder).parameters
    # The builder takes every option except those that only load_dataset() knows.
    builder_options = {
        key: value for key, value in options.items() if key in builder_parameters or key not in load_parameters
    }
    builder = datasets.load_dataset_builder(path, **builder_options)
    cache = Path(builder.cache_dir).absolute()
    delete_incomplete_cache(cache)
    was_cached = (cache / "dataset_info.json").exists()
    if rebuild or not was_cached:
        files = [Path(file) for split in (builder.config.data_files or {}).values() for file in split]
        check_free_space(cache, [file for file in files if file.is_file()])
        # The number of processes is not part of the cache's key, so the job finds this cache whatever number it uses.
        options.setdefault("num_proc", min(len(files), len(os.sched_getaffinity(0)), 32) if len(files) > 3 else None)
    loaded = datasets.load_dataset(path, download_mode="reuse_cache_if_exists" if rebuild else None, **options)
    rows = loaded.num_rows
    report(
        cache=str(cache), rows=sum(rows.values()) if isinstance(rows, dict) else rows, built=rebuild or not was_cached
    )


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
