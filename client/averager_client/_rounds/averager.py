"""The client that a training loop holds."""

import atexit
import math
import secrets
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self

import torch

from averager import limits
from averager.compression.devices import finish_work
from averager.compression.setting import parse_compression, parse_reduction
from averager.config.address import parse_destination
from averager.config.settings import PeerSettings
from averager.config.values import parse_count, parse_name, parse_number
from averager.errors import ConfigError, NonFiniteError, RunEnded
from averager.identity import name_prefix, new_id
from averager.monitor.report import status_report
from averager.peer.attachment import LINGER_SECONDS
from averager.security.access import invite_in
from averager.wire import pb
from averager_client._link import background, connection
from averager_client._link.waiting import Deadline
from averager_client._rounds import checkpoint
from averager_client._rounds.contribution import Call
from averager_client._rounds.inputs import Inputs, Tensors, require_finite
from averager_client._rounds.results import RoundFuture, RoundResult
from averager_client._rounds.sequence import KeyRounds, Load, Named, require_same_model
from averager_client._rounds.trainer import OPTIMIZER_KEY, Arrival, Trainer

_KEYS_KEPT = 1024


class Averager:
    """Averages tensors with the other trainers of a run.

    Args:
        run: Trainers with the same run name average together.
        name: Shown to others. It defaults to the host's name, and is made unique on a clash.
        compression: "fp32" (or "none"), "fp16", "bf16", "int8", "powersgd:RANK", or that with "+fp16" or "+bf16".
        reduction: "mean", or against bad gradients "clipped" or "median". Equal across a run.
        min_trainers: No round takes place with fewer.
        patience: Seconds that a round waits for the rest, once `min_trainers` are ready.
        timeout: The default bound on every call, in seconds.
        secret: The swarm's secret or an invite, needed beyond loopback. It defaults to `AVERAGER_SECRET`.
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
        reduction: str = "mean",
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
        settings = PeerSettings.of(name=name, secret=secret, insecure=insecure, **own)
        invite = invite_in(settings.secret)
        trainer = pb.Trainer(
            id=new_id(invite),
            run=parse_name(run, "run"),
            name=name_prefix(invite) + settings.name,
            min_trainers=parse_count(min_trainers, "min_trainers"),
            patience_seconds=parse_number(patience, "patience", 0),
        )
        codec = parse_compression(compression)
        rule = parse_reduction(reduction, codec)
        timeout_seconds = math.inf if timeout is None else parse_number(timeout, "timeout", 0)
        self._seed = secrets.randbits(31)
        self._sequences: dict[str, KeyRounds] = {}
        self._pauses = 0
        self._lock = threading.Lock()

        if peer is None:
            link = background.run(connection.embed(settings, trainer))
        else:
            address = parse_destination(peer, "peer")
            settings.require_protection(address)
            link = background.run(connection.attach(address, settings.secret, trainer))
        self._trainer = Trainer(link, codec, rule, timeout_seconds)
        self._attachment = link.attachment
        atexit.register(self._close_at_exit)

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
        inputs = Inputs(tensors)
        sequence, call = self._begin(weight, key, timeout)
        try:
            return _write(self._trainer.run(sequence, call, Load(inputs.tensors)), inputs)
        finally:
            sequence.in_flight.release()

    def average_async(
        self, tensors: Tensors, *, weight: float = 1.0, key: str = "", timeout: float | None = None
    ) -> RoundFuture:
        """Like `average`, on a snapshot of the tensors. The future's `result()` overwrites them."""
        inputs = Inputs(tensors)
        snapshot = {name: tensor.clone() for name, tensor in inputs.tensors.items()}
        sequence, call = self._begin(weight, key, timeout)
        try:
            finish_work(snapshot.values())
            # Here too, so that the error is raised by the call that made it.
            require_finite(snapshot if call.offer.weight else {})
        except BaseException as error:
            sequence.in_flight.release()
            if isinstance(error, NonFiniteError):
                call.skip()
            raise
        return RoundFuture(lambda: self._run_in_background(sequence, call, snapshot, inputs), call.reason)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Rounds do not wait for this trainer inside the block: use it while evaluating or saving."""
        self._trainer.require_open()
        self._count_pause(+1)
        try:
            yield
        finally:
            self._count_pause(-1)

    def status(self) -> dict[str, Any]:
        """The swarm's peers and trainers, and what rounds are waiting for, as plain values."""
        self._trainer.require_open()
        return status_report(background.run(self._attachment.status()))

    def state_dict(self) -> dict[str, Any]:
        """A copy of the compressor's state, for `torch.save`. Only PowerSGD has any."""
        keys = {}
        for key, sequence in list(self._sequences.items()):
            with sequence.memory_lock:
                if sequence.memory is not None:
                    keys[key] = checkpoint.save_memory(sequence.memory)
        return checkpoint.pack(self._trainer.compression.rank, keys)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replaces the compressor's state, or raises and keeps it."""
        memories = checkpoint.unpack(state, self._trainer.compression.rank)
        with self._lock:
            for key, sequence in self._sequences.items():
                if sequence.in_flight.locked():
                    raise ConfigError(f"A round is in flight on key {key!r}. Load the state after its result.")
                if sequence.memory is not None and key in memories:
                    require_same_model(memories[key].shapes, sequence.memory.shapes)
            for key in {*self._sequences, *memories}:
                self._sequences.setdefault(key, KeyRounds(self._trainer.compression)).restore(memories.get(key))

    def close(self) -> None:
        """Leaves the run, after a bounded wait until the others have what they need. It also runs at exit."""
        self._close_after(None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._close_after(error)

    def __repr__(self) -> str:
        trainer = self._attachment.trainer
        return f"Averager(run={trainer.run!r}, name={trainer.name!r}, address={self.address!r})"

    def _begin(self, weight: float, key: str, timeout: float | None) -> tuple[KeyRounds, Call]:
        key = parse_name(key, "key", may_be_empty=True)
        if key == OPTIMIZER_KEY:
            raise ConfigError(f"The key {key!r} is kept for SwarmOptimizer and DiLoCo. Choose another.")
        seconds = self._trainer.timeout_seconds if timeout is None else parse_number(timeout, "timeout", 0)
        call = self._trainer.call(pb.Offer(key=key, weight=_parse_weight(weight)), Deadline(seconds))
        with self._lock:
            sequence = self._sequences.pop(key) if key in self._sequences else KeyRounds(self._trainer.compression)
            self._sequences[key] = sequence  # the latest last
            if len(self._sequences) > 2 * _KEYS_KEPT:
                self._forget_old_keys()
            if not sequence.in_flight.acquire(blocking=False):
                raise ConfigError(f"A round is already in flight on key {key!r}. Wait for it, or use another key.")
        return sequence, call

    def _run_in_background(
        self, sequence: KeyRounds, call: Call, snapshot: Named, inputs: Inputs
    ) -> Callable[[], RoundResult]:
        """Waits for the round, frees the key, and returns the function that writes the mean."""
        try:
            arrival = self._trainer.run(sequence, call, Load(snapshot))
            arrival.commit()
            finish_work(snapshot.values())
        finally:
            sequence.in_flight.release()
        return lambda: _write(arrival, inputs)

    def _close_after(self, error: BaseException | None) -> None:
        """A trainer that has crashed may be restarted, so the others wait for it instead of ending the run."""
        if not (self._trainer.is_closed or background.is_forked()):
            atexit.unregister(self._close_at_exit)
            crashed = isinstance(error, Exception) and not isinstance(error, RunEnded)
            self._trainer.close(LINGER_SECONDS, clean=not crashed)

    def _close_at_exit(self) -> None:
        self._close_after(getattr(sys, "last_value", None))

    def _forget_old_keys(self) -> None:
        """Keys such as f"loss-{step}" would pile up. All that goes with one is its count of missed rounds."""
        for key, sequence in list(self._sequences.items())[:-_KEYS_KEPT]:
            if sequence.memory is None and not sequence.in_flight.locked():
                del self._sequences[key]

    def _count_pause(self, change: int) -> None:
        with self._lock:
            self._pauses += change
            if not self._trainer.is_closed:
                background.run(self._attachment.pause(self._pauses > 0))


def _write(arrival: Arrival, inputs: Inputs) -> RoundResult:
    with background.uninterrupted(), torch.inference_mode():
        arrival.write(Load(inputs.tensors))
        inputs.write_back()
    return arrival.result


def _parse_weight(weight: object) -> float:
    number = parse_number(weight, "weight", 0, limits.WEIGHT)
    if 0 < number < 1 / limits.WEIGHT:
        raise ConfigError(f"weight must be 0 or at least {1 / limits.WEIGHT:g}, found {weight!r}.")
    return number
