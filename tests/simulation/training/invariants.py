"""What must hold of replicas and of the errors that scripts get, and what counts as a run that goes on."""

from collections import defaultdict

from tests.simulation.guarantees import require


class Invariants:
    def __init__(self, clock):
        self._foreign_steps = []
        self._clock = clock
        self._states = {}  # by history id: the first machine that had it, and its state
        self._means = {}  # likewise, by round
        self._fresh = defaultdict(set)  # those that have each history or mean that is new since `expect_progress`
        self._stale = set()

    def fail(self, complaint):
        """Raises between two events, where no handler of Averager's can catch it."""
        self._clock.after(0, require, False, complaint)

    def conclude(self):
        """A foreign gradient is told last, since replicas that then differ are the clearer symptom."""
        self._clock.run_until(lambda: False, 0)
        require(not self._foreign_steps, "; ".join(self._foreign_steps))

    def on_replica(self, machine, history, state):
        first, theirs = self._states.setdefault(history.id, (machine, (history.step, history.samples, state)))
        if theirs != (history.step, history.samples, state):
            self.fail(f"{first.name} and {machine.name} differ under equal history ids, at step {history.step}")

    def on_step(self, machine, history, *, is_own):
        if not is_own:
            self._foreign_steps.append(f"step {history.step} of {machine.name} holds a gradient from other weights")

    def on_work(self, machine, *, held, uncounted):
        if held != uncounted:
            self.fail(f"{machine.name} holds {held} samples, where {uncounted} are in no step and were not dropped")

    def on_mean(self, machine, round_id, mean):
        first, theirs = self._means.setdefault(round_id, (machine, mean))
        if theirs != mean:
            self.fail(f"{first.name} and {machine.name} received other means in round {round_id}")

    def on_encoded_step(self, machine, step):
        mean = b"".join(chunk.values for chunks in step.means for chunk in chunks)
        self.on_mean(machine, step.plan.attempt, (step.plan.step.history.id, mean))

    def on_return(self, machine, ids):
        """A call has returned, and has passed these histories or rounds."""
        for new in ids:
            if new not in self._stale:
                self._fresh[new].add(machine)

    def expect_progress(self):
        self._stale = {*self._states, *self._means}
        self._fresh.clear()

    def is_fresh(self, history):
        """Whether a trainer has come through it, and it is new since `expect_progress`."""
        return history.id in self._fresh

    def have_stepped_together(self, machines):
        """Whether all have come through one and the same step, which is new since `expect_progress`."""
        return any(holders.issuperset(machines) for holders in self._fresh.values())
