"""Makes Python read the frozen copy of the job's code. It is loaded as `sitecustomize`, through PYTHONPATH.

The job sees no new path: `__file__`, `sys.path`, `sys.argv` and the working folder are what they would be without
trainctl, so whatever it writes lands in the real project. Only the contents of the files in `files.json` come from the
copy, whether they are imported, run as the script, or opened for reading.
"""

from __future__ import annotations

import builtins
import functools
import importlib
import io
import json
import os
import sys
from importlib import machinery
from types import CodeType
from typing import Any

_LOADER_DIR = os.path.dirname(os.path.abspath(__file__))
_COPY = os.path.dirname(_LOADER_DIR)
_real_open = io.open

with _real_open(os.path.join(_LOADER_DIR, "files.json"), encoding="utf-8") as _listing:
    _FILES: set[str] = set(json.load(_listing))
_NAMES = {os.path.basename(path) for path in _FILES}
_FOLDERS: set[str] = set()
for _path in _FILES:
    while os.path.dirname(_path) not in _FOLDERS:
        _path = os.path.dirname(_path)
        _FOLDERS.add(_path)


def _find(path: str, among: set[str]) -> str | None:
    """Returns the name under which `among` has `path`, which may be relative or lead through links."""
    absolute = os.path.abspath(path)
    if absolute not in among:
        absolute = os.path.realpath(path)
    return absolute if absolute in among else None


def _frozen_name(file: Any) -> str | None:
    """Returns the name in `_FILES` of any argument of `open()`. Most files are ruled out without touching the disk."""
    try:
        path = os.fsdecode(file)
        return _find(path, _FILES) if os.path.basename(path) in _NAMES else None
    except (TypeError, ValueError, OSError):
        return None


def _to_read(file: Any) -> Any:
    name = _frozen_name(file)
    return _COPY + name if name else file


class _Open:
    """Takes the place of `open()`. Unlike a function, it does not become a method when a class stores it."""

    def __call__(self, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        name = _frozen_name(file)
        if name and set(mode) <= set("rbt"):
            file = _COPY + name
        elif name:
            _FILES.discard(name)  # a process must read back what it has written
        return _real_open(file, mode, *args, **kwargs)

    def __reduce__(self) -> str:
        return "open"


class _FolderFinder(machinery.FileFinder):
    """Finds a module among the files that a folder had when it was frozen, and then among those that it has now."""

    def __init__(self, path: str, frozen_folder: str) -> None:
        source = (machinery.SourceFileLoader, machinery.SOURCE_SUFFIXES)
        extensions = (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES)
        super().__init__(path, extensions, source, (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES))
        self.frozen_folder = frozen_folder

    def find_spec(self, fullname: str, target: Any = None) -> machinery.ModuleSpec | None:
        name = fullname.rpartition(".")[2]
        frozen, here = os.path.join(self.frozen_folder, name), os.path.join(os.path.abspath(self.path), name)
        current = super().find_spec(fullname, target)
        if current and isinstance(current.loader, machinery.ExtensionFileLoader):
            return current
        for ending, locations in (("/__init__.py", [here]), (".py", None)):
            if frozen + ending in _FILES:
                loader = machinery.SourceFileLoader(fullname, here + ending)
                spec = machinery.ModuleSpec(fullname, loader, origin=here + ending)
                spec.has_location, spec.submodule_search_locations = True, locations
                return spec
        if current is None and frozen in _FOLDERS:
            current = machinery.ModuleSpec(fullname, None)
            current.submodule_search_locations = [here]
        return current


class _ScriptFinder:
    """Provides the script as the module `__main__`.

    Python reads a script without the import system, but first asks the path hooks whether it is an archive to run.
    """

    def __init__(self, path: str) -> None:
        self.path = path

    def find_spec(self, fullname: str, target: Any = None) -> machinery.ModuleSpec | None:
        if fullname != "__main__":
            return None
        # Python has put the "archive" where the script's folder belongs.
        if sys.path[0] == self.path:
            sys.path[0] = os.path.dirname(os.path.realpath(self.path))
        spec = machinery.ModuleSpec(fullname, _ScriptLoader(fullname, self.path), origin=self.path)
        spec.has_location = True
        return spec


class _ScriptLoader(machinery.SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        # multiprocessing imports the script again in each child that it spawns, but only if it has no spec.
        start = "__spec__ = __package__ = __cached__ = None; exec(__loader__.compile_script())"
        return compile(start, "<frozen code>", "exec", dont_inherit=True)

    def compile_script(self) -> CodeType:
        return compile(self.get_data(self.path), self.path, "exec", dont_inherit=True)


def _path_hook(path: str) -> Any:
    if path.endswith(".py") and _frozen_name(path):
        return _ScriptFinder(path)
    folder = _find(path, _FOLDERS)
    if not folder:
        raise ImportError("this is not frozen code", path=path)
    return _FolderFinder(path, folder)


def _redirect_reads() -> None:
    source_loader: Any = machinery.SourceFileLoader
    get_data, set_data, path_stats = source_loader.get_data, source_loader.set_data, source_loader.path_stats
    source_loader.get_data = lambda self, path: get_data(self, _to_read(path))
    # Cached bytecode is checked against these, so that of an edited file is not used.
    source_loader.path_stats = lambda self, path: path_stats(self, _to_read(path))

    def cache_bytecode(self: Any, *args: Any, **kwargs: Any) -> None:
        # Otherwise `__pycache__` would bring back a folder that the user has deleted.
        if os.path.isdir(os.path.dirname(self.path)):
            set_data(self, *args, **kwargs)

    source_loader.set_data = cache_bytecode
    sys.path_hooks.insert(0, _path_hook)
    sys.path_importer_cache.clear()
    vars(builtins)["open"] = vars(io)["open"] = functools.update_wrapper(_Open(), _real_open)
    vars(builtins.open)["__module__"] = "builtins"  # where pickle looks for it


def _load_shadowed_sitecustomize() -> None:
    """Loads the environment's own `sitecustomize`, which this file shadows."""
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _LOADER_DIR]
    loader = sys.modules["trainctl_frozen_code"] = sys.modules.pop(__name__)
    try:
        importlib.import_module("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault(__name__, loader)


_redirect_reads()
_load_shadowed_sitecustomize()
