"""Tells a rank that was killed from one that is only suspended, which its missing heartbeats cannot."""

import os
import socket
import sys
import weakref
from contextlib import suppress

Address = tuple[str, int]

_CONNECT_SECONDS = 0.5


class LivenessProbe:
    """Each rank listens on a TCP port, and never accepts or reads from it.

    The kernel answers there for as long as the process exists, and refuses connections afterwards.
    """

    def __init__(self) -> None:
        self.address: Address | None = None
        self._peer: Address | None = None
        with suppress(KeyError, OSError):
            family, kind, _, _, master = socket.getaddrinfo(os.environ["MASTER_ADDR"], 1, type=socket.SOCK_DGRAM)[0]
            with socket.socket(family, kind) as route:
                route.connect(master)  # this sends nothing, and chooses the interface that leads to the other nodes
                listener = socket.create_server((route.getsockname()[0], 0), family=family)
            self.address = listener.getsockname()[:2]
            weakref.finalize(self, listener.close).atexit = False

    def watch(self, peer: Address | None) -> None:
        """A firewall refuses connections too, so the peer must answer now. So does a full backlog, except on Linux."""
        if sys.platform == "linux" and peer is not None and _connection_error(peer) is None:
            self._peer = peer

    def peer_has_ended(self) -> bool:
        return self._peer is not None and isinstance(_connection_error(self._peer), ConnectionRefusedError)


def _connection_error(address: Address) -> OSError | None:
    try:
        socket.create_connection(address, _CONNECT_SECONDS).close()
    except OSError as error:
        return error
    return None
