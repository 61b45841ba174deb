"""Stand-ins for all that would hold a model. Only this file knows what `Stepper`, donors and keepers need of them.

A replica's state is a hash chain over the means that it has applied. A gradient spells out the state at which it was
computed, so a mean shows whether it belongs to the replica that applies it.
"""

import hashlib
from contextlib import contextmanager, nullcontext
from functools import cache
from types import SimpleNamespace

import numpy as np
import torch

from averager.compression.compressors.base import Payload
from averager.compression.compressors.dense import Dense
from averager.compression.setting import Compression
from averager.replica.histories import ancestry_of, extended, history_as_tree, history_from_tree
from averager.replica.replica import Replica
from averager.wire import pb
from averager.wire.history import ORIGIN_BYTES, history_after
from averager.wire.step_metadata import StepMetadata
from averager_client._optim.stepper import Stepper
from averager_client._optim.work import Work
from averager_client._optim.work.carrying import Carrying
from averager_client._optim.work.changes import LocalSteps
from averager_client._rounds.keys import KeyState
from tests.simulation.network import ignore
from tests.simulation.training.process import Condition, current_process

_SHAPE = 16, 16  # one block
_STATE_BYTES = 8
_METADATA = StepMetadata({"lr": 1.0}, {}).encode()
_TABLES = {1: "codebook", 2: "queue"}  # by id


def _hash(data):
    return hashlib.blake2b(data, digest_size=_STATE_BYTES).digest()


def _changes_of_tables(mean):
    return {table: float(mean.exact[name]) for table, name in _TABLES.items() if name in mean.exact}


def _state_after(state, mean, *, has_drifted=False):
    gradient = mean.tensors["gradient"].numpy().tobytes()
    return _hash(state + gradient + f"{_changes_of_tables(mean)} {has_drifted}".encode())


@cache
def _ballast(values):
    """Zeros of some size. By the weights' size a donor chooses between a snapshot and replay."""
    return {"zeros": torch.zeros(values)}


class _Buffers:
    """None, or one statistic that gets its shape from the first batch, and so changes the lineage."""

    def __init__(self, *, has_late_shapes):
        self.values, self.shapes = _ballast(0) if has_late_shapes else {}, {}

    def size(self):
        self.values = self.values and _ballast(4)

    def current(self):
        return self.values

    def statistics(self, among=None):
        return self.values if among is None else among

    def own_work(self):
        return {}

    def roll_back(self):
        pass

    def carrying_over(self, sent):
        return nullcontext()


class ChainReplica:
    def __init__(self, initial_weights, model_values, *, has_late_shapes):
        self.state = _hash(initial_weights.encode())
        self.history, self.ancestry, self.is_disowned = pb.History(id=2 * self.state), "", False
        self.ballast = _ballast(model_values)
        self.weights, self.buffers = SimpleNamespace(parameters={}), _Buffers(has_late_shapes=has_late_shapes)

    def disown_history(self):
        before = self.history
        Replica.disown_history(self)
        current_process().world.keeping.on_made_up(self.history, parent=before.id)

    def train_elsewhere(self, steps):
        """As if in another swarm, with larger batches."""
        world = current_process().world
        self.state, history_id = world.random.randbytes(_STATE_BYTES), world.random.randbytes(16)
        self.history = pb.History(samples=100 * steps, step=steps, id=history_id, origin=history_id[:ORIGIN_BYTES])
        self.buffers.size()
        world.keeping.on_made_up(self.history)

    def snapshot(self, *, weights_only=False):
        tensors = {"weights": self.ballast, "outer": {}, "buffers": self.buffers.values}
        return {
            "history": history_as_tree(self.history),
            "ancestry": self.ancestry,
            "inner": self.state.hex(),
            **tensors,
        }

    def check(self, snapshot):
        return history_from_tree(snapshot["history"])

    def restore(self, snapshot):
        self.history, self.state = self.check(snapshot), bytes.fromhex(snapshot["inner"])
        self.ancestry, self.is_disowned = ancestry_of(snapshot), False
        self.buffers.values = snapshot["buffers"]


