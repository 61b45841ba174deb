"""Joins a peer by a name that is in neither DNS nor /etc/hosts, as an mDNS name is. It needs a /var/run of its own."""

import socket
import socketserver
import struct
import threading
from pathlib import Path

import grpc  # noqa: F401  A script may well import it first.

from tests.support import Swarm, average_together, filled

GET_ADDRESSES = 14


class NameService(socketserver.StreamRequestHandler):
    """Stands in for nscd, which glibc asks first. It knows one name."""

    def handle(self):
        version, kind, length = struct.unpack("3i", self.rfile.read(12))
        if (kind, self.rfile.read(length)) == (GET_ADDRESSES, b"desk.local\0"):
            found_one = struct.pack("6i", version, 1, 1, 4, 0, 0)
            self.wfile.write(found_one + socket.inet_aton("127.0.0.1") + bytes([socket.AF_INET]))


Path("/var/run/nscd").mkdir()
service = socketserver.UnixStreamServer("/var/run/nscd/socket", NameService)
threading.Thread(target=service.serve_forever, daemon=True).start()
assert socket.getaddrinfo("desk.local", 7700)

swarm = Swarm()
swarm.server(listen="127.0.0.1:7700")
trainers = [swarm.trainer(insecure=True, **{option: "desk.local"}) for option in ("join", "peer")]
print(*average_together(trainers, filled(1, 3))[0].trainers)
swarm.close()
