"""Points Averager's clock, threads, randomness, gRPC, disk and log at a simulated world."""

import logging
import time
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest

from averager.swarm.planning.attempts import Attempts
from averager.swarm.state import Ledger
from averager.wire.greetings import CLOSED_PORT
from tests.simulation.network import ignore
from tests.simulation.training import rpc
from tests.simulation.training.disk import DiskPath, current_disk
from tests.simulation.training.process import Lock, Thread, current_process
from tests.simulation.training.replica import ChainFolding, TwoPhases

_EPOCH_SECONDS = 1.7e9


@contextmanager
def simulating(world):
    def now():
        return world.clock.now

    replacements = {
        "time.monotonic": now,
        "time.time": lambda: _EPOCH_SECONDS + now(),
        "time.gmtime": lambda gmtime=time.gmtime: gmtime(time.time()),
        "averager_client._optim.pace.monotonic": now,
        "secrets.token_bytes": world.random.randbytes,
        "atexit.register": ignore,
        "concurrent.futures.wait": _wait,
        "averager_client._link.background.submit": lambda coroutine: current_process().submit(coroutine),
        "averager_client._link.background.soon": lambda callback: current_process().call_soon(callback),
        "averager_client._rounds.results.threading": SimpleNamespace(Thread=_thread),
        "torch.inference_mode": nullcontext,  # it belongs to the one real thread, and a round blocks inside it
        "averager.tasks.Silence.__hash__": lambda _: 0,  # a set of them then has the same order in every run
        "grpc.aio.insecure_channel": rpc.Channel,
        "averager.peer.peer.Server": rpc.Server,
        "averager.transport.dialer.Dialer._diagnose": _diagnose,
        "averager.compression.setting.PowerSgd": TwoPhases,
        "averager.compression.setting.as_matrix": lambda shape, rank: len(shape) == 2,  # however small
        "averager.replica.journal.CAPACITY_BYTES": 60_000,  # three steps, so that short stories overflow it too
        "averager.store.budget._SMALLEST_JOURNAL_BYTES": 20_000,  # likewise: about eight
        "averager.keeper.intake._QUEUE_BYTES": 2000,  # two
        "averager.keeper.chores.Folding": ChainFolding,
        "averager.keeper.keeper.at_low_priority": lambda call: call(),
        "averager.keeper.keeper.wait_on": lambda process, coroutine: process.submit(coroutine).result(),
        "averager.cli.asking.wait_on": lambda process, coroutine: process.submit(coroutine).result(),
        "averager.files.os": SimpleNamespace(name="simulated", fsync=lambda path: current_disk().sync(path)),
        "averager.store.store.shutil": SimpleNamespace(rmtree=DiskPath.rmtree),
        "averager.store.store.threading": SimpleNamespace(Lock=Lock),
        "averager_client._rounds.pauses.threading": SimpleNamespace(Lock=Lock),
        "averager_client._optim.flight.monotonic": now,
        "filelock.FileLock": lambda *_, **__: SimpleNamespace(acquire=ignore, release=ignore),
    }
    with pytest.MonkeyPatch.context() as patch:
        for target, replacement in replacements.items():
            patch.setattr(target, replacement)
        for module in "run_commands", "steering_commands":
            patch.setattr(f"averager.cli.{module}.print", lambda text: world.log("command", text), raising=False)
        patch.setattr(Attempts, "start", _observed(Attempts.start, world.on_plan))
        patch.setattr(Attempts, "_end", _observed(Attempts._end, world.on_verdict))
        patch.setattr(Ledger, "record", _observed(Ledger.record, world.on_commit))
        logger = logging.getLogger("averager")
        patch.setattr(logger, "isEnabledFor", lambda level: level >= logging.INFO)
        patch.setattr(logger, "_log", world.on_log)
        yield


def _observed(method, observe):
    def call(*arguments):
        method(*arguments)
        observe(*arguments)

    return call


def _wait(futures, timeout):
    (future,) = futures
    Thread.current().wait(future, timeout)
    return SimpleNamespace(done=future.done())


def _thread(target, args, **_):
    return SimpleNamespace(start=lambda: current_process().start_thread(target, *args))


async def _diagnose(dialer, address):
    return CLOSED_PORT
