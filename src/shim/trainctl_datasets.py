"""Records which samples each step of a Megatron job reads, for `trainctl data at-step`.

When the job has built its training data loader, rank 0 appends one line of JSON to a file in its node's folder. The
line names the datasets and their index files, and gives the first sample and the size of every batch to come. If the
samples cannot be traced to documents, it gives the reason instead. `src/data/samples/record.rs` reads the file.

Like the rest of the probe, this must never break the job, and must run on Python 3.7.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import json
import os
import sys
import zlib
from typing import Any, Callable

_FORMAT = 1
_FILE = "datasets.jsonl"
# A blend index that Megatron does not store is described in blocks of this many samples.
_BLOCK_SAMPLES = 1 << 20
# These classes find a sample's documents through the three index files, and in no other way.
_KNOWN_DATASETS = ("GPTDataset", "GPTFIMDataset")


class _Untraceable(Exception):
    """The job's samples cannot be traced to documents. The message tells the user why."""


def _describe_dataset(dataset: Any) -> dict[str, Any]:
    """Describes the dataset that cuts one prefix into samples."""
    kind = type(dataset).__name__
    if getattr(getattr(dataset, "config", None), "mock", False):
        raise _Untraceable("it trains on mock data, which has no documents; give the job a dataset")
    if kind not in _KNOWN_DATASETS:
        raise _Untraceable(f"its data is a {kind}, and only Megatron's GPTDataset can be traced")
    prefix = str(dataset.dataset_path)
    if "://" in prefix:
        raise _Untraceable(f"{prefix} is in object storage; train from a copy on a file system")
    cache = dataset.config.path_to_cache or os.path.join(prefix, "cache", f"{kind}_indices")
    return {
        "prefix": os.path.join(os.path.realpath(os.path.dirname(prefix)), os.path.basename(prefix)),
        "sizes": [os.path.getsize(f"{prefix}.{extension}") for extension in ("bin", "idx")],
        "index": _index_path(cache, dataset, dataset.index_split),
    }


def _index_path(cache: str, dataset: Any, split: Any) -> str:
    """Returns what the paths of a dataset's index files begin with."""
    name = f"{dataset.unique_description_hash}-{type(dataset).__name__}-{split.name}"
    return os.path.join(os.path.realpath(cache), name)


def _describe_blend(blend: Any) -> dict[str, Any]:
    continued = getattr(blend, "trainctl_continued", {})  # from trainctl_blend.py
    if blend.config.path_to_cache and not continued:
        return {"stored": {"index": _index_path(blend.config.path_to_cache, blend, blend.split)}}

    # The index is only in memory, and takes ten bytes for each sample. This is enough to compute any block of it again,
    # and to check the result.
    numpy = sys.modules["numpy"]
    index = blend.dataset_index[continued.get("start", 0) :]
    counts = numpy.zeros(len(blend.datasets), "int64")
    blocks = []
    for start in range(0, len(index), _BLOCK_SAMPLES):
        block = index[start : start + _BLOCK_SAMPLES].astype("<i2")
        blocks.append({"counts": counts.tolist(), "crc32": zlib.crc32(block.tobytes())})
        counts += numpy.bincount(block, minlength=len(counts))
    # The weights are strings, because a JSON parser may round a number differently.
    weights = [repr(float(weight)) for weight in blend.weights]
    computed = {"weights": weights, "samples": len(index), "block_samples": _BLOCK_SAMPLES, "blocks": blocks}
    return {"computed": {**computed, "continued": continued or None}}


def _tokenizer_path(config: Any) -> str | None:
    """Returns the file or folder of the job's tokenizer, if it has one."""
    path = getattr(config.tokenizer, "unique_identifiers", {}).get("tokenizer_path")
    if isinstance(path, list) and path:  # megatron-core 0.15
        path = path[0]
    return os.path.realpath(path) if isinstance(path, str) and os.path.exists(path) else None


def _batch_size_function() -> Callable[[int], int]:
    """Returns a function from the number of consumed samples to the size of the next batch."""
    # Asking the calculator changes its state, so the job's own must be left alone.
    calculator = copy.copy(sys.modules["megatron.core.num_microbatches_calculator"]._GLOBAL_NUM_MICROBATCHES_CALCULATOR)

    def batch_size(consumed: int) -> int:
        calculator.update(consumed, consistency_check=False)
        return int(calculator.get_current_running_global_batch_size())

    return batch_size


