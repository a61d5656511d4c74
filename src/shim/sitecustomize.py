"""trainctl's probe. Python loads it into every process of the job, through PYTHONPATH.

The probe reports which signals have a handler that leads to a save, whether the training loop has begun, and whether
steps are being completed. It also dumps the Python stacks on request. It learns these things by wrapping
`signal.signal`, and by wrapping a few functions of each known framework when the job imports them.

The probe must never break the job, so each hook swallows its own errors and lets the job's errors through. It must run
on Python 3.7. `ProbeReport` in protocol.rs parses the events that it writes. The hooks that act on the job or
time it are in the files beside this one.
"""

from __future__ import annotations

import _thread
import functools
import importlib
import os
import signal
import sys
import time

TYPE_CHECKING = False  # importing typing would slow every start
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any, Callable

_PROBE_DIR = os.path.dirname(os.path.abspath(__file__))
_NODE_FOLDER = os.path.dirname(_PROBE_DIR)
_PID = os.getpid()
# A rank stores its pid in this variable, so that its child processes know that they are not the rank.
_RANK_PID_VARIABLE = "TRAINCTL_RANK_PID"
_STACKS_SIGNAL, _THREAD_STACKS_SIGNAL = 45, 46  # the same as in protocol.rs
_TITAN_HOOK = "trainctl_torchtitan"
_LAUNCHERS = (b"torchrun", b"torch.distributed.run", b"torch.distributed.launch", b"ft_launcher")
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP, signal.SIGQUIT)
# The signal handlers of these packages end the process without a save.
_IGNORED_PACKAGES = ("asyncio", "torch.distributed.elastic", "subprocess", "multiprocessing", "click", "wandb", "ray")

_handlers: dict[int, Any] = {}  # the current handler of each stop signal
_reported_handlers: dict[int, str] = {}  # the last event that was reported for each stop signal
_unwritten_events: list[str] = []
_in_a_known_framework = False
_phase = ""
_numpy_save: Any = None  # the original numpy.save, once it has been wrapped
_step_count = 0
_next_step_count_at = 0.0