class ChainFolding:
    """What a keeper applies its journal with."""

    has_drifted = False

    def __init__(self, snapshot):
        self._snapshot, self._history = snapshot, history_from_tree(snapshot["history"])

    def apply(self, step):
        snapshot = self._snapshot
        current_process().world.compute(0.01)
        tables = {_TABLES[table]: torch.zeros(1) for table in step.plan.step.tables}
        mean = Payload({"gradient": torch.zeros(_SHAPE)}, snapshot["buffers"] | tables)
        Compression(step.plan.result_dtype, snapshot["recipe"]["rank"]).compressor(mean).expand(step.means, mean)
        self._history = history_after(step.plan, self._history)
        snapshot["inner"] = _state_after(bytes.fromhex(snapshot["inner"]), mean).hex()
        snapshot["ancestry"] = extended(snapshot["ancestry"], self._history)

    def snapshot(self):
        return self._snapshot


class ChainWork(Work):
    local_steps, _sent_batches = 2, None
    is_due, is_next_due = LocalSteps.is_due, LocalSteps.is_next_due
    _batches_for, _local_steps_in = LocalSteps._batches_for, LocalSteps._local_steps_in
    pass_over, _outgoing, _copy_tensors, _load_tensors = LocalSteps.pass_over, None, None, None

    def __init__(self, replica, trainer_id):
        self._trainer_id = trainer_id
        self.replica, self.pending = replica, replica.ballast
        self.samples = self.last_batch = self.batches = 0
        self.used, self.expected_tables, self.is_loaded = set(), set(), False
        self.table_chance = 0.0  # that a batch changes each table
        self.recipe = {}  # for keepers
        self.changed = Condition()
        self.held = []  # the ids of the histories that steps have led the replica to
        self.will_drift = False
        self._process = current_process()
        self._invariants, self._keeping = self._process.world.invariants, self._process.world.keeping
        self._gradient = np.zeros(_SHAPE, np.float32)
        self._tensors = {"gradient": torch.from_numpy(self._gradient)}
        self._changed_tables = set()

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
        self.replica.buffers.size()
        if is_dropped:
            return
        random = self._process.world.random
        if not self.samples:
            self._computed_at = self.replica.state
        self._changed_tables.update(table for table in _TABLES if random.random() < self.table_chance)
        self._noise, self.samples, self.used = random.random(), self.samples + samples, {"zeros"}

    def contribution(self):
        if self.samples:
            self._gradient[0, :_STATE_BYTES], self._gradient[1, 0] = list(self._computed_at), self._noise
        return self.payload(0, self._changed_tables | self.expected_tables)

    def payload(self, step, table_ids):
        tables = {_TABLES[table]: torch.tensor([float(table in self._changed_tables)]) for table in sorted(table_ids)}
        return Payload(self._tensors, self.replica.buffers.values | tables)

    def propose(self, payload, settings):
        tables = [table for table, name in _TABLES.items() if name in payload.exact]
        return pb.Step(history=self.replica.history, note=_METADATA, unused=b"\0", tables=tables)

    def apply(self, step, mean, *, is_own):
        replica, has_drifted = self.replica, self.will_drift
        computed_at = self._gradient[0, :_STATE_BYTES].round().astype(np.uint8).tobytes()
        self._invariants.on_step(self._process.machine, replica.history, is_own=computed_at == replica.state)
        self._invariants.on_encoded_step(self._process.machine, step)
        self._keeping.on_step(step.plan, self._trainer_id, is_disowned=replica.is_disowned)
        self.expected_tables = {table for table, change in _changes_of_tables(mean).items() if change}
        replica.state = _state_after(replica.state, mean, has_drifted=has_drifted)
        replica.history, self.will_drift = history_after(step.plan, replica.history), False
        replica.ancestry = extended(replica.ancestry, replica.history)
        if has_drifted:
            replica.disown_history()
        return not has_drifted

    @contextmanager
    def making_way(self, *, is_own):
        with super().making_way(is_own=is_own):
            yield
        self.forget()

    def forget(self):
        self.samples, self.used, self._changed_tables, self._sent_batches = 0, set(), set(), None
        if self.replica.history.step:
            self.batches = 0

    def adopt(self, snapshot):
        self._process.world.log(self._process.machine.name, "Takes a snapshot in")
        if not self.replica.is_disowned:
            self._keeping.on_adoption(self.replica.history, self.replica.check(snapshot))
        self.replica.restore(snapshot)
        self.forget()

    def notes_for_keepers(self):
        return {"recipe": self.recipe}


