"""Keeps a trainer's ranks in lockstep. Rank 0 has the link, and decides. The others follow its instructions.

- A call ends in the same way on every rank: with rank 0's result, or with an error.
- Rank 0 announces each collective call when it is ready for it, so nobody waits in one of the script's own group.
- A rank that may have fallen out of step hangs up, and from then on every call raises `PeerError` on all of them.
"""

import pickle
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NamedTuple, Self, TypeVar

import torch

from averager.errors import ConfigError, PeerError
from averager_client._link.background import uninterrupted
from averager_client._link.errands import whenever_waiting
from averager_client._ranks.collectives import Collectives

T = TypeVar("T")

_LOST = "One of this trainer's ranks has failed or left, so the trainer has left its run. Start all of them again."
_PATIENCE = timedelta(seconds=20)  # of a rank that has failed, or is leaving


@dataclass(frozen=True)
class _Instruction:
    method: str
    arguments: tuple[Any, ...]


@dataclass(frozen=True)
class _Outcome:
    value: Any = None
    error: BaseException | None = None

    @classmethod
    def of(cls, call: Callable[[], object]) -> Self:
        try:
            return cls(call())
        except (Exception, KeyboardInterrupt) as error:  # a script may catch either, and go on
            return cls(error=error)

    def for_others(self, rank: int) -> "_Outcome":
        if self.error is None:
            return self
        try:
            error = pickle.loads(pickle.dumps(self.error))
        except Exception:  # the script's own errors may hold anything
            error = RuntimeError(repr(self.error))
        error.add_note(f"It happened on rank {rank}.")
        return _Outcome(error=error)

    def unwrap(self) -> Any:
        if self.error is not None:
            raise self.error
        return self.value


class _Arrival(NamedTuple):
    topic: str
    outcome: _Outcome


class Ranks:
    def __init__(self, group: object) -> None:
        collectives = Collectives(group)
        self._collectives: Collectives | None = collectives
        self.rank, self.size, self.global_ranks = collectives.rank, collectives.size, collectives.global_ranks
        self.store = collectives.spare_store  # for messages outside the lockstep
        self.on_failure: Callable[[], object] = lambda: None
        self._instructing: tuple[int, object] | None = None  # a thread, and the worker that it instructs

    @property
    def is_open(self) -> bool:
        return self._collectives is not None

    def hang_up(self) -> None:
        self._collectives = None  # which closes its sockets

    def is_instructing(self, worker: object) -> bool:
        return self._instructing == (threading.get_ident(), worker)

    def agree(self, topic: str, compute: Callable[[], T], *, is_leaving: bool = False) -> list[T]:
        """Every rank computes a value, and gets them all. If one raises, all do.

        One that has raised, or is leaving, waits only for a while: the others may be waiting for it somewhere else.
        """
        own = _Outcome.of(compute)
        with _sparing_the_error_of(own):
            patience = _PATIENCE if is_leaving or own.error else None
            arrivals = self._exchange(_Arrival(topic, own.for_others(self.rank)), patience)
        own.unwrap()
        topics, outcomes = zip(*arrivals, strict=True)
        for rank, other in enumerate(topics):
            if other != topics[0]:
                raise ConfigError(
                    f"Rank 0 is in {topics[0]}, and rank {rank} in {other}. All must make the same calls."
                )
        return [outcome.unwrap() for outcome in outcomes]

    def delegate(self, topic: str, call: Callable[[], T], worker: object = None) -> T:
        """Rank 0 makes the call. Meanwhile each of the others' `worker` does as it instructs."""
        self.agree(topic, lambda: None)
        result: T = (self._serve(worker) if self.rank else self._direct(call, worker)).unwrap()
        return result

    def instruct(self, method: Callable[..., T], *arguments: Any, **own: Any) -> T:
        """On rank 0: has every rank's worker call a method. Only rank 0's gets the keywords."""
        with uninterrupted(), self._failing_together():
            self._exchange(_Instruction(method.__name__, arguments))
            return method(*arguments, **own)

    def broadcast(self, tensor: torch.Tensor) -> None:
        self._use(lambda collectives: collectives.broadcast(tensor))

    def mix(self, tensor: torch.Tensor, weights: list[float]) -> None:
        """Overwrites it with the mean of all ranks', by their weights."""
        self._use(lambda collectives: collectives.mix(tensor, weights[self.rank] / (sum(weights) or 1)))

    def _direct(self, call: Callable[[], object], worker: object) -> _Outcome:
        self._instructing = threading.get_ident(), worker
        try:
            # The exchanges while it waits are to notice a rank that dies meanwhile.
            with self._failing_together(), whenever_waiting(lambda: self._exchange(None)):
                outcome = _Outcome.of(call)
        finally:
            self._instructing = None
        with _sparing_the_error_of(outcome):
            self._exchange(outcome.for_others(0))
        return outcome

    def _serve(self, worker: object) -> _Outcome:
        """Ctrl-C reaches rank 0 too, which then ends the call for all."""
        with uninterrupted(), self._failing_together():
            while not isinstance(message := self._exchange(None)[0], _Outcome):
                if message is not None:
                    getattr(worker, message.method)(*message.arguments)
            return message

    def _exchange(self, value: object, patience: timedelta | None = None) -> list[Any]:
        def exchange(collectives: Collectives) -> list[Any]:
            values = collectives.exchange(value, patience)
            if len({isinstance(each, _Arrival) for each in values}) > 1:
                raise RuntimeError("a rank was interrupted in the middle of a call")
            return values

        return self._use(exchange)

    def _use(self, call: Callable[[Collectives], T]) -> T:
        cause = ""
        if self._collectives is not None:
            try:
                with uninterrupted(), self._failing_together():
                    return call(self._collectives)
            except RuntimeError as error:  # it is not chained, since its traceback would keep the sockets open
                cause = f" The cause was: {str(error).partition(chr(10))[0]}"
        raise PeerError(_LOST + cause)

    @contextmanager
    def _failing_together(self) -> Iterator[None]:
        with ExitStack() as on_error:
            on_error.callback(self.on_failure)
            on_error.callback(self.hang_up)
            yield
            on_error.pop_all()


def _sparing_the_error_of(outcome: _Outcome) -> AbstractContextManager[None]:
    """A rank's own error says more than that the others are gone."""
    return suppress(PeerError) if outcome.error else nullcontext()
