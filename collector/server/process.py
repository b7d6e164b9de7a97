"""What a daemon needs of its process, beyond the defaults."""

import asyncio
import ctypes
import platform
import resource
import sys
from contextlib import suppress

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_M_ARENA_MAX = -8  # mallopt's number for the most heaps, from malloc.h
_TRIM_SECONDS = 5


def tune_process() -> None:
    # Each worker holds a connection, and the usual soft limit is 1,024 files.
    with suppress(ValueError, OSError):
        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    # Queries share the interpreter with ingest, which gives it up at each system call and must get it back soon.
    sys.setswitchinterval(0.0005)
    # With a heap for each thread, memory creeps up as each thread in turn meets a large query.
    if _GLIBC:
        _GLIBC.mallopt(_M_ARENA_MAX, 1)


async def return_freed_memory() -> None:
    """Gives free memory back to the system now and then. glibc would keep what a large query or snapshot once took."""
    if _GLIBC is None:
        return
    while True:
        await asyncio.sleep(_TRIM_SECONDS)
        await asyncio.to_thread(_GLIBC.malloc_trim, 0)
