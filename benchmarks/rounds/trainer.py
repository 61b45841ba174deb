"""One peer of a measurement: a process on a test host that does what its pipe tells it to."""

import importlib
import sys
import time
from multiprocessing.connection import Connection
from typing import Any

from benchmarks.releases import require_imported_from
from benchmarks.rounds.gradients import Gradients, transformer_shapes
from benchmarks.rounds.memory import PeakMemory
from benchmarks.rounds.overlap import Overlap, measure_overlap
from benchmarks.rounds.systems import OURS, Average, Seat


class Trainer:
    """The commands that the pipe may name."""

    def __init__(self, gradients: Gradients, average: Average) -> None:
        self._gradients = gradients
        self._average = average
        self._scale = 1.0
        gradients.fill(self._scale)  # So that the maths library's own buffers are not held against anyone.
        self._memory = PeakMemory()

    def fill(self) -> None:
        self._scale *= -1  # So that the last round's result cannot pass for this one's.
        self._gradients.fill(self._scale)

    def average(self) -> float:
        """Returns when it ended. All test hosts share one monotonic clock."""
        self._average()
        return time.monotonic()

    def error(self) -> float:
        return self._gradients.error(self._scale)

    def extra_memory_bytes(self) -> int:
        return self._memory.extra_bytes()

    # For Averager alone.

    def peers(self) -> list[dict[str, Any]]:
        return sorted(self._average.averager.status()["peers"], key=lambda peer: peer["address"])

    def overlap(self) -> Overlap:
        return measure_overlap(self._average.averager, self._gradients.tensors)


def main(pipe: Connection) -> None:
    seat: Seat = pipe.recv()
    if seat.installed:
        require_imported_from(seat.installed)
    system = importlib.import_module(f"benchmarks.rounds.systems.{OURS if seat.installed else seat.system}")
    gradients = Gradients(
        transformer_shapes(seat.row.values, seat.row.layers),
        seat.index,
        seat.peers,
        symmetric=seat.row.reduction != "mean",
    )
    with system.connect(seat, gradients.tensors) as average:
        trainer = Trainer(gradients, average)
        pipe.send("connected")
        for command in iter(pipe.recv, "stop"):
            pipe.send(getattr(trainer, command)())
    pipe.send("stopped")


if __name__ == "__main__":
    main(Connection(int(sys.argv[1])))
