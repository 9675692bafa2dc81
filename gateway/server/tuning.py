"""Settings of the front process's interpreter and allocator, for a process that does nothing but serve."""

import ctypes
import gc
import sys
from contextlib import suppress

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # From glibc's malloc.h.


def settle_in() -> None:
    """Call once start-up is over."""
    # Collections that walk everything imported so far would otherwise make up the tail latency.
    gc.freeze()
    gc.set_threshold(50_000, 20, 20)
    # The loop waits this long for the GIL after each system call while a thread decodes.
    sys.setswitchinterval(0.0005)
    # glibc hands a large body's memory back at once, and faulting it in again is slow.
    with suppress(AttributeError):
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 64 << 20)
