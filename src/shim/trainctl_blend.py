"""Keeps count of what a Megatron job has read from each dataset, and implements `data.on_change = "continue"`.

Megatron's only record of its place in the data is one count of samples. Under new weights, that count stands for other
places in the datasets. The *data state* holds what is missing: where each dataset stood when the weights last changed.
trainctl stores it with the checkpoints, and hands it to the next attempt in the node's folder.
`src/domain/data_state.rs` describes its fields.

To continue, the job gets a blend that applies the new weights only from the checkpoint's sample on, and that reads each
dataset in its earlier order. The count of samples is untouched, and so is every schedule that depends on it.

Without that key, this only watches and never breaks the job. With it, an error ends the job, which would otherwise
repeat data unnoticed. This must run on Python 3.7.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import importlib
import json
import os
import sys
import tempfile
from typing import Any, Callable, Dict, List

_FORMAT = 1
# These three are the same as in src/shim/data_state.rs.
_HANDOVER_FILE = "data-handover.json"
_STATE_FILE = "data-state.json"
_CONTINUES = "TRAINCTL_CONTINUE_DATA" in os.environ
_DATASETS = "megatron.core.datasets"
# The index is filled in blocks of this many samples, to keep the temporary arrays small.
_BLOCK_SAMPLES = 1 << 22

Record = Dict[str, Any]
PlanBatches = Callable[[int, int, int], List[Dict[str, int]]]


class _CannotContinue(Exception):
    """The job's place in its data is unknown. The message tells the user why."""


def _blend_indices(weights: list[float], start: int, end: int) -> tuple[Any, Any]:
    """Returns Megatron's two indexes of a blend that begins at the sample `start`."""
    numpy = sys.modules["numpy"]
    datasets, samples = numpy.zeros(end, "int16"), numpy.zeros(end, "int64")
    helpers = importlib.import_module(f"{_DATASETS}.helpers")
    helpers.build_blending_indices(datasets[start:], samples[start:], weights, len(weights), end - start, False)
    return datasets, samples


def _in_use(state: Record) -> list[Record]:
    return [dataset for dataset in state["datasets"] if dataset["weight"] > 0]


def _moved_to(state: Record, sample: int) -> list[Record]:
    """Returns the state's datasets, with the offsets that they have reached once the job has read `sample` samples."""
    moved = {**state, "datasets": [dict(dataset) for dataset in state["datasets"]]}
    used = _in_use(moved)
    weights, samples = [dataset["weight"] for dataset in used], sample - state["start"]
    if _CONTINUES:
        counts = sys.modules["numpy"].bincount(_blend_indices(weights, 0, samples)[0], minlength=len(used))
    else:
        # This is right to within a sample or two, and costs no time in a job that has not asked for anything.
        counts = [round(weight * samples) for weight in weights]
    for dataset, count in zip(used, counts):
        dataset["offset"] += int(count)
    return list(moved["datasets"])


def _counterparts(datasets: list[Record], earlier: list[Record]) -> list[Record | None]:
    """Finds each dataset among the earlier ones. One that has been moved is known by its name and its size."""
    by_path = {(old["prefix"], *old["sizes"]): old for old in earlier}
    exact = [by_path.pop((dataset["prefix"], *dataset["sizes"]), None) for dataset in datasets]
    by_name: dict[tuple[Any, ...], list[Record]] = {}
    for old in by_path.values():
        by_name.setdefault((os.path.basename(old["prefix"]), *old["sizes"]), []).append(old)

    def moved(dataset: Record) -> Record | None:
        alike = by_name.get((os.path.basename(dataset["prefix"]), *dataset["sizes"]), [])
        return alike.pop(0) if alike else None

    return [old or moved(dataset) for old, dataset in zip(exact, datasets)]


def _describe(train: Any, total_samples: int) -> Record:
    """Returns the state of training data that is read in Megatron's own order, from its beginning."""
    is_blend = type(train).__name__ == "BlendedDataset"
    parts = train.datasets if is_blend else [train]
    config = parts[0].config
    if config.mock or type(parts[0]).__name__ not in ("GPTDataset", "GPTFIMDataset"):
        raise _CannotContinue("it does not train on Megatron's GPTDataset")
    low, high = _training_split(config)
    datasets = []
    for part, weight in zip(parts, train.weights if is_blend else [1]):
        path = str(part.dataset_path)
        sizes = [os.path.getsize(f"{path}.{extension}") for extension in ("bin", "idx")]
        dataset = {
            "path": path,
            "prefix": os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path)),
            "sizes": sizes,
            "tokens": int(sizes[0] // part.dataset.index.dtype_size * (high - low)),
            "built_for": part.num_samples or 1,
        }
        datasets.append({**dataset, "share": float(weight), "weight": float(weight), "offset": 0, "excess": 0})
    return {
        "format": _FORMAT,
        "sequence_length": int(config.sequence_length),
        "shuffle": f"seed {config.random_seed}, split {low}-{high}",
        "total_samples": total_samples,
        "start": 0,
        "is_continued": False,
        "datasets": datasets,
    }


