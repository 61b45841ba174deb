"""Test hosts on one Linux machine, with links that can be slowed, delayed and cut.

    with network(2) as (alice, bob):
        alice.shape(100)
        server = subprocess.Popen([*bob.prefix, "python", "-m", "http.server"])
        subprocess.run([*alice.prefix, "curl", f"{bob.ip}:8000"])

Each host is a network namespace whose `eth0` leads to a bridge. The bridge has a namespace of its own
and there is no route out, so the machine's network is neither changed nor reachable.
"""

import contextlib
import functools
import json
import os
import secrets
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

MAX_HOSTS = 254

# Dropping on the way in is what makes a fault silent: a drop on the way out is reported to the sender.
_FIREWALL = """
table ip faults {
    set blocked { type ipv4_addr; }
    chain input {
        type filter hook input priority 0;
        ip saddr @blocked drop
    }
}
"""


class HostError(RuntimeError):
    """The system refused to build or change a test host."""


@dataclass(frozen=True)
class Availability:
    """True where hosts can be made. Otherwise `reason` says why not."""

    reason: str = ""

    def __bool__(self) -> bool:
        return not self.reason


@dataclass(frozen=True)
class Host:
    """One machine on a `network`. Its link can be changed while processes are using it."""

    _number: int
    _switch: str

    @property
    def ip(self) -> str:
        return f"10.77.0.{self._number}"

    @property
    def prefix(self) -> list[str]:
        """Runs the command that follows on this host. The command keeps the process id, so signals work."""
        return ["ip", "netns", "exec", self._namespace]

    @property
    def bytes_sent(self) -> int:
        """Bytes that have left through the link, headers included. Loopback is not counted."""
        return self._counter("tx")

    @property
    def bytes_received(self) -> int:
        return self._counter("rx")

    def shape(self, mbit: float | None, *, down_mbit: float | None = None) -> None:
        """Limit the link to `mbit` Mbit/s each way unless `down_mbit` is given, or lift the limit with None."""
        up, down = ("pfifo limit 1000" if rate is None else _token_bucket(rate) for rate in (mbit, down_mbit or mbit))
        _run(f"tc -n {self._namespace} qdisc replace dev eth0 root {up}")
        _run(f"tc -n {self._switch} qdisc replace dev {self._port} root {down}")

    def send_single_packets(self) -> None:
        """The kernel otherwise passes many as one, which saves it headers and acknowledgements that a real link has."""
        _run(f"ip -n {self._namespace} link set eth0 gso_max_segs 1")

    def cut(self) -> None:
        """Lose every packet to and from this host. Nobody gets a reset or an error."""
        _run(f"ip -n {self._switch} link set {self._port} nomaster")

    def reconnect(self) -> None:
        _run(f"ip -n {self._switch} link set {self._port} master switch")

    def move(self) -> None:
        """Give this host another IP address, as a new lease does. Its connections die, and nobody gets a reset."""
        _run(f"ip -n {self._namespace} address delete {self.ip}/16 dev eth0")
        _run(f"ip -n {self._namespace} address add 10.77.1.{self._number}/16 dev eth0")

    def block(self, other: "Host") -> None:
        """Silently lose every packet between this host and `other`. Both still reach the rest."""
        self._firewall(f"add element ip faults blocked {{ {other.ip} }}")
        other._firewall(f"add element ip faults blocked {{ {self.ip} }}")

    def unblock(self, other: "Host") -> None:
        self._firewall(f"delete element ip faults blocked {{ {other.ip} }}")
        other._firewall(f"delete element ip faults blocked {{ {self.ip} }}")

    def make_undialable(self) -> None:
        """Drop incoming TCP connections, as NAT does. The host can still dial others, and itself."""
        self._firewall("add rule ip faults input iifname eth0 tcp flags & (syn | ack) == syn drop")

    @property
    def _namespace(self) -> str:
        return f"{self._switch}-{self._number}"

    @property
    def _port(self) -> str:
        return f"port{self._number}"

    @property
    def _mac(self) -> str:
        return f"02:00:00:00:00:{self._number:02x}"

    def _counter(self, direction: str) -> int:
        (link,) = json.loads(_run(f"ip -n {self._namespace} -json -statistics link show eth0"))
        return int(link["stats64"][direction]["bytes"])

    def _firewall(self, script: str) -> None:
        _run(f"ip netns exec {self._namespace} nft --file -", stdin=script)


