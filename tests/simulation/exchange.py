"""The chunk exchange, with labels in place of numbers: a share's mean is the set of the parts that went into it."""

from dataclasses import dataclass
from functools import partial

from averager.v1 import swarm_pb2 as pb
from averager.wire.greetings import DialFailure

_ATTEMPT_OVER = "this attempt is over"


@dataclass(frozen=True, order=True)
class Part:
    """What a trainer's tensors held when they were read."""

    trainer: str
    serial: int
    phase: int
    weight: float


@dataclass
class _Lane:
    socket: object
    opened_at: float
    seconds: float  # that its link needs for the share
    is_probed: bool = False

    def flow(self, sender, now):
        seconds = min(now - self.opened_at, self.seconds)
        return pb.Flow(sender=sender, fraction=seconds / self.seconds, seconds=seconds)


class Exchanges:
    """Those of one peer."""

    def __init__(self, peer):
        self._peer = peer
        self._running = {}
        self._ended = set()

    def start(self, plan):
        # The node may still change its own copy, where a follower's is long since on the wire.
        self._running[plan.attempt] = Exchange(self._peer, pb.Plan.FromString(plan.SerializeToString()))
        self._peer.world.reach("exchange", self._peer.machine)
        if plan.is_forecast:
            self._peer.world.reach("head start", self._peer.machine)

    def hand_over(self, plan):
        exchange = self._running[plan.attempt]
        for trainer in exchange.waiting_trainers():
            trainer.on_mean(plan, exchange.means)

    def end(self, plan, commit):
        self._ended.add(plan.attempt)
        if plan.attempt not in self._running:
            return
        self._running[plan.attempt].close()
        self._peer.world.reach("commit" if commit else "abort", self._peer.machine)
        if commit:
            self.hand_over(plan)
        del self._running[plan.attempt]

    def disconnect(self, reducer):
        for exchange in self._running.values():
            self._peer.after(0, exchange.on_lane_broken, reducer, "the connection was dropped")

    def serve(self, socket, attempt, sender):
        """A sender may hear of a plan before its reducer does, or be ready before the reducer's own trainers."""
        peer, head_starts, uploads = self._peer, self._peer.member.head_starts, []
        socket.on_message = uploads.append

        def admit():
            if exchange := self._running.get(attempt):
                exchange.admit(sender, socket, uploads)
            else:
                socket.send(_ATTEMPT_OVER)

        def is_known():
            return attempt in self._running or attempt in self._ended

        def await_head_start():
            peer.until(lambda: is_known() or not head_starts.forecasts.get(attempt), admit)

        if head_starts.forecasts.get(attempt):
            peer.act(head_starts.on_lane, attempt)
        peer.until(is_known, await_head_start, 2 * peer.node.clock.silence_seconds)


