"""A stub of later torchtitan versions' checkpoint manager. A save is written only when something waits for it."""

import pickle


class Base:
    def load(self, step=-1):
        return False

    def save(self, curr_step, last_step=False):
        self.unwritten = curr_step if self._should_save(curr_step, last_step) else None

    def maybe_wait_for_saving(self):
        folder = self.folder / f"step-{self.unwritten}"
        folder.mkdir(parents=True)
        (folder / "__0_0.distcp").write_bytes(b"tensors")
        piece = Record(relative_path="__0_0.distcp", offset=0, length=7)
        (folder / ".metadata").write_bytes(
            pickle.dumps(Record(storage_data={Record(fqn="train_state.step"): piece}), 4)
        )


class Record:
    def __init__(self, **fields):
        self.__dict__.update(fields)


class CheckpointManager(Base):
    def __init__(self, folder, train_state):
        self.folder, self.states = folder, {"train_state": train_state}
        print(f"Checkpointing active. Checkpoints will be loaded from and saved to {folder}")

    def _should_save(self, curr_step, last_step=False):
        return last_step
