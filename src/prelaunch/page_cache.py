"""page_cache.py BUDGET FILE...: brings files into another host's page cache. A budget of 0 is half of what is free.

It maps them, because on BeeGFS a read caches nothing. Only the kernel touches the mappings, so a mount that fails gives
an error rather than SIGBUS.
"""

from __future__ import annotations

import ctypes
import errno
import json
import mmap
import os
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

PIECE = 32 << 20
THREADS = 8
MADV_SEQUENTIAL, MADV_POPULATE_READ = 2, 22

libc = ctypes.CDLL(None, use_errno=True)
libc.mmap.restype = ctypes.c_void_p
libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64]
libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
libc.mincore.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_char_p]
libc.write.argtypes = [ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t]


def report(**fields: object) -> None:
    print(f"trainctl-report {json.dumps(fields)}")


def available() -> int:
    with open("/proc/meminfo") as meminfo:
        return int(meminfo.read().split("MemAvailable:")[1].split()[0]) * 1024


def last_error(path: str) -> OSError:
    number = errno.EIO if ctypes.get_errno() == errno.EFAULT else ctypes.get_errno()
    return OSError(number, os.strerror(number), path)


@contextmanager
def mapped(path: str, start: int, length: int) -> Iterator[int | None]:
    """None where the file system cannot map."""
    with open(path, "rb", buffering=0) as file:
        address = libc.mmap(None, length, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), start)
        if address != ctypes.c_void_p(-1).value:
            yield address
            libc.munmap(address, length)
        elif ctypes.get_errno() == errno.ENODEV:
            yield None
        else:
            raise last_error(path)


def read_in(path: str, start: int, length: int) -> int:
    with mapped(path, start, length) as address:
        if address is None:
            return 0
        libc.madvise(address, length, MADV_SEQUENTIAL)
        if libc.madvise(address, length, MADV_POPULATE_READ) == 0:
            return length
        # Linux before 5.14 lacks that. Sending a byte of each page through a pipe does the same.
        drain, pipe = os.pipe()
        for offset in range(0, length, mmap.PAGESIZE):
            if libc.write(pipe, address + offset, 1) != 1:
                raise last_error(path)
            os.read(drain, 1)
        os.close(drain)
        os.close(pipe)
        return length


def resident(path: str, start: int, length: int) -> int:
    pages = ctypes.create_string_buffer(-(-length // mmap.PAGESIZE))
    with mapped(path, start, length) as address:
        if address is not None and libc.mincore(address, length, pages) != 0:
            raise last_error(path)
    return min(length, (len(pages) - pages.raw.count(0)) * mmap.PAGESIZE)


def pieces(path: str, size: int) -> list[tuple[str, int, int]]:
    return [(path, start, min(PIECE, size - start)) for start in range(0, size, PIECE)]


def main() -> None:
    left = budget = int(sys.argv[1]) or available() // 2
    sizes = {path: os.path.getsize(path) for path in sys.argv[2:]}
    wanted = []
    for path, size in sizes.items():
        wanted += pieces(path, min(size, left))
        left -= min(size, left)
    read = dict.fromkeys(sizes, 0)
    with ThreadPoolExecutor(THREADS) as pool:
        for index, count in enumerate(pool.map(lambda piece: read_in(*piece), wanted)):
            read[wanted[index][0]] += count
    measured = unmeasured = 0
    for path, size in sizes.items():
        # Of a file that this user may not write, the kernel calls every page resident, even far beyond its end.
        if resident(path, (size // PIECE + 32) * PIECE, 1):
            unmeasured += read[path]
        else:
            measured += sum(resident(*piece) for piece in pieces(path, size))
    report(bytes=sum(sizes.values()), resident=measured + unmeasured, unmeasured=unmeasured, budget=budget)


try:
    main()
except OSError as error:
    report(error=f"cannot read {error.filename}: {error.strerror}")
    sys.exit(1)
