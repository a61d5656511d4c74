"""Steers a Megatron job from inside its training loop: saves on request, scales the learning rate and skips steps.

Unlike the rest of the probe, this acts on the job, and a change that only some ranks make would hang or corrupt it.
Three rules prevent that:

1. During set-up, each rank that has this hook adds one to a counter in PyTorch's key-value store. Set-up ends with a
   barrier, so at the first step every rank reads the same count. Unless it equals the world size, no rank steers.
2. Only rank 0 reads the supervisor's steering file. It passes new requests on through the store, and tells the other
   ranks with one bit in the all-gather that Megatron makes for its stop signal after each step.
3. Once the ranks have agreed on a request, no error is swallowed. The job fails rather than let its ranks differ.

`SteeringSpec` in domain/steering.rs defines the file, and steering.rs parses the events. This must run on Python 3.7.
"""

from __future__ import annotations

import ast
import functools
import inspect
import json
import os
import sys
import textwrap
import time
from types import ModuleType
from typing import Any, Callable

_FILE = "steering"  # the same as STEERING in protocol.rs
_FORMAT = 1
# Rank 0 reads the file at most this often, so that a job with very short steps is not slowed by a network mount.
_READ_INTERVAL = 0.25
# How long a launch waits for a file that cannot be read.
_FIRST_READ_TIMEOUT = 60
_SIGNAL_BIT, _REQUEST_BIT = 1, 2


class _Changes:
    """The learning rate scale and the skipped steps, by step. This mirrors `AppliedChanges` in domain/steering.rs."""

    def __init__(self, stored: dict[str, Any]) -> None:
        self.rates = [(rate["step"], rate["scale"]) for rate in stored["rates"]]
        self.skips = [(steps["first"], steps["last"]) for steps in stored["skips"]]

    def apply(self, change: dict[str, Any], step: int) -> None:
        """Makes `change` hold from `step` on."""
        if change["kind"] == "lr":
            self.rates = [rate for rate in self.rates if rate[0] < step] + [(step, change["scale"])]
        elif change["kind"] == "skip":
            self.skips.append((max(change["first"], step), change["last"]))
        elif change["kind"] == "clear_skips":
            self.skips = [(first, min(last, step - 1)) for first, last in self.skips]

    def scale_at(self, step: int) -> float:
        return next((float(scale) for first, scale in reversed(self.rates) if first <= step), 1.0)

    def is_skipped(self, step: int) -> bool:
        return any(first <= step <= last for first, last in self.skips)