class OverlappedChainWork(Carrying, ChainWork):
    """It keeps its own books of samples, against which it checks that the real `Carrying` counts none twice."""

    steps_locally = True

    def __init__(self, replica, trainer_id):
        super().__init__(replica, trainer_id)
        self._uncounted_samples, self._offered_at = 0, set()

    @contextmanager
    def changing(self):
        with super().changing():
            yield
        self._invariants.on_work(self._process.machine, held=self.held_samples, uncounted=self._uncounted_samples)

    def add_batch(self, samples, *, is_dropped):
        super().add_batch(samples, is_dropped=is_dropped)
        self._uncounted_samples += 0 if is_dropped else samples

    def contribution(self):
        self._computed_at = self.replica.state  # its work is carried over to these weights
        self._offered_at.add(self.replica.history.id)
        return super().contribution()

    def set_aside(self):
        super().set_aside()
        self._sent_batches, self._last_offer_samples = self.batches, self._sent.samples

    def apply(self, step, mean, *, is_own):
        if step.plan.step.history.id in self._offered_at:
            counted = sum(c.weight for c in step.plan.contributions if c.trainer == self._trainer_id)
            # If that was an earlier offer than the last, what was added between the two is dropped.
            self._uncounted_samples -= counted and max(counted, self._last_offer_samples)
        return super().apply(step, mean, is_own=is_own)

    def forget(self):
        super().forget()
        self._uncounted_samples, self._offered_at = 0, set()

    def _take_back(self, sent):
        self.samples, self.used = self.samples + sent.samples, self.used | sent.used

    @contextmanager
    def _carrying(self, is_counted):
        self._changed_tables = set()
        yield
        self.batches, self._sent_batches = 0 if self._sent_batches is None else self.batches - self._sent_batches, None


class ChainOptimizer:
    def __init__(self, averager, replica, constants, pace, *, is_foldable, overlaps):
        self.work = (OverlappedChainWork if overlaps else ChainWork)(replica, averager._link.trainer.id)
        self._trainer, self._pace, self._overlaps, self._stepper = averager._trainer, pace, overlaps, None
        self._constants, self._trainer.before_leaving = constants, self._before_leaving
        self.work.recipe = {"rank": self._trainer.compression.rank, "optimizers": [{"class": "SGD"}] * is_foldable}

    def start(self):
        if self._stepper is None:
            key, terms = KeyState(self._trainer.compression), "ChainOptimizer"
            self._stepper = Stepper(
                self._trainer, self.work, key, terms, self._constants, lambda _: {}, ignore, overlaps=self._overlaps
            )
            self._stepper.publish(confirm=False)
        return self._stepper

    def step(self, samples, *, is_dropped):
        stepper = self.start()
        with self.work.changing():
            self.work.add_batch(samples, is_dropped=is_dropped)
        self._pace.advance(self.work, stepper)

    def sync(self):
        self.start().sync()

    def _before_leaving(self, is_hurried):
        if self._stepper:
            self._stepper.land_before_leaving(wait=not is_hurried, apply=True)
            self._stepper.hand_over()


class TwoPhases(Dense):
    """In place of PowerSGD. It sends the tensors twice, and like PowerSGD must learn whether it was counted."""

    phases = 2

    def __init__(self, payload, weight, rank, state):
        super().__init__(payload, weight)
        self._first_phase, self._state = Dense(Payload(payload.tensors), weight), state

    def vector(self, means):
        if not means:
            return self._first_phase.vector(means)
        process = current_process()
        process.world.reach("between phases", process.machine)
        process.world.compute(0.05)
        return super().vector(means)

    def lengths(self):
        return self._first_phase.lengths() + super().lengths()

    def expand(self, means, into):
        super().expand(means[1:], into)

    def commit(self, means, unapplied, shrink):
        return self._state

    def correction(self):
        return lambda: None
