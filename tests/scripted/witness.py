"""Lets each process of a scripted job record what happened to it, in files that `trainer.py` lists."""

import os
import signal

# A test that injects faults into the working folder moves the records and the control files to WITNESS_FOLDER.
os.chdir(os.environ.get("WITNESS_FOLDER", "."))


def note(file, line):
    """Appends a line in a single write, so that lines from different processes do not mix."""
    descriptor = os.open(file, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
    os.write(descriptor, f"{line}\n".encode())
    os.close(descriptor)


def note_signal(who, number):
    note("signals", f"{who} {signal.Signals(number).name}")
