"""What a daemon needs of its process, beyond the defaults."""

import asyncio
import ctypes
import gc
import platform
import resource
import sys
from contextlib import suppress

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
# mallopt's parameters, from malloc.h
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8
_TRIM_SECONDS = 5


def tune_process() -> None:
    # Each worker holds a connection, and the usual soft limit is 1,024 files.
    with suppress(ValueError, OSError):
        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    # Queries share the interpreter with ingest, which gives it up at each system call and must get it back soon.
    sys.setswitchinterval(0.0005)
    # With a heap for each thread, memory creeps up as each thread in turn meets a large query.
    # And glibc would move its thresholds with the sizes that it has seen, so that memory depends on the order of
    # events. With these, a batch's arrays reuse the heap without page faults, and a large table goes back at once.
    if _GLIBC:
        _GLIBC.mallopt(_M_ARENA_MAX, 1)
        _GLIBC.mallopt(_M_MMAP_THRESHOLD, 4 * 2**20)
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, 128 * 2**20)
    # A batch makes tens of thousands of objects that die with it. By default the collector would visit them many times.
    gc.freeze()
    gc.set_threshold(50_000, 10, 10)


async def return_freed_memory() -> None:
    """Gives free memory back to the system now and then. glibc would keep what a large query or snapshot once took."""
    if _GLIBC is None:
        return
    while True:
        await asyncio.sleep(_TRIM_SECONDS)
        await asyncio.to_thread(_GLIBC.malloc_trim, 0)
