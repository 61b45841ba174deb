"""A cable with latency, for kernels without netem: `delay_line.py NAME NAME DELAY_MS`.

Makes two tap interfaces, prints a line, and from then on hands each frame from one to the other, late.
"""

import contextlib
import fcntl
import os
import select
import struct
import sys
import time
from collections import deque

# From linux/if_tun.h.
TUNSETIFF, TUNSETOFFLOAD = 0x400454CA, 0x400454D0
IFF_TAP, IFF_NO_PI, IFF_VNET_HDR = 0x0002, 0x1000, 0x4000
TUN_F_CSUM, TUN_F_TSO4 = 0x01, 0x02

MAX_FRAME_BYTES = 1 << 17


def open_tap(name: str) -> int:
    tap = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(tap, TUNSETIFF, struct.pack("16sH22x", name.encode(), IFF_TAP | IFF_NO_PI | IFF_VNET_HDR))
    # With offloads one frame carries up to 64 KiB of TCP, which is what lets Python keep up.
    fcntl.ioctl(tap, TUNSETOFFLOAD, TUN_F_CSUM | TUN_F_TSO4)
    return tap


def relay(left: int, right: int, delay_s: float) -> None:
    opposite = {left: right, right: left}
    in_flight: deque[tuple[float, int, bytes]] = deque()  # When each is due, where to, and the frame.
    while True:
        wait_s = max(0, in_flight[0][0] - time.monotonic()) if in_flight else None
        readable, _, _ = select.select([left, right], [], [], wait_s)
        now = time.monotonic()
        for tap in readable:
            in_flight.append((now + delay_s, opposite[tap], os.read(tap, MAX_FRAME_BYTES)))
        while in_flight and in_flight[0][0] <= now:
            _, tap, frame = in_flight.popleft()
            with contextlib.suppress(OSError):  # An interface that is down loses the frame.
                os.write(tap, frame)


if __name__ == "__main__":
    left, right = open_tap(sys.argv[1]), open_tap(sys.argv[2])
    print("ready", flush=True)
    relay(left, right, delay_s=float(sys.argv[3]) / 1000)
