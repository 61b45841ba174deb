"""The client that a training loop holds."""

import atexit
import itertools
import math
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self

import torch

from averager.address import parse_destination
from averager.compression.setting import parse_compression
from averager.errors import ConfigError, NonFiniteError, PeerError
from averager.monitor.report import status_report
from averager.peer.peer import new_id
from averager.settings import parse_count, parse_name, parse_number, peer_settings, require_protection
from averager.v1 import swarm_pb2 as pb
from averager_client import _background, _checkpoint, _connect
from averager_client._call import Call
from averager_client._inputs import Inputs, Tensors, require_finite
from averager_client._results import RoundFuture, RoundResult
from averager_client._sequence import Named, Sequence, require_same_model

_LIGHTEST, _HEAVIEST = 1e-15, 1e15  # so that the ratio of two weights fits float32


class Averager:
    """Averages tensors with the other trainers of a run.

    Args:
        run: Trainers with the same run name average together.
        name: Shown to others. It defaults to the host's name, and is made unique on a clash.
        compression: "fp32" (or "none"), "fp16", "bf16", "int8", "powersgd:RANK", or that with "+fp16" or "+bf16".
        min_trainers: No round takes place with fewer.
        patience: Seconds that a round waits for the rest, once `min_trainers` are ready.
        timeout: The default bound on every call, in seconds.
        secret: Shared by the whole swarm, and needed beyond loopback. It defaults to `AVERAGER_SECRET`.
        insecure: Allows going beyond loopback without a secret.
        peer: "host:port" of an `averager serve`. Without it a peer is embedded, which the rest configure.
        join: Any peers of the swarm: one address, a comma-separated string, or a list.
        listen: "host:port" to serve on. By default a free port on the interface that reaches `join`.
        advertise: The address that others should dial, where it differs from `listen`.
        outbound_only: Never listen.
        bandwidth: A hint of this machine's link speed, in Mbit/s.
    """

    def __init__(
        self,
        run: str = "default",
        *,
        name: str | None = None,
        compression: str = "fp32",
        min_trainers: int = 2,
        patience: float = 10.0,
        timeout: float | None = None,
        secret: str | None = None,
        insecure: bool = False,
        peer: str | None = None,
        join: str | Iterable[str] = (),
        listen: str | None = None,
        advertise: str | None = None,
        outbound_only: bool = False,
        bandwidth: float | None = None,
    ) -> None:
        own = {
            "join": join,
            "listen": listen,
            "advertise": advertise,
            "outbound_only": outbound_only,
            "bandwidth": bandwidth,
        }
        if peer is not None and (given := [option for option, value in own.items() if value]):
            raise ConfigError(f"{given[0]} configures an embedded peer. With peer=, give it to `averager serve`.")
        settings = peer_settings(name=name, secret=secret, insecure=insecure, **own)  # type: ignore[arg-type]
        trainer = pb.Trainer(
            id=new_id(),
            run=parse_name(run, "run"),
            name=settings.name,
            min_trainers=parse_count(min_trainers, "min_trainers"),
            patience_seconds=parse_number(patience, "patience", 0),
        )
        self._compression = parse_compression(compression)
        self._timeout = math.inf if timeout is None else parse_number(timeout, "timeout", 0)
        self._seed = secrets.randbits(31)
        self._serials = itertools.count(1)
        self._sequences: dict[str, Sequence] = {}
        self._pauses = 0
        self._lock = threading.Lock()
        self._closed = False

        if peer is None:
            self._connection = _background.run(_connect.embed(settings, trainer))
        else:
            address = parse_destination(peer, "peer")
            require_protection(address, settings.secret, insecure)
            self._connection = _background.run(_connect.attach(address, settings.secret, trainer))
        self._attachment = self._connection.attachment
        atexit.register(self.close)

    @property
    def address(self) -> str | None:
        """The "host:port" that others pass as `join`. None when the peer is outbound-only."""
        return self._attachment.address or None

    @property
    def seed(self) -> int:
        """Differs for each trainer and each start: seed the data order with it."""
        return self._seed

    def average(
        self, tensors: Tensors, *, weight: float = 1.0, key: str = "", timeout: float | None = None
    ) -> RoundResult:
        """Replaces the tensors with the run's weighted mean, or raises and leaves them as they were.

        Args:
            tensors: A sequence, or a mapping by name, of floating-point torch tensors or NumPy arrays.
            weight: This trainer's weight in the mean, such as its batch size. At 0 it only receives.
            key: Names an independent sequence of rounds.
            timeout: Seconds until `RoundTimeout`. It defaults to the constructor's.
        """
        inputs, sequence, call = self._begin(tensors, weight, key, timeout, copy=False)
        return self._run(inputs[0], inputs[1], sequence, call)()

    def average_async(
        self, tensors: Tensors, *, weight: float = 1.0, key: str = "", timeout: float | None = None
    ) -> RoundFuture:
        """Like `average`, on a snapshot of the tensors. The future's `result()` overwrites them."""
        inputs, sequence, call = self._begin(tensors, weight, key, timeout, copy=True)
        return RoundFuture(lambda: self._run(inputs[0], inputs[1], sequence, call), call.reason)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Rounds do not wait for this trainer inside the block: use it while evaluating or saving."""
        self._require_open()
        self._count_pause(+1)
        try:
            yield
        finally:
            self._count_pause(-1)

    def status(self) -> dict[str, Any]:
        """The swarm's peers and trainers, and what rounds are waiting for, as plain values."""
        self._require_open()
        return status_report(_background.run(self._attachment.status()))

    def state_dict(self) -> dict[str, Any]:
        """A copy of the compressor's state, for `torch.save`. Only PowerSGD has any."""
        keys = {}
        for key, sequence in list(self._sequences.items()):
            with sequence.memory_lock:
                if sequence.memory is not None:
                    keys[key] = _checkpoint.save_memory(sequence.memory)
        return _checkpoint.pack(self._compression.rank, keys)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replaces the compressor's state, or raises and keeps it."""
        memories = _checkpoint.unpack(state, self._compression.rank)
        with self._lock:
            for key, sequence in self._sequences.items():
                if sequence.in_flight.locked():
                    raise ConfigError(f"A round is in flight on key {key!r}. Load the state after its result.")
                if sequence.memory is not None and key in memories:
                    require_same_model(memories[key].shapes, sequence.memory.shapes)
            for key in {*self._sequences, *memories}:
                self._sequences.setdefault(key, Sequence(self._compression)).load(memories.get(key))

    def close(self) -> None:
        """Leaves the run, after a bounded wait until the others have what they need. It also runs at exit."""
        if self._closed or _background.is_forked():
            return
        self._closed = True
        atexit.unregister(self.close)
        _background.run(self._connection.close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        trainer = self._attachment.trainer
        return f"Averager(run={trainer.run!r}, name={trainer.name!r}, address={self.address!r})"

    def _begin(
        self, tensors: Tensors, weight: float, key: str, timeout: float | None, *, copy: bool
    ) -> tuple[tuple[Inputs, Named], Sequence, Call]:
        """Checks everything that can be checked here, and takes the key."""
        self._require_open()
        key = parse_name(key, "key", may_be_empty=True)
        seconds = self._timeout if timeout is None else parse_number(timeout, "timeout", 0)
        call = Call(self._attachment, self._compression, key, next(self._serials), _parse_weight(weight), seconds)
        inputs = Inputs(tensors)
        with self._lock:
            sequence = self._sequences.setdefault(key, Sequence(self._compression))
            if not sequence.in_flight.acquire(blocking=False):
                raise ConfigError(f"A round is already in flight on key {key!r}. Wait for it, or use another key.")
        try:
            source = {name: tensor.clone() for name, tensor in inputs.tensors.items()} if copy else inputs.tensors
            if call.weight:
                with _skipping_if_not_finite(call):
                    require_finite(source)
        except BaseException:
            sequence.in_flight.release()
            raise
        return (inputs, source), sequence, call

    def _run(self, inputs: Inputs, source: Named, sequence: Sequence, call: Call) -> Callable[[], RoundResult]:
        """Waits for the round, frees the key, and returns the function that writes the mean."""
        try:
            with torch.inference_mode(), _skipping_if_not_finite(call):
                arrival = sequence.run(call, source)
            plan = arrival.plan
            missed = max(plan.round - sequence.last_round - 1, 0) if sequence.last_round else 0
            sequence.last_round = plan.round
        finally:
            sequence.in_flight.release()
        result = RoundResult(
            round=f"{plan.round}:{plan.attempt}",
            trainers=tuple(contribution.name for contribution in plan.contributions if contribution.weight),
            total_weight=sum(contribution.weight for contribution in plan.contributions),
            missed=missed,
            attempts=call.failures + 1,
            bytes_sent=call.bytes_sent,
            seconds=time.monotonic() - call.started_at,
        )

        def write() -> RoundResult:
            with torch.inference_mode(), _background.uninterrupted():
                arrival.write(inputs.tensors)
                inputs.write_back()
            return result

        return write

    def _count_pause(self, change: int) -> None:
        with self._lock:
            self._pauses += change
            if not self._closed:
                _background.run(self._attachment.pause(self._pauses > 0))

    def _require_open(self) -> None:
        if self._closed:
            raise PeerError("This Averager is closed. Make a new one.")


@contextmanager
def _skipping_if_not_finite(call: Call) -> Iterator[None]:
    try:
        yield
    except NonFiniteError:
        call.skip()
        raise


def _parse_weight(weight: object) -> float:
    number = parse_number(weight, "weight", 0, _HEAVIEST)
    if 0 < number < _LIGHTEST:
        raise ConfigError(f"weight must be 0 or at least {_LIGHTEST:g}, found {weight!r}.")
    return number
