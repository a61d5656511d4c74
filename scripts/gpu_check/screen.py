"""Reading `trainctl top` through a terminal."""

from __future__ import annotations

import fcntl
import os
import pty
import re
import select
import struct
import subprocess
import termios

from .run import Run
from .verdicts import Failed, wait_for

ROWS, COLUMNS = 40, 160


def draw(sent: bytes) -> str:
    """Rebuilds the screen from the output of `top`, which sends only changed cells and their positions."""
    screen = [[" "] * COLUMNS for _ in range(ROWS)]
    plain = re.sub(r"\x1b\[[0-9;]*m", "", sent.decode(errors="replace"))
    for row, column, text in re.findall(r"\x1b\[(\d+);(\d+)H([^\x1b]*)", plain):
        screen[int(row) - 1][int(column) - 1 : int(column) - 1 + len(text)] = text
    return "\n".join("".join(row).rstrip() for row in screen)


def top_shows(run: Run, wanted: str) -> None:
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("HHHH", ROWS, COLUMNS, 0, 0))
    place = {**run.place, "env": {**run.place["env"], "TERM": "xterm"}}
    top = subprocess.Popen([run.trainctl, "top"], stdin=theirs, stdout=theirs, stderr=theirs, **place)
    received = b""

    def look() -> object:
        nonlocal received
        while select.select([ours], [], [], 0)[0]:
            received += os.read(ours, 1 << 16)
        return re.search(wanted, draw(received))

    try:
        wait_for(f"`top` to show /{wanted}/", look, seconds=45)
    except Failed as why:
        raise Failed(f"{why}:\n{draw(received)}") from None
    finally:
        top.kill()
        top.wait()
        os.close(ours)
        os.close(theirs)