def _ignore_errors(function: Callable[..., None]) -> Callable[..., None]:
    """Returns a version of `function` that swallows its exceptions."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> None:
        try:
            function(*args, **kwargs)
        except Exception:
            pass

    return call


@_ignore_errors
def _report(line: str) -> None:
    """Appends an event to the events file. If the write fails, a background thread keeps trying."""
    if os.getpid() != _PID:  # a forked worker must not report in its parent's name
        return
    _unwritten_events.append(f"{_PID} {line}\n")
    # If earlier events are waiting, another thread is already writing them, and will write this one too.
    if len(_unwritten_events) == 1 and not _write_events():
        _thread.start_new_thread(_retry_until_written, ())


def _write_events() -> bool:
    """Writes the waiting events in order, and returns whether all of them were written."""
    try:
        while _unwritten_events:
            events = os.open(os.path.join(_NODE_FOLDER, "probe.events"), os.O_WRONLY | os.O_APPEND)
            try:
                os.write(events, _unwritten_events[0].encode(errors="replace"))
            finally:
                os.close(events)
            del _unwritten_events[0]
    except OSError:
        return False
    return True


def _retry_until_written() -> None:
    """Retries every second, because a lost event could leave the job looking unarmed for as long as it runs."""
    while not _write_events():
        time.sleep(1)


def _handler_event(number: int, handler: Any) -> str:
    """Returns the event that says whether `handler` leads to a save. In an unknown framework, it is assumed to."""
    if not callable(handler) or handler is signal.default_int_handler:
        return f"no-handler {number}"
    function = getattr(handler, "func", handler)  # functools.partial
    name = f"{getattr(function, '__module__', '')}.{getattr(function, '__qualname__', type(function).__name__)}"
    if "DistributedSignalHandler" in name or name.startswith(f"{_TITAN_HOOK}."):
        return f"armed {number}"
    # The training loop of a known framework checks only the handlers above, so no other handler can lead to a save.
    if _in_a_known_framework or any(name.startswith(f"{package}.") for package in _IGNORED_PACKAGES):
        return f"other-handler {number} {name}"
    return f"armed {number}"


@_ignore_errors
def _report_handlers() -> None:
    """Reports each stop signal whose event has changed since it was last reported."""
    for number, handler in _handlers.items():
        line = _handler_event(number, handler)
        if _reported_handlers.get(number, f"no-handler {number}") != line:
            _reported_handlers[number] = line
            _report(line)


def _watch_handlers() -> None:
    """Wraps `signal.signal`, so that every change to the handler of a stop signal is reported."""
    install = signal.signal

    @functools.wraps(install)
    def install_and_report(signalnum: Any, handler: Any) -> Any:
        previous = install(signalnum, handler)
        if signalnum in _STOP_SIGNALS:
            _handlers[int(signalnum)] = handler
            _report_handlers()
        return previous

    signal.signal = install_and_report


def _enter_phase(phase: str) -> None:
    global _phase
    if _phase != "loop":  # a second pretrain() does not undo what the first one trained
        _phase = phase
        _report(phase)


def _wrap(owner: Any, name: str, before: Callable[..., None] | None, after: Callable[..., None] | None) -> None:
    """Replaces `owner.name` with a function that calls `before`, the original, and then `after`.

    Both hooks get the original's arguments. `after` is skipped if the original raises.
    """
    original = getattr(owner, name)

    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        if before:
            _ignore_errors(before)(*args, **kwargs)
        result = original(*args, **kwargs)
        if after:
            _ignore_errors(after)(*args, **kwargs)
        return result

    setattr(owner, name, call)


@functools.lru_cache(maxsize=None)
def _load_hook(name: str) -> ModuleType:
    """Loads one of the probe's other files, once. The probe's folder is no longer on `sys.path` by now."""
    import importlib.util

    spec = importlib.util.spec_from_file_location(name, os.path.join(_PROBE_DIR, f"{name}.py"))
    assert spec and spec.loader
    hook = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(hook)
    return hook


def _begin_setup(*_: Any, **__: Any) -> None:
    global _numpy_save
    _enter_phase("setup")
    # Megatron writes its index cache in place, and a later launch fails on a file that was cut short.
    numpy = sys.modules.get("numpy")
    if numpy and _phase == "setup" and not _numpy_save:
        _numpy_save = numpy.save
        _wrap(numpy, "save", lambda *_, **__: _enter_phase("caching"), lambda *_, **__: _enter_phase("setup"))
        datasets = _load_hook("trainctl_datasets")
        datasets.install(_NODE_FOLDER)
        _load_hook("trainctl_blend").install(_NODE_FOLDER, datasets.plan_batches)


def _begin_loop(*_: Any, **__: Any) -> None:
    _enter_phase("loop")


def _write_step_counter(activity: str) -> None:
    """Increases the count in the step counter file. Only the first rank of each node writes it."""
    global _step_count
    if os.environ.get("LOCAL_RANK", "0") != "0":
        return
    _step_count += 1
    counter = os.open(os.path.join(_NODE_FOLDER, "pulse"), os.O_WRONLY)
    try:
        os.write(counter, f"{_step_count:20} {activity}\n".encode())
    finally:
        os.close(counter)


def _after_step(*_: Any, **__: Any) -> None:
    """Updates the step counter, at most twice a second."""
    global _next_step_count_at
    if time.monotonic() >= _next_step_count_at:
        _next_step_count_at = time.monotonic() + 0.5
        _write_step_counter("step")


@_ignore_errors
def _hook_steering(module: ModuleType) -> None:
    _load_hook("trainctl_steering").install(module, _NODE_FOLDER, _report)


@_ignore_errors
def _hook_timing(module: ModuleType) -> None:
    _load_hook("trainctl_timing").install(module, _NODE_FOLDER)


def _patch_loop(module: ModuleType) -> None:
    """Hooks the training loop, so that progress is visible even if steps are logged rarely or the log is delayed."""
    # Hook evaluation first. If steps were counted and evaluations were not, a long evaluation would look like a hang.
    _wrap(
        module,
        "evaluate_and_print_results",
        lambda *_, **__: _write_step_counter("eval"),
        lambda *_, **__: _write_step_counter("step"),
    )
    _hook_steering(module)
    _hook_timing(module)
    # This wraps the steering hook, so that a skipped step counts as progress too.
    _wrap(module, "train_step", None, _after_step)


def _arm_bridge(state: Any) -> None:
    """Installs the signal handler that the recipe asks for. Bridge up to 0.5.1 builds it, but never installs it."""
    if not state.cfg.checkpoint.save:
        _report("saves-nothing")
    handler = state._signal_handler
    if state.cfg.train.exit_signal_handler and handler is not None and handler.original_handler is None:
        if isinstance(handler.sig, str):  # from a Hydra override
            handler.sig = signal.Signals[handler.sig]
        handler.__enter__()


def _patch_bridge_state(module: ModuleType) -> None:
    _wrap(module.GlobalState, "_set_signal_handler", None, _arm_bridge)


def _patch_bridge_pretrain(module: ModuleType) -> None:
    # Hook the end of setup first. If only its start were reported, a stop would kill a training job without a save.
    _wrap(module, "setup", None, _begin_loop)
    _wrap(module, "pretrain", _begin_setup, None)


def _patch_megatron_lm(module: ModuleType) -> None:
    def begin_loop(*_: Any, **__: Any) -> None:
        _begin_loop()
        if not module.get_args().save:
            _report("saves-nothing")

    _ignore_errors(_patch_loop)(module)  # first, because it replaces `train` too
    _wrap(module, "train", begin_loop, None)
    hooked_train = module.train
    # Do not report setup if a fork of Megatron has replaced `train`, because the job would seem to stay in setup.
    _wrap(module, "pretrain", lambda *_, **__: _begin_setup() if module.train is hooked_train else None, None)


def _patch_torchtitan(module: ModuleType) -> None:
    def begin_loop(manager: Any, *_: Any, **__: Any) -> None:
        _begin_loop()
        if not getattr(manager, "enable", True) or getattr(manager, "load_only", False):
            _report("saves-nothing")
        elif "TRAINCTL_SAVE_ON_SIGNAL" in os.environ:
            _load_hook(_TITAN_HOOK).install(manager, int(os.environ["TRAINCTL_SAVE_ON_SIGNAL"]))

    if module.CheckpointManager.__module__ != module.__name__:
        return  # some versions keep the old module, which only imports the class from the new one
    _wrap(module.CheckpointManager, "load", lambda *_, **__: _enter_phase("setup"), begin_loop)
    _wrap(module.CheckpointManager, "__init__", lambda *_, **__: _enter_phase("setup"), None)


# The function that patches each framework module, right after the module has been imported.
_PATCHES = {
    "torchtitan.components.checkpoint": _patch_torchtitan,
    "torchtitan.components.checkpointer.dcp": _patch_torchtitan,
    "megatron.bridge.training.state": _patch_bridge_state,
    "megatron.bridge.training.pretrain": _patch_bridge_pretrain,
    "megatron.bridge.training.train": _patch_loop,
    "megatron.training.training": _patch_megatron_lm,
}


# The same for the libraries that draw curves, by the name of the function in `trainctl_loggers.py`.
_LOGGER_PATCHES = {"torch.utils.tensorboard.writer": "patch_tensorboard", "wandb": "patch_wandb"}


def _patch_module(module: ModuleType) -> None:
    if module.__name__ in _LOGGER_PATCHES:
        getattr(_load_hook("trainctl_loggers"), _LOGGER_PATCHES[module.__name__])(module)
    else:
        _PATCHES[module.__name__](module)


class _PatchOnImport:
    """An import hook that lets the other finders find a module that has a patch, and patches it once it has loaded."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        global _in_a_known_framework
        if name in _PATCHES:
            _in_a_known_framework = True
            _report_handlers()
        elif name not in _LOGGER_PATCHES:
            return None
        for finder in sys.meta_path:
            spec = finder.find_spec(name, path, target) if finder is not self and hasattr(finder, "find_spec") else None
            if spec is not None:
                _ignore_errors(_wrap)(spec.loader, "exec_module", None, _patch_module)
                return spec
        return None


