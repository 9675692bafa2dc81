"""Settings of the front process's interpreter and allocator, for a process that does nothing but serve."""

import asyncio
import ctypes
import gc
import os
import sys
from contextlib import suppress

from ..serving.budget import MemoryBudget

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8  # From glibc's malloc.h.
_TRIM_SECONDS = 0.25


def tune_allocator() -> None:
    """Call before any thread starts."""
    # Arrow's own allocator keeps each thread's peak, and nothing else can use that.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    with suppress(AttributeError):
        mallopt = ctypes.CDLL(None).mallopt
        # glibc hands a large body's memory back at once, and faulting it in again is slow.
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 64 << 20)
        # Or each decoding thread has an arena of its own, which keeps that much.
        mallopt(_M_ARENA_MAX, 2)


def settle_in() -> None:
    """Call once start-up is over."""
    # Collections that walk everything imported so far would otherwise make up the tail latency.
    gc.freeze()
    gc.set_threshold(50_000, 20, 20)
    # The loop waits this long for the GIL after each system call while a thread decodes.
    sys.setswitchinterval(0.0005)


async def trim_after_huge_requests(budget: MemoryBudget) -> None:
    """glibc keeps what is freed amid its heaps, where Python's objects and large arrays cannot use it."""
    while True:
        await asyncio.sleep(_TRIM_SECONDS)
        if budget.saw_huge:
            budget.saw_huge = False
            await asyncio.to_thread(_trim)


def _trim() -> None:
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
