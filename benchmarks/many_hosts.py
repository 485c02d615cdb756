"""DeMo's bytes and round trips on many hosts, in two hops and by all-gather. It needs root, and iproute2.

Each host is a process in a private network namespace, whose only interface leads to a relay in this process. The relay
delays every IP packet. Bytes are the kernel's count, headers and acknowledgements included. DDP's are only its payload.
"""

import argparse
import ctypes
import fcntl
import json
import os
import select
import socket
import struct
import subprocess
import sys
import tempfile
import time
import traceback
from collections import deque
from pathlib import Path
from statistics import fmean, median
from unittest import mock

import torch
import torch._dynamo  # which every host's optimizer would import
import torch.distributed as dist
from hosts import INTERFACE, link_bytes

from lightning_demo.distributed.communicator import Communicator
from lightning_demo.optim import DeMo
from lightning_demo.sync.engine import engine_of

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from shakespeare import GPT

_NEW_NETWORK, _SET_INTERFACE, _TUN, _NO_PACKET_INFO = 0x40000000, 0x400454CA, 0x0001, 0x1000
_LAST_BYTE_OF_DESTINATION, _QUEUED_PACKETS = 19, 20_000
WARM_UP, STEPS = 2, 4


def join_network(rank: int, relay: socket.socket) -> None:
    if ctypes.CDLL(None, use_errno=True).unshare(_NEW_NETWORK):
        raise OSError(ctypes.get_errno(), "Cannot make a network namespace. Run this as root")
    tunnel = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(tunnel, _SET_INTERFACE, struct.pack("16sH22x", INTERFACE.encode(), _TUN | _NO_PACKET_INFO))
    for command in (
        f"ip address add 192.0.2.{rank + 1}/24 dev {INTERFACE}",
        f"ip link set {INTERFACE} addrgenmode none txqueuelen {_QUEUED_PACKETS} up",
        "ip link set lo up",
    ):
        subprocess.run(command.split(), check=True)
    socket.send_fds(relay, [b"."], [tunnel])
    os.environ["GLOO_SOCKET_IFNAME"] = INTERFACE


def train(exchange: str, width: int) -> dict[str, float]:
    torch.manual_seed(0)
    params = list(GPT(width, 4).parameters())
    torch.manual_seed(1 + dist.get_rank())
    with mock.patch.object(Communicator, "broadcast"):  # of the weights at start-up, which the relay is too slow for
        optimizer, seconds, before = DeMo(params, exchange=exchange), [], 0.0
    for step in range(WARM_UP + STEPS):
        before = link_bytes() if step == WARM_UP else before
        began = time.perf_counter()
        for param in params:
            param.grad = torch.randn_like(param)
        optimizer.step()
        seconds.append(time.perf_counter() - began)
    counted, ddp = engine_of(optimizer).profile()[:2]
    figures = {"kernel": (link_bytes() - before) / STEPS, "counted": counted, "ddp": ddp}
    return {**figures, "seconds": median(seconds[WARM_UP:])}


def host(rank: int, size: int, relay: socket.socket, folder: str, exchange: str, width: int) -> None:
    try:
        join_network(rank, relay)
        dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=size)
        Path(folder, f"{rank}.json").write_text(json.dumps(train(exchange, width)))
        dist.barrier()
        relay.send(b".")
        relay.recv(1)
    except BaseException:
        traceback.print_exc()
    os._exit(0)


def relay_packets(hosts: list[socket.socket], round_trip: float) -> None:
    """Until every host is done."""
    tunnels = [descriptors[0] for each in hosts if (descriptors := socket.recv_fds(each, 1, 1)[1])]
    if len(tunnels) < len(hosts):
        sys.exit("A host could not be set up.")
    held, busy, events = deque(), {each.fileno() for each in hosts}, select.epoll()
    for descriptor in (*tunnels, *busy):
        events.register(descriptor, select.EPOLLIN)
    while busy:
        for source, _ in events.poll(max(held[0][0] - time.monotonic(), 0) if held else -1):
            if source not in busy:
                held.append((time.monotonic() + round_trip / 2, os.read(source, 2048)))
            elif os.read(source, 1):
                busy.remove(source)
                events.unregister(source)
            else:
                sys.exit("A host failed.")
        while held and held[0][0] <= time.monotonic():
            packet = held.popleft()[1]
            if packet[0] >> 4 == 4:  # a new interface also sends some IPv6
                os.write(tunnels[packet[_LAST_BYTE_OF_DESTINATION] - 1], packet)
    for descriptor in tunnels:
        os.close(descriptor)


def measure(size: int, exchange: str, width: int, round_trip: float) -> dict[str, float]:
    """The mean over the hosts."""
    with tempfile.TemporaryDirectory() as folder:
        hosts, pids = [], []
        try:
            for rank in range(size):
                ours, theirs = socket.socketpair()
                if not (pid := os.fork()):
                    host(rank, size, theirs, folder, exchange, width)
                theirs.close()
                hosts.append(ours)
                pids.append(pid)
            relay_packets(hosts, round_trip)
        finally:
            for pid in pids:
                os.kill(pid, 9)
                os.waitpid(pid, 0)
        results = [json.loads(path.read_text()) for path in Path(folder).glob("*.json")]
    return {name: fmean(each[name] for each in results) for name in results[0]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, nargs="+", default=[8, 16, 64], help="for the bytes; at most 254")
    parser.add_argument("--delayed-hosts", type=int, nargs="*", default=[8, 16], help="for the round trips")
    parser.add_argument("--width", type=int, default=256, help="of a GPT with 4 layers, for the bytes")
    parser.add_argument("--round-trip", type=float, default=0.2, help="seconds")
    args = parser.parse_args()
    torch.set_num_threads(1)
    print("| Hosts | Exchange | Kernel | Callback | DDP / kernel |\n|---|---|---|---|---|")
    for size in args.hosts:
        for exchange in ("two_hops", "all_gather"):
            each = measure(size, exchange, args.width, 0)
            figures = f"{each['kernel']:,.0f} | {each['counted']:,.0f} | {each['ddp'] / each['kernel']:.1f}"
            print(f'| {size} | `"{exchange}"` | {figures} |', flush=True)
    print("\n| Hosts | Exchange | A step, in round trips | Without the delay |\n|---|---|---|---|")
    for size in args.delayed_hosts:
        for exchange in ("two_hops", "all_gather"):
            far, near = (
                measure(size, exchange, 32, trip)["seconds"] / args.round_trip for trip in (args.round_trip, 0)
            )
            print(f'| {size} | `"{exchange}"` | {far:.1f} | {near:.1f} |', flush=True)


if __name__ == "__main__":
    main()
