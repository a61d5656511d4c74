"""The checks that apply only to a job in a container."""

from __future__ import annotations

from ..machine import Machine
from ..programs import output_of
from ..run import HOLD_AT
from ..verdicts import expect


def docker_gpus(machine: Machine) -> str:
    machine.needs_docker()
    chosen = machine.gpus[-1]
    seen = machine.prepared("describe.py", {"docker.gpus": [chosen.index], "job.nproc_per_node": 1})["uuids"]
    expect(seen == [chosen.uuid], f"a container with GPU {chosen.index}, which is {chosen.uuid}, sees {seen}")
    return "a container gets the one GPU that docker.gpus names"


def docker_stop(machine: Machine) -> str:
    machine.needs_docker()
    reference = machine.reference
    run, status = machine.held()
    output_of(["docker", "stop", status["container"]])
    run.release()
    run.resumed_exactly(HOLD_AT, reference)
    return "`docker stop` saved, and the run resumed to the same losses"
