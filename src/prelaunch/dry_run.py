"""recipe.py MODE WORLD_SIZE SCRIPT [ARGS]: runs a Megatron recipe until it calls `pretrain()`, and never further.

There it reports the recipe's settings. With the MODE `index` or `rebuild`, it also has Megatron build its index cache.
It reports `cannot_run` where the recipe may be sound, and only cannot be run like this: alone, and with no GPU.
"""

from __future__ import annotations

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
# Name, compute capability and MiB of memory, as nvidia-smi gives them.
DEFAULT_GPU = "NVIDIA H200, 9.0, 143771"
# What PyTorch, CUDA, NCCL, Triton and a recipe's own assertions say when no GPU is visible.
NO_GPU = re.compile(
    r"no (CUDA |NVIDIA )?(GPUs?|driver)\b|no CUDA-capable device|not compiled with CUDA|libcuda\.so|0 active drivers"
    r"|CUDA driver version is insufficient|NCCL built in|(requires|needs) (CUDA|a GPU|GPUs)"
    r"|(CUDA|GPUs?) (is |are )?(not available|unavailable|required)|cuda\.(is_available|device_count)\(",
    re.IGNORECASE,
)
NO_OTHER_RANKS = re.compile(r"world.size", re.IGNORECASE)


def report(**fields: Any) -> None:
    os.write(1, f"\ntrainctl-report {json.dumps(fields, default=str)}\n".encode())


def leave(status: int) -> NoReturn:
    """Skips the recipe's own handlers, which would take this for the end of training."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def fail(why: str) -> NoReturn:
    report(error=why)
    leave(1)


def give_up(why: str) -> NoReturn:
    report(cannot_run=why)
    leave(0)


def die_of(error: BaseException) -> NoReturn:
    """Tells an error of the recipe's own from one that comes of how it is run here."""
    traceback.print_exception(type(error), error, error.__traceback__)
    cause: BaseException | None = error
    seen = []
    while cause and cause not in seen:
        seen.append(cause)
        frames = [frame for frame in traceback.extract_tb(cause.__traceback__) if "importlib" not in frame.filename]
        said = f"{type(cause).__name__}: {cause}".splitlines()[0].rstrip(": ")[:300]
        # A bare assertion has no text but its line.
        text = f"{cause}\n{frames[-1].line if frames and isinstance(cause, AssertionError) else ''}"
        if NO_GPU.search(text):
            give_up(f"it needs a GPU before it trains ({said})")
        if NO_OTHER_RANKS.search(text) and os.environ.get("WORLD_SIZE") != WORLD_SIZE:
            give_up(f"it needs its other ranks before pretrain() ({said})")
        is_raised_here = frames and frames[-1].filename == die_of.__code__.co_filename
        if is_raised_here and isinstance(cause, (AttributeError, ImportError, TypeError)):
            give_up(f"trainctl does not know this version of Megatron, or this kind of recipe ({said})")
        cause = cause.__cause__
    leave(1)


@functools.lru_cache(maxsize=None)
def gpu_properties() -> SimpleNamespace:
    """Those of this machine's first GPU, which nvidia-smi gives without taking it, or else of an H200."""
    line = ["nvidia-smi", "--query-gpu=name,compute_cap,memory.total", "--format=csv,noheader,nounits"]
    try:
        said = subprocess.run(line, capture_output=True, timeout=30).stdout.decode(errors="replace")
    except (OSError, subprocess.SubprocessError):
        said = ""
    name, major, minor, memory = re.findall(r"(?m)^(.+), (\d+)\.(\d+), (\d+)$", f"{said}\n{DEFAULT_GPU}")[0]
    # nvidia-smi does not give the count of processors. This one is an H200's.
    return SimpleNamespace(
        name=name, major=int(major), minor=int(minor), total_memory=int(memory) << 20, multi_processor_count=132
    )


