"""Names and addresses mean what they mean to other programs, or else what the manual says."""

import platform
from pathlib import Path

import pytest

from tests.namespaces import run_isolated

LISTEN_AND_DIAL_BY_IPV6 = """
import asyncio, socket
from averager.config.address import Address
from averager.transport.server import Server

async def main():
    server = Server(Address("0.0.0.0", 7700), None)
    socket.create_connection(("::1", 7700)).close()

asyncio.run(main())
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the stand-in name service speaks glibc's protocol")
def test_a_name_that_only_the_systems_name_service_knows_can_be_joined():
    script = Path(__file__).with_name("named_machine.py")
    assert (
        run_isolated(script, setup="unset GRPC_DNS_RESOLVER && mount -t tmpfs none /var/run") == "trainer0 trainer1\n"
    )


@pytest.mark.skipif(not Path("/proc/net/if_inet6").exists(), reason="this kernel has no IPv6")
def test_the_ipv4_wildcard_listens_on_ipv6_too():
    run_isolated("-c", LISTEN_AND_DIAL_BY_IPV6)
