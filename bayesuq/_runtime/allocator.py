"""Have glibc keep freed memory while a network is fitted.

XLA's CPU kernels allocate scratch space at every step of a loop. If glibc hands it back each time,
page faults can cost more than the arithmetic, most of all on Dask's workers, which ask for that.
"""

import ctypes
import os
import platform
import threading
from collections.abc import Iterator
from contextlib import contextmanager

# By `mallopt`'s number for each: the most to which glibc raises it unasked, which it is left at.
_THRESHOLDS = {-1: ("MALLOC_TRIM_THRESHOLD_", 64 << 20), -3: ("MALLOC_MMAP_THRESHOLD_", 32 << 20)}
_lock, _users = threading.Lock(), 0


def _count(change: int) -> None:
    global _users
    with _lock:
        _users += change
        for number, (variable, ample) in _THRESHOLDS.items():
            text = os.environ.get(variable, "")
            asked = int(text) if text.isdigit() else ample
            ctypes.CDLL(None).mallopt(number, max(ample, asked) if _users else asked)


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """Afterwards the thresholds are the environment's again."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    _count(1)
    try:
        yield
    finally:
        _count(-1)
