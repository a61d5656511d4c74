"""Measures how the supervisor's cost grows with the node count. Each node is a script that fakes Docker and a shim."""

from __future__ import annotations

import asyncio
import json
import resource
import sys
import tempfile
import time
from dataclasses import dataclass
from itertools import count, pairwise
from pathlib import Path
from typing import Any

from measuring import Report
from supervision import cpu_seconds, mebibytes

SIZES = (8, 64, 512)
RANKS = 8
STARTING_SECONDS = 1.0
WATCHED_SECONDS = 30


class Node:
    def __init__(self) -> None:
        self.container: Any = None
        self.job: asyncio.Task[None] | None = None
        self.launch = (0.0, 0.0)

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        while line := (await reader.readline()).decode():
            length = 0
            while header := (await reader.readline()).decode().strip().lower():
                length = int(header.split()[1]) if header.startswith("content-length:") else length
            body = await reader.readexactly(length)
            answer = json.dumps(await self.answer(line.split()[1].split("?")[0], body)).encode()
            writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(answer), answer))
        writer.close()

    async def answer(self, path: str, body: bytes) -> Any:
        if path.endswith("/containers/json"):
            return []
        if path.endswith("/create"):
            self.container = json.loads(body)
        if path.endswith("/start"):
            began = time.monotonic()
            await asyncio.sleep(STARTING_SECONDS)
            self.launch, self.job = (began, time.monotonic()), asyncio.create_task(self.be_the_shim())
        state = {"Running": self.job is not None and not self.job.done()}
        return {"ApiVersion": "1.41", "Id": "0", "Warnings": [], "StatusCode": 0, "Config": {}, "State": state}

    async def be_the_shim(self) -> None:
        folder = Path(self.container["HostConfig"]["Mounts"][-1]["Source"])
        env = dict(variable.split("=", 1) for variable in self.container["Env"])
        (folder / "claim").touch()
        append(folder / "shim.events", "format 1\nstarted 1:1")
        if "NODE_RANK" not in env:
            return append(folder / "shim.events", "exit-code 0")
        first = int(env["NODE_RANK"]) * RANKS
        ranks = " ".join(f"{first + local}={local + 2}:1" for local in range(RANKS))
        append(folder / "shim.events", f"survey launcher=1:1 {ranks}")
        for step in count(1):
            if (folder / "requests/kill").exists():
                return append(folder / "shim.events", "exit-signal 9")
            with (folder / "beat").open("r+") as beat:
                beat.write(f"{step:20}")
            is_last = int(env["NODE_RANK"]) + 1 == int(env["NNODES"])
            step_line = f" [now] iteration {step}/ 9000 | consumed samples: {step} | lm loss: 3.9E+00 |"
            append(folder / "job.log", step_line if is_last else "a warning that every node prints")
            await asyncio.sleep(1)


def append(file: Path, line: str) -> None:
    with file.open("a") as opened:
        print(line, file=opened)


@dataclass
class Cost:
    nodes: int
    cpu_percent: float
    mebibytes: float
    launch_seconds: float


async def measure(trainctl: Path, folder: Path, size: int) -> Cost:
    async def run(*line: str) -> Any:
        pipe = asyncio.subprocess.PIPE
        child = await asyncio.create_subprocess_exec(trainctl, *line, cwd=folder, stdout=pipe, stderr=pipe)
        said, complaint = await child.communicate()
        assert child.returncode == 0, complaint
        return json.loads(said) if "--json" in line else None

    nodes = {folder / f"n{index}.sock": Node() for index in range(size)}
    servers = [await asyncio.start_unix_server(node.serve, path) for path, node in nodes.items()]
    hosts = json.dumps([f"unix://{path}" for path in nodes])
    (folder / "trainctl.toml").write_text(
        f'name = "bench"\ncheckpoints.dir = "ckpt"\njob = {{ command = ["train"], nproc_per_node = {RANKS} }}\n'
        f'docker = {{ image = "scripted", gpus = "none", hosts = {hosts} }}'
    )
    await run("start")
    try:
        while ((status := await run("status", "--json"))["step"] or 0) < 10:
            await asyncio.sleep(1)
        pid = status["supervisor_pid"]
        before = cpu_seconds([pid])
        await asyncio.sleep(WATCHED_SECONDS)
        cpu, memory = cpu_seconds([pid]) - before, mebibytes([pid], "Rss")
        status = await run("status", "--json")
        assert (status["state"], status["attempt"], len(status["ranks"])) == ("training", 1, size * RANKS)
    finally:
        await run("kill")
    while Path(f"/proc/{pid}/cwd").exists():
        await asyncio.sleep(0.1)
    for server in servers:
        server.close()
    launch = max(node.launch[1] for node in nodes.values()) - min(node.launch[0] for node in nodes.values())
    return Cost(size, 100 * cpu / WATCHED_SECONDS, memory, launch)


def main() -> int:
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    costs = []
    for size in SIZES:
        with tempfile.TemporaryDirectory(prefix="trainctl-bench-") as folder:
            costs.append(asyncio.run(measure(Path(sys.argv[1]).resolve(), Path(folder), size)))
    report = Report()
    for few, many in pairwise(costs):
        name, linear = f"at {many.nodes} nodes, against {few.nodes}", many.nodes // few.nodes
        report.row(f"CPU {name}", many.cpu_percent, few.cpu_percent, "%", linear)
        report.row(f"RSS {name}", many.mebibytes, few.mebibytes, "MiB", linear)
    for cost in costs:
        in_turn = cost.nodes * STARTING_SECONDS
        report.row(f"Launching {cost.nodes} nodes, against one after another", cost.launch_seconds, in_turn, "s", 0.25)
    return int(report.missed)


if __name__ == "__main__":
    sys.exit(main())
