"""Points Averager's clock, threads, randomness, gRPC and log at a simulated world."""

import logging
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest

from averager.wire.greetings import CLOSED_PORT
from tests.simulation.network import ignore
from tests.simulation.training import rpc
from tests.simulation.training.process import Thread, current_process
from tests.simulation.training.replica import TwoPhases


@contextmanager
def simulating(world):
    def now():
        return world.clock.now

    replacements = {
        "time.monotonic": now,
        "averager_client._optim.diloco.monotonic": now,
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
    }
    with pytest.MonkeyPatch.context() as patch:
        for target, replacement in replacements.items():
            patch.setattr(target, replacement)
        logger = logging.getLogger("averager")
        patch.setattr(logger, "isEnabledFor", lambda level: level >= logging.INFO)
        patch.setattr(logger, "_log", world.on_log)
        yield


def _wait(futures, timeout):
    (future,) = futures
    Thread.current().wait(future, timeout)
    return SimpleNamespace(done=future.done())


def _thread(target, args, **_):
    return SimpleNamespace(start=lambda: current_process().start_thread(target, *args))


async def _diagnose(dialer, address):
    return CLOSED_PORT
