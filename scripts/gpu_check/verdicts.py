"""The exceptions and helpers with which a check reports that it failed or could not run."""

from __future__ import annotations

import time
from typing import Callable, TypeVar

PATIENCE = 300  # seconds: a first import of PyTorch from a cold disk is slow

T = TypeVar("T")


class Failed(Exception):
    pass


class LeftOut(Exception):
    pass


def expect(holds: object, otherwise: str) -> None:
    if not holds:
        raise Failed(otherwise)


def wait_for(what: str, look: Callable[[], T | None], seconds: float = PATIENCE) -> T:
    deadline = time.monotonic() + seconds
    while True:
        found = look()
        if found:
            return found
        expect(time.monotonic() < deadline, f"waited {seconds} s for {what}")
        time.sleep(0.1)
