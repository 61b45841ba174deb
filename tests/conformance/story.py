"""One swarm passes through the four situations, and is compared with the reference after every batch."""

import io
import itertools
from contextlib import ExitStack

import torch

from averager_client import Averager, ConfigError, DiLoCo
from tests.conformance.models import batch
from tests.conformance.references import LOCAL_STEPS, OUTER, OneMachine, PlainDiloco
from tests.conformance.script import Script
from tests.support import DEADLINE_SECONDS, start, together, wait_until

STEADY, LATE_JOINER, RESTART, EVALUATOR = SITUATIONS = "steady training", "late joiner", "restart", "evaluator"

_UNEQUAL_SIZES = [4, 12, 7]  # by seat
_EQUAL_SIZES = [8, 8, 8]  # the mean of two then rounds in one way only, however it is computed
_runs = (f"run-{number}" for number in itertools.count())


class Trainer(Script):
    """The same script, with the lines that make it part of a run."""

    def __init__(self, case, averager, seat, *, seed=0):
        super().__init__(case, seed=seed, is_wrapped=seat != 0)
        self.averager = averager
        scheduler = self.schedulers if isinstance(self.inner, list) else next(iter(self.schedulers), None)
        outer = {"local_steps": LOCAL_STEPS, "outer_lr": OUTER["lr"], "outer_momentum": OUTER["momentum"]}
        options = {"batch_size": 1, "scheduler": scheduler or None} | (outer if case.wrapper is DiLoCo else {})
        self.optimizer = case.wrapper(self.model, self.inner, averager, **options)
        self.optimizers = [self.optimizer]
        self.set_mode("train")

    def evaluated_state(self):
        self.set_mode("eval")
        state = self.state()
        self.set_mode("train")
        return state

    def backward(self, inputs):
        super().backward(inputs)
        self._samples = torch.ones(len(inputs), dtype=torch.bool).sum()  # as tokens are counted

    def step(self):
        self.optimizer.step(batch_size=self._samples)

    def refusal_of_step(self):
        """Returns it, so that the other trainers finish their steps before their weights are read."""
        try:
            return self.step()
        except ConfigError as error:
            return error


