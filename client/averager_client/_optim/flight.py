"""A step's round on a thread of its own, while training goes on. It changes nothing: its mean waits to be applied."""

import math
from collections.abc import Callable

from averager.compression.compressors.base import Payload
from averager.compression.devices import finish_work, for_any_thread
from averager.errors import RoundTimeout
from averager_client._link.waiting import Deadline
from averager_client._rounds.results import RoundResult, on_own_thread
from averager_client._rounds.round import Round


class Flight:
    def __init__(self, round: Round, payload: Payload, on_arrival: Callable[[Round], None]) -> None:
        self.round, self.payload = round, payload
        sent = Payload(for_any_thread(payload.tensors), for_any_thread(payload.exact))

        def run() -> RoundResult:
            with round:
                result = round.begin(sent).wait()
            finish_work(sent.tensors.values())
            on_arrival(round)
            return result

        self._outcome = on_own_thread(run)

    @property
    def has_ended(self) -> bool:
        return self._outcome.done()

    def wait(self, seconds: float) -> None:
        if not Deadline(seconds).wait(self._outcome, self.round.reason):
            message = f"The last step is still on its way after {seconds:g} s: {self.round.reason().rstrip('.')}."
            raise RoundTimeout(f"{message} Nothing is lost, and the next call waits on.", maybe_counted=True)

    def call_off(self) -> None:
        """Returns once it has ended, which may still be with a mean."""
        self.round.give_up()
        Deadline(math.inf).wait(self._outcome)

    def result(self) -> RoundResult:
        return self._outcome.result()
