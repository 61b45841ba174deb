"""A training loop and its client: compute, call `average`, and again."""

from dataclasses import dataclass

from averager.swarm.state.ledger import Ledger
from averager.v1.tensor_pb2 import DTYPE_FLOAT32, TensorSpec
from averager.wire import pb
from averager.wire.manifests import digest_of
from tests.simulation.exchange import Part
from tests.simulation.peer import LINGER_SECONDS

KEY = ""


@dataclass
class Habits:
    """A trainer's settings. They may be changed at any time, except for those that it tells its peer once."""

    run: str = "default"
    min_trainers: int = 2
    patience_seconds: float = 10.0
    compute_seconds: float | None = 1.0  # None: it calls only when told to
    timeout_seconds: float | None = None
    weight: float = 1.0
    rank: int = 0
    wire_dtype: int = DTYPE_FLOAT32
    shape: tuple = (1024, 1024)


@dataclass
class Call:
    """One call of `average`. It ends with a plan, a refusal or a timeout."""

    serial: int
    weight: float
    started_at: float
    phase: int
    basis: str = ""
    failures: int = 0
    was_cut_off: bool = False  # from a server that held its last phase
    ended_at: float | None = None
    plan: pb.Plan | None = None
    refusal: pb.Refusal | None = None
    timeout_reason: str | None = None
    maybe_counted: bool = False

    @property
    def names(self):
        return [contribution.name for contribution in self.plan.contributions if contribution.weight]