class Story:
    def __init__(self, case, server):
        self._case, self._server, self._run = case, server, next(_runs)
        self._is_diloco = case.wrapper is DiLoCo
        self._reference = (PlainDiloco if self._is_diloco else OneMachine)(case)
        self._sizes = _EQUAL_SIZES if case.magnifies_rounding else _UNEQUAL_SIZES
        self._trainers = {}  # by seat
        self._batches, self._batches_a_step = 0, LOCAL_STEPS if self._is_diloco else 1
        self._weights_at_last_step = initial_weights(case)
        self._averagers = ExitStack()

    def play(self):
        """Returns the message of each situation that was refused. Those after a refused start are not played."""
        refusals = {}
        scenes = self._train_steadily, self._join_late, self._restart, self._evaluate
        with self._averagers:
            for situation, scene in zip(SITUATIONS, scenes, strict=True):
                try:
                    scene()
                except ConfigError as error:
                    refusals[situation] = str(error)
                    self._compare_weights()
                    if situation == STEADY:
                        break
                except Exception as error:
                    error.add_note(f"In the situation {situation!r}, after {self._batches} batches.")
                    raise
        return refusals

    def _train_steadily(self):
        self._trainers = {seat: Trainer(self._case, self._averager(), seat) for seat in (0, 1)}
        self._train(2)

    def _join_late(self):
        """It has other weights, and simply begins to train. Seat 1 has left, so its donor is seat 0."""
        self._trainers.pop(1).averager.close()
        averager = self._averager()
        with ExitStack() as on_failure:
            on_failure.callback(averager.close)
            late, veteran = Trainer(self._case, averager, 2, seed=1), self._trainers[0]
            late.backward(batch(0, 2, self._sizes[2]))  # stale, so it must leave no trace
            stepping = start(late.step)
            wait_until(lambda: stepping.done() or late.optimizer.swarm_step == veteran.optimizer.swarm_step)
            if not self._is_diloco:  # its call ends with the run's next step
                wait_until(lambda: stepping.done() or self._is_anyone_waiting())
                self._train(0 if stepping.done() else 1)
            stepping.result()
            on_failure.pop_all()
        self._trainers[2] = late
        self._compare()
        self._train(2)
        self._train_until_a_step()

    def _restart(self):
        """Under DiLoCo it is between two outer steps. One trainer saves in eval mode, as schedule-free ones should."""
        self._train(1)
        self._trainers[0].set_mode("eval")
        try:
            checkpoints = {seat: saved(trainer.optimizer) for seat, trainer in self._trainers.items()}
        finally:
            self._trainers[0].set_mode("train")
        self._averagers.close()
        self._run = next(_runs)
        self._trainers = {seat: Trainer(self._case, self._averager(), seat, seed=2 + seat) for seat in checkpoints}
        for seat, trainer in self._trainers.items():
            trainer.optimizer.load_state_dict(torch.load(checkpoints[seat], weights_only=True))
            trainer.set_mode("train")
        self._compare()
        self._train(2)

    def _evaluate(self):
        """First it needs a snapshot. Then it has scored a batch, and replays the steps taken meanwhile."""
        self._train_until_a_step()
        evaluator = Trainer(self._case, self._averager(), 1, seed=9)
        self._averagers.enter_context(evaluator.averager.paused())
        evaluator.model.eval()
        # Under DiLoCo what `eval()` makes of the weights depends on an inner state, and each trainer has its own.
        evaluator.set_mode("train" if self._is_diloco else "eval")
        expected = self._reference.script(0).state if self._is_diloco else self._reference.script(0).evaluated_state
        evaluator.optimizer.sync()
        assert_close(evaluator.state(), expected(), "The evaluator")
        with torch.no_grad():
            evaluator.module(batch(0, 1, 5))
        self._train(2)
        evaluator.optimizer.sync()
        assert_close(evaluator.state(), expected(), "The evaluator")

    def _train(self, count):
        for _ in range(count):
            batches = self._next_batches()
            for seat, trainer in self._trainers.items():
                trainer.backward(batches[seat])
            if refusals := list(filter(None, together(*(t.refusal_of_step for t in self._trainers.values())))):
                raise refusals[0]
            self._reference.step(batches)
            self._batches += 1
            if self._batches % self._batches_a_step == 0:
                self._weights_at_last_step = self._reference.script(0).weights()
            self._compare()

    def _train_until_a_step(self):
        self._train(-self._batches % self._batches_a_step)

    def _compare(self):
        steps, since = divmod(self._batches, self._batches_a_step)
        first, states = self._trainers[0], {seat: trainer.state() for seat, trainer in self._trainers.items()}
        for seat, trainer in self._trainers.items():
            assert trainer.optimizer.swarm_step == steps, f"Seat {seat} is at step {trainer.optimizer.swarm_step}."
            assert_close(states[seat], self._reference.script(seat).state(), f"Seat {seat}")
            unequal = [name for name, tensor in states[seat].items() if not (since or tensor.equal(states[0][name]))]
            assert not unequal, f"Seats 0 and {seat} are not bit-identical in {unequal}."
        if first.has_modes:  # only one evaluates, which must not set it apart
            assert_close(first.evaluated_state(), self._reference.script(0).evaluated_state(), "In eval mode, seat 0")

    def _compare_weights(self):
        """After a refusal they are as before the batch, as at the last swarm step, or one local step further."""
        moved = {
            seat: weights
            for seat, trainer in self._trainers.items()
            if not is_close(weights := trainer.weights(), self._reference.script(seat).weights())
            and not is_close(weights, self._weights_at_last_step)
        }
        if moved and self._is_diloco:
            self._reference.step(self._next_batches())
        for seat, weights in moved.items():
            assert_close(weights, self._reference.script(seat).weights(), f"Once refused, seat {seat}")

    def _next_batches(self):
        return {seat: batch(self._batches, seat, self._sizes[seat]) for seat in self._trainers}

    def _averager(self):
        """It needs nobody else, but waits for any who have joined."""
        options = {"min_trainers": 1, "patience": DEADLINE_SECONDS, "timeout": DEADLINE_SECONDS}
        averager = Averager(self._run, peer=self._server.address, **options)
        self._averagers.callback(averager.close)
        return averager

    def _is_anyone_waiting(self):
        return any(t["waiting"] for t in self._trainers[0].averager.status()["runs"][self._run]["trainers"])


def initial_weights(case):
    script = Script(case)
    script.backward(batch(0, 0, 2))  # a lazy model has none until now
    return script.weights()


def saved(optimizer):
    file = io.BytesIO()
    torch.save(optimizer.state_dict(), file)
    file.seek(0)
    return file


def is_close(actual, expected):
    try:
        assert_close(actual, expected, "It")
    except AssertionError:
        return False
    return True


def assert_close(actual, expected, who):
    """To float32 rounding, with one tolerance for all cases."""
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=2e-6, msg=lambda text: f"{who} differs: {text}")