def answer_for_the_gpu(cuda: ModuleType) -> None:
    """Bridge's recipes with experts ask what kind of GPU they have. `is_available()` stays false, so none is used."""
    vars(cuda).update(
        get_device_properties=lambda device=None: gpu_properties(),
        current_device=lambda: 0,
        set_device=lambda device: None,
    )


def report_data(blend: Any, per_split: Any) -> None:
    splits = zip(("train", "valid", "test"), per_split) if per_split else [("all", blend)]
    for split, listed in splits:
        prefixes, weights = listed or ([], None)
        for prefix, weight in zip(prefixes, weights or [None] * len(prefixes)):
            exists = "://" in str(prefix) or os.path.exists(f"{prefix}.idx")
            report(split=split, prefix=os.path.abspath(prefix), weight=weight, exists=exists)


def report_settings(train: Any, checkpoint: Any, cache: Any, is_mock: bool, defaults: dict[str, Any]) -> None:
    """`defaults` are the variables that the recipe will set, where the environment has not."""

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
        }
    )


def save_whole_or_not_at_all() -> None:
    """Megatron writes its index in place, and later trusts any file that exists."""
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

    def load_and_tell(path: Any, *args: Any, **kwargs: Any) -> Any:
        report(reused=str(path))
        return load(path, *args, **kwargs)

    numpy.save, numpy.load = save_atomically, load_and_tell


def drop_what_was_cut_short(cache: Path) -> None:
    numpy: Any = importlib.import_module("numpy")
    for file in cache.glob("*Dataset-*_index.npy"):
        try:
            numpy.load(file, mmap_mode="r")
        except (ValueError, EOFError):
            file.unlink()


def be_rank_0() -> None:
    """Before 0.18, megatron-core asks for its rank while it blends, even with no process group."""
    distributed: Any = importlib.import_module("torch.distributed")
    if not distributed.is_initialized():
        distributed.get_rank = lambda *_, **__: 0


def build_index(cache: str | None, samples: Any, build: Callable[[str], object]) -> None:
    if not cache:
        fail("the recipe has no folder for its index cache; pass the data.cache placeholder as dataset.path_to_cache")
    folder = Path(cache).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    if "TRAINCTL_JOB_LIVES" not in os.environ:  # its first rank may be writing one
        drop_what_was_cut_short(folder)
    # Each sample takes at least this much, over the files that index it.
    needed, free = 12 * sum(samples), shutil.disk_usage(folder).free
    if needed > free and (MODE == "rebuild" or not any(folder.glob("*.npy"))):
        fail(f"the index takes over {needed >> 20} MiB, and {folder} has {free >> 20} MiB free; make room")
    save_whole_or_not_at_all()
    be_rank_0()
    if MODE == "index":
        build(str(folder))
        return
    # The cache's own place is not in its key. A rank that has a file mapped keeps the old one.
    with tempfile.TemporaryDirectory(prefix=".rebuild-", dir=folder) as anew:
        build(anew)
        for file in Path(anew).iterdir():
            file.replace(folder / file.name)


def bridge(config: Any, *_: Any, **__: Any) -> None:
    def module(name: str) -> Any:
        return importlib.import_module(f"megatron.bridge.{name}")

    dataset = config.dataset
    if hasattr(dataset, "finalize"):
        dataset.finalize()
    cache = getattr(dataset, "path_to_cache", None)
    is_mock = bool(getattr(dataset, "mock", False))
    report_settings(config.train, config.checkpoint, cache, is_mock, getattr(config, "env_vars", None) or {})
    report_data(getattr(dataset, "blend", None), getattr(dataset, "blend_per_split", None))
    if MODE == "report":
        return
    # What validate() does to these counts is done here, since the rest of it may need a GPU.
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
        # These two only read a cache, and are not in its key.
        dataset.path_to_cache, dataset.fast_cache_load, dataset.defer_npy_index_mmap = folder, False, False
        return module("data.utils").get_dataset_provider(dataset)(samples, dataset)

    build_index(cache, samples, build)


