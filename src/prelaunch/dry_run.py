"""Runs a Megatron recipe up to its call of `pretrain()`, and reports the settings that it would train with.

Usage: dry_run.py MODE WORLD_SIZE SCRIPT [ARGS]

An import hook replaces `pretrain()` with a function that reads the config and exits, so no training ever starts. With
the MODE `report`, that is all. With `index`, Megatron also builds the missing files of its index cache, and with
`rebuild`, all of them. With `trial`, the config is validated, the checkpoint's optimizer settings are reported too, and
trial_guard.py keeps the recipe from changing the files of the job that is running.

The recipe runs as a single rank with no GPU. If it fails only for that reason, the report is `cannot_run` and not an
error. dry_run.rs reads the reports.
"""

from __future__ import annotations

import errno
import functools
import importlib
import json
import os
import re
import runpy
import shutil
import socket
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, NoReturn

MODE, WORLD_SIZE, SCRIPT = sys.argv[1:4]
# The GPU to assume on a machine that has none: its name, compute capability and MiB, as nvidia-smi prints them.
DEFAULT_GPU = "NVIDIA H200, 9.0, 143771"
# What PyTorch, CUDA, NCCL, Triton and a recipe's own assertions print when no GPU is visible.
NEEDS_GPU = re.compile(
    r"no (CUDA |NVIDIA )?(GPUs?|driver)\b|no CUDA-capable device|not compiled with CUDA|libcuda\.so|0 active drivers"
    r"|CUDA driver version is insufficient|NCCL built in|(requires|needs) (CUDA|a GPU|GPUs)"
    r"|(CUDA|GPUs?) (is |are )?(not available|unavailable|required)|cuda\.(is_available|device_count)\(",
    re.IGNORECASE,
)
NEEDS_OTHER_RANKS = re.compile(r"world.size", re.IGNORECASE)

# A failed validation that mentions one of these may be due to the GPUs that a dry run lacks.
MENTIONS_HARDWARE = re.compile(r"cuda|gpu|device|nccl|nvlink|transformer.?engine", re.IGNORECASE)
# What `exit_now` has to clean up.
AT_EXIT: list[Callable[[], None]] = []


def report(**fields: Any) -> None:
    """Prints one report, on a line of its own even if the recipe has left a line unfinished."""
    os.write(1, f"\ntrainctl-report {json.dumps(fields, default=str)}\n".encode())


def exit_now(status: int) -> NoReturn:
    """Exits without running the recipe's own handlers, which would take this for the end of training."""
    sys.stdout.flush()
    sys.stderr.flush()
    while AT_EXIT:
        AT_EXIT.pop()()
    os._exit(status)


def fail(why: str) -> NoReturn:
    """Exits with a problem that the real job would have too."""
    report(error=why)
    exit_now(1)


def exit_cannot_run(why: str) -> NoReturn:
    """Exits because the recipe, which may well be correct, cannot be run in this way."""
    report(cannot_run=why)
    exit_now(0)


def end_trial(why: str) -> NoReturn:
    """Ends a trial in which nothing has failed, but which must not go on."""
    report(ended=why)
    exit_cannot_run(why)


def exit_on_exception(error: BaseException) -> NoReturn:
    """Exits after an exception: with `cannot_run` if the dry run itself is the cause, and otherwise with a failure."""
    traceback.print_exception(type(error), error, error.__traceback__)
    cause: BaseException | None = error
    seen = []
    while cause and cause not in seen:
        seen.append(cause)
        frames = [frame for frame in traceback.extract_tb(cause.__traceback__) if "importlib" not in frame.filename]
        summary = f"{type(cause).__name__}: {cause}".splitlines()[0].rstrip(": ")[:300]
        # An assertion may have no message, so its line of source code is searched too.
        text = f"{cause}\n{frames[-1].line if frames and isinstance(cause, AssertionError) else ''}"
        if NEEDS_GPU.search(text):
            exit_cannot_run(f"it needs a GPU before it trains ({summary})")
        if NEEDS_OTHER_RANKS.search(text) and os.environ.get("WORLD_SIZE") != WORLD_SIZE:
            exit_cannot_run(f"it needs its other ranks before pretrain() ({summary})")
        if MODE == "trial" and isinstance(cause, OSError) and cause.errno == errno.EROFS:
            exit_cannot_run(f"it writes to a folder that is read-only for the trial ({summary})")
        is_raised_here = frames and frames[-1].filename == exit_on_exception.__code__.co_filename
        if is_raised_here and isinstance(cause, (AttributeError, ImportError, TypeError)):
            exit_cannot_run(f"trainctl does not know this version of Megatron, or this kind of recipe ({summary})")
        cause = cause.__cause__
    exit_now(1)


