"""Giving a replica's memory back to the system once a chore is done with it."""

import ctypes
import gc
import sys

_trim_heaps = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None  # musl has none


def release_memory() -> None:
    gc.collect()  # an optimizer's state is held by reference cycles
    if _trim_heaps:
        _trim_heaps(0)  # glibc keeps what a thread has freed for that thread, and the next chore may run on another
