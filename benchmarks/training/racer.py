"""One trainer of a race. It trains until it is killed, and the first one posts its weights as it goes."""

import itertools
import os
import statistics
import time
from pathlib import Path

from torch.nn.utils import parameters_to_vector

from averager_client.demo._model import random_batches
from averager_client.demo._text import python_reference
from benchmarks.training.fleet import Seat
from benchmarks.training.race import Checkpoint, Cost
from benchmarks.training.recipe import BATCH_SIZE, Recipe
from benchmarks.training.systems import SYSTEMS

BATCHES_BETWEEN_CHECKPOINTS = 5


class Recorder:
    def __init__(self, seat: Seat, recipe: Recipe, pids: list[int]) -> None:
        self._board = seat.board
        self._model = recipe.model
        self._pids = pids
        self._numbers = itertools.count()
        self._last_batches = 0
        self._start_bytes = self._bytes_sent()
        self._start_s = time.monotonic()

    def record(self, batches: int) -> None:
        if batches - self._last_batches >= BATCHES_BETWEEN_CHECKPOINTS:
            self._last_batches = batches
            cost = Cost(time.monotonic() - self._start_s, self._bytes_sent() - self._start_bytes, batches)
            weights = parameters_to_vector(self._model.parameters()).detach().numpy()
            self._board.post(f"checkpoint-{next(self._numbers)}", Checkpoint(cost, weights))

    def _bytes_sent(self) -> float:
        return statistics.mean(map(bytes_sent_by_host_of, self._pids))


def bytes_sent_by_host_of(pid: int) -> int:
    """The interface's own counter. `Host.bytes_sent` starts a process, which is too slow for a training loop."""
    counters = Path(f"/proc/{pid}/net/dev").read_text().partition("eth0:")[2].split()
    return int(counters[8])


def main(seat: Seat) -> None:
    recipe = Recipe.fresh()
    batches = random_batches(python_reference().training, BATCH_SIZE, seed=seat.index)
    recipe.backward(next(batches))  # so that torch's lazy start is held against nobody
    train = SYSTEMS[seat.system].connect(seat, recipe)
    recorder = Recorder(seat, recipe, pids=seat.meet("start", os.getpid()))
    for count, batch in enumerate(batches, start=1):
        if train(batch) and seat.index == 0:
            recorder.record(count)


if __name__ == "__main__":
    main(Seat.of_this_process())
