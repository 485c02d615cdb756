"""A long cable, for kernels without netem: two TAP interfaces, and a relay that holds every frame between them.

TCP sees the delay, as it would not behind a proxy. `hosts.py` runs this inside a private network namespace.
"""

import fcntl
import os
import select
import struct
import sys
import time
from collections import deque
from contextlib import suppress

# From linux/if_tun.h. With the offloads a frame may hold many segments, which saves the relay most of its work.
_SET_INTERFACE, _SET_OFFLOADS = 0x400454CA, 0x400454D0
_TAP, _NO_PACKET_INFO, _OFFLOAD_HEADER = 0x0002, 0x1000, 0x4000
_CHECKSUMS, _TCP_SEGMENTS = 0x01, 0x02


def open_tap(name: str) -> int:
    tap = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(tap, _SET_INTERFACE, struct.pack("16sH22x", name.encode(), _TAP | _NO_PACKET_INFO | _OFFLOAD_HEADER))
    fcntl.ioctl(tap, _SET_OFFLOADS, _CHECKSUMS | _TCP_SEGMENTS)
    return tap


def relay(near: int, far: int, seconds: float) -> None:
    """Until standard input ends."""
    held: deque[tuple[float, int, bytes]] = deque()
    while True:
        wait = max(held[0][0] - time.monotonic(), 0) if held else None
        for source in select.select([near, far, sys.stdin], [], [], wait)[0]:
            if source is sys.stdin:
                return
            held.append((time.monotonic() + seconds, far if source == near else near, os.read(source, 1 << 17)))
        while held and held[0][0] <= time.monotonic():
            _, target, frame = held.popleft()
            with suppress(OSError):  # the other end is not up yet
                os.write(target, frame)


if __name__ == "__main__":
    one_way_seconds, *names = sys.argv[1:]
    ends = [open_tap(name) for name in names]
    print("ready", flush=True)
    relay(*ends, float(one_way_seconds))
