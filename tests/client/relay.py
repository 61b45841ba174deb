"""A TCP relay on loopback, which sees and stalls traffic without any help from the product."""

import socket
import threading
from contextlib import suppress

from averager.config.address import parse_address


class Relay:
    """Up is towards the target, and down is back."""

    def __init__(self, target):
        self.up, self.down = Direction(), Direction()
        self._target = parse_address(target)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._sockets = []
        self._acceptor = _spawn(self._accept)

    def reset(self):
        """Breaks every connection, and loses what was stalled. New ones work."""
        for connection in list(self._sockets):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        self.up.release()
        self.down.release()

    def close(self):
        self.up.release()
        self.down.release()
        _hang_up(self._listener)
        self._acceptor.join()
        for connection in self._sockets:
            _hang_up(connection)

    def _accept(self):
        while True:
            try:
                near, _ = self._listener.accept()
            except OSError:
                return
            far = socket.socket()
            self._sockets += [near, far]
            for connection in (near, far):
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            far.connect_ex(self._target)  # on failure the pumps hang up
            _spawn(self.up.pump, near, far)
            _spawn(self.down.pump, far, near)


class Direction:
    def __init__(self):
        self.seen = bytearray()
        self.is_stalled = False
        self._marker = None
        self._released = threading.Event()

    def stall_at(self, marker):
        """Stops each connection in which these bytes appear. Others, such as the heartbeats', go on."""
        self._released.clear()
        self._marker = marker

    def release(self):
        self._marker, self.is_stalled = None, False
        self._released.set()

    def pump(self, source, sink):
        with suppress(OSError):
            while data := source.recv(2**16):
                if (marker := self._marker) and marker in data:
                    self.is_stalled = True
                    self._released.wait()
                self.seen += data
                sink.sendall(data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)


def _spawn(target, *args):
    thread = threading.Thread(target=target, args=args, daemon=True)
    thread.start()
    return thread


def _hang_up(connection):
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)  # closing alone would not wake a thread that is reading
    connection.close()
