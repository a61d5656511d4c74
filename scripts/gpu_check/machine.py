"""The machine under test, and the runs that the checks make on it."""

from __future__ import annotations

import functools
import json
import os
import shlex
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .gpus import Gpu
from .programs import call, output_of
from .run import HOLD_AT, SAVE_INTERVAL, STEPS, Run
from .verdicts import Failed, LeftOut, expect

PULL_PATIENCE = 3600
ARGS = ["{{checkpoints.dir}}", str(STEPS), str(SAVE_INTERVAL), str(HOLD_AT)]
SETTINGS = {
    "name": "gpu-check",
    "job.framework": "generic",
    "job.script": "train.py",
    "job.args": ARGS,
    "job.patterns.step": r"^step (\d+)/(\d+)",
    "job.patterns.loss": r"^step \S+ loss (\S+)",
    "job.patterns.checkpoint": r"step-(\d+)",
    "job.env.NCCL_SOCKET_IFNAME": "lo",
    "job.env.GLOO_SOCKET_IFNAME": "lo",
    "job.env.NCCL_DEBUG": "WARN",
    # Triton would otherwise leave files in the home folder.
    "job.env.TRITON_CACHE_DIR": "triton-cache",
    "checkpoints.dir": "ckpt",
    "restart.max_without_progress": 0,
}


@dataclass
class Machine:
    trainctl: str
    python: str
    image: str | None
    gpus: list[Gpu]
    folder: Path
    runs: list[Run] = field(default_factory=list)

    @functools.cached_property
    def environment(self) -> dict[str, str]:
        """Returns trainctl's environment. Its nvidia-smi logs each query, since trainctl ignores some failures."""
        recorder, record = self.folder / "bin/nvidia-smi", shlex.quote(str(self.folder / "queries"))
        recorder.parent.mkdir()
        real = shlex.quote(shutil.which("nvidia-smi") or "")
        recorder.write_text(f'#!/bin/sh\n{real} "$@"\nstatus=$?\necho "$status $*" >>{record}\nexit $status\n')
        recorder.chmod(0o755)
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("TRAINCTL_")}
        return {**inherited, "PATH": f"{recorder.parent}:{os.environ['PATH']}"}

    @functools.cached_property
    def docker(self) -> dict[str, Any]:
        if not self.image:
            return {}
        is_rootless = "rootless" in output_of(["docker", "info", "--format", "{{.SecurityOptions}}"])
        chosen = [gpu.uuid for gpu in self.gpus] if "CUDA_VISIBLE_DEVICES" in os.environ else "all"
        # Avoid running as root, whose files could not be cleaned up.
        return {"docker.image": self.image, "docker.gpus": chosen, **({} if is_rootless else {"docker.user": "self"})}

    def run(self, *changes: dict[str, Any]) -> Run:
        settings = {**SETTINGS, "job.python": self.python, "job.nproc_per_node": len(self.gpus)}
        for change in (self.docker, *changes):
            settings.update(change)
        self.runs.append(Run(self.trainctl, self.environment, self.folder / f"run-{len(self.runs) + 1}", settings))
        return self.runs[-1]

    def prepared(self, script: str, *changes: dict[str, Any]) -> Any:
        """Runs the script as a [[prepare]] command, and returns the JSON that it wrote."""
        run = self.run({"prepare": [{"name": "look", "command": [self.python, script, "seen.json"]}]}, *changes)
        done = call([self.trainctl, "prepare"], timeout=PULL_PATIENCE, **run.place)
        expect(done.returncode == 0, done.stderr)
        return json.loads((run.folder / "seen.json").read_text())

    @functools.cached_property
    def software(self) -> dict[str, Any] | Failed:
        """Describes the software in the job's Python, or returns the reason why that failed."""
        try:
            return dict(self.prepared("describe.py"))
        except Failed as why:
            return why

    def needs_pytorch(self) -> dict[str, Any]:
        if isinstance(self.software, Failed):
            raise LeftOut("the jobs' Python did not load PyTorch; name another with --python or --image")
        return self.software

    def needs_several_gpus(self) -> None:
        self.needs_pytorch()
        if len(self.gpus) < 2:
            raise LeftOut("there is one GPU")

    def needs_docker(self) -> None:
        if not self.image:
            raise LeftOut("no --image was given" if shutil.which("docker") else "there is no docker here")
        self.needs_pytorch()

    @functools.cached_property
    def reference(self) -> dict[int, str]:
        """Returns the losses of an uninterrupted run."""
        self.needs_pytorch()
        run = self.run()
        run.do("start")
        run.finished(attempt=1)
        losses = run.losses(1)
        expect(len(set(losses.values())) == STEPS, f"{STEPS} steps should have as many losses: {losses}")
        return losses

    def held(self, *changes: dict[str, Any]) -> tuple[Run, Any]:
        """Starts a run that pauses at step HOLD_AT, and returns the run and its status."""
        self.needs_pytorch()
        run = self.run(*changes)
        return run, run.start_and_hold()

    def struck_by(self, fault: str, *changes: dict[str, Any]) -> Run:
        self.needs_pytorch()
        run = self.run({"job.args": [*ARGS, fault]}, *changes)
        run.do("start")
        return run

    def busy_gpus(self) -> list[str]:
        return [gpu.index for gpu in self.gpus if gpu.is_busy()]