@_ignore_errors
def _dump_stacks_on_request(is_a_rank: bool) -> None:
    import faulthandler

    flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
    stacks = os.open(os.path.join(_NODE_FOLDER, "stacks", str(_PID)), flags, 0o644)
    os.fchmod(stacks, 0o644)  # the run's owner may not be the job's user
    faulthandler.register(_STACKS_SIGNAL, file=stacks, all_threads=True)
    _report("dumps-stacks")
    if is_a_rank:
        _report(f"stacks-thread {_start_stacks_thread(lambda: faulthandler.dump_traceback(stacks, all_threads=True))}")


def _start_stacks_thread(dump: Callable[[], None]) -> str:
    """Starts a thread that calls `dump` whenever a signal is sent to it alone, and returns the thread's id.

    The signal handler above works even if the GIL is stuck, but it can crash a process whose threads are running. This
    thread holds the GIL while it dumps, and so is safe.
    """
    thread_ids, has_started = [], _thread.allocate_lock()

    @_ignore_errors
    def serve() -> None:
        try:
            thread_ids.append(os.path.basename(os.readlink("/proc/thread-self")))
        finally:
            has_started.release()
        while True:
            signal.sigwait([_THREAD_STACKS_SIGNAL])
            dump()

    has_started.acquire()
    # The thread inherits this mask, so it never takes a signal that is meant for the job.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [*range(1, 32), *range(signal.SIGRTMIN, signal.SIGRTMAX + 1)])
    try:
        _thread.start_new_thread(serve, ())
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    has_started.acquire(timeout=5)
    return thread_ids[0]


