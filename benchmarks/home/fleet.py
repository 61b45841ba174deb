"""Four trainers on home links, and a server in a data centre."""

import contextlib
import secrets
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from averager_client import Averager
from benchmarks.hosts import network
from benchmarks.rounds.fleet import environment_for, helper
from benchmarks.training.fleet import TRAINERS, Board, Fleet, Seat, seat_process

UP_MBIT, DOWN_MBIT, SERVER_MBIT = 20, 200, 1000
ROUND_TRIP_MS = 100


@contextlib.contextmanager
def launch(method: str, job: Callable[[Seat], None], *, behind_nat: bool = True) -> Iterator[Fleet]:
    """Runs the job on every trainer's host until the block ends."""
    with contextlib.ExitStack() as stack:
        board = Board(Path(stack.enter_context(tempfile.TemporaryDirectory())))
        *homes, centre = hosts = stack.enter_context(network(TRAINERS + 1, round_trip_ms=ROUND_TRIP_MS))
        ips, secret = [host.ip for host in hosts], secrets.token_urlsafe(32)
        centre.shape(SERVER_MBIT)
        for host in hosts:
            host.send_single_packets()
        for index, host in enumerate(homes):
            host.shape(UP_MBIT, down_mbit=DOWN_MBIT)
            if behind_nat:
                host.make_undialable()
            board.post(f"seat-{index}", Seat(method, index, ips, UP_MBIT, secret, board))
        board.post("job", job)
        stack.enter_context(helper(centre, centre, secret, environment_for(None)))
        yield Fleet(board, [stack.enter_context(seat_process(h, __name__, board, i)) for i, h in enumerate(homes)])


def join(seat: Seat, compression: str) -> Averager:
    """Returns once all trainers have found each other."""
    averager = Averager(
        compression=compression, min_trainers=TRAINERS, secret=seat.secret, join=seat.ips[-1], outbound_only=True
    )
    averager.average([torch.zeros(1)], key="hello")
    return averager


if __name__ == "__main__":
    own = Seat.of_this_process()
    own.board.read("job")(own)