@functools.cache
def available() -> Availability:
    """For `pytest.mark.skipif(not available(), reason=available().reason)`."""
    if sys.platform != "linux":
        return Availability("test hosts need Linux")
    if os.geteuid() != 0:
        return Availability("test hosts need root")
    for command, package in [("ip", "iproute2"), ("tc", "iproute2"), ("nft", "nftables")]:
        if not shutil.which(command):
            return Availability(f"test hosts need `{command}`: install {package}")
    try:  # Root in a container often lacks the capabilities, and only trying tells.
        with network(1) as (host,):
            host.shape(100)
    except HostError as error:
        return Availability(f"test hosts cannot be made here: {error}")
    return Availability()


@contextlib.contextmanager
def network(size: int, *, round_trip_ms: float = 0) -> Iterator[list[Host]]:
    """Make `size` hosts, any two of them `round_trip_ms` apart.

    On the way out the hosts are removed, and whatever still runs on them is killed.
    """
    if not 1 <= size <= MAX_HOSTS:
        raise ValueError(f"a network has 1 to {MAX_HOSTS} hosts, not {size}")
    switch = f"averager-{os.getpid()}-{secrets.token_hex(3)}"
    hosts = [Host(number, switch) for number in range(1, size + 1)]
    with contextlib.ExitStack() as stack:
        stack.enter_context(_namespace(switch))
        _run(f"ip -n {switch} link add switch type bridge mcast_snooping 0")
        _bring_up(switch, "switch")
        for host in hosts:
            stack.enter_context(_namespace(host._namespace))
            stack.enter_context(_cable(switch, host._port, "loose", round_trip_ms))
            _plug_in(host, "loose")
            _introduce(host, [other for other in hosts if other != host])
        yield hosts


@contextlib.contextmanager
def _namespace(name: str) -> Iterator[None]:
    _run(f"ip netns add {name}")
    try:
        yield
    finally:
        for pid in _run(f"ip netns pids {name}").split():
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(pid), signal.SIGKILL)
        _run(f"ip netns delete {name}")


@contextlib.contextmanager
def _cable(namespace: str, one_end: str, other_end: str, round_trip_ms: float) -> Iterator[None]:
    """Make two interfaces, each of which receives what the other sends."""
    if not round_trip_ms:
        _run(f"ip -n {namespace} link add {one_end} type veth peer name {other_end}")
        yield
        return
    delay_ms = round_trip_ms / 4  # A round trip crosses two cables, twice each.
    script = str(Path(__file__).with_name("delay_line.py"))
    command = ["ip", "netns", "exec", namespace, sys.executable, script, one_end, other_end, str(delay_ms)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as relay:
        try:
            if not (relay.stdout and relay.stdout.readline()):
                raise HostError("the delay line did not start: it needs /dev/net/tun")
            yield
        finally:
            relay.kill()


def _plug_in(host: Host, loose_end: str) -> None:
    _run(f"ip -n {host._switch} link set {loose_end} netns {host._namespace} name eth0 address {host._mac}")
    _run(f"ip -n {host._switch} link set {host._port} master switch")
    _run(f"ip -n {host._namespace} address add {host.ip}/16 dev eth0")
    _run(f"ip -n {host._namespace} link set lo up")
    _bring_up(host._switch, host._port)
    _bring_up(host._namespace, "eth0")
    host._firewall(_FIREWALL)


def _bring_up(namespace: str, interface: str) -> None:
    # Without an IPv6 address an idle link is silent, so its counters show only what was sent on purpose.
    with contextlib.suppress(HostError):  # The kernel may have no IPv6 at all.
        _run(f"ip -n {namespace} link set {interface} addrgenmode none")
    _run(f"ip -n {namespace} link set {interface} up")


def _introduce(host: Host, others: list[Host]) -> None:
    """Fix the ARP table, or failed look-ups would turn a silent cut into "No route to host"."""
    entries = (f"neighbour add {other.ip} lladdr {other._mac} dev eth0 nud permanent\n" for other in others)
    _run(f"ip -n {host._namespace} -batch -", stdin="".join(entries))


def _token_bucket(mbit: float) -> str:
    # 4 ms of traffic rides out a late timer, yet lets no burst flatter a slow link. It must hold a frame.
    burst_bytes = max(4000, round(mbit * 1e6 / 8 * 0.004))
    return f"tbf rate {round(mbit * 1e6)}bit burst {burst_bytes} latency 50ms"


def _run(command: str, stdin: str = "") -> str:
    result = subprocess.run(command.split(), input=stdin, capture_output=True, text=True)
    if result.returncode:
        raise HostError(f"`{command}` failed: {result.stderr.strip()}")
    return result.stdout