def _training_split(config: Any) -> tuple[float, float]:
    """The part of each dataset's documents that is trained on."""
    low, high = config.split_matrix[0] if config.blend else (0, 1)
    return float(low), float(high)


def _has_same_shares(own: Record, earlier: Record) -> bool:
    found = _counterparts(own["datasets"], earlier["datasets"])
    given = [dataset for dataset in earlier["datasets"] if dataset["share"] > 0]
    shares = [[dataset["share"] for dataset in datasets] for datasets in (given, own["datasets"])]
    return found == given and shares[0] == shares[1]


def _with_unused(datasets: list[Record], earlier: list[Record], found: list[Record | None]) -> list[Record]:
    """Adds the earlier datasets that are now out of the mix, since they may come back."""
    matched = {id(old) for old in found}
    return datasets + [{**old, "share": 0.0, "weight": 0.0} for old in earlier if id(old) not in matched]


def _keeping_weights(own: Record, earlier: Record) -> Record:
    """The state of a job that has the earlier attempt's mix, and goes on exactly as that would have."""
    found = _counterparts(own["datasets"], earlier["datasets"])
    pairs = [(new, old) for new, old in zip(own["datasets"], found) if old]
    datasets = [{**old, "path": new["path"], "prefix": new["prefix"]} for new, old in pairs]
    # A longer run may need more epochs of a dataset, and Megatron would then shuffle it differently.
    is_continued = earlier["is_continued"] or any(new["built_for"] != old["built_for"] for new, old in pairs)
    datasets = _with_unused(datasets, earlier["datasets"], found)
    return {**own, "start": earlier["start"], "is_continued": is_continued, "datasets": datasets}


def _in_megatrons_order(own: Record, earlier: Record, earlier_sample: int, sample: int) -> Record:
    """The state of a job that jumps to wherever its count of samples falls in the new blend."""
    scale = earlier["sequence_length"] / own["sequence_length"]
    reached = [
        {**old, "excess": round((old["offset"] + old["excess"]) * scale) - old["offset"]}
        for old in _moved_to(earlier, earlier_sample)
    ]
    if _shuffling(own) != _shuffling(earlier):
        reached = [{**old, "offset": 0, "excess": old["offset"] + old["excess"]} for old in reached]
    found = _counterparts(own["datasets"], reached)
    datasets = [
        {**new, "excess": (old["offset"] + old["excess"] if old else 0) - jumped["offset"]}
        for new, jumped, old in zip(own["datasets"], _moved_to(own, sample), found)
    ]
    return {**own, "datasets": _with_unused(datasets, reached, found)}


def _shuffling(state: Record) -> str:
    """What decides the samples of a dataset and their order, apart from its number of epochs."""
    return f"sequence length {state['sequence_length']}, {state['shuffle']}"


def _with_new_weights(own: Record, earlier: Record, earlier_sample: int, sample: int, categories: Record) -> Record:
    """The state of a job whose weights apply from `sample` on, to the data that has not been read."""
    reached = _moved_to(earlier, earlier_sample)
    found = _counterparts(own["datasets"], reached)
    datasets = [
        # A new dataset is built for one epoch, so that nothing in it is repeated before all of it has been read.
        {**new, **({key: old[key] for key in ("built_for", "offset", "excess")} if old else {"built_for": 1})}
        for new, old in zip(own["datasets"], found)
    ]
    by_category: dict[str, list[Record]] = {}
    for dataset in datasets:
        by_category.setdefault(categories.get(dataset["prefix"], dataset["prefix"]), []).append(dataset)
    for members in by_category.values():
        _favour_unread(members, own["sequence_length"], max(1, own["total_samples"] - sample))
    return {**own, "start": sample, "is_continued": True, "datasets": _with_unused(datasets, reached, found)}