@functools.lru_cache(maxsize=None)
def gpu_properties() -> SimpleNamespace:
    """The properties of this machine's first GPU, or else of an H200. Asking nvidia-smi does not occupy the GPU."""
    argv = ["nvidia-smi", "--query-gpu=name,compute_cap,memory.total", "--format=csv,noheader,nounits"]
    try:
        output = subprocess.run(argv, capture_output=True, timeout=30).stdout.decode(errors="replace")
    except (OSError, subprocess.SubprocessError):
        output = ""
    name, major, minor, memory = re.findall(r"(?m)^(.+), (\d+)\.(\d+), (\d+)$", f"{output}\n{DEFAULT_GPU}")[0]
    # nvidia-smi does not report the number of multiprocessors, so an H200's is used.
    return SimpleNamespace(
        name=name, major=int(major), minor=int(minor), total_memory=int(memory) << 20, multi_processor_count=132
    )


def fake_gpu_queries(cuda: ModuleType) -> None:
    """Answers Bridge's MoE recipes when they ask for the kind of GPU. `is_available()` stays false, so none is used."""
    vars(cuda).update(
        get_device_properties=lambda device=None: gpu_properties(),
        current_device=lambda: 0,
        set_device=lambda device: None,
    )


def report_data(blend: Any, per_split: Any) -> None:
    """Reports each dataset of Megatron's `blend` or `blend_per_split`, and whether it exists."""
    splits = zip(("train", "valid", "test"), per_split) if per_split else [("all", blend)]
    for split, listed in splits:
        prefixes, weights = listed or ([], None)
        for prefix, weight in zip(prefixes, weights or [None] * len(prefixes)):
            exists = "://" in str(prefix) or os.path.exists(f"{prefix}.idx")
            report(split=split, prefix=os.path.abspath(prefix), weight=weight, exists=exists)


def resume_settings(*tables: Any) -> dict[str, Any]:
    """Returns what `ResumeSettings` in optimizer.rs holds, from the last of the config's `tables` that has each."""
    names = os.environ["TRAINCTL_RESUME_SETTINGS"].split()
    found = ((name, getattr(table, name, None)) for table in tables for name in names)
    return {name: value for name, value in found if isinstance(value, (bool, int, float, str))}


def effect_of_new_rate() -> str | None:
    """Says what this version of Megatron does with a rate that differs from the checkpoint's, if that can be seen."""
    keys = getattr(sys.modules.get("megatron.core.optimizer.optimizer"), "param_group_identifier_keys", None)
    if keys is None:
        return None
    if "max_lr" in keys:
        return "fails"  # it looks for each of the checkpoint's parameter groups by its rate
    bridge = sys.modules.get("megatron.bridge.training.checkpointing")
    return "applied" if hasattr(bridge, "_restore_scheduler_runtime_overrides") else "ignored"


def settings_in_checkpoint() -> dict[str, Any]:
    """Reads the optimizer's and the schedule's own state, without the weights. What cannot be read is left out."""

    def parameter_groups(state: Any) -> list[Any]:
        if isinstance(state, dict):
            if "max_lr" in state:
                return [state]
            state = list(state.values())
        return [group for part in state for group in parameter_groups(part)] if isinstance(state, list) else []

    path = os.environ.get("TRAINCTL_CHECKPOINT")
    if not path:
        return {}
    try:
        state = importlib.import_module("megatron.core.dist_checkpointing").load_common_state_dict(path)
        found = resume_settings(state.get("args"))
        found["wd_incr_steps"] = state.get("opt_param_scheduler", {}).get("wd_incr_steps")
        groups = parameter_groups(state.get("optimizer"))
        # If the groups have rates of their own, which of them is the recipe's `lr` is unknown.
        if len({(group["max_lr"], group["min_lr"]) for group in groups}) == 1:
            found.update(lr=groups[0]["max_lr"], min_lr=groups[0]["min_lr"], adam_eps=groups[0].get("eps"))
            found.update(zip(("adam_beta1", "adam_beta2"), groups[0].get("betas", ())))
        return found
    except Exception:
        traceback.print_exc()
        return {}


