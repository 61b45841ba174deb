"""Importing torch takes seconds, so children are forked from one process that has it, and has nothing of Averager's.

`multiprocessing`'s own fork server will not do: there is only one, and the tests of faults load today's code into it.
"""

import contextlib
import gc
import importlib
import multiprocessing
import os
import subprocess
import sys
import threading
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle

from benchmarks.releases import ROOT

PRELOADED = [
    "torch._dynamo",
    "cryptography.x509",
    "prometheus_client",
    "typer.rich_utils",
    "google.protobuf.descriptor_pb2",
    "h11",
    "uvloop",
]


class Forks:
    def __init__(self):
        self._pipe, theirs = multiprocessing.Pipe()
        self._lock = threading.Lock()
        with theirs:
            command = [sys.executable, "-m", __name__, str(theirs.fileno())]
            self._parent = subprocess.Popen(command, cwd=ROOT, pass_fds=[theirs.fileno()])

    def start(self, main, *arguments):
        """Runs `main(pipe, *arguments)` in a child. Returns its process id, and the other end of that pipe."""
        ours, theirs = multiprocessing.Pipe()
        with self._lock, theirs:
            self._pipe.send(("start", (main, arguments)))
            send_handle(self._pipe, theirs.fileno(), self._parent.pid)
            return self._pipe.recv(), ours

    def exit_status(self, pid):
        return self._ask("exit_status", pid)

    def kill(self, pid):
        self._ask("kill", pid)

    def terminate(self, pid):
        self._ask("terminate", pid)

    def close(self):
        self._pipe.close()
        self._parent.wait()

    def _ask(self, request, pid):
        with self._lock:
            self._pipe.send((request, pid))
            return self._pipe.recv()


def _serve(requests):
    """Kills its children in the end, also if pytest itself was killed."""
    children = {}

    def run(main, pipe, arguments):
        requests.close()
        main(pipe, *arguments)

    def start(main, arguments):
        with Connection(recv_handle(requests)) as pipe:
            child = multiprocessing.get_context("fork").Process(target=run, args=(main, pipe, arguments))
            child.start()
        children[child.pid] = child
        return child.pid

    try:
        with contextlib.suppress(EOFError):
            while True:
                match requests.recv():
                    case "start", (main, arguments):
                        requests.send(start(main, arguments))
                    case "exit_status", pid:
                        requests.send(children[pid].exitcode)
                    case "kill", pid:
                        requests.send(children[pid].kill())
                    case "terminate", pid:
                        requests.send(children[pid].terminate())
    finally:
        for child in children.values():
            child.kill()
            child.join()


if __name__ == "__main__":
    for module in PRELOADED:
        with contextlib.suppress(ImportError):  # it only saves time
            importlib.import_module(module)
    gc.freeze()  # else each child's first collection would copy all of this memory
    _serve(Connection(int(sys.argv[1])))
    os._exit(0)  # unloading torch takes a second
