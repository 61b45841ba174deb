"""Stand-ins for all that would hold a model. Only this file knows what `Stepper` and the donor need of them.

A replica's state is a hash chain over the means that it has applied. A gradient spells out the state at which it was
computed, so a mean shows whether it belongs to the replica that applies it.
"""

import hashlib
from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace

import numpy as np
import torch

from averager.compression.compressors.base import Payload
from averager.compression.compressors.dense import Dense
from averager.replica.replica import Replica
from averager.wire import pb
from averager.wire.history import history_after
from averager.wire.step_metadata import StepMetadata
from averager_client import DiLoCo, SwarmOptimizer
from averager_client._optim.stepper import Stepper
from averager_client._rounds.keys import KeyState
from tests.simulation.training.process import Condition, current_process

_SHAPE = 16, 16  # one block
_STATE_BYTES = 8
_METADATA = StepMetadata({"lr": 1.0}, {}).encode()
_NO_BUFFERS = SimpleNamespace(current=dict, statistics_among=dict, shapes={})


def _hash(data):
    return hashlib.blake2b(data, digest_size=_STATE_BYTES).digest()


@cache
def _ballast(values):
    """It gives a snapshot its size, by which a donor chooses between that and replay."""
    return {"w": torch.zeros(values)}


class ChainReplica:
    disown_history = Replica.disown_history

    def __init__(self, initial_weights, model_values):
        self.state = _hash(initial_weights.encode())
        self.history = pb.History(id=2 * self.state)
        self.ballast = _ballast(model_values)
        self.weights, self.buffers = SimpleNamespace(parameters={}), _NO_BUFFERS

    def snapshot(self):
        history = {"samples": self.history.samples, "step": self.history.step, "id": self.history.id.hex()}
        return {"history": history, "weights": self.ballast, "inner": self.state.hex(), "outer": {}, "buffers": {}}

    def check(self, snapshot):
        return pb.History(**snapshot["history"] | {"id": bytes.fromhex(snapshot["history"]["id"])})

    def restore(self, snapshot):
        self.history, self.state = self.check(snapshot), bytes.fromhex(snapshot["inner"])


class ChainWork:
    def __init__(self, replica):
        self.replica, self.pending = replica, replica.ballast
        self.samples = self.last_batch = self.batches = 0
        self.expected_tables = set()
        self.changed = Condition()
        self.held = []  # the ids of the histories that steps have led the replica to
        self.will_drift = False
        self._process = current_process()
        self._invariants = self._process.world.invariants
        self._gradient = np.zeros(_SHAPE, np.float32)
        self._payload = Payload({"w": torch.from_numpy(self._gradient)})

    @contextmanager
    def changing(self):
        """Nothing else may change a replica, so this checks every state that one is ever in."""
        yield
        self._invariants.on_replica(self._process.machine, self.replica.history, self.replica.state)
        if self.replica.history.step:
            self.held.append(self.replica.history.id)
        self.changed.notify_all()

    def add_batch(self, samples, *, is_dropped):
        self.batches, self.last_batch = self.batches + 1, samples
        if not is_dropped:
            if not self.samples:
                self._gradient[0, :_STATE_BYTES] = list(self.replica.state)
            self._gradient[1, 0] = self._process.world.random.random()
            self.samples += samples

    def contribution(self):
        return self._payload

    def payload(self, table_ids):
        return self._payload

    def propose(self, payload, settings):
        return pb.Step(history=self.replica.history, note=_METADATA, unused=b"\0")

    def apply(self, step, mean):
        replica, has_drifted = self.replica, self.will_drift
        computed_at = self._gradient[0, :_STATE_BYTES].round().astype(np.uint8).tobytes()
        self._invariants.on_step(self._process.machine, replica.history, is_own=computed_at == replica.state)
        replica.state = _hash(replica.state + self._gradient.tobytes() + b"drift" * has_drifted)
        replica.history, self.will_drift = history_after(step.plan), False
        if has_drifted:
            replica.disown_history()
        self.forget()
        return not has_drifted

    def forget(self):
        self.samples = 0
        if self.replica.history.step:
            self.batches = 0

    def adopt(self, snapshot):
        self._process.world.log(self._process.machine.name, "Takes a snapshot in")
        self.replica.restore(snapshot)
        self.forget()


class _ChainOptimizer:
    """Of the wrapper that it is mixed into, it keeps the choice of when to step and when to catch up."""

    def __init__(self, averager, replica, target_batch_size=0):
        self.work, self._stepper = ChainWork(replica), None
        self._trainer, self._target = averager._trainer, target_batch_size

    def start(self):
        if self._stepper is None:
            key = KeyState(self._trainer.compression)
            self._stepper = Stepper(self._trainer, self.work, key, "a hash chain", self._target, lambda _: {})
            self._stepper.publish(confirm=False)
        return self._stepper

    def step(self, samples, *, is_dropped):
        stepper = self.start()
        with self.work.changing():
            self.work.add_batch(samples, is_dropped=is_dropped)
        self._advance(self.work, stepper)

    def sync(self):
        self.start().sync()


class ChainSwarmOptimizer(_ChainOptimizer, SwarmOptimizer):
    _usual_samples = 0


class ChainDiLoCo(_ChainOptimizer, DiLoCo):
    _local_steps = 2
    _due_since = None


class TwoPhases(Dense):
    """In place of PowerSGD. It sends the whole vector twice, and like PowerSGD must learn whether it was counted."""

    phases = 2

    def __init__(self, payload, weight, rank, state):
        super().__init__(payload, weight)
        self._state = state

    def vector(self, means):
        if means:
            process = current_process()
            process.world.reach("between phases", process.machine)
            process.world.compute(0.05)
        return super().vector(means)

    def lengths(self):
        return 2 * super().lengths()

    def expand(self, means, into):
        super().expand(means[1:], into)

    def commit(self, means, unapplied, shrink):
        return self._state

    def correction(self):
        return lambda: None
