"""The client that a training loop holds."""

import atexit
import functools
import math
import secrets
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, Self

import torch

from averager import limits
from averager.compression.compressors.base import Named, Payload
from averager.compression.devices import finish_work, for_any_thread
from averager.compression.setting import parse_compression, parse_reduction
from averager.config.address import parse_destination
from averager.config.secret import parse_secret
from averager.config.settings import PeerSettings
from averager.config.values import parse_count, parse_name, parse_number
from averager.errors import ConfigError, RunEnded
from averager.identity import name_prefix, new_id
from averager.monitor.report import read_status
from averager.security.access import directions_in, invite_in
from averager.wire import pb
from averager.wire.features import own_features
from averager.wire.manifests import require_same_model
from averager_client._link import background
from averager_client._link.background import uninterrupted
from averager_client._link.link import PeerLink
from averager_client._link.waiting import Deadline
from averager_client._ranks.ranks import Ranks
from averager_client._rounds.across_ranks import average_across
from averager_client._rounds.checkpoint import load_states, save_states
from averager_client._rounds.context import OPTIMIZER_KEY, TrainerContext
from averager_client._rounds.inputs import Inputs, Tensors
from averager_client._rounds.keys import KeyState
from averager_client._rounds.results import RoundFuture, RoundResult
from averager_client._rounds.round import Round

_KEYS_KEPT = 1024


class _Default(str):
    """Tells a default from the same name when a script gives it."""


