"""What a large job asks of the key-value store on node 0, which is on the slow link.

One real rank talks to a real store through a relay, which delays the answers and counts the bytes. The other ranks'
keys are written beforehand. Rates are that rank's times the number of ranks, with 66 bytes of headers for each message
and as many for its acknowledgement.
"""

import argparse
import json
import socket
import threading
import time
import zlib
from collections.abc import Callable
from contextlib import suppress

import torch.distributed as dist

from lightning_demo.distributed import handshake
from lightning_demo.distributed.barrier import StoreBarrier
from lightning_demo.distributed.stop_vote import StopVote
from lightning_demo.distributed.store import Heartbeat, Store
from lightning_demo.distributed.watchdog import Watchdog
from lightning_demo.options import DeMoOptions

_HEADER_BYTES = 2 * 66


class Relay:
    def __init__(self, port: int, round_trip: float) -> None:
        self.bytes_to_store, self._round_trip = 0, round_trip
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, args=(port,), daemon=True).start()

    def _accept(self, port: int) -> None:
        ends = self._listener.accept()[0], socket.create_connection(("127.0.0.1", port))
        for source, target in (ends, ends[::-1]):
            source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=self._pass_on, args=(source, target, source is ends[0]), daemon=True).start()

    def _pass_on(self, source: socket.socket, target: socket.socket, is_request: bool) -> None:
        with suppress(OSError), source:
            while data := source.recv(1 << 20):
                self.bytes_to_store += (len(data) + _HEADER_BYTES) * is_request
                time.sleep(0 if is_request else self._round_trip)
                target.sendall(data)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=512)
    parser.add_argument("--round-trip", type=float, default=0.05, help="in seconds")
    parser.add_argument("--seconds", type=float, default=30, help="for which each wait is measured")
    args = parser.parse_args()
    server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    relay = Relay(server.port, args.round_trip)
    client, others = dist.TCPStore("127.0.0.1", relay.port), Store("00000000", 60, server)
    for rank in range(args.ranks):
        others.write_heartbeat(rank, Heartbeat(100_000, 50_000))

    def measure(title: str, action: Callable[[], object]) -> None:
        began, relay.bytes_to_store = time.monotonic(), 0
        action()
        seconds = time.monotonic() - began
        print(f"{title}: {seconds:.1f} s, {8e-6 * relay.bytes_to_store * args.ranks / seconds:.2f} Mbit/s", flush=True)

    options, posted = DeMoOptions(), dist.PrefixStore("lightning-demo/handshake", server)
    settings = json.dumps(options.describe() | {"the device": "a GPU"})
    for counter in ("arrived", f"agreeing/{zlib.crc32(settings.encode())}"):
        posted.add(counter, args.ranks - 1)
    measure("The handshake at launch", lambda: handshake._handshake(client, 1, args.ranks, options, False, 180))

    watchdog = Watchdog("00000000", 1, args.ranks, 1800, client)
    watchdog.steps, watchdog.grace_period, barrier = 50_001, args.seconds, StoreBarrier(watchdog)
    StopVote(watchdog)
    watchdog.start()
    measure("Training", lambda: time.sleep(args.seconds))
    threading.Timer(args.seconds, others.add, (barrier._key("a save"), args.ranks - 1)).start()
    measure("Waiting at a save", lambda: barrier.propose("a save"))
    measure("Waiting at the exit", lambda: barrier.is_wanted_before_leaving("a save"))
    watchdog.stop()


if __name__ == "__main__":
    main()
