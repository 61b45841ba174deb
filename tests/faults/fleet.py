"""The processes of one test, and the few things that every test does with them."""

import signal
import socket

from averager import cli
from averager.config.settings import DEFAULT_SILENCE_SECONDS
from benchmarks.chaos.contributions import NAMES
from benchmarks.chaos.processes import Place, Process, until
from benchmarks.chaos.trainer import CALL_TIMEOUT_S, TrainerProcess
from tests.faults.traps import arm, has_dialled_back, watch_roster

SECRET = "a secret for the fault tests"

# Longer than a call may take, so one that succeeds has waited for neither silence nor patience.
NEVER = CALL_TIMEOUT_S + 5
# For tests in which silence has to be noticed.
BRIEF = 1.2


class Fleet:
    def __init__(self, directory):
        self.silence = NEVER
        self.processes = []
        self.trainers = []
        self._directory = directory

    def trainer(self, name, host=None, **options):
        trainer = TrainerProcess(self._place(name, host), name, **{"patience": NEVER, **options})
        self.trainers.append(trainer)
        self.processes.append(trainer)
        return trainer

    def server(self, address, *arguments, host=None, trap=None):
        """With a `trap`, the server is killed when that springs."""
        server = Process(self._place("server", host), serve, trap, "--listen", address, *arguments)
        self.processes.append(server)
        until(lambda: "Listening on" in server.log, "the server to listen")
        return server

    def swarm(self, size, hosts=None, **options):
        """Trainers that have met, and whose peers can all reduce. The first one leads."""
        first_host, *other_hosts = hosts or [None] * size
        listen = "0.0.0.0:0" if hosts else None
        first = self.trainer(NAMES[0], first_host, listen=listen, **options)
        first.ask(watch_roster)
        swarm = [first]
        for name, host in zip(NAMES[1:size], other_hosts, strict=True):
            swarm.append(self.trainer(name, host, join=first.address, **options))
        meet(swarm)
        until(lambda: first.ask(has_dialled_back), "the leader to dial everyone back")
        assert first.leader == first.name
        return swarm

    def _place(self, name, host):
        environment = {"AVERAGER_SILENCE": str(self.silence), "AVERAGER_SECRET": SECRET}
        return Place(self._directory / f"{len(self.processes)}-{name}.log", host, environment)


def serve(trap, *arguments):
    if trap:
        arm(None, trap, signal.SIGKILL)
    cli.app(["serve", *arguments])


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        return f"127.0.0.1:{placeholder.getsockname()[1]}"


def names(trainers):
    return sorted(trainer.name for trainer in trainers)


def meet(trainers):
    """Waits until these trainers, and no others, are one swarm."""
    until(lambda: all(trainer.company == names(trainers) for trainer in trainers), f"{names(trainers)} to meet")


def begin(trainers, **options):
    """Starts one call on each trainer. Returns a function that waits for their outcomes."""
    earlier = [len(trainer.outcomes) for trainer in trainers]
    for trainer in trainers:
        trainer.begin(**options)
    return lambda: [outcome(trainer, index) for trainer, index in zip(trainers, earlier, strict=True)]


def outcome(trainer, index):
    return until(lambda: trainer.outcomes[index:], f"call {index + 1} of {trainer.name} to end")[0]


def agreed(outcomes):
    """The one round that all these calls ended in. Whether its mean is right is checked after every test."""
    assert [outcome.error for outcome in outcomes if outcome.error] == []
    assert len({(outcome.round, outcome.digest) for outcome in outcomes}) == 1
    return outcomes[0]


def average(trainers, **options):
    return agreed(begin(trainers, **options)())


def outlast_silence(swarm, **options):
    """Averages for longer than the default silence limit. Nobody may be lost, left out or made to start again."""
    results = []
    while not results or results[-1].ended_at - results[0].started_at < DEFAULT_SILENCE_SECONDS + 1:
        results.append(average(swarm, **options))
        assert (results[-1].trainers, results[-1].attempts) == (names(swarm), 1)
    assert not any("Lost:" in trainer.log or "was silent" in trainer.log for trainer in swarm)