def plan_batches(steps: int, samples: int, consumed: int) -> list[dict[str, int]]:
    """Divides the next `steps` steps into stretches of one batch size each, for as long as `samples` samples last."""
    batch_size = _batch_size_function()
    batches = []
    while steps > 0 and batch_size(consumed) <= samples:
        size = batch_size(consumed)
        # Megatron lets the size only grow, so a binary search finds how many steps have this one.
        low, high = 1, min(steps, samples // size)
        while low < high:
            middle = (low + high + 1) // 2
            if batch_size(consumed + (middle - 1) * size) == size:
                low = middle
            else:
                high = middle - 1
        batches.append({"steps": low, "size": size})
        steps -= low
        samples -= low * size
        consumed += low * size
    return batches


def _describe_loader(loader: Any) -> dict[str, Any]:
    sampler = getattr(loader, "batch_sampler", None)
    kind = type(sampler).__name__
    if kind != "MegatronPretrainingSampler":
        name = {"MegatronPretrainingRandomSampler": "cyclic", "MegatronPretrainingBatchSampler": "batch"}.get(kind)
        raise _Untraceable(f"its dataloader_type is `{name or 'external'}`, and only the order of `single` is known")
    is_blend = type(loader.dataset).__name__ == "BlendedDataset"
    datasets = loader.dataset.datasets if is_blend else [loader.dataset]
    return {
        "datasets": [_describe_dataset(dataset) for dataset in datasets],
        "blend": _describe_blend(loader.dataset) if is_blend else None,
        "first_sample": int(loader.batch_sampler.consumed_samples),
        "extra_tokens": int(getattr(datasets[0].config, "add_extra_token_to_sequence", True)),
        "sequence_length": int(datasets[0].config.sequence_length),
        "tokenizer": _tokenizer_path(datasets[0].config),
    }


class _Recorder:
    """Writes the record, and then checks at each step that the job's count of samples agrees with it."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._unwritten = b""
        # The step that is being trained, the samples that were consumed before it, and the batches from it on.
        self._step = 0
        self._consumed = 0
        self._batches: list[dict[str, int]] = []

    def record(self, loader: Any, step: int, last_step: int, consumed: int) -> None:
        """Records the loader of a job that has trained `step` steps so far."""
        if loader is None or sys.modules["torch.distributed"].get_rank() != 0:
            return
        self._step, self._consumed, self._batches = step + 1, consumed, []
        try:
            data = _describe_loader(loader)
            samples_left = len(loader.dataset) - data["first_sample"]
            self._batches = data["batches"] = plan_batches(last_step - step, samples_left, consumed)
            self._append({"data": data})
        except _Untraceable as reason:
            self._append({"untraceable": str(reason)})
        except Exception as error:
            self._append({"untraceable": f"the probe does not understand this version of Megatron ({error!r})"})

    def check(self, consumed: int) -> None:
        """Called before each step, possibly more than once, with the job's count of consumed samples."""
        if self._unwritten:
            self._write()
        if not self._batches or consumed == self._consumed:
            return
        current = self._batches[0]
        if consumed != self._consumed + current["size"]:
            self._batches = []
            self._append({"untraceable": f"its count of samples left the batch size's schedule at step {self._step}"})
            return
        self._step += 1
        self._consumed = consumed
        current["steps"] -= 1
        if not current["steps"]:
            del self._batches[0]

    def _append(self, order: dict[str, Any]) -> None:
        self._unwritten += json.dumps({"format": _FORMAT, "first_step": self._step, "order": order}).encode() + b"\n"
        self._write()

    def _write(self) -> None:
        """Writes what is waiting. After a failure, the next step tries again."""
        with contextlib.suppress(OSError):
            file = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
            try:
                while self._unwritten:
                    self._unwritten = self._unwritten[os.write(file, self._unwritten) :]
                os.fchmod(file, 0o644)  # the run's owner may not be the job's user
            finally:
                os.close(file)


def _call_after(module_name: str, name: str, hook: Callable[..., None]) -> None:
    """Makes a module's function pass its result and its arguments to `hook`, whose errors are swallowed."""
    module = sys.modules.get(module_name)
    original = getattr(module, name, None)
    if original is None:
        return

    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        with contextlib.suppress(Exception):
            hook(result, *args, **kwargs)
        return result

    setattr(module, name, call)


def install(node_folder: str) -> None:
    """Called once in each rank, as `pretrain()` begins."""
    recorder = _Recorder(os.path.join(node_folder, _FILE))

    def record_bridge(loaders: Any, cfg: Any, train_state: Any, *_: Any, **__: Any) -> None:
        recorder.record(loaders[0], train_state.step, cfg.train.train_iters, train_state.consumed_train_samples)

    def record_megatron_lm(loaders: Any, *_: Any, **__: Any) -> None:
        training = sys.modules["megatron.training.training"]
        # Older versions keep both the settings and the counters in `args`.
        args = training.get_args()
        state = training.get_train_state() if hasattr(training, "get_train_state") else args
        settings = training.get_run_config().train if hasattr(training, "get_run_config") else args
        # Each phase has its own data, and the job exits at the end of one.
        phase_ends = [
            step for step in getattr(args, "phase_transition_iterations", None) or [] if step > state.iteration
        ]
        last_step = min([settings.train_iters, *phase_ends])
        recorder.record(loaders[0], state.iteration, last_step, state.consumed_train_samples)

    def check(_: None, consumed_samples: int, *__: Any, **___: Any) -> None:
        recorder.check(consumed_samples)

    _call_after("megatron.bridge.data.loaders", "build_train_valid_test_data_loaders", record_bridge)
    _call_after("megatron.training.training", "build_train_valid_test_data_loaders", record_megatron_lm)
    # Both loops call this at the top of every step, including a step that they skip.
    for loop in ("megatron.bridge.training.train", "megatron.training.training"):
        _call_after(loop, "update_num_microbatches", check)
