"""Bridge's signal handler, for a job in which only one rank trains."""


def get_device():
    return "cpu"


def all_gather_item(item, dtype):
    return [item]


class DistributedSignalHandler:
    def __init__(self, on_signal):
        self.on_signal = on_signal
        self._signal_received = False

    def __call__(self, number, frame):
        self._signal_received = True
        self.on_signal(number, frame)

    def signals_received(self):
        return all_gather_item(self._signal_received, dtype=None)
