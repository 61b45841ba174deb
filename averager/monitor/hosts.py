"""Which names the dashboard answers to.

A web page can point its own name at 127.0.0.1, and then read what is served there. The Host header gives it away.
"""

import socket
from collections.abc import Collection, Mapping

from averager.config.address import Address, as_ip, parse_address
from averager.errors import ConfigError

_PROXY_HEADERS = {b"authorization", b"forwarded", b"via", b"x-forwarded-for", b"x-forwarded-host", b"x-real-ip"}


class HostCheck:
    def __init__(self, listening: Address, typed_host: str = "", allowed: Collection[str] = ()) -> None:
        """With `allowed` names, no others are answered but local ones, wherever it listens and whoever asks."""
        self._listening, self._is_strict = listening, bool(allowed)
        self._names = {name.rstrip(".") for name in ("localhost", socket.gethostname().lower(), typed_host, *allowed)}

    def admits(self, headers: Mapping[bytes, bytes]) -> bool:
        if b"host" not in headers or not (self._listening.is_loopback or self._is_strict):
            return True
        try:
            host, port = parse_address(headers[b"host"].decode("latin-1"), default_port=80)
        except ConfigError:
            return False
        name = host.rstrip(".")
        if as_ip(name) or name in self._names or name.endswith(".localhost"):
            return True
        # A proxy may pass on the name and port that it was asked at. A page can forge its headers, but not the port.
        return not self._is_strict and port != self._listening.port and not _PROXY_HEADERS.isdisjoint(headers)
