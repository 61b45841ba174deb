"""Which of this machine's addresses to listen on, and which to tell others."""

import errno
import socket
from collections.abc import Sequence

import ifaddr

from averager.config.address import Address, as_ip
from averager.errors import ConfigError

_LOOPBACK = "127.0.0.1"


def choose_listen(join: Sequence[Address], advertise: Address | None) -> Address:
    """A free port on the interface that reaches `join`."""
    remote = [address for address in join if not address.is_loopback]
    if not remote and (advertise is None or advertise.is_loopback):
        return Address("::1" if any(address.host == "::1" for address in join) else _LOOPBACK, 0)
    return Address(_source_towards(remote) or "0.0.0.0", 0)


def choose_advertise(listen: Address, join: Sequence[Address]) -> Address:
    if not listen.is_wildcard:
        return listen
    host = _source_towards([address for address in join if not address.is_loopback]) or _first_interface()
    return Address(host, listen.port)


def bind(address: Address, setting: str = "") -> socket.socket:
    """A listening socket, or an error that says what to change."""
    try:
        family, _, _, _, target = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)[0]
        takes_ipv4_too = address.host == "::" and socket.has_dualstack_ipv6()
        return socket.create_server(target, family=family, dualstack_ipv6=takes_ipv4_too)
    except OSError as error:
        advice = {
            errno.EADDRINUSE: "the port is taken. Stop what holds it, or choose another (0 picks a free one)",
            errno.EADDRNOTAVAIL: "this machine has no such address. Listen on 0.0.0.0, and advertise that one",
            errno.EACCES: "this user may not open that port. Choose one above 1023",
        }
        reason = advice.get(error.errno or 0, error.strerror)
        raise ConfigError(f"{setting and f'{setting}: '}Cannot listen on {address}: {reason}.") from None


def _source_towards(destinations: Sequence[Address]) -> str | None:
    for host, port in destinations:
        try:
            family, kind, _, _, target = socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM)[0]
            with socket.socket(family, kind) as udp:
                udp.connect(target)  # only asks the routing table: nothing is sent
                source: str = udp.getsockname()[0]
        except OSError:
            continue
        if not Address(source, 0).is_loopback:
            return source
    return None


def _first_interface() -> str:
    hosts = (ip.ip for adapter in ifaddr.get_adapters() for ip in adapter.ips if isinstance(ip.ip, str))
    usable = (host for host in hosts if (ip := as_ip(host)) and not (ip.is_loopback or ip.is_link_local))
    return next(usable, _LOOPBACK)