class Averager:
    """Averages tensors with the other trainers of a run.

    Args:
        run: Trainers with the same run name average together. It defaults to the invite's, if that names one.
        name: Shown to others. It defaults to the host's name, and is made unique on a clash.
        compression: "fp32" (or "none"), "fp16", "bf16", "int8", "int4", "topk:3%", or "powersgd:RANK", which may end
            in "+fp16" or "+bf16".
        reduction: "mean", or against bad gradients "clipped" or "median". Equal across a run.
        min_trainers: No round takes place with fewer.
        patience: Seconds that a round waits for the rest, once `min_trainers` are ready.
        timeout: The default bound on every call, in seconds.
        secret: The swarm's secret or an invite, needed beyond loopback. It defaults to `AVERAGER_SECRET`.
        insecure: Allows going beyond loopback without a secret.
        peer: "host:port" of an `averager serve`. Without it a peer is embedded, which the rest configure.
        join: Any peers of the swarm: one address, a comma-separated string, or a list. By default the invite's.
        listen: "host:port" to serve on. By default a free port on the interface that reaches `join`.
        advertise: The address that others should dial, where it differs from `listen`.
        outbound_only: Never listen.
        bandwidth: A hint of this machine's link speed, in Mbit/s.
        process_group: A `torch.distributed` group, whose ranks are then one trainer. Each of them makes an Averager.
    """

    def __init__(
        self,
        run: str = _Default("default"),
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
        process_group: "torch.distributed.ProcessGroup | None" = None,
    ) -> None:
        self._ranks = ranks = None if process_group is None else Ranks(process_group)
        own = dict(join=join, listen=listen, advertise=advertise, outbound_only=outbound_only, bandwidth=bandwidth)  # noqa: C408
        if peer is not None and (given := [option for option, value in own.items() if value]):
            raise ConfigError(f"{given[0]} configures an embedded peer. With peer=, give it to `averager serve`.")
        directions = directions_in(secret := parse_secret(secret))
        if peer is None and not join:
            own["join"] = directions.join
        if isinstance(run, _Default):
            run = directions.run or str(run)
        settings = PeerSettings.of(name=name, secret=secret, insecure=insecure, **own)
        invite = invite_in(settings.secret)
        trainer = pb.Trainer(
            id=new_id(invite),
            run=parse_name(run, "run"),
            name=name_prefix(invite) + settings.name,
            min_trainers=parse_count(min_trainers, "min_trainers"),
            patience_seconds=parse_number(patience, "patience", 0),
            features=own_features(),
        )
        chosen = parse_compression(compression)
        rule = parse_reduction(reduction, chosen)
        timeout_seconds = math.inf if timeout is None else parse_number(timeout, "timeout", 0)
        server = None if peer is None else parse_destination(peer, "peer")
        settings.require_protection(server)
        self._seed = secrets.randbits(31)
        self._keys: dict[str, KeyState] = {}
        self._lock = threading.Lock()
        self._link = PeerLink(trainer)
        with ExitStack() as undo:
            undo.callback(self._leave, clean=False)  # a clean departure could end the run for those who wait
            if ranks is None:
                self._link.open(settings, server)
            else:
                ranks.on_failure = functools.partial(self._link.close, clean=False)
                self._first_address = ranks.delegate("Averager()", lambda: self._link.open(settings, server).address)
            self._trainer = TrainerContext(self._link, chosen, rule, timeout_seconds, ranks)
            atexit.register(self._close_at_exit)
            undo.pop_all()

    @property
    def address(self) -> str | None:
        """The "host:port" that others pass as `join`. None when the peer is outbound-only."""
        return (self._link.address if self._has_link else self._first_address) or None

    @property
    def seed(self) -> int:
        """Differs for each trainer, each rank and each start: seed the data order with it."""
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
        if self._ranks is None:
            return self._average(tensors, weight, key, timeout)
        average = functools.partial(self._average, key=key, timeout=timeout)
        return average_across(self._ranks, lambda: (Inputs(tensors), _parse_weight(weight)), average)

    def average_async(
        self, tensors: Tensors, *, weight: float = 1.0, key: str = "", timeout: float | None = None
    ) -> RoundFuture:
        """Like `average`, on copies of the tensors. The future's `result()` overwrites them."""
        if self._ranks is not None:
            raise ConfigError("average_async does not work with a process_group. Use average.")
        inputs = Inputs(tensors)
        copies = for_any_thread(inputs.tensors, copy=True)
        with ExitStack() as in_flight:
            round = self._new_round(weight, key, timeout, in_flight, in_background=True)
            round.require_finite(copies)  # now, so that the call which made the error raises it
            run = functools.partial(_run, round, copies, inputs, in_flight.pop_all())
            return RoundFuture(run, round.reason, self._trainer.waits)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Rounds do not wait for this trainer inside the block: use it while evaluating or saving."""
        self._link.require_open()
        self._trainer.pauses.count(blocks=+1)
        try:
            yield
        finally:
            self._trainer.pauses.count(blocks=-1)

    def status(self) -> dict[str, Any]:
        """The swarm's peers and trainers, and what rounds are waiting for, as plain values."""
        if not self._has_link:
            raise ConfigError("Only rank 0 has the trainer's link, so ask for the status there.")
        return read_status(self._link.status()).as_dict()

    def state_dict(self) -> dict[str, Any]:
        """A copy of the compressor's state, for `torch.save`. Only PowerSGD, int4 and topk have any."""
        return save_states(self._trainer.compression.rank, dict(self._keys))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replaces the compressor's state, or raises and keeps it."""
        loaded = load_states(state, self._trainer.compression.rank)
        with self._lock:
            for key, own in self._keys.items():
                if own.in_flight.locked():
                    raise ConfigError(f"A round is in flight on key {key!r}. Load the state after its result.")
                if own.state is not None and key in loaded:
                    require_same_model(loaded[key].shapes, own.state.shapes)
            for key in {*self._keys, *loaded}:
                self._keys.setdefault(key, KeyState(self._trainer.compression)).restore(loaded.get(key))

    def close(self) -> None:
        """Leaves the run, after a bounded wait until the others have what they need. It also runs at exit."""
        self._close_after(None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._close_after(error)

    def __repr__(self) -> str:
        trainer = self._link.trainer
        return f"Averager(run={trainer.run!r}, name={trainer.name!r}, address={self.address!r})"

    @property
    def _has_link(self) -> bool:
        return self._ranks is None or self._ranks.rank == 0

    def _average(self, tensors: Tensors, weight: float, key: str, timeout: float | None) -> RoundResult:
        inputs = Inputs(tensors)
        with self._trainer.waits, ExitStack() as in_flight:
            round = self._new_round(weight, key, timeout, in_flight)
            return _write(round, round.begin(Payload(inputs.tensors)).wait(), inputs)

    def _new_round(
        self, weight: float, key: str, timeout: float | None, in_flight: ExitStack, *, in_background: bool = False
    ) -> Round:
        """Closing `in_flight` withdraws the offer, and frees the key."""
        key = parse_name(key, "key", may_be_empty=True)
        if key == OPTIMIZER_KEY:
            raise ConfigError(f"The key {key!r} is kept for SwarmOptimizer and DiLoCo. Choose another.")
        seconds = self._trainer.timeout_seconds if timeout is None else parse_number(timeout, "timeout", 0)
        with self._lock:
            own = self._keys.get(key) or KeyState(self._trainer.compression)
            offer = pb.Offer(key=key, weight=_parse_weight(weight))
            round = Round(self._trainer, own, offer, Deadline(seconds, is_unattended=in_background))
            self._keys.pop(key, None)
            self._keys[key] = own  # the latest last
            if len(self._keys) > 2 * _KEYS_KEPT:
                self._forget_old_keys()
            if not own.in_flight.acquire(blocking=False):
                raise ConfigError(f"A round is already in flight on key {key!r}. Wait for it, or use another key.")
            in_flight.callback(own.in_flight.release)
        if in_background and own.state:
            own.state.leave_confined_devices()
        return in_flight.enter_context(round)

    def _close_after(self, error: BaseException | None) -> None:
        """A trainer that has crashed may be restarted, so the others wait for it instead of ending the run."""
        crashed = isinstance(error, Exception) and not isinstance(error, RunEnded)
        before_leaving, self._trainer.before_leaving = self._trainer.before_leaving, lambda is_hurried: None
        try:
            if not background.is_forked():
                before_leaving(isinstance(error, Exception | KeyboardInterrupt))
        finally:
            if not background.is_forked():
                self._trainer.on_leaving.close()
            if self._ranks and crashed:
                self._ranks.hang_up()
            self._leave(clean=not crashed)

    def _leave(self, *, clean: bool) -> None:
        if not background.is_forked():
            atexit.unregister(self._close_at_exit)
            self._link.close(clean=clean).result()

    def _close_at_exit(self) -> None:
        self._close_after(getattr(sys, "last_value", None))

    def _forget_old_keys(self) -> None:
        """Keys such as f"loss-{step}" would pile up. Forgetting a small one loses little but its count of rounds."""
        for key, own in list(self._keys.items())[:-_KEYS_KEPT]:
            if own.is_small and not own.in_flight.locked():
                del self._keys[key]


def _run(round: Round, copies: Named, inputs: Inputs, in_flight: ExitStack) -> Callable[[], RoundResult]:
    """Takes the round to its end and frees its key. Returns the function that writes the mean."""
    with in_flight:
        result = round.begin(Payload(copies)).wait()
        round.commit()
        finish_work(copies.values())
    return functools.partial(_write, round, result, inputs)


def _write(round: Round, result: RoundResult, inputs: Inputs) -> RoundResult:
    with uninterrupted(), torch.inference_mode():
        round.write(Payload(inputs.tensors))
        inputs.write_back()
    return result


def _parse_weight(weight: object) -> float:
    number = parse_number(weight, "weight", 0, limits.WEIGHT)
    if 0 < number < 1 / limits.WEIGHT:
        raise ConfigError(f"weight must be 0 or at least {1 / limits.WEIGHT:g}, found {weight!r}.")
    return number