def validate_bridge(config: Any) -> None:
    """Makes the checks that Bridge makes inside `pretrain()`, and fills in the values that it derives there."""
    update = getattr(sys.modules.get("megatron.bridge.training.config"), "runtime_config_update", None)
    distributed = sys.modules.get("torch.distributed")
    # A process group that the recipe has made has only this rank, so the checks would see the wrong world size.
    if update is None or (distributed and distributed.is_initialized()):
        return
    try:
        update(config)
    except Exception as error:
        text = "".join(traceback.format_exception_only(type(error), error))
        line = traceback.extract_tb(error.__traceback__)[-1].line
        if isinstance(error, (AssertionError, ValueError)) and not MENTIONS_HARDWARE.search(f"{text} {line}"):
            fail(f"Bridge refuses its config: {str(error).strip() or line}")
        traceback.print_exc()
        return
    train = config.train
    per_round = (train.micro_batch_size or 1) * (config.data_parallel_size or 1)
    is_exact = not getattr(train, "decrease_batch_size_if_needed", False)
    if is_exact and (train.global_batch_size or 0) % per_round:
        fail(
            f"its global batch size is not a multiple of {per_round}, the micro-batch size times the data-parallel size"
        )


def report_settings(
    train: Any, checkpoint: Any, cache: Any, is_mock: bool, defaults: dict[str, Any], resume: dict[str, Any]
) -> None:
    """Reports what `RecipeSettings` in dry_run.rs holds. `defaults` are variables that the recipe sets if unset."""

    def absolute(path: Any) -> str | None:
        return os.path.realpath(path) if path else None

    stop_signal = getattr(train, "exit_signal", 15)
    variables = {**defaults, **os.environ}
    allocator = [str(variables.get(name, "")) for name in ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")]
    report(
        settings={
            "handler": bool(train.exit_signal_handler),
            "signal": str(getattr(stop_signal, "name", stop_signal)),
            "save": absolute(checkpoint.save),
            "load": absolute(checkpoint.load),
            "save_interval": checkpoint.save_interval,
            "steps": train.train_iters,
            "cache": absolute(cache),
            "mock_data": is_mock,
            "async_save": bool(getattr(checkpoint, "async_save", False)),
            "allocator": ",".join(filter(None, allocator)),
            "resume": {**resume, "new_rate": effect_of_new_rate()},
            "in_checkpoint": settings_in_checkpoint(),
        }
    )


def patch_numpy_io() -> None:
    """Makes `numpy.save` atomic, and reports each file that is saved or loaded.

    Megatron writes its index files in place, and later trusts any that exists, even if its writer was killed.
    """
    numpy: Any = importlib.import_module("numpy")
    save, load = numpy.save, numpy.load

    def save_atomically(path: Any, *args: Any, **kwargs: Any) -> None:
        partial = Path(path).with_name(f".partial-{os.getpid()}.npy")
        try:
            save(partial, *args, **kwargs)
            with partial.open("rb") as written:
                os.fsync(written.fileno())
            partial.replace(path)
        except OSError as error:
            partial.unlink(missing_ok=True)
            free = shutil.disk_usage(partial.parent).free >> 20
            fail(f"cannot write to {partial.parent}, which has {free} MiB free: {error}; make room, or move the cache")
        report(built=str(path))

    def load_and_report(path: Any, *args: Any, **kwargs: Any) -> Any:
        report(reused=str(path))
        return load(path, *args, **kwargs)

    numpy.save, numpy.load = save_atomically, load_and_report


def delete_truncated_index_files(cache: Path) -> None:
    """Deletes the index files that an interrupted build has left incomplete."""
    numpy: Any = importlib.import_module("numpy")
    for file in cache.glob("*Dataset-*_index.npy"):
        try:
            numpy.load(file, mmap_mode="r")
        except (ValueError, EOFError):
            file.unlink()


def fake_rank_0() -> None:
    """Before 0.18, megatron-core asks for its rank while it builds a blend, even if there is no process group."""
    distributed: Any = importlib.import_module("torch.distributed")
    if not distributed.is_initialized():
        distributed.get_rank = lambda *_, **__: 0


def build_index(cache: str | None, samples: Any, build: Callable[[str], object]) -> None:
    """Prepares the folder `cache`, and calls `build` with the folder that Megatron should write its index to."""
    if not cache:
        fail("the recipe has no folder for its index cache; pass the data.cache placeholder as dataset.path_to_cache")
    folder = Path(cache).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    if "TRAINCTL_JOB_LIVES" not in os.environ:  # Otherwise the running job may be writing one of the files.
        delete_truncated_index_files(folder)
    # The index files together take at least 12 bytes for each sample.
    needed = 12 * sum(samples)
    free = shutil.disk_usage(folder).free
    if needed > free and (MODE == "rebuild" or not any(folder.glob("*.npy"))):
        fail(f"the index takes over {needed >> 20} MiB, and {folder} has {free >> 20} MiB free; make room")
    patch_numpy_io()
    fake_rank_0()
    if MODE == "index":
        build(str(folder))
        return
    # The files' names do not depend on their folder, so they can be built elsewhere and renamed into place. A rank
    # that has an old file mapped keeps using it.
    with tempfile.TemporaryDirectory(prefix=".rebuild-", dir=folder) as new_folder:
        build(new_folder)
        for file in Path(new_folder).iterdir():
            file.replace(folder / file.name)


def inspect_bridge(config: Any, *_: Any, **__: Any) -> None:
    """Takes the place of Megatron-Bridge's `pretrain()`."""

    def module(name: str) -> Any:
        return importlib.import_module(f"megatron.bridge.{name}")

    dataset = config.dataset
    if MODE == "trial":
        validate_bridge(config)
    if hasattr(dataset, "finalize"):
        dataset.finalize()
    cache = getattr(dataset, "path_to_cache", None)
    is_mock = bool(getattr(dataset, "mock", False))
    resume = resume_settings(*(getattr(config, table, None) for table in ("model", "optimizer", "scheduler")))
    checkpoint = config.checkpoint
    resume["load_optim"] = getattr(checkpoint, "load_optim", True) and not getattr(checkpoint, "finetune", False)
    report_settings(config.train, checkpoint, cache, is_mock, getattr(config, "env_vars", None) or {}, resume)
    report_data(getattr(dataset, "blend", None), getattr(dataset, "blend_per_split", None))
    if MODE in ("report", "trial"):
        return
    # The number of samples depends on values that config.validate() fills in. They are filled in here where possible,
    # because the rest of validate() may need a GPU.
    for name in vars(getattr(config, "validation", SimpleNamespace())):
        if getattr(config.train, name, None) is not None:
            setattr(config.validation, name, getattr(config.train, name))
    if not config.train.global_batch_size:
        config.set_data_parallel_size()
        config.validate()
    elif not config.train.train_iters:
        config.train.finalize()
    dataset.tokenizer = module("training.tokenizers.tokenizer").build_tokenizer(config.tokenizer)
    samples = module("data.loaders").get_train_valid_test_num_samples(config)

    def build(folder: str) -> object:
        # The last two options only work with a finished cache. Turning them off does not change the cache's key.
        dataset.path_to_cache, dataset.fast_cache_load, dataset.defer_npy_index_mmap = folder, False, False
        return module("data.utils").get_dataset_provider(dataset)(samples, dataset)

    build_index(cache, samples, build)


def inspect_megatron_lm(*pretrain_args: Any, **pretrain_kwargs: Any) -> None:
    """Takes the place of Megatron-LM's `pretrain()`."""

    def module(name: str) -> Any:
        return importlib.import_module(f"megatron.training.{name}")

    variables = module("global_vars")
    if variables._GLOBAL_ARGS is None:
        exit_cannot_run("this Megatron-LM reads its arguments inside pretrain(), where trainctl cannot read them")
    args = variables.get_args()
    resume = resume_settings(args)
    resume["load_optim"] = not getattr(args, "no_load_optim", False) and not getattr(args, "finetune", False)
    if args.train_iters and getattr(args, "global_batch_size", None):
        resume["wd_incr_steps"] = args.train_iters * args.global_batch_size
    report_settings(args, args, args.data_cache_path, bool(args.mock_data), {}, resume)
    report_data(*module("utils").get_blend_and_blend_per_split(args))
    if MODE in ("report", "trial"):
        return
    config = variables.get_run_config()
    config.finalize()
    if variables._GLOBAL_TOKENIZER is None:
        variables.initialize_runtime_services(args, training=False)
    provider = pretrain_kwargs.get("train_valid_test_dataset_provider") or pretrain_args[1]
    samples = module("training").get_train_valid_test_num_samples()
    builder = importlib.import_module("megatron.core.datasets.blended_megatron_dataset_builder")
    original_init = builder.BlendedMegatronDatasetBuilder.__init__

    def build(folder: str) -> object:
        def init_with_cache_folder(self: Any, kind: Any, sizes: Any, _is_built_on_rank: Any, dataset: Any) -> None:
            dataset.path_to_cache, dataset.fast_cache_load, dataset.defer_npy_index_mmap = folder, False, False
            original_init(self, kind, sizes, lambda: True, dataset)

        builder.BlendedMegatronDatasetBuilder.__init__ = init_with_cache_folder
        return provider(samples)

    build_index(args.data_cache_path, samples, build)


def as_pretrain(inspect: Callable[..., None]) -> Callable[..., NoReturn]:
    """Wraps `inspect` so that it sees the real world size, and exits instead of returning to the recipe."""

    def call(*args: Any, **kwargs: Any) -> NoReturn:
        os.environ["WORLD_SIZE"] = WORLD_SIZE
        try:
            inspect(*args, **kwargs)
        except BaseException as error:
            exit_on_exception(error)
        exit_now(0)

    return call


def reject_custom_loop(*_: Any, **__: Any) -> NoReturn:
    """Takes the place of the setup functions that a recipe with a training loop of its own would call."""
    exit_cannot_run("it sets up training without calling pretrain(), so its config cannot be read")


def replace(name: str, function: Callable[..., NoReturn]) -> Callable[[ModuleType], None]:
    """Returns a patch that replaces a module's function `name`."""
    return lambda module: setattr(module, name, function)


# What is done to each of these modules right after it is imported.
PATCHES: dict[str, Callable[[ModuleType], None]] = {
    "torch.cuda": fake_gpu_queries,
    "megatron.bridge.training.pretrain": replace("pretrain", as_pretrain(inspect_bridge)),
    "megatron.bridge.training.setup": replace("setup", reject_custom_loop),
    "megatron.training.training": replace("pretrain", as_pretrain(inspect_megatron_lm)),
    "megatron.training.initialize": replace("initialize_megatron", reject_custom_loop),
}


class PatchOnImport:
    """An import hook that lets the usual finders load a module, and then applies its entry in `PATCHES`."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        specs = (finder.find_spec(name, path, target) for finder in others if name in PATCHES)
        spec = next(filter(None, specs), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_patch(module: ModuleType) -> None:
                execute(module)
                PATCHES[name](module)

            vars(spec.loader)["exec_module"] = execute_and_patch
        return spec


def main() -> None:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(listener.getsockname()[1]))
    # A Bridge recipe may create its process group before pretrain(), and would then wait for the other ranks. So it
    # sees the real world size only from pretrain() on. Megatron-LM only computes with the number.
    is_bridge = os.environ.pop("TRAINCTL_FRAMEWORK") == "bridge"
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1" if is_bridge else WORLD_SIZE)
    sys.meta_path.insert(0, PatchOnImport())
    for name in PATCHES.keys() & sys.modules.keys():  # The image's sitecustomize may have imported it already.
        PATCHES[name](sys.modules[name])
    sys.argv = sys.argv[3:]
    sys.path[0] = os.path.dirname(os.path.realpath(SCRIPT))
    guard = ModuleType("trial_guard")
    if MODE == "trial":
        exec(compile(os.environ.pop("TRAINCTL_TRIAL_GUARD"), "trial_guard.py", "exec"), vars(guard))
        temporary = guard.guard_files(end_trial)
        AT_EXIT.append(lambda: shutil.rmtree(temporary, ignore_errors=True))
    try:
        runpy.run_path(SCRIPT, run_name="__main__")
    except SystemExit as system_exit:
        if isinstance(system_exit.code, str):
            exit_on_exception(system_exit)
        if system_exit.code:
            exit_now(system_exit.code if isinstance(system_exit.code, int) else 1)
    except Exception as error:
        exit_on_exception(error)
    if MODE == "trial" and not guard.is_recipe():
        end_trial("it does not import Megatron")
    fail("the script ended without calling pretrain()")


main()