def _runs_a_launcher(arguments: list[bytes]) -> bool:
    """Whether a Python command line runs a launcher such as torchrun. This mirrors `runs_a_launcher` in roles.rs."""
    rest = iter(arguments[1:])
    for argument in rest:
        if argument == b"-c":
            break
        if argument in (b"-W", b"-X"):
            next(rest, None)
        elif argument.startswith(b"-m") and len(argument) > 2:
            return argument[2:] in _LAUNCHERS
        elif not argument.startswith(b"-"):
            return os.path.basename(argument) in _LAUNCHERS
    return False


@_ignore_errors
def _start() -> None:
    """Installs the hooks, and reports this process unless it is a worker or a helper of a rank."""
    with open("/proc/self/cmdline", "rb") as cmdline:
        arguments = cmdline.read().split(b"\0")
    if b"--multiprocessing-fork" in arguments:
        return
    _watch_handlers()
    sys.meta_path.insert(0, _PatchOnImport())
    # enroot's PyTorch hook gives a rank's variables to the whole task, and so to torchrun and to whatever starts it.
    is_launcher = _runs_a_launcher(arguments)
    if is_launcher:
        os.environ.pop(_RANK_PID_VARIABLE, None)
    if os.environ.get(_RANK_PID_VARIABLE, str(_PID)) != str(_PID):
        return  # a rank may start thousands of helpers, so a helper reports only what its hooks see
    rank = "-"
    if "LOCAL_RANK" in os.environ and not is_launcher:
        rank = os.environ.get("RANK", os.environ["LOCAL_RANK"])
        os.environ[_RANK_PID_VARIABLE] = str(_PID)
    _report(f"loaded {rank}")
    _dump_stacks_on_request(is_a_rank=rank != "-")


def _load_shadowed_sitecustomize() -> None:
    """Loads the environment's own `sitecustomize`, which the probe shadows, exactly as Python would have."""
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _PROBE_DIR]
    probe = sys.modules.pop(__name__)
    sys.modules["trainctl_probe"] = probe
    try:
        importlib.import_module("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault(__name__, probe)


_start()
_load_shadowed_sitecustomize()
