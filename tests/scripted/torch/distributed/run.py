"""A fake torchrun for the scripted trainer. It copies the behaviour that matters to a supervisor.

Each rank leads its own session. A signal is forwarded to each rank's whole process group, and when one rank fails,
the others are terminated. `LAUNCHER_PAUSE` sets the seconds between checks of the ranks.
"""

import os
import signal
import subprocess
import sys
import time

from witness import note_signal


def main():
    arguments = sys.argv[1:]
    options = {}
    while arguments[0].startswith("--"):
        key, _, value = arguments.pop(0).partition("=")
        options[key] = value
    command = arguments if "--no-python" in options else [sys.executable, "-u", *arguments]
    while os.path.exists("hold-launcher"):
        time.sleep(0.01)

    ranks = []

    def end(number):
        for rank in ranks:
            if rank.poll() is None:
                os.killpg(rank.pid, number)
        sys.exit(1)

    def on_signal(number, _frame):
        note_signal("launcher", number)
        end(number)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, on_signal)
    size = int(options.get("--nproc-per-node", 1))
    nodes, node = int(os.environ.get("PET_NNODES", 1)), int(os.environ.get("PET_NODE_RANK", 0))
    launch = str(time.time_ns()) if nodes == 1 else os.environ["TRAINCTL_ATTEMPT_ID"]
    for local in range(size):
        own = {"RANK": node * size + local, "LOCAL_RANK": local, "WORLD_SIZE": nodes * size, "LAUNCH": launch}
        env = {**os.environ, **{name: str(value) for name, value in own.items()}}
        ranks.append(subprocess.Popen(command, env=env, start_new_session=True))
    while any(rank.poll() != 0 for rank in ranks):
        for number in (number for number, rank in enumerate(ranks) if rank.poll()):
            print("torch.distributed.elastic.multiprocessing.errors.ChildFailedError: ")
            print(f"Root Cause (first observed failure):\n  rank      : {number}")
            print(f"  exitcode  : {ranks[number].poll()} (pid: {ranks[number].pid})", flush=True)
            end(signal.SIGTERM)
        time.sleep(float(os.environ.get("LAUNCHER_PAUSE", 0.01)))


if __name__ == "__main__":
    main()
