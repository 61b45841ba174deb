"""A trainer that averages on command and checks what it gets, and the handle on its process."""

import itertools
import os
import threading
import time
from typing import Any

from averager_client import Averager, AveragerError, RoundResult
from benchmarks.chaos.contributions import LIVES, Stamp, Tensors, contribution, digest, flaw_in, stamps_in, weight_of
from benchmarks.chaos.outcomes import Journal, Outcome
from benchmarks.chaos.processes import Place
from benchmarks.chaos.workers import Worker

CALL_TIMEOUT_S = 30
LOW_RANK = "low-rank"  # The key whose tensors include a matrix. On any other, PowerSGD finds nothing to factor.
VALUES = 2**18  # Enough for eight peers to get a share each.


class Trainer:
    """Lives in the trainer's process."""

    def __init__(self, name: str, journal: Journal, options: dict[str, Any]) -> None:
        self.averager = Averager(name=name, **options)
        self._name = name
        self._journal = journal
        self._calls = itertools.count(1)

    def address(self) -> str | None:
        return self.averager.address

    def status(self) -> dict[str, Any]:
        return self.averager.status()

    def close(self) -> None:
        self.averager.close()

    def begin(self, calls: int, key: str, values: int, pause_s: float, then_exit: bool, timeout: float) -> None:
        def train() -> None:
            for _ in range(calls):
                time.sleep(pause_s)  # Stands for computing a gradient.
                self._journal.append(self._average(key, values, timeout))
            if then_exit:
                self.close()
                os._exit(0)

        threading.Thread(target=train, daemon=True).start()

    def _average(self, key: str, values: int, timeout: float) -> Outcome:
        stamp = Stamp(self._name, self.averager.seed % LIVES, next(self._calls))
        tensors = contribution(stamp, values, with_matrix=key == LOW_RANK)
        before = digest(tensors)
        outcome = Outcome(self._name, key, started_at=time.monotonic())
        try:
            result = self.averager.average(tensors, weight=weight_of(self._name), key=key, timeout=timeout)
        except Exception as error:
            outcome.ended_at, outcome.error = time.monotonic(), f"{type(error).__name__}: {error}"
            if not isinstance(error, AveragerError) or digest(tensors) != before:
                outcome.flaw = f"the call did not fail cleanly, with {outcome.error}"
        else:
            outcome.ended_at = time.monotonic()
            _record(outcome, result, tensors, stamp)
        return outcome


class TrainerProcess(Worker):
    def __init__(self, place: Place, name: str, **options: Any) -> None:
        """`options` are the `Averager`'s."""
        self._journal = Journal(place.log.with_suffix(".jsonl"))
        super().__init__(place, name, Trainer, name, self._journal, options)

    @property
    def outcomes(self) -> list[Outcome]:
        return self._journal.read()

    @property
    def address(self) -> str | None:
        return self.ask(Trainer.address)

    @property
    def status(self) -> dict[str, Any]:
        return self.ask(Trainer.status)

    @property
    def leader(self) -> str | None:
        """The name of the peer that it takes for the leader."""
        status = self.status
        return next((peer["name"] for peer in status["peers"] if peer["id"] == status["leader"]), None)

    @property
    def company(self) -> list[str]:
        """The trainers that its leader knows, itself included."""
        return sorted(trainer["name"] for run in self.status["runs"].values() for trainer in run["trainers"])

    def begin(
        self,
        calls: int = 1,
        *,
        key: str = "",
        values: int = VALUES,
        pause_s: float = 0,
        then_exit: bool = False,
        timeout: float = CALL_TIMEOUT_S,
    ) -> None:
        """Starts calls of `average`, one after another. It awaits no answer, since a fault may strike first."""
        self.tell(Trainer.begin, calls, key, values, pause_s, then_exit, timeout)


def _record(outcome: Outcome, result: RoundResult, mean: Tensors, own: Stamp) -> None:
    stamps = stamps_in(mean, result.total_weight)
    outcome.round, outcome.attempts, outcome.missed = result.round, result.attempts, result.missed
    outcome.trainers, outcome.digest = list(result.trainers), digest(mean)
    outcome.contributions = [str(stamp) for stamp in stamps]
    outcome.flaw = flaw_in(mean, stamps, result.trainers)
    if any(stamp.name == own.name and stamp != own for stamp in stamps):
        outcome.flaw = f"the mean holds another call of this trainer than {own}"
