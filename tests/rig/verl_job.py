"""A fake VeRL job. It logs and saves from a Ray actor while the driver waits, and takes `trainer.KEY=VALUE`."""

import os
import pprint
import sys
import time
from pathlib import Path

import ray


def save(home, step):
    folder = home / f"global_step_{step}"
    print(f"local_global_step_folder: {folder}")
    (folder / "actor").mkdir(parents=True, exist_ok=True)
    for part in ("model", "optim", "extra_state"):
        for rank in range(2):
            (folder / f"actor/{part}_world_size_2_rank_{rank}.pt").write_bytes(os.urandom(100))
            time.sleep(0.05)
    (folder / "data.pt").write_text(str(step))
    (home / "latest_checkpointed_iteration.txt").write_text(str(step))


@ray.remote
class TaskRunner:
    def run(self, trainer):
        pprint.pprint({"trainer": trainer}, width=30)
        print(f"Total training steps: {trainer['total_training_steps']}")
        home = Path(trainer["default_local_dir"])
        tracker = home / "latest_checkpointed_iteration.txt"
        first = int(tracker.read_text()) if tracker.exists() else 0
        print(f"Setting global step to {first}" if first else "Training from scratch")
        print(f"greeting {os.environ.get('GREETING')}")
        for step in range(first + 1, trainer["total_training_steps"] + 1):
            time.sleep(0.3)
            if trainer["save_freq"] > 0 and step % trainer["save_freq"] == 0:
                save(home, step)
            print(f"step:{step} - actor/pg_loss:np.float64({1 / step}) - training/global_step:{step}")
        pprint.pprint("Final validation metrics: None")


if __name__ == "__main__":
    settings = {"save_freq": -1, "total_training_steps": 10_000}
    for key, _, value in (word.removeprefix("trainer.").partition("=") for word in sys.argv[1:]):
        settings[key] = int(value) if value.lstrip("-").isdigit() else value
    ray.init()
    ray.get(TaskRunner.remote().run.remote(settings))
