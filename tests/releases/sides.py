"""What one test starts from one release's code, or from today's."""

import contextlib
import functools
import json

import torch

from tests.releases.processes import Command, Server, Worker
from tests.releases.trainer import Trainer
from tests.support import DEADLINE_SECONDS, SECRET, together, wait_until


class Side:
    """Everything has the secret, and so speaks TLS, unless it is told otherwise."""

    def __init__(self, code, worker, folder):
        self.code, self.worker, self.folder = code, worker, folder
        self._trainers, self._processes = [], []

    def trainer(self, run="default", *, worker=None, **options):
        """Returns once the leader lists it, so trainers stand in the order of their making."""
        name = f"{self.code.name}-{len(self._trainers)}"
        usual = {"name": name, "secret": SECRET, "timeout": DEADLINE_SECONDS, "patience": DEADLINE_SECONDS}
        trainer = self.host(run, worker=worker, **{**usual, **options})
        others = bool(options.get("join"))

        def has_joined():
            status = trainer.status()
            return status["leader"] and len(status["peers"]) > others and line_of(trainer, status)

        wait_until(has_joined, f"{name} has joined")
        return trainer

    def host(self, run="default", *, worker=None, **options):
        """A trainer with just these options, which may never get in."""
        self._trainers.append((worker or self.worker).make(Trainer, run, **options))
        return self._trainers[-1]

    def own_worker(self, **variables):
        """For trainers that are to be killed, or that need another environment."""
        return self._keep(Worker(self.code, self.folder, variables))

    def server(self, *flags, **variables):
        flags = "--listen", "127.0.0.1:0", "--name", f"{self.code.name}-server", *flags
        return self.serve(*flags, **{"AVERAGER_SECRET": SECRET, **variables})

    def serve(self, *flags, **variables):
        """A server with just these flags and variables."""
        return self._keep(Server(self.code, self.folder, variables, "serve", *flags))

    def command(self, *arguments, module="averager", **variables):
        variables = {"AVERAGER_SECRET": SECRET, **variables}
        return self._keep(Command(self.code, self.folder, variables, *arguments, module=module))

    def invite(self, name, *flags):
        return self.command("invite", name, *flags).output().strip()

    def status(self, address, *flags, **variables):
        return json.loads(self.command("status", address, "--json", *flags, **variables).output())

    def close_trainers(self):
        together(*(functools.partial(_close, trainer) for trainer in self._trainers))

    def kill_processes(self):
        for process in self._processes:
            process.kill()
            print(process.stderr, end="")  # pytest shows it if the test has failed

    def _keep(self, process):
        self._processes.append(process)
        return process


def _close(trainer):
    with contextlib.suppress(ConnectionError):  # the test has killed its worker
        trainer.close()


def lines_of(status):
    return [line for run in status["runs"].values() for line in run["trainers"]]


def line_of(trainer, status):
    name = trainer.name()
    return next((line for line in lines_of(status) if line["name"].rpartition("/")[2] == name), None)


def peer_of(trainer, status):
    return _peer(line_of(trainer, status)["peer"], status)


def leader_of(status):
    return _peer(status["leader"], status)


def _peer(identity, status):
    return next(peer for peer in status["peers"] if peer["id"] == identity)


def assert_identical(one, other):
    torch.testing.assert_close(one, other, rtol=0, atol=0)