def megatron_lm(*given: Any, **named: Any) -> None:
    def module(name: str) -> Any:
        return importlib.import_module(f"megatron.training.{name}")

    variables = module("global_vars")
    if variables._GLOBAL_ARGS is None:
        give_up("this Megatron-LM reads its arguments inside pretrain(), where they cannot be caught")
    args = variables.get_args()
    report_settings(args, args, args.data_cache_path, bool(args.mock_data), {})
    report_data(*module("utils").get_blend_and_blend_per_split(args))
    if MODE == "report":
        return
    config = variables.get_run_config()
    config.finalize()
    if variables._GLOBAL_TOKENIZER is None:
        variables.initialize_runtime_services(args, training=False)
    provider = named.get("train_valid_test_dataset_provider") or given[1]
    samples = module("training").get_train_valid_test_num_samples()
    builder = importlib.import_module("megatron.core.datasets.blended_megatron_dataset_builder")
    make = builder.BlendedMegatronDatasetBuilder.__init__

    def build(folder: str) -> object:
        def make_here(self: Any, kind: Any, sizes: Any, _is_built_on_rank: Any, dataset: Any) -> None:
            dataset.path_to_cache, dataset.fast_cache_load, dataset.defer_npy_index_mmap = folder, False, False
            make(self, kind, sizes, lambda: True, dataset)

        builder.BlendedMegatronDatasetBuilder.__init__ = make_here
        return provider(samples)

    build_index(args.data_cache_path, samples, build)


def instead(catch: Callable[..., None]) -> Callable[..., NoReturn]:
    def call(*args: Any, **kwargs: Any) -> NoReturn:
        os.environ["WORLD_SIZE"] = WORLD_SIZE
        try:
            catch(*args, **kwargs)
        except BaseException as error:
            die_of(error)
        leave(0)

    return call


def own_loop(*_: Any, **__: Any) -> NoReturn:
    give_up("it sets up training without calling pretrain(), so its config cannot be caught")


def replace(name: str, function: Callable[..., NoReturn]) -> Callable[[ModuleType], None]:
    return lambda module: setattr(module, name, function)


CATCHES: dict[str, Callable[[ModuleType], None]] = {
    "torch.cuda": answer_for_the_gpu,
    "megatron.bridge.training.pretrain": replace("pretrain", instead(bridge)),
    "megatron.bridge.training.setup": replace("setup", own_loop),
    "megatron.training.training": replace("pretrain", instead(megatron_lm)),
    "megatron.training.initialize": replace("initialize_megatron", own_loop),
}


class CatchOnImport:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        specs = (finder.find_spec(name, path, target) for finder in others if name in CATCHES)
        spec = next(filter(None, specs), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_catch(module: ModuleType) -> None:
                execute(module)
                CATCHES[name](module)

            vars(spec.loader)["exec_module"] = execute_and_catch
        return spec


def main() -> None:
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free.getsockname()[1]))
    # A recipe that joins its ranks before pretrain() must find itself alone. Megatron-LM only divides by the number.
    is_bridge = os.environ.pop("TRAINCTL_FRAMEWORK") == "bridge"
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1" if is_bridge else WORLD_SIZE)
    sys.meta_path.insert(0, CatchOnImport())
    for name in CATCHES.keys() & sys.modules.keys():  # an image's sitecustomize may have imported it
        CATCHES[name](sys.modules[name])
    sys.argv, sys.path[0] = sys.argv[3:], os.path.dirname(os.path.realpath(SCRIPT))
    try:
        runpy.run_path(SCRIPT, run_name="__main__")
    except SystemExit as ending:
        if isinstance(ending.code, str):
            die_of(ending)
        if ending.code:
            raise
    except Exception as error:
        die_of(error)
    fail("the script ended without calling pretrain()")


main()
