"""As much of `grpc.aio` as Averager uses, on simulated connections. A channel's calls share one connection.

As in gRPC, a server takes a dropped call for a clean end, and a cancelled call raises `CancelledError` in its reader.
"""

import asyncio
import itertools
from collections import deque

import grpc
from google.protobuf.text_format import MessageToString

from averager.security.gate import Caller
from averager.transport.server import _status_for
from averager.transport.streams import Stream
from averager.wire import pb
from tests.simulation.peer import moment_of
from tests.simulation.training.process import current_process

_CONNECT_SECONDS = 20.0
_OK, _UNAVAILABLE = grpc.StatusCode.OK, grpc.StatusCode.UNAVAILABLE
_OPEN, _DATA, _DONE_WRITING, _CANCEL, _STATUS = range(5)  # the kinds of frame

# The streams whose messages have a kind, which is a moment for faults: what the client sends, and what the server does.
_MESSAGES = {"Follow": (pb.Notice, pb.Order), "Contribute": (pb.Submission, pb.Answer)}


class Connection:
    """One end. The frames of one turn of the loop travel together."""

    def __init__(self, process, socket, on_open=None):
        self.process, self.socket = process, socket
        self.calls = {}  # by number
        self.is_closed = False
        self._on_open = on_open
        self._unsent = []
        socket.on_message = lambda frames: process.call_soon(self._receive, frames)
        socket.on_closed = lambda: process.call_soon(self.close)

    def send(self, *frame):
        if not self._unsent:
            self.process.call_soon(self._flush)
        self._unsent.append(frame)

    def close(self):
        if not self.is_closed:
            self._flush()
            self.is_closed = True
            self.socket.cancel() if self.socket.connecting else self.socket.close()
            for call in list(self.calls.values()):
                call.end(_UNAVAILABLE, "Socket closed")

    def _flush(self):
        if self._unsent:
            self.socket.send(self._unsent)
            self._unsent = []

    def _receive(self, frames):
        for number, kind, content in () if self.is_closed else frames:
            if kind == _OPEN:
                self._on_open(self, number, content)
            elif call := self.calls.get(number):
                call.on_frame(kind, content)


class _CallEnd:
    """What a client's call and a server's context have in common."""

    def __init__(self, connection, number, method, *, is_server):
        self._connection, self._process, self._number, self._method = connection, connection.process, number, method
        self._sent_type = _MESSAGES[method][is_server] if method in _MESSAGES else None
        self._inbox = deque()
        self._arrival = None
        self._has_all = False  # that the other end will send
        self._status = None
        connection.calls[number] = self

    def on_frame(self, kind, content):
        if kind == _DATA:
            self._inbox.append(content)
        elif kind == _DONE_WRITING:
            self._has_all = True
        else:
            self.end(*content)
        self._wake_reader()

    def end(self, code, details):
        self._status, self._has_all = (code, details), True
        del self._connection.calls[self._number]
        self._wake_reader()

    async def read(self):
        while not (self._inbox or self._has_all):
            self._arrival = self._process.create_future()
            await self._arrival
        return self._inbox.popleft() if self._inbox else self._at_end()

    async def write(self, data):
        if seconds := self._process.machine.seconds_to_send(len(data)):
            await asyncio.sleep(seconds)
        if self._status:
            raise asyncio.InvalidStateError("RPC already finished.")
        self._connection.send(self._number, _DATA, data)
        if self._sent_type:
            self._announce(data)

    def _at_end(self):
        return grpc.aio.EOF

    def _wake_reader(self):
        if self._arrival and not self._arrival.done():
            self._arrival.set_result(None)

    def _announce(self, data):
        world, machine = self._process.world, self._process.machine
        kind = self._sent_type.DESCRIPTOR.fields_by_number[data[0] >> 3].name
        kind = moment_of(pb.Order.FromString(data)) if self._sent_type is pb.Order else kind
        world.reach(kind, machine)
        if world.traces_messages and kind != "chunk":
            text = MessageToString(self._sent_type.FromString(data), as_one_line=True)
            world.log(machine.name, f"    → {self._connection.socket.other.machine.name}: {text}")


