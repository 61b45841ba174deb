"""Machines, and connections that behave as TCP's do: in order, and held up by a cut until it heals."""

from collections import deque

_CLOSED = object()
_PACKET_BYTES = 1500


def ignore(*_):
    pass


def unchanged(message):
    return message


class Machine:
    def __init__(self, clock, name, *, dialable=True, latency_seconds=0.005, transfer_seconds=0.2):
        self.name = name
        self.address = f"{name}:7700"
        self.dialable = dialable
        self.latency_seconds = latency_seconds
        self.transfer_seconds = transfer_seconds  # for a whole vector
        self.bytes_a_second = None  # of its uplink, for those who ask `seconds_to_send`
        self.garble = unchanged  # what becomes of its control messages
        self.accept = None  # set while a peer listens
        self.sockets = {}  # an ordered set
        self._clock = clock
        self._backlog = None
        self._uplink_free_at = 0.0

    @property
    def is_frozen(self):
        return self._backlog is not None

    def run(self, action, *arguments, is_timer=False):
        if self._backlog is None:
            action(*arguments)
        else:
            self._backlog.append((is_timer, action, arguments))

    def after(self, seconds, action, *arguments):
        self._clock.after(seconds, lambda: self.run(action, *arguments, is_timer=True))

    def seconds_to_send(self, size):
        """Queues bytes on the uplink. A message that fits in one packet does not wait."""
        if self.bytes_a_second is None or size <= _PACKET_BYTES:
            return 0.0
        self._uplink_free_at = max(self._uplink_free_at, self._clock.now) + size / self.bytes_a_second
        return self._uplink_free_at - self._clock.now

    def freeze(self):
        self._backlog = self._backlog or []

    def thaw(self, *, timers_first=False):
        """A process that wakes may see its timeouts before the messages that would have cancelled them."""
        backlog, self._backlog = self._backlog or [], None
        if timers_first:
            backlog.sort(key=lambda entry: not entry[0])
        for is_timer, action, arguments in backlog:
            self.run(action, *arguments, is_timer=is_timer)


class Network:
    def __init__(self, clock, random):
        self.clock, self.random = clock, random
        self.machines = {}  # by address
        self.cuts = set()  # (from, to): nothing passes this way
        self.firewalls = set()  # (from, to): no connection opens this way
        self.stalled = {}  # an ordered set of sockets

    def dial(self, machine, address, header):
        """`header` tells the listener what the connection is for."""
        client, server = Socket(self, machine), Socket(self, self.machines[address])
        client.other, server.other = server, client
        client.connecting, server.on_message = True, server.offer_to_listener
        machine.sockets[client] = None
        client.send(header, 2 * self.delay(machine, server.machine))
        return client

    def delay(self, source, target, message=None):
        return (source.latency_seconds + target.latency_seconds) * (0.5 + self.random.random())

    def can_dial(self, source, target):
        pair = source, target
        return target.dialable and pair not in self.firewalls and self.cuts.isdisjoint([pair, pair[::-1]])

    def retransmit(self):
        """Due whenever an obstacle has gone."""
        stalled, self.stalled = self.stalled, {}
        for socket in stalled:
            if socket.is_open or not socket.connecting:  # else its caller gave up before the handshake
                self.clock.after(self.random.uniform(0, 0.3), socket.flush)


class Socket:
    """One end of a connection. After `close` it still hears whatever the other end had sent."""

    def __init__(self, network, machine):
        self.machine = machine
        self.other = None
        self.on_message = self.on_closed = ignore
        self.is_open = True
        self.connecting = False
        self._is_stranded = False
        self._network = network
        self._in_flight = deque()

    def send(self, message, seconds=0.0):
        if self.is_open:
            network = self._network
            due = network.clock.now + seconds + network.delay(self.machine, self.other.machine, message)
            self._in_flight.append((due, message))
            network.clock.at(due, self.flush)

    def close(self):
        self.send(_CLOSED)
        self.is_open = False

    def cancel(self):
        """Closes without waiting for what is on its way out, and hears no more."""
        self.on_message = self.on_closed = ignore
        self.machine.sockets.pop(self, None)
        self._in_flight.clear()
        self.is_open = not self.connecting
        self.close()

    def die(self):
        """A killed process may not have written its last messages, so a broadcast can reach only some."""
        written = list(self._in_flight)[: self._network.random.randint(0, len(self._in_flight))]
        self.cancel()
        if not self.connecting:
            self._in_flight.extendleft(entry for entry in reversed(written) if entry[1] is not _CLOSED)

    def reset(self):
        """Each end loses what it had in flight, and then sees the connection close."""
        for end in () if self.connecting else (self, self.other):
            end._in_flight.clear()
            end.is_open, end._is_stranded = True, False
            end.close()

    def strand(self):
        """Nothing passes until it is reset, and neither end is told."""
        self._is_stranded = self.other._is_stranded = not self.connecting

    def flush(self):
        network, target = self._network, self.other.machine
        while self._in_flight and self._in_flight[0][0] <= network.clock.now:
            if self._is_blocked():
                network.stalled[self] = None
                return
            self.connecting = False
            target.run(self.other._receive, self._in_flight.popleft()[1])

    def offer_to_listener(self, header):
        self.on_message = ignore
        if self.machine.accept is None:
            self.close()
        else:
            self.machine.sockets[self] = None
            self.machine.accept(self, header)

    def _is_blocked(self):
        route = self.machine, self.other.machine
        if self.connecting:
            return not self._network.can_dial(*route)
        return self._is_stranded or route in self._network.cuts

    def _receive(self, message):
        if message is not _CLOSED:
            self.on_message(message)
            return
        self.machine.sockets.pop(self, None)
        on_closed, self.on_closed = self.on_closed, ignore
        self.close()
        on_closed()