class _Session:
    """One rank's state for one call of the training loop, from its set-up on."""

    def __init__(self, number: int, path: str, report: Callable[[str], None]) -> None:
        self.dist = sys.modules["torch.distributed"]
        self.store = self.dist.distributed_c10d._get_default_store()
        # torchrun keeps its store when it restarts the ranks.
        self.prefix = f"trainctl/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{number}"
        self.path = path
        self.is_rank_0 = self.dist.get_rank() == 0
        self.report = report if self.is_rank_0 else lambda _: None
        self.is_steering: bool | None = None  # None until the first step
        self.changes = _Changes({"rates": [], "skips": []})
        self.scale = 1.0
        self.launch_spec: dict[str, Any] | None = None
        self.known_requests: set[str] = set()
        self.next_read_at = 0.0
        self.message_count = 0

        if self.is_rank_0:
            self.launch_spec = self._read_at_launch()
            if self.launch_spec is None:
                return
            self.store.set(f"{self.prefix}/0", json.dumps(self.launch_spec))
        # A rank that counted twice could make up for one that has no hook.
        if self.store.add(f"{self.prefix}/rank/{self.dist.get_rank()}", 1) == 1:
            self.store.add(f"{self.prefix}/ranks", 1)

    def _read(self) -> dict[str, Any] | None:
        """Returns the steering file, or None if it cannot be read or understood now."""
        try:
            with open(self.path, encoding="utf-8") as file:
                spec: dict[str, Any] = json.load(file)
            return spec if spec["format"] == _FORMAT else None
        except (OSError, ValueError, LookupError, TypeError):
            return None

    def _read_at_launch(self) -> dict[str, Any] | None:
        deadline = time.monotonic() + _FIRST_READ_TIMEOUT
        while True:
            spec = self._read()
            if spec is not None or time.monotonic() > deadline:
                return spec
            time.sleep(_READ_INTERVAL)

    def begin(self, step: int) -> None:
        """Decides, before the first step, whether to steer. Every rank comes to the same answer."""
        hooked, world_size = self.store.add(f"{self.prefix}/ranks", 0), self.dist.get_world_size()
        self.is_steering = hooked == world_size
        if self.is_steering:
            spec = json.loads(self.store.get(f"{self.prefix}/0"))
            self.changes = _Changes(spec["applied"])
            self.report("steerable")
            self.apply(spec["pending"], step)
            return

        why = f"only {hooked} of its {world_size} ranks have trainctl's probe; keep PYTHONPATH in every rank's script"
        if self.launch_spec is None:
            why = f"rank 0 cannot read {self.path}"
        self.report(f"unsteerable {why}")
        if self.launch_spec and self.launch_spec["is_required"]:
            raise RuntimeError(f"trainctl cannot apply this run's learning rate and skipped steps: {why}")

    def apply(self, pending: list[dict[str, Any]], step: int) -> None:
        for entry in pending:
            self.known_requests.add(entry["request"])
            self.changes.apply(entry["change"], step)
            self.report(f"steered {entry['request']} {step}")

    def offer_requests(self) -> bool:
        """On rank 0, puts any new requests in the store for all ranks. Returns whether there were any."""
        if not self.is_rank_0 or time.monotonic() < self.next_read_at:
            return False
        self.next_read_at = time.monotonic() + _READ_INTERVAL
        spec = self._read()
        if spec is None:
            return False
        pending = [entry for entry in spec["pending"] if entry["request"] not in self.known_requests]
        saves = [request for request in spec["saves"] if request not in self.known_requests]
        if not pending and not saves:
            return False
        self.store.set(f"{self.prefix}/{self.message_count + 1}", json.dumps({"pending": pending, "saves": saves}))
        return True

    def take_requests(self, step: int) -> bool:
        """Applies the requests that rank 0 offered after `step`. Returns whether one of them asks for a save."""
        self.message_count += 1
        message = json.loads(self.store.get(f"{self.prefix}/{self.message_count}"))
        self.apply(message["pending"], step + 1)
        for request in message["saves"]:
            self.known_requests.add(request)
            self.report(f"steered {request} {step}")
        return bool(message["saves"])


