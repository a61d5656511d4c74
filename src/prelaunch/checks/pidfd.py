"""Tries `pidfd_getfd`, by which PyTorch hands memory in expandable segments to another process."""

from __future__ import annotations

import ctypes
import errno
import json
import os

# These numbers are the same on every architecture that has GPUs.
PIDFD_OPEN, PIDFD_GETFD = 434, 438


def take_a_file_of(pid: int) -> str | None:
    """Returns the name of the error, if there is one."""
    call = ctypes.CDLL(None, use_errno=True).syscall
    process = call(PIDFD_OPEN, pid, 0)
    if process >= 0 and call(PIDFD_GETFD, process, 1, 0) >= 0:
        return None
    return errno.errorcode.get(ctypes.get_errno(), "an unknown error")


if os.fork():
    os.wait()
else:
    # Only a seccomp filter or an old kernel keeps a process from its own files. Yama may keep it from its parent's.
    errors = {"own": take_a_file_of(os.getpid()), "parents": take_a_file_of(os.getppid())}
    print("trainctl-report", json.dumps(errors), flush=True)
