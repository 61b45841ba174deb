"""One start of a peer: a real node, run as `averager.peer` runs it. Every message crosses as bytes."""

import itertools
import math
from functools import partial

from google.protobuf.text_format import MessageToString

from averager.errors import ProtocolError
from averager.swarm import effects
from averager.swarm.node import Node
from averager.v1 import swarm_pb2 as pb
from averager.wire.greetings import Cause, DialFailure
from tests.simulation.exchange import Exchanges

SILENCE_SECONDS = 5.0
LINGER_SECONDS = 5.0
SIGNED = b"by the authority"


def moment_of(message):
    """The kind of a control message, whether it travels whole or as a change."""
    kind = message.WhichOneof("kind").removesuffix("_change")
    is_forecast = kind == "plan" and (message.plan.is_forecast or message.plan_change.plan.is_forecast)
    return "forecast" if is_forecast else kind


class Peer:
    def __init__(self, world, machine, me, join):
        self.world, self.machine, self.id = world, machine, me.id
        self.node = Node(me, join, SILENCE_SECONDS, world.clock.now, lambda revocation: revocation.signature == SIGNED)
        self.member = self.node.member
        self.exchanges = Exchanges(self)
        self.trainers = {}  # by id
        self.is_alive = True
        self.is_leaving = False
        self._streams = {}
        self._accepted_streams = itertools.count(1)
        self._timer_due = math.inf
        self._waits = []
        self._is_update_due = False
        machine.accept = self._accept if me.address else None
        self.after(0, self.act)

    def act(self, give_input=None, *arguments):
        """Every input to the node goes through this, or through `_hear`."""
        if not self.is_alive:
            return
        self._update_if_due()
        self.node.advance(self.world.clock.now)
        if give_input:
            give_input(*arguments)
        self._update()

    def _hear(self, give_input, *arguments):
        """Notices, greetings and answers that arrive together share one update."""
        if not self.is_alive:
            return
        self.node.advance(self.world.clock.now)
        give_input(*arguments)
        if not self._is_update_due:
            self._is_update_due = True
            self.after(self._seconds_until_update(), self._update_if_due)

    def _on_notice(self, stream, notice):
        if self.is_alive and self.node.can_wait(notice):
            self.node.advance(self.world.clock.now)
            self.node.on_notice(stream, notice)
        else:
            self._hear(self.node.on_notice, stream, notice)

    def _seconds_until_update(self):
        return self.world.random.choice([0, 0.002])

    def _update_if_due(self):
        if self._is_update_due:
            self._update()

    def _update(self):
        self._is_update_due = False
        for effect in self.node.update():
            self._perform(effect)
        self._set_timer()
        for wait in [wait for wait in self._waits if wait[0]()]:
            self._end_wait(wait)

    def after(self, seconds, action, *arguments):
        self.machine.after(seconds, lambda: self.is_alive and action(*arguments))

    def until(self, condition, action, timeout_seconds=None):
        """Acts once a condition on the node holds, or the time is up."""
        wait = condition, action
        self._waits.append(wait)
        if condition():
            self._end_wait(wait)
        elif timeout_seconds is not None:
            self.after(timeout_seconds, self._end_wait, wait)

    def kill(self):
        self.is_alive, self.machine.accept = False, None
        for socket in list(self.machine.sockets):
            socket.die()

    def close(self, then):
        """Lingers until others have what they need, which includes word of its trainers' departure."""

        def is_done():
            noted = not any(trainer.info.leaving for trainer in self.member.trainers.values())
            return (self.member.is_idle and noted) or self.node.is_stranded

        def stop():
            self.act(self.node.leave)
            self.is_alive, self.machine.accept = False, None
            for socket in list(self.machine.sockets):
                socket.close()
            then()

        self.is_leaving = True
        self.act(self.member.leave)
        self.until(is_done, stop, LINGER_SECONDS)

    def greet(self, address, greeting, timeout_seconds, on_answer):
        socket = self.world.network.dial(self.machine, address, ("greet", greeting.SerializeToString()))
        answered = False

        def answer_once(answer):
            nonlocal answered
            if not answered and self.is_alive:
                answered = True
                socket.cancel()
                on_answer(answer)

        socket.on_message = lambda data: answer_once(pb.Greeting.FromString(data))
        socket.on_closed = partial(answer_once, DialFailure(Cause.PORT, "nothing listens on that port"))
        self.after(timeout_seconds, answer_once, DialFailure(Cause.PORT, f"no answer in {timeout_seconds:g} s"))

    def _end_wait(self, wait):
        if wait in self._waits:
            self._waits.remove(wait)
            self.after(0, wait[1])

    def _set_timer(self):
        if self.node.role is not None and self.node.clock.deadline < self._timer_due:
            self._timer_due = self.node.clock.deadline
            self.after(max(self._timer_due - self.world.clock.now, 0.001), self._tick, self._timer_due)

    def _tick(self, due):
        if due == self._timer_due:
            self._timer_due = math.inf
            self.act()

    def _perform(self, effect):
        world = self.world
        match effect:
            case effects.Send(stream, message):
                self._send(stream, message)
            case effects.HangUp(stream):
                if socket := self._streams.pop(stream, None):
                    socket.close()
            case effects.Dial(stream, address):
                socket = world.network.dial(self.machine, address, ("follow",))
                self._open(stream, socket, pb.Order, partial(self.act, self.node.on_order))
            case effects.Greet(address, greeting, timeout_seconds):
                on_answer = partial(self._on_answer, address, greeting.callee)
                self.greet(address, greeting, timeout_seconds, on_answer)
            case effects.StartExchange(plan):
                self.exchanges.start(plan)
            case effects.HandOver(plan):
                self.exchanges.hand_over(plan)
            case effects.EndExchange(plan, commit):
                self.exchanges.end(plan, commit)
            case effects.Refuse(refusal):
                if trainer := self.trainers.get(refusal.trainer):
                    trainer.on_refusal(refusal)
            case effects.Disconnect(peer):
                if peer in world.peers:  # else a garbled roster made it up
                    world.guarantees.on_write_off(self, world.peers[peer])
                self.exchanges.disconnect(peer)
            case effects.Log(text):
                world.log(self.machine.name, text)

    def _send(self, stream, message):
        if socket := self._streams.get(stream):
            socket.send(self.machine.garble(message).SerializeToString())
            if self.world.traces_messages:
                text = MessageToString(message, as_one_line=True)
                self.world.log(self.machine.name, f"    → {socket.other.machine.name}: {text}")
            self.world.reach(moment_of(message), self.machine)

    def _on_answer(self, address, callee, answer):
        self._hear(self.node.on_answer, address, answer, callee)

    def _open(self, stream, socket, message_type, deliver):
        def on_closed():
            self._streams.pop(stream, None)
            self.act(self.node.on_closed, stream)

        def on_message(data):
            try:
                deliver(stream, message_type.FromString(data))
            except ProtocolError as error:
                self.world.on_refusal(socket.other.machine, error)
                socket.cancel()
                on_closed()

        self._streams[stream] = socket
        socket.on_message = on_message
        socket.on_closed = on_closed

    def _accept(self, socket, header):
        match header:
            case "greet", data:
                self._hear(self._answer, socket, pb.Greeting.FromString(data))
            case ("follow",):
                self._open(next(self._accepted_streams), socket, pb.Notice, self._on_notice)
            case "reduce", attempt, sender:
                self.exchanges.serve(socket, attempt, sender)

    def _answer(self, socket, greeting):
        if answer := self.node.on_greeting(greeting):
            socket.send(answer.SerializeToString())
        else:
            socket.close()
