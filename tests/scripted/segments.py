"""Opens shared memory segments, and then runs the scripted trainer. `SEGMENT` is the prefix of their names."""

import ctypes
import mmap
import os
import runpy

if os.environ["RANK"] == "0":
    stem = f"/dev/shm/{os.environ['SEGMENT']}"
    for name in ("open", "mapped"):
        descriptor = os.open(f"{stem}-{name}", os.O_CREAT | os.O_EXCL | os.O_RDWR, 0o600)
    # Python's own mmap would keep a descriptor.
    os.ftruncate(descriptor, 4096)
    ctypes.CDLL(None).mmap(None, 4096, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, descriptor, 0)
    os.close(descriptor)
    os.open(f"{stem}-shared", os.O_CREAT | os.O_RDWR, 0o600)
    os.open(f"{stem}-older", os.O_RDWR)
runpy.run_path("trainer.py", run_name="__main__")