class Call(_CallEnd):
    def __init__(self, connection, number, path):
        super().__init__(connection, number, path.rpartition("/")[2], is_server=False)
        self._done_callbacks = []
        connection.send(number, _OPEN, path)
        self._process.world.reach(self._method, self._process.machine)

    def end(self, code, details):
        super().end(code, details)
        for callback in self._done_callbacks:
            callback(self)

    def cancel(self, code=grpc.StatusCode.CANCELLED):
        if not self._status:
            self._connection.send(self._number, _CANCEL, (code, ""))
            self._inbox.clear()
            self.end(code, code.name)

    def add_done_callback(self, callback):
        self._done_callbacks.append(callback)

    async def wait_for_connection(self):
        pass  # writes are queued until then

    async def done_writing(self):
        self._connection.send(self._number, _DONE_WRITING, None)

    async def code(self):
        return self._status[0]

    async def details(self):
        return self._status[1]

    def _at_end(self):
        code, details = self._status
        if code == grpc.StatusCode.CANCELLED:
            raise asyncio.CancelledError
        if code != _OK:
            raise grpc.aio.AioRpcError(code, None, None, details)
        return grpc.aio.EOF


class Channel:
    def __init__(self, target, options):
        self._process, self._address = current_process(), target.removeprefix("dns:///")
        self._connection = None
        self._numbers = itertools.count()
        self._is_closed = False

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        await self.close()

    async def close(self):
        self._is_closed = True
        if self._connection:
            for call in list(self._connection.calls.values()):
                call.cancel()
            self._connection.close()

    def stream_stream(self, path):
        return lambda: self._call(path)

    def unary_unary(self, path):
        async def ask(request, timeout=None):
            call = self._call(path)
            if timeout is not None:
                self._process.call_later(timeout, call.cancel, grpc.StatusCode.DEADLINE_EXCEEDED)
            try:
                await call.write(request)
                await call.done_writing()
                answer = await call.read()
                await call.read()
            finally:
                call.cancel()
            return None if answer is grpc.aio.EOF else answer

        return ask

    def _call(self, path):
        process = self._process
        if self._is_closed:
            raise grpc.aio.UsageError("Channel is closed.")
        if self._connection is None or self._connection.is_closed:
            socket = process.world.network.dial(process.machine, self._address, None)
            connection = self._connection = Connection(process, socket)
            process.call_later(_CONNECT_SECONDS, lambda: socket.connecting and connection.close())
        return Call(self._connection, next(self._numbers), path)


class _Context(_CallEnd):
    def __init__(self, connection, number, method, serve):
        super().__init__(connection, number, method, is_server=True)
        self.handler = self._process.create_task(self._handle(serve))

    def end(self, code, details):
        super().end(code, details)
        self._process.call_soon(self.handler.cancel)  # after its reader has seen the end

    async def _handle(self, serve):
        status = _UNAVAILABLE, "Cancelling all calls"
        try:
            await serve(Stream(self), Caller(self._connection.socket.other.machine.name))
            status = _OK, ""
        except Exception as error:
            status = _status_for(error)
        finally:
            if not self._status:
                self._connection.send(self._number, _STATUS, status)
                super().end(*status)


class Server:
    """In place of `averager.transport.server.Server`. Its gate admits everyone."""

    def __init__(self, listen, credentials):
        self.address = listen
        self._process = current_process()
        self._connections = []
        self._services = {}

    async def start(self, peer_service, trainer_service):
        self._services = {"PeerService": peer_service, "TrainerService": trainer_service}
        self._process.machine.accept = self._accept

    async def stop(self, grace_seconds):
        self._process.machine.accept, self._services = None, {}
        if handlers := [call.handler for connection in self._connections for call in connection.calls.values()]:
            await asyncio.wait(handlers, timeout=grace_seconds)
        for connection in self._connections:
            connection.close()

    def _accept(self, socket, header):
        self._connections.append(Connection(self._process, socket, self._on_open))

    def _on_open(self, connection, number, path):
        service, method = path.rpartition(".")[2].split("/")
        if self._services:
            _Context(connection, number, method, getattr(self._services[service], method))
        else:
            connection.send(number, _STATUS, (_UNAVAILABLE, "the server is stopping"))