class Trainer:
    def __init__(self, world, machine, trainer_id, name, habits):
        self.world, self.machine, self.id, self.habits = world, machine, trainer_id, habits
        self.info = pb.Trainer(id=trainer_id, name=name, run=habits.run, min_trainers=habits.min_trainers)
        self.info.patience_seconds = habits.patience_seconds
        self.info.features.extend(world.setups[machine].features)
        self.peer = None
        self.is_alive = True
        self.call = None
        self.calls = []  # those that have ended
        self._serial = 0
        self._is_offered = False
        self._unsettled = None  # a serial whose fate PowerSGD's error buffer has to know
        self._ledger = Ledger()
        self._compute()

    @property
    def results(self):
        return [call for call in self.calls if call.plan]

    def attach(self, peer):
        """Also after its server's restart, when the same serial goes again."""
        if not self.is_alive:
            return
        if self.peer is not None:
            self.world.guarantees.separate(self.machine, self.world.setups)
        self.peer, peer.trainers[self.id] = peer, self
        self.info = pb.Trainer.FromString(self.info.SerializeToString())
        self.info.leaving = False  # set by the peer that dropped it
        peer.node.ledger.merge(self._ledger)
        peer.act(peer.member.attach, self.info)
        if self.call:
            self.call.failures += self._is_offered
            self.call.was_cut_off |= self._is_offered and self.call.phase != pb.PHASE_P
            self._submit(self.call)

    def reconnect(self):
        """Its connection to a server breaks, and it makes another."""
        if self.peer.is_alive:
            self.peer.act(self.peer.member.detach, self.id)
            self.attach(self.peer)

    def average(self):
        self._serial += 1
        habits = self.habits
        phase = pb.PHASE_P if habits.rank else pb.PHASE_WHOLE
        call = self.call = Call(self._serial, habits.weight, self.world.clock.now, phase)
        if habits.timeout_seconds is not None:
            self._after(habits.timeout_seconds, self.time_out, call)
        self._submit(call)
        return call

    def advertise(self, history, lineage=b"model"):
        """From now on it is an optimizer, whose calls are steps."""
        self.peer.act(self.peer.member.publish, self.id, pb.Training(lineage=lineage, history=history))

    def skip(self):
        """What it does instead of `average` when its gradient is not finite."""
        self._serial += 1
        offer = pb.Offer(trainer=self.id, key=KEY, serial=self._serial, state=pb.OFFER_STATE_SKIPPING)
        self.peer.act(self.peer.member.offer, offer)

    def pause(self, paused=True):
        self.peer.act(self.peer.member.pause, self.id, paused)

    def time_out(self, call):
        if call is None or call is not self.call:
            return
        peer = self.peer
        call.timeout_reason = peer.node.reasons(self.id).get(KEY, "waiting for the leader")
        call.maybe_counted = (
            call.was_cut_off or not peer.is_alive or peer.member.maybe_counted(self.id, KEY, call.serial)
        )
        self._end(f"timed out{' and may be counted' if call.maybe_counted else ''}: {call.timeout_reason}")
        if not call.maybe_counted:
            self.world.guarantees.on_not_counted(self, call.serial, anywhere=True)
        peer.act(peer.member.withdraw, self.id, KEY)

    def close(self):
        self.is_alive, self.call = False, None
        peer = self.peer
        peer.act(peer.member.depart, self.id)
        peer.until(lambda: self.id not in peer.member.trainers or peer.node.is_stranded, self.kill, LINGER_SECONDS)

    def kill(self):
        self.is_alive, self.call = False, None
        self.peer.act(self.peer.member.detach, self.id)

    # What its peer asks and tells. None of these gives the node any input.

    def is_waiting_with(self, serial, phase=None):
        call = self.call
        return self._is_offered and call is not None and call.serial == serial and phase in (None, call.phase)

    def read(self):
        """Outside a call its tensors hold something else, which no plan names."""
        call = self.call
        return Part(self.id, call.serial, call.phase, call.weight) if call else Part(self.id, -1, -1, 0.0)

    def on_mean(self, plan, means):
        call = self.call
        self._ledger.record(plan)
        self.world.guarantees.on_mean(self, plan, means)
        if plan.phase == pb.PHASE_P:
            call.phase, call.basis = pb.PHASE_Q, plan.attempt
            call.failures = next(c.failures for c in plan.contributions if c.trainer == self.id)
            self._submit_after(self.world.random.uniform(0, 0.2))
            self.world.reach("between phases", self.machine)
        else:
            call.plan, self._unsettled = plan, None
            self._end(f"received round {plan.round} ({plan.attempt}) of {', '.join(call.names)}")

    def on_refusal(self, refusal):
        if not self.is_waiting_with(refusal.serial):
            return
        if refusal.fault == pb.FAULT_START_AGAIN:
            self.call.phase, self.call.basis, self.call.failures = pb.PHASE_P, "", self.call.failures + 1
            self._submit_after(0)
        else:
            self.call.refusal = refusal
            self._end(f"was refused: {refusal.reason}")

    def _submit_after(self, seconds):
        self._is_offered = False
        self._after(seconds, self._submit, self.call)

    def _submit(self, call):
        peer = self.peer
        if call is not self.call or not peer.is_alive:
            return
        if self._unsettled not in (None, call.serial):
            peer.until(lambda: not peer.member.is_unsettled(self.id, KEY), lambda: self._settle(call))
            return
        if call.phase == pb.PHASE_Q:
            self._unsettled = call.serial
        manifest = [TensorSpec(name="w", shape=self.habits.shape)]
        self._is_offered = True
        peer.act(peer.member.offer, self._offer(call, manifest), manifest)

    def _settle(self, call):
        if call is not self.call or self._unsettled is None:
            return
        serial, self._unsettled = self._unsettled, None
        if not self.peer.node.ledger.has_counted(self.id, KEY, serial):
            self.world.guarantees.on_not_counted(self, serial, anywhere=False)
        self._submit(call)

    def _offer(self, call, manifest):
        rows, columns = self.habits.shape
        return pb.Offer(
            trainer=self.id,
            key=KEY,
            serial=call.serial,
            weight=call.weight,
            digest=digest_of(manifest),
            rank=self.habits.rank,
            values=rows * columns,
            wire_dtype=self.habits.wire_dtype,
            phase=call.phase,
            basis=call.basis,
            failures=call.failures,
            step=pb.Step(history=self.info.training.history) if self.info.HasField("training") else None,
        )

    def _end(self, how):
        call, self.call, self._is_offered = self.call, None, False
        call.ended_at = self.world.clock.now
        self.calls.append(call)
        self.world.log(self.machine.name, f"Call {call.serial} of {self.id} {how}")
        self._compute()

    def _compute(self):
        if self.habits.compute_seconds is not None:
            self._after(self.habits.compute_seconds * self.world.random.uniform(0.9, 1.1), self.average)

    def _after(self, seconds, action, *arguments):
        self.machine.after(seconds, lambda: self.is_alive and action(*arguments))
