"""A step's round on a thread of its own, while training goes on. It changes nothing: its mean waits to be applied."""

import math
from collections.abc import Callable
from time import monotonic

from averager.compression.compressors.base import Payload
from averager.compression.devices import finish_work, for_any_thread
from averager.errors import RoundTimeout
from averager.monitor.report import read_status
from averager_client._link.waiting import Deadline
from averager_client._rounds.context import OPTIMIZER_KEY, TrainerContext
from averager_client._rounds.results import RoundResult, on_own_thread
from averager_client._rounds.round import Round

_LOOK_EVERY_SECONDS = 1.0


class Flight:
    def __init__(
        self, trainer: TrainerContext, round: Round, payload: Payload, on_arrival: Callable[[Round], None]
    ) -> None:
        self._trainer, self.round, self.payload = trainer, round, payload
        self._alone_since = math.inf
        sent = Payload(for_any_thread(payload.tensors), for_any_thread(payload.exact))

        def run() -> RoundResult:
            try:
                with round:
                    result = round.begin(sent).wait()
                finish_work(sent.tensors.values())
                on_arrival(round)
                return result
            finally:
                trainer.pauses.count(flights=-1)

        trainer.pauses.count(flights=+1)
        self._outcome = on_own_thread(run)

    @property
    def has_ended(self) -> bool:
        return self._outcome.done()

    def wait(self) -> None:
        with self._trainer.waits:
            if not Deadline(self._trainer.timeout_seconds).wait(self._outcome, self.round.reason):
                raise self._timeout()

    def wait_unless_alone(self) -> bool:
        """Returns false once too few others have joined it for `patience`. Their loops may have ended a step sooner."""
        whole, patience_seconds = Deadline(self._trainer.timeout_seconds), self._trainer.link.trainer.patience_seconds
        with self._trainer.waits:
            while not Deadline(min(_LOOK_EVERY_SECONDS, whole.seconds)).wait(self._outcome):
                self._alone_since = min(self._alone_since, monotonic()) if self._is_alone() else math.inf
                if monotonic() - self._alone_since >= max(patience_seconds, _LOOK_EVERY_SECONDS):
                    return False
                if whole.elapsed_seconds >= whole.seconds:
                    raise self._timeout()
        return True

    def call_off(self) -> None:
        """Returns once it has ended, which may still be with a mean."""
        self.round.give_up()
        Deadline(math.inf).wait(self._outcome)

    def result(self) -> RoundResult:
        return self._outcome.result()

    def _is_alone(self) -> bool:
        link = self._trainer.link
        run = read_status(link.status()).runs.get(link.trainer.run)
        if run is None or run.state != "running":
            return True
        return sum(OPTIMIZER_KEY in trainer.waiting for trainer in run.trainers) < run.min_trainers

    def _timeout(self) -> RoundTimeout:
        seconds, reason = self._trainer.timeout_seconds, self.round.reason().rstrip(".")
        message = f"The last step is still on its way after {seconds:g} s: {reason}."
        return RoundTimeout(f"{message} Nothing is lost, and the next call waits on.", maybe_counted=True)
