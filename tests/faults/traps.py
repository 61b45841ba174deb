"""Code that runs inside a victim. Each trap wraps product methods, and signals its own process at one phase.

Nothing else signals a victim, so its state proves that the phase was reached.
"""

import asyncio
import signal
import threading
import time

from averager.compression.compressors.powersgd import PowerSgd
from averager.compression.vectors import TensorVector
from averager.exchange.reducer import Reducer
from averager.peer.remote_lanes import RemoteLane
from averager.swarm.effects import Send
from averager.swarm.member.member import Member
from averager.swarm.node import Node
from averager.swarm.roles.leader import Leader
from averager.swarm.state.peers import KnownPeers
from averager.v1.swarm_pb2 import PHASE_Q, STAGE_STAGED


def before(owner, method, action, when=lambda *arguments: True):
    """Runs `action` once, ahead of the first call whose arguments satisfy `when`."""
    original = getattr(owner, method)

    def wrapper(self, *arguments):
        if when(*arguments):
            setattr(owner, method, original)
            action()
        return original(self, *arguments)

    setattr(owner, method, wrapper)


def ready(strike):
    """Its offer is planned, and it has sent no chunk."""
    before(Member, "on_order", strike, when=lambda order: order.HasField("plan"))


def mid_exchange(strike):
    """Chunks of its share have been summed, and nobody has them all."""
    before(Reducer, "mean", strike, when=lambda receiver, index: index == 1)


def mid_both_ways(strike):
    """As `mid_exchange`, and no chunk of its own has left, so not even it can come to hold the whole mean."""
    send, struck = RemoteLane.send, asyncio.Event()

    async def send_once_struck(lane, chunk):
        await struck.wait()
        await send(lane, chunk)

    RemoteLane.send = send_once_struck
    mid_exchange(lambda: (strike(), struck.set()))


def staged(strike):
    """It holds the whole mean, and has told nobody."""
    before(Member, "on_progress", strike, when=lambda news: news.stage == STAGE_STAGED)


def committed(strike):
    """For a follower: the commit has just reached it."""
    before(Member, "on_order", strike, when=lambda order: order.verdict.commit)


def half_committed(strike):
    """For a leader: one follower has acted on the commit, and the other will never get it."""
    commits, update = [], Node.update

    def update_with_one_commit(node):
        effects = update(node)
        commits.extend(effect for effect in effects if isinstance(effect, Send) and _is_commit(effect.message))
        muted = [commit.stream for commit in commits[1:]]
        return [effect for effect in effects if not (isinstance(effect, Send) and effect.stream in muted)]

    def has_acted(stream, notice):
        return commits and stream == commits[0].stream and notice.HasField("report") and not notice.report.attempts

    def unmute_and_strike():
        Node.update = update
        strike()

    Node.update = update_with_one_commit
    before(Leader, "on_notice", unmute_and_strike, when=has_acted)


def between_p_and_q(strike):
    before(PowerSgd, "_q_factors", strike)


def in_q(strike):
    before(Member, "on_order", lambda: mid_exchange(strike), when=lambda order: order.plan.phase == PHASE_Q)


def mid_upload(strike):
    """For an attached trainer: its server has only the start of its tensors."""
    before(TensorVector, "read", strike, when=lambda start, stop: start > 0)


def arm(trainer, trap, number):
    trap(lambda: signal.raise_signal(number))


def arm_cut(trainer, trap, host):
    trap(host.cut)


def arm_move(trainer, trap, host):
    trap(host.move)


def shift_wall_clock(trainer, seconds):
    true_time, true_time_ns = time.time, time.time_ns
    time.time = lambda: true_time() + seconds
    time.time_ns = lambda: true_time_ns() + seconds * 10**9


def hog_the_interpreter(trainer):
    def spin():
        while True:
            pass

    threading.Thread(target=spin, daemon=True).start()


def watch_roster(trainer):
    """Status does not tell a reachable peer from one that is not checked yet, and so gets no share."""
    set_roster = KnownPeers.set_roster

    def set_and_keep(known, peers):
        set_roster(known, peers)
        trainer.roster = known.roster

    KnownPeers.set_roster = set_and_keep


def has_dialled_back(trainer):
    return all(peer.reachability for peer in trainer.roster.values())


def _is_commit(message):
    return hasattr(message, "verdict") and message.verdict.commit
