"""The systems under test, a module each.

A module has one context manager, `connect(seat, tensors)`. It joins the other peers and yields a
function that replaces the tensors with their mean over all peers. Earlier releases of Averager share its module.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from benchmarks.releases import RELEASES
from benchmarks.rounds.rows import Row

PORT = 7700
OURS = "averager"
SYSTEMS = (OURS, "gloo", "hivemind")  # Those of the published table and plot.
AVERAGERS = (OURS, *RELEASES)

Average = Callable[[], None]


@dataclass(frozen=True)
class Seat:
    """What one peer is told about a measurement."""

    system: str
    row: Row
    index: int
    ips: list[str]
    secret: str
    scratch: Path  # A directory that all peers see, for systems that must swap addresses.
    installed: Path | None = None  # Where the system is, if it is an earlier release.

    @property
    def ip(self) -> str:
        return self.ips[self.index]

    @property
    def peers(self) -> int:
        return len(self.ips)


def wait_until(condition: Callable[[], bool]) -> None:
    """Has no bound of its own: the process that started this peer gives up on a silent one."""
    while not condition():
        time.sleep(0.05)
