"""Keeps a recipe that is being tried from changing the files of the job that is running. dry_run.py loads it."""

from __future__ import annotations

import builtins
import functools
import io
import os
import re
import sys
import tempfile
import threading
from collections.abc import Callable
from typing import Any, NoReturn

SCRIPT = sys.argv[0]
# How long a trial waits for a script to show that it is a Megatron recipe, and is not training by other means.
SECONDS_TO_IMPORT_MEGATRON = 120
# The audit events that change a file or a folder, which is their first argument.
CHANGES = {"os.remove", "os.rename", "os.rmdir", "os.truncate", "shutil.rmtree", "shutil.move"}


def guard_files(end_trial: Callable[[str], NoReturn]) -> str:
    """Keeps a trial from changing the working folder and the checkpoints, which the running job is using.

    What a recipe opens for writing there goes to a temporary folder instead, as does a write to an existing file
    anywhere else. Any other change there ends the trial. So does a write anywhere by a script that is not a Megatron
    recipe, because it would go on to train. Returns the temporary folder.
    """
    folders = [os.getcwd(), os.environ["TRAINCTL_CHECKPOINTS_DIR"]]
    guarded = tuple(os.path.join(os.path.realpath(folder), "") for folder in folders if folder)
    temporary = os.path.realpath(tempfile.mkdtemp(prefix="trainctl-trial-"))
    tempfile.tempdir = temporary
    real_open = builtins.open
    redirected: dict[str, str] = {}

    def guarded_path(file: Any, is_overwrite: bool = False) -> str | None:
        if not isinstance(file, (str, bytes, os.PathLike)) or os.fsdecode(file).startswith(("/dev/", "/proc/")):
            return None
        path = os.path.realpath(os.fsdecode(file))
        # Caches and installed packages may be in the working folder too, and are made to be shared.
        if path.startswith(temporary) or re.search(r"/(__pycache__|\.cache|site-packages)(/|$)", path):
            return None
        is_guarded = (path + os.sep).startswith(guarded) or path in redirected or not is_recipe()
        return path if is_guarded or (is_overwrite and os.path.isfile(path)) else None

    def redirecting_open(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        is_write = bool(set(mode) & set("wax+"))
        path = guarded_path(file, is_write) if is_write or redirected else None
        if path and is_write and is_recipe():
            # An update needs the file's content, which the temporary file would lack.
            if "r" in mode and path not in redirected:
                end_trial(f"it would change {path} before it calls pretrain()")
            redirected.setdefault(path, os.path.join(temporary, str(len(redirected))))
        return real_open(redirected.get(path or "", file), mode, *args, **kwargs)

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR | os.O_CREAT):
            changed = arguments[:1]
        elif event in CHANGES and (event.startswith("shutil") or arguments[-1] in (None, -1) or event == "os.truncate"):
            changed = arguments[:2]
        else:
            return
        for path in filter(None, map(guarded_path, changed)):
            end_trial(f"it would change {path} before it calls pretrain()")

    def give_up_unless_recipe() -> None:
        if not is_recipe():
            end_trial("it does not import Megatron")

    if os.path.isfile(SCRIPT):
        script_imports_megatron()  # the script is read now, since it may change the working folder
    vars(builtins)["open"] = vars(io)["open"] = functools.partial(redirecting_open)
    sys.addaudithook(audit)
    timer = threading.Timer(SECONDS_TO_IMPORT_MEGATRON, give_up_unless_recipe)
    timer.daemon = True
    timer.start()
    return temporary


def is_recipe() -> bool:
    """Whether the script has imported Megatron, or says that it will."""
    return "megatron" in sys.modules or script_imports_megatron()


@functools.lru_cache(maxsize=None)
def script_imports_megatron() -> bool:
    with open(SCRIPT, "rb") as script:
        return bool(re.search(rb"(?m)^\s*(from|import) megatron\b", script.read()))