class _Sessions:
    """The hooks on the learning rate scheduler, which begin each session and scale the rate.

    A process has one of these, although Bridge imports Megatron-LM's loop as well as its own.
    """

    def __init__(self, folder: str, report: Callable[[str], None]) -> None:
        self.path, self.report = os.path.join(folder, _FILE), report
        self.current: _Session | None = None
        self.count = 0
        scheduler_class = _import("megatron.core.optimizer_param_scheduler").OptimizerParamScheduler
        _replace(scheduler_class, "get_lr", self._get_lr)
        _replace(scheduler_class, "__init__", self._create_scheduler)

    def _create_scheduler(self, original: Any, *args: Any, **kwargs: Any) -> None:
        """Begins a session. The scheduler is created after the process group, and before set-up's last barrier."""
        if self.current is None:
            self.count += 1
            try:
                self.current = _Session(self.count, self.path, self.report)
            except Exception as error:
                self.report(f"unsteerable its ranks cannot reach each other through PyTorch's store ({error!r})")
        original(*args, **kwargs)

    def _get_lr(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        rate = original(*args, **kwargs)
        return rate if self.current is None or self.current.scale == 1 else rate * self.current.scale


_sessions: _Sessions | None = None


class _Hooks:
    """The wrappers around one training loop. They pass every call through unless all ranks have agreed to steer."""

    def __init__(self, loop: ModuleType, sessions: _Sessions) -> None:
        self.loop, self.sessions = loop, sessions
        self.is_bridge = loop.__name__.startswith("megatron.bridge.")
        signals = (
            "megatron.bridge.training.utils.sig_utils" if self.is_bridge else "megatron.training.dist_signal_handler"
        )
        self.signals = _import(signals)
        self.batches = _import("megatron.core.num_microbatches_calculator")
        self.reruns = _import("megatron.core.rerun_state_machine")

        self.step_signature = inspect.signature(loop.train_step)
        self.decide_signature = inspect.signature(loop.checkpoint_and_decide_exit)
        self.step_results = _names_returned_by(loop.train_step)
        self._require_known_functions()

        self.saved_step: int | None = None  # the step that is in a regular checkpoint
        self.step = 0  # the step that is being trained, or was trained last
        self.flag: int | None = None  # this rank's bit, from the end of a step until it has been gathered
        self.is_asked = False

    def _require_known_functions(self) -> None:
        """Raises unless this version of Megatron has the functions and arguments that the hooks rely on."""
        step_arguments = {"global_state", "scheduler"} if self.is_bridge else {"opt_param_scheduler"}
        save_arguments = inspect.signature(self.loop.save_checkpoint_and_time).parameters
        is_known = (
            step_arguments | {"data_iterator"} <= set(self.step_signature.parameters)
            and self.step_results[1:5] == ["skipped_iter", "should_checkpoint", "should_exit", "exit_code"]
            and set(self.decide_signature.parameters) <= set(save_arguments)
            and hasattr(self.signals, "all_gather_item")
            and hasattr(self.signals, "get_device")
        )
        if not is_known:
            raise TypeError("its training loop differs from those that trainctl knows")

    def install(self) -> None:
        _replace(self.loop, "train", self._train)
        _replace(self.loop, "train_step", self._train_step)
        _replace(self.loop, "save_checkpoint_and_time", self._save)
        _replace(self.loop, "checkpoint_and_decide_exit", self._after_step)
        _replace(self.signals.DistributedSignalHandler, "signals_received", self._signals_received)

    def _train(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        finally:
            self.sessions.current, self.saved_step = None, None

    def _train_step(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        session = self.sessions.current
        if session is None or session.is_steering is False:
            return original(*args, **kwargs)
        named = self.step_signature.bind(*args, **kwargs).arguments
        self.step = self._steps_done(named) + 1
        is_first_step = session.is_steering is None
        if is_first_step:
            session.begin(self.step)

        # The scale changes here, and not at the end of the step before, so that a resumed job does exactly the same.
        scheduler = named["scheduler" if self.is_bridge else "opt_param_scheduler"]
        scale = session.changes.scale_at(self.step)
        # A checkpoint holds the scaled rate of the step after it.
        if scale != session.scale or (is_first_step and session.changes.rates):
            session.scale = scale
            scheduler.step(increment=0)
        if session.changes.is_skipped(self.step):
            return self._skip_step(session, named, scheduler)
        return original(*args, **kwargs)

    def _steps_done(self, named: dict[str, Any]) -> int:
        if self.is_bridge:
            return int(named["global_state"].train_state.step)
        # Older versions of Megatron-LM do not pass the iteration.
        iteration = named.get("iteration")
        return int(self.loop.get_args().curr_iteration if iteration is None else iteration)

    def _skip_step(self, session: _Session, named: dict[str, Any], scheduler: Any) -> tuple[Any, ...]:
        """Reads the step's batches and advances the schedule, so that later steps get their usual data and rates."""
        microbatches = self.batches.get_num_microbatches()
        reads = microbatches
        if self.is_bridge and getattr(named["global_state"].cfg.dataset, "dataloader_type", None) == "batch":
            reads = 1  # this loader yields a whole global batch at once
        # Every iterator is advanced. That is harmless on a rank which never reads its own, such as a middle stage.
        data = named["data_iterator"]
        iterators = {id(iterator): iterator for iterator in (data if isinstance(data, list) else [data])}
        iterators.pop(id(None), None)
        while self.reruns.get_rerun_state_machine().should_run_forward_backward(data):
            for iterator in iterators.values():
                for _ in range(reads):
                    next(iterator)
        scheduler.step(increment=self.batches.get_current_running_global_batch_size())

        # The last rank logs the steps. This line tells readers of its log that the step's missing loss is no fault.
        if session.dist.get_rank() == session.dist.get_world_size() - 1:
            print(f"trainctl: skipped step {self.step}", flush=True)
        known = {"skipped_iter": 1, "should_checkpoint": False, "should_exit": False, "exit_code": 0}
        known["scheduled_num_microbatches"] = microbatches
        return ({}, *(known.get(name) for name in self.step_results[1:]))

    def _save(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if not kwargs.get("non_persistent_ckpt"):
            self.saved_step = self.step
        return result

    def _signals_received(self, original: Any, handler: Any) -> Any:
        """Makes Megatron's own all-gather, with rank 0's request bit added. Megatron gets the signal bits alone."""
        if self.flag is None:
            return original(handler)
        flag, self.flag = self.flag | (_SIGNAL_BIT if handler._signal_received else 0), None
        flags = self.signals.all_gather_item(flag, dtype=sys.modules["torch"].int32)
        self.is_asked = bool(flags[0] & _REQUEST_BIT)
        return [flag & _SIGNAL_BIT for flag in flags]

    def _after_step(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        session = self.sessions.current
        if session is None or not session.is_steering:
            return original(*args, **kwargs)
        self.flag = _REQUEST_BIT if session.offer_requests() else 0
        try:
            should_exit = original(*args, **kwargs)
        finally:
            ungathered, self.flag = self.flag, None
        if should_exit:
            return should_exit
        if ungathered is not None:  # the job's signal handler is off, so Megatron has gathered nothing
            torch = sys.modules["torch"]
            flag = torch.tensor([ungathered], dtype=torch.int32, device=self.signals.get_device())
            session.dist.broadcast(flag, 0)
            self.is_asked = bool(flag.item())

        if self.is_asked and session.take_requests(self.step) and self.saved_step != self.step:
            if session.is_rank_0:
                print(f"trainctl: saving step {self.step} on request", flush=True)
            # The two functions order their arguments differently, and the names vary between versions.
            self.loop.save_checkpoint_and_time(**self.decide_signature.bind(*args, **kwargs).arguments)
        return should_exit


def _import(name: str) -> Any:
    __import__(name)
    return sys.modules[name]


def _replace(owner: Any, name: str, hook: Callable[..., Any]) -> None:
    """Replaces `owner.name` with a function that calls `hook` with the original and the call's arguments."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        return hook(original, *args, **kwargs)

    setattr(owner, name, call)


def _names_returned_by(function: Any) -> list[str]:
    """Returns the names in the function's last `return`. Each version of Megatron adds to what a step returns."""
    definition: Any = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    return [getattr(item, "id", "") for item in definition.body[-1].value.elts]


def install(loop: ModuleType, folder: str, report: Callable[[str], None]) -> None:
    """Hooks the module that has the training loop. `report` appends an event for the supervisor."""
    global _sessions
    try:
        _sessions = _sessions or _Sessions(folder, report)
        hooks = _Hooks(loop, _sessions)
    except Exception as error:
        event = f"unsteerable trainctl cannot hook this version of Megatron ({error!r})"

        # The job may have imported this loop without meaning to use it.
        def report_and_train(original: Any, *args: Any, **kwargs: Any) -> Any:
            report(event)
            return original(*args, **kwargs)

        _replace(loop, "train", report_and_train)
    else:
        hooks.install()
