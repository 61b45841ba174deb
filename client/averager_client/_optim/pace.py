"""When a trainer takes part in a step. After each batch, a pace's `advance` does that or catches up, if it is due."""

from time import monotonic

from averager.errors import RunEnded
from averager.wire import pb
from averager_client._optim.stepper import Stepper
from averager_client._optim.work import Work
from averager_client._optim.work.changes import LocalSteps


class EveryBatch:
    def advance(self, work: Work, stepper: Stepper) -> None:
        stepper.land(wait=True)
        stepper.take_step(after_catching_up=True)


class BySamples:
    """Once the whole run has gathered enough."""

    def __init__(self, target: int) -> None:
        self._target = target
        self._usual_samples = 0  # this trainer's part of its last step

    def advance(self, work: Work, stepper: Stepper) -> None:
        if not stepper.land(wait=work.samples >= self._target):
            return
        # The leader's answer costs a round trip, which is worth it only when the step may be near.
        is_near = work.held_samples + work.last_batch >= self._usual_samples
        status = _status_unless_stopped(stepper, confirm=is_near and not (stepper.overlaps and self._usual_samples))
        if status.donors:
            stepper.catch_up.to_head(returning=True)
        elif status.due or work.held_samples >= self._target:
            self._usual_samples = work.held_samples
            stepper.take_step(after_catching_up=False)


class ByBatches:
    """After this trainer's local steps."""

    def __init__(self, patience_seconds: float) -> None:
        self._patience_seconds = patience_seconds
        self._due_since: float | None = None

    def advance(self, work: LocalSteps, stepper: Stepper) -> None:
        if not stepper.land(wait=work.is_next_due):
            return
        is_first = work.batches == 1 and stepper.last_result is None
        status = _status_unless_stopped(stepper, confirm=is_first or (work.is_due and not stepper.overlaps))
        if status.donors:
            stepper.catch_up.to_head(returning=True)
        if work.is_due or self._should_cut_short(status.due, is_late=stepper.catch_up.is_late):
            stepper.take_step(after_catching_up=True)
            self._due_since = None

    def _should_cut_short(self, others_wait: bool, *, is_late: bool) -> bool:
        """A late or slow trainer gives what it has before the others' patience runs out, instead of losing it all."""
        if not others_wait:
            self._due_since = None
            return False
        self._due_since = self._due_since or monotonic()
        return is_late or monotonic() - self._due_since >= self._patience_seconds / 2


def _status_unless_stopped(stepper: Stepper, *, confirm: bool) -> pb.HeadStatus:
    """The next offer would be refused too, but may be many batches away."""
    if (status := stepper.publish(confirm=confirm)).stop:
        raise RunEnded(status.stop)
    return status
