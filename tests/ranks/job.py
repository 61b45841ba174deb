"""The ranks of a real `torch.distributed` job on gloo. Each calls the functions that a test sends it."""

import contextlib
import logging
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import traceback
import types
from multiprocessing.connection import Client, Listener
from pathlib import Path

import torch
import torch.distributed as dist

from tests.support import DEADLINE_SECONDS, start

ROOT = Path(__file__).parents[2]


class Job:
    """Without `torchrun` nobody ends the other ranks when one dies."""

    def __init__(self, size, *, torchrun=True):
        self._stack = stack = contextlib.ExitStack()
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        listener = stack.enter_context(Listener(f"{folder}/socket", backlog=size))
        program, variables = ["-m", __name__, folder], os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        if torchrun:
            options = [f"--nproc-per-node={size}", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
            starts = [(["-m", "torch.distributed.run", *options, "--local-addr=127.0.0.1", *program], variables)]
        else:
            starts = [(program, variables | {"RANK": str(rank), "WORLD_SIZE": str(size)}) for rank in range(size)]
        self.processes = [subprocess.Popen([sys.executable, *line], cwd=ROOT, env=env) for line, env in starts]
        for process in self.processes:
            stack.enter_context(process)
            stack.callback(process.terminate)
        connections = [stack.enter_context(start(listener.accept).result(DEADLINE_SECONDS)) for _ in range(size)]
        introductions = {connection.recv(): connection for connection in connections}
        self.pids, self._connections = zip(*((pid, c) for (_, pid), c in sorted(introductions.items())), strict=True)

    def begin(self, function, *arguments, on=None, **options):
        """Returns a function that waits for each rank's result or error."""
        connections = [self._connections[rank] for rank in (range(len(self.pids)) if on is None else on)]
        for connection in connections:
            connection.send_bytes(pickle.dumps((function, arguments, options)))

        def outcomes():
            for connection in connections:
                assert connection.poll(DEADLINE_SECONDS), f"a rank hangs in {function.__name__}"
            return [pickle.loads(connection.recv_bytes()) for connection in connections]

        return outcomes

    def kill(self, rank):
        os.kill(self.pids[rank], signal.SIGKILL)

    def close(self):
        self._stack.close()


def results(outcomes):
    for outcome in outcomes:
        if isinstance(outcome, Exception):
            raise outcome
    return outcomes


def serve(folder):
    """Each function gets a namespace that lasts, and in which `warnings` lists Averager's."""
    torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell may have started the tests without it
    if "TORCHELASTIC_RUN_ID" in os.environ:
        dist.init_process_group("gloo")
    else:
        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=size)
    here, handler = types.SimpleNamespace(warnings=[]), logging.Handler(logging.WARNING)
    handler.emit = lambda record: here.warnings.append(record.getMessage())
    logging.getLogger("averager").addHandler(handler)
    with Client(f"{folder}/socket") as connection, contextlib.suppress(EOFError):
        connection.send((dist.get_rank(), os.getpid()))
        while True:
            function, arguments, options = pickle.loads(connection.recv_bytes())
            connection.send_bytes(pickle.dumps(_outcome_of(function, here, *arguments, **options)))


def _outcome_of(function, *arguments, **options):
    try:
        return function(*arguments, **options)
    except Exception as error:
        error.args = tuple(map(str, error.args))  # they might not survive pickling
        error.add_note(traceback.format_exc())
        return error


if __name__ == "__main__":
    serve(sys.argv[1])