class Exchange:
    def __init__(self, peer, plan):
        self._peer, self._plan = peer, plan
        self._clock = peer.world.clock
        self._shares = {share.peer: (share.stop - share.start) / plan.shares[-1].stop for share in plan.shares}
        self._senders = {c.peer for c in plan.contributions if c.weight or (plan.is_forecast and not c.is_keeper)}
        self._contributes = any(c.peer == peer.id for c in plan.contributions)
        self._is_over = False
        self._outgoing, self._incoming = {}, {}  # lanes, by the peer at the other end
        self._uploads = {}  # to this peer's share, by sender
        self._own_mean = None
        self.means = {}  # by reducer
        peer.after(0, self._upload)
        peer.after(peer.node.clock.heartbeat_seconds / 2, self._watch)

    def waiting_trainers(self):
        own = [(self._peer.trainers.get(c.trainer), c) for c in self._plan.contributions if c.peer == self._peer.id]
        return [trainer for trainer, c in own if trainer and trainer.is_waiting_with(c.serial, self._plan.phase)]

    def close(self):
        self._is_over = True
        for lane in self._outgoing.values():
            lane.socket.cancel()
        for lane in self._incoming.values():
            lane.socket.send(_ATTEMPT_OVER)

    # As a contributor.

    def _upload(self):
        peer = self._peer
        if self._is_over or not self._contributes:
            return
        own = [c for c in self._plan.contributions if c.peer == peer.id and c.weight]
        parts = frozenset(peer.world.trainers[c.trainer].read() for c in own)
        for reducer in self._shares:
            if reducer != peer.id:
                self._open_lane(reducer, parts)
        if peer.id in self._shares:
            self._on_upload(peer.id, parts)

    def _open_lane(self, reducer, parts):
        peer, world = self._peer, self._peer.world
        header = "reduce", self._plan.attempt, peer.id
        socket = world.network.dial(peer.machine, world.peers[reducer].machine.address, header)
        lane = self._outgoing[reducer] = self._lane(socket, reducer)
        socket.on_message = partial(self._on_mean, reducer)
        socket.on_closed = partial(self.on_lane_broken, reducer, "the stream ended early")
        socket.send(parts, lane.seconds)

    def _on_mean(self, reducer, mean):
        if self._is_over or reducer in self.means:
            return
        if mean == _ATTEMPT_OVER:
            self._report(stage=pb.STAGE_FAILED, reason="a reducer has dropped the attempt")
            return
        self.means[reducer] = mean
        if len(self.means) == len(self._shares):
            self._measure()
            self._report(stage=pb.STAGE_STAGED)
            self._peer.world.reach("staged", self._peer.machine)

    def on_lane_broken(self, reducer, reason):
        if not self._is_over and reducer in self._outgoing and reducer not in self.means:
            reason = f"the link to {self._peer.node.peers.name_of(reducer)} failed: {reason}"
            self._report(stage=pb.STAGE_FAILED, reason=reason, reducer=reducer)

    def _watch(self):
        """Slow is not dead, so there is no transfer timeout. A lane that stands still is probed instead."""
        if self._is_over:
            return
        self._measure()
        clock = self._peer.node.clock
        for reducer, lane in self._outgoing.items():
            is_stuck = not self._peer.world.is_responsive(self._peer.machine, lane.socket.other.machine)
            is_planned = self._peer.member.holds(self._plan.attempt)
            if is_stuck and is_planned and reducer not in self.means and not lane.is_probed:
                lane.is_probed = True
                on_answer = partial(self._on_probe, reducer)
                self._peer.greet(lane.socket.other.machine.address, pb.Greeting(), clock.silence_seconds, on_answer)
        self._peer.after(clock.heartbeat_seconds / 2, self._watch)

    def _on_probe(self, reducer, answer):
        self._outgoing[reducer].is_probed = False
        if isinstance(answer, DialFailure):
            self.on_lane_broken(reducer, answer.reason)

    def _measure(self):
        lanes = [*self._incoming.items(), *self._outgoing.items()]
        flows = [lane.flow(sender, self._clock.now) for sender, lane in lanes]
        self._peer.member.on_progress(pb.Progress(attempt=self._plan.attempt, flows=flows))

    def _report(self, **news):
        self._peer.act(self._peer.member.on_progress, pb.Progress(attempt=self._plan.attempt, **news))

    # As a reducer.

    def admit(self, sender, socket, uploads):
        self._incoming[sender] = self._lane(socket, self._peer.id)
        socket.on_message = partial(self._on_upload, sender)
        for parts in uploads:
            self._on_upload(sender, parts)

    def _on_upload(self, sender, parts):
        if self._is_over:
            return
        self._uploads[sender] = parts
        if self._own_mean is not None:
            self._send_mean(sender)
        elif self._senders <= self._uploads.keys():
            self._own_mean = frozenset().union(*self._uploads.values())
            for receiver in list(self._uploads):
                self._send_mean(receiver)

    def _send_mean(self, receiver):
        peer = self._peer
        if receiver == peer.id:
            peer.after(0, self._on_mean, receiver, self._own_mean)
        else:  # most of it went back during the upload
            lane = self._incoming[receiver]
            lane.socket.send(self._own_mean, peer.world.random.uniform(0, min(lane.seconds / 2, 0.2)))

    def _lane(self, socket, reducer):
        slower = max(socket.machine.transfer_seconds, socket.other.machine.transfer_seconds)
        return _Lane(socket, self._clock.now, slower * self._shares[reducer])
