"""Tries the system call `pidfd_getfd`, by which PyTorch hands memory in expandable segments to another process.

It reports the name of the error, or null, for a call on the process itself (`own`) and on its parent (`parents`).
"""

from __future__ import annotations

import ctypes
import errno
import json
import os

# These numbers are the same on every architecture that has GPUs.
PIDFD_OPEN, PIDFD_GETFD = 434, 438


def try_pidfd_getfd(pid: int) -> str | None:
    """Tries to duplicate the standard output of `pid`, and returns the name of the error if that fails."""
    syscall = ctypes.CDLL(None, use_errno=True).syscall
    pidfd = syscall(PIDFD_OPEN, pid, 0)
    if pidfd >= 0 and syscall(PIDFD_GETFD, pidfd, 1, 0) >= 0:
        return None
    return errno.errorcode.get(ctypes.get_errno(), "an unknown error")


if os.fork():
    os.wait()
else:
    # Only a seccomp filter or an old kernel makes the call fail on the process itself. On its parent, Yama can too.
    errors = {"own": try_pidfd_getfd(os.getpid()), "parents": try_pidfd_getfd(os.getppid())}
    print("trainctl-report", json.dumps(errors), flush=True)
