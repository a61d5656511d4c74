"""Brings files into the page cache of another host, and reports how much of them is there afterwards.

Usage: page_cache.py BUDGET FILE...

The files are read in order, up to BUDGET bytes. A budget of 0 means half of the available memory.

The files are memory-mapped, because on BeeGFS a plain read caches nothing. Only the kernel touches the mappings, so a
mount that fails gives an error rather than SIGBUS.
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

CHUNK_BYTES = 32 << 20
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


def available_memory() -> int:
    with open("/proc/meminfo") as meminfo:
        return int(meminfo.read().split("MemAvailable:")[1].split()[0]) * 1024


def last_error(path: str) -> OSError:
    """The error of the last call to libc. EFAULT means here that a mapped page could not be read."""
    number = errno.EIO if ctypes.get_errno() == errno.EFAULT else ctypes.get_errno()
    return OSError(number, os.strerror(number), path)


@contextmanager
def mapped(path: str, start: int, length: int) -> Iterator[int | None]:
    """Maps part of a file, and yields its address, or None if the file system cannot map files."""
    with open(path, "rb", buffering=0) as file:
        address = libc.mmap(None, length, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), start)
        if address != ctypes.c_void_p(-1).value:
            yield address
            libc.munmap(address, length)
        elif ctypes.get_errno() == errno.ENODEV:
            yield None
        else:
            raise last_error(path)


def populate(path: str, start: int, length: int) -> int:
    """Reads part of a file into the page cache, and returns how many bytes that was."""
    with mapped(path, start, length) as address:
        if address is None:
            return 0
        libc.madvise(address, length, MADV_SEQUENTIAL)
        if libc.madvise(address, length, MADV_POPULATE_READ) == 0:
            return length
        # Linux before 5.14 has no MADV_POPULATE_READ. Writing a byte of each page to a pipe has the same effect.
        read_end, write_end = os.pipe()
        for offset in range(0, length, mmap.PAGESIZE):
            if libc.write(write_end, address + offset, 1) != 1:
                raise last_error(path)
            os.read(read_end, 1)
        os.close(read_end)
        os.close(write_end)
        return length


def resident_bytes(path: str, start: int, length: int) -> int:
    """How much of this part of a file is in the page cache, according to mincore()."""
    pages = ctypes.create_string_buffer(-(-length // mmap.PAGESIZE))
    with mapped(path, start, length) as address:
        if address is not None and libc.mincore(address, length, pages) != 0:
            raise last_error(path)
    return min(length, (len(pages) - pages.raw.count(0)) * mmap.PAGESIZE)


def chunks(path: str, size: int) -> list[tuple[str, int, int]]:
    """Splits the first `size` bytes of a file into (path, start, length) for the functions above."""
    return [(path, start, min(CHUNK_BYTES, size - start)) for start in range(0, size, CHUNK_BYTES)]


def main() -> None:
    remaining = budget = int(sys.argv[1]) or available_memory() // 2
    sizes = {path: os.path.getsize(path) for path in sys.argv[2:]}
    wanted = []
    for path, size in sizes.items():
        wanted += chunks(path, min(size, remaining))
        remaining -= min(size, remaining)
    read = dict.fromkeys(sizes, 0)
    with ThreadPoolExecutor(THREADS) as pool:
        for index, count in enumerate(pool.map(lambda chunk: populate(*chunk), wanted)):
            read[wanted[index][0]] += count
    measured = unmeasured = 0
    for path, size in sizes.items():
        # For a file that this user may not write, mincore() calls every page resident. Asking about a page far beyond
        # the file's end shows whether that is so.
        if resident_bytes(path, (size // CHUNK_BYTES + 32) * CHUNK_BYTES, 1):
            unmeasured += read[path]
        else:
            measured += sum(resident_bytes(*chunk) for chunk in chunks(path, size))
    report(bytes=sum(sizes.values()), resident=measured + unmeasured, unmeasured=unmeasured, budget=budget)


try:
    main()
except OSError as error:
    report(error=f"cannot read {error.filename}: {error.strerror}")
    sys.exit(1)