def _favour_unread(members: list[Record], sequence_length: int, samples_left: int) -> None:
    """Divides a category's share among its datasets by what each has left, and anything beyond that by their sizes."""
    share = sum(dataset["share"] for dataset in members)
    needed = share * samples_left
    sizes = [max(1, (dataset["tokens"] - 1) // sequence_length) for dataset in members]
    unread = [max(0, size - dataset["offset"]) for size, dataset in zip(sizes, members)]
    first_epoch = min(1.0, needed / max(1, sum(unread)))
    later_epochs = max(0.0, needed - sum(unread)) / sum(sizes)
    for dataset, size, left in zip(members, sizes, unread):
        dataset["weight"] = share * (left * first_epoch + size * later_epochs) / needed


def _build_continued(builder: Any, state: Record, own: Any) -> Any:
    """Builds the blend that `state` describes. Every rank calls this, since Megatron's builder waits for them all."""
    used = _in_use(state)
    # These two settings assume that every index is in the cache, and the prewarm builds only Megatron's own.
    builder = copy.copy(builder)
    builder.config = copy.copy(builder.config)
    builder.config.fast_cache_load = builder.config.defer_npy_index_mmap = False
    split = [_training_split(builder.config), None, None]
    sizes = [[dataset["built_for"], 0, 0] for dataset in used]
    parts = builder._build_megatron_datasets_parallel([dataset["path"] for dataset in used], split, sizes)[0]
    if own is None:
        return None
    numpy = sys.modules["numpy"]
    weights, start = [dataset["weight"] for dataset in used], state["start"]
    offsets = numpy.array([dataset["offset"] for dataset in used])
    lengths = numpy.array([len(part) for part in parts])
    chosen, samples = _blend_indices(weights, start, max(len(own), start))
    for first in range(start, len(samples), _BLOCK_SAMPLES):
        block = slice(first, first + _BLOCK_SAMPLES)
        # A dataset that has been read to its end begins again.
        samples[block] = (samples[block] + offsets[chosen[block]]) % lengths[chosen[block]]

    # The constructor is passed over, because all that it does is to build other indexes.
    blend = object.__new__(importlib.import_module(f"{_DATASETS}.blended_dataset").BlendedDataset)
    vars(blend).update(datasets=parts, weights=weights, size=len(samples), config=builder.config)
    vars(blend).update(split=parts[0].index_split, dataset_index=chosen, dataset_sample_index=samples)
    blend.trainctl_continued = {"start": start, "offsets": offsets.tolist(), "lengths": lengths.tolist()}
    return blend


class _Tracker:
    """Works out the attempt's state when the job builds its training data, and writes it to the node's folder."""

    def __init__(self, node_folder: str, plan_batches: PlanBatches) -> None:
        self._folder = node_folder
        self._plan_batches = plan_batches
        self._state: Record | None = None
        # The job's counters and settings, while it is building its data loaders.
        self.resume: Record | None = None

    def _read(self, name: str) -> Record:
        with open(os.path.join(self._folder, name), "rb") as file:
            return dict(json.load(file))

    def _write(self, state: Record) -> None:
        descriptor, path = tempfile.mkstemp(dir=self._folder)
        with open(descriptor, "w") as file:
            json.dump(state, file)
            file.flush()
            os.fchmod(descriptor, 0o644)  # the run's owner may not be the job's user
            os.fsync(descriptor)
        os.replace(path, os.path.join(self._folder, _STATE_FILE))

    def _earlier(self, handover: Record, step: int, sample: int) -> tuple[Record | None, int]:
        """Returns the state of the attempt that wrote the job's checkpoint, and its count of samples at that point."""
        if sample == 0:
            # A fork that has only its parent's weights counts from 0 again.
            parent = handover.get("parent")
            return (parent["state"], parent["sample"]) if parent else (None, 0)
        # At any other step than the expected one, the job has loaded a non-persistent checkpoint.
        earlier = handover["checkpoint" if step == handover["step"] else "latest"]
        return (earlier if earlier and earlier["first_sample"] <= sample else None), sample

    def _decide(self, train: Any, total_samples: int, resume: Record) -> Record:
        if resume["unsupported"]:
            raise _CannotContinue(resume["unsupported"])
        own, sample = _describe(train, total_samples), resume["sample"]
        handover = self._read(_HANDOVER_FILE)
        earlier, earlier_sample = self._earlier(handover, resume["step"], sample)
        if earlier is None:
            return own
        is_comparable = _shuffling(own) == _shuffling(earlier)
        if is_comparable and earlier_sample == sample and _has_same_shares(own, earlier):
            kept = _keeping_weights(own, earlier)
            # The weights within a category suit only the length of the run for which they were worked out.
            weights_still_suit = not earlier["is_continued"] or earlier["total_samples"] == total_samples
            if not kept["is_continued"] or (_CONTINUES and weights_still_suit):
                return kept
        if _CONTINUES and is_comparable:
            return _with_new_weights(own, earlier, earlier_sample, sample, handover["categories"])
        state = _in_megatrons_order(own, earlier, earlier_sample, sample)
        if _CONTINUES:
            state["warning"] = _warning(f"it had {_shuffling(earlier)}, and now has {_shuffling(own)}")
        return state

    def _new_state(self, train: Any, total_samples: int, resume: Record) -> Record:
        state = self._decide(train, total_samples, resume)
        step, sample = resume["step"], resume["sample"]
        batches = self._plan_batches(resume["last_step"] - step, len(train) - sample, sample)
        return {**state, "first_step": step, "first_sample": sample, "batches": batches}

    def _state_before_a_restart(self, resume: Record) -> Record | None:
        """If torchrun has restarted the ranks within this attempt, their state still holds."""
        try:
            state = self._read(_STATE_FILE)
        except FileNotFoundError:
            return None
        return state if state["first_sample"] <= resume["sample"] else None

    def _begin(self, train: Any, total_samples: int, resume: Record) -> Record:
        """Rank 0 decides, since not every rank has the datasets. To continue, it tells the others."""
        distributed = sys.modules["torch.distributed"]
        shared: list[Record] = [{}]
        if distributed.get_rank() == 0:
            try:
                shared = [self._state_before_a_restart(resume) or self._new_state(train, total_samples, resume)]
            except _CannotContinue as reason:
                shared = [{"warning": _warning(str(reason))}]
            if _CONTINUES and "warning" in shared[0]:
                print(f"trainctl: {shared[0]['warning']}", flush=True)
        if _CONTINUES:
            distributed.broadcast_object_list(shared, src=0)
        # Every node keeps the state, because torchrun may give rank 0 to another one when it restarts the ranks.
        if "datasets" in shared[0] and os.environ.get("LOCAL_RANK", "0") == "0":
            self._write(shared[0])
        return shared[0]

    def after_build(self, builder: Any, splits: Any) -> Any:
        """Returns the datasets that the job should use in place of the `splits` that `builder` has built."""
        if self.resume is None or not builder.sizes[0]:
            return splits
        # With virtual pipeline stages, the job builds its data once for each stage.
        if self._state is None:
            self._state = self._begin(splits[0], int(builder.sizes[0]), self.resume)
        if not self._state.get("is_continued"):
            return splits
        return [_build_continued(builder, self._state, splits[0]), *splits[1:]]


def _warning(reason: str) -> str:
    return f"the job reads its data in Megatron's own order in spite of data.on_change, because {reason}"


def _unless_continuing() -> contextlib.AbstractContextManager[None]:
    """Swallows errors, unless the user relies on this hook."""
    return contextlib.nullcontext() if _CONTINUES else contextlib.suppress(Exception)


def _resume_point(step: int, sample: int, last_step: int, loader: str | None, has_phases: bool = False) -> Record:
    unsupported = None
    if loader not in (None, "single"):
        unsupported = f"its dataloader_type is `{loader}`, not `single`"
    elif has_phases:
        unsupported = "it has phase_transition_iterations"
    return {"step": int(step), "sample": int(sample), "last_step": int(last_step), "unsupported": unsupported}


def _of_bridge(cfg: Any, train_state: Any, *_: Any, **__: Any) -> Record:
    counters = train_state.step, train_state.consumed_train_samples
    return _resume_point(*counters, cfg.train.train_iters, cfg.dataset.dataloader_type)


def _of_megatron_lm(*_: Any, **__: Any) -> Record:
    training = sys.modules["megatron.training.training"]
    # Older versions keep both the settings and the counters in `args`.
    args = training.get_args()
    state = training.get_train_state() if hasattr(training, "get_train_state") else args
    settings = training.get_run_config().train if hasattr(training, "get_run_config") else args
    has_phases = bool(getattr(args, "phase_transition_iterations", None))
    counters = state.iteration, state.consumed_train_samples
    return _resume_point(*counters, settings.train_iters, args.dataloader_type, has_phases)


def _hook_loaders(module: Any, tracker: _Tracker, resume_point: Callable[..., Record]) -> None:
    build_loaders = module.build_train_valid_test_data_loaders

    @functools.wraps(build_loaders)
    def call(*args: Any, **kwargs: Any) -> Any:
        with _unless_continuing():
            tracker.resume = resume_point(*args, **kwargs)
        try:
            return build_loaders(*args, **kwargs)
        finally:
            tracker.resume = None

    module.build_train_valid_test_data_loaders = call


def install(node_folder: str, plan_batches: PlanBatches) -> None:
    """Called once in each rank, as `pretrain()` begins. `plan_batches` is the one in trainctl_datasets.py."""
    tracker = _Tracker(node_folder, plan_batches)
    builder = importlib.import_module(f"{_DATASETS}.blended_megatron_dataset_builder").BlendedMegatronDatasetBuilder
    build = builder.build

    @functools.wraps(build)
    def build_and_track(self: Any) -> Any:
        splits = build(self)
        with _unless_continuing():
            return tracker.after_build(self, splits)
        return splits

    builder.build = build_and_track
    loaders = {"megatron.bridge.data.loaders": _of_bridge, "megatron.training.training": _of_megatron_lm}
    for name, resume_point in loaders.items():
        if name in sys.modules:
            _hook_loaders(sys.modules[name], tracker, resume_point)
