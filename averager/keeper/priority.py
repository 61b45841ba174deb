"""A fold may take seconds of a core, and the same server may be reducing a round meanwhile."""

import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

_NICENESS = 10  # about a tenth of a core that others want


def at_low_priority(call: Callable[[], T]) -> T:
    """On a thread of its own, since a thread cannot raise its priority again. Only Linux has one for each thread."""
    with ThreadPoolExecutor(1, "averager-fold") as thread:
        if sys.platform == "linux":
            thread.submit(os.nice, _NICENESS)
        return thread.submit(call).result()
