"""Messages over TCP. Each is a JSON header and some bytes."""

import json
import os
import socket
import struct
import threading
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from lightning_demo.distributed.serialization import Buffer

Address = tuple[str, int]
Header = dict[str, Any]

CONNECT_SECONDS = 5.0
_MARK = b"LDM1"
_PREFIX = struct.Struct("<4sIQ")  # the mark, and the sizes of the header and of the bytes
_MOST_HEADER_BYTES, _MOST_JOINED_BYTES, _BYTES_A_SEND = 1 << 24, 1 << 16, 1 << 18

_open: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


class Connection:
    """Every method raises ``OSError`` if the other end is gone, or is not one of ours."""

    def __init__(self, connected: socket.socket) -> None:
        self.socket, self.moved_bytes = connected, 0
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        _open.add(connected)

    @classmethod
    def to(cls, address: Address, timeout: float | None = CONNECT_SECONDS) -> "Connection":
        """``timeout`` is the longest that a later send or receive may go without progress."""
        connected = socket.create_connection(address, CONNECT_SECONDS)
        connected.settimeout(timeout)
        return cls(connected)

    def __enter__(self) -> "Connection":
        return self

    def __exit__(self, *_: Any) -> None:
        self.close()

    def close(self) -> None:
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)  # which wakes a thread that is reading
        self.socket.close()

    def send(self, header: Mapping[str, Any], data: Buffer = b"") -> None:
        text, view = json.dumps(header, separators=(",", ":")).encode(), memoryview(data)
        self.socket.sendall(_PREFIX.pack(_MARK, len(text), len(view)) + text + view[:_MOST_JOINED_BYTES])
        self.moved_bytes += _PREFIX.size + len(text) + len(view[:_MOST_JOINED_BYTES])
        for start in range(_MOST_JOINED_BYTES, len(view), _BYTES_A_SEND):
            part = view[start : start + _BYTES_A_SEND]
            self.socket.sendall(part)
            self.moved_bytes += len(part)

    def receive(
        self, on_bytes: Callable[[], None] = lambda: None, may_have_data: bool = True
    ) -> tuple[Header, bytearray]:
        """``on_bytes`` is called whenever some arrive, as a large message can take minutes."""
        mark, header_size, size = _PREFIX.unpack(self._read(_PREFIX.size, on_bytes))
        if mark == _MARK and header_size <= _MOST_HEADER_BYTES and (may_have_data or not size):
            with suppress(ValueError):
                header = json.loads(self._read(header_size, on_bytes))
                if isinstance(header, dict):
                    return header, self._read(size, on_bytes)
        raise ConnectionAbortedError("The other end is not a rank of a lightning-demo job.")

    def _read(self, size: int, on_bytes: Callable[[], None]) -> bytearray:
        data = bytearray(size)
        unfilled = memoryview(data)
        while len(unfilled):
            count = self.socket.recv_into(unfilled)
            if not count:
                raise ConnectionResetError("The other end has closed the connection.")
            unfilled = unfilled[count:]
            self.moved_bytes += count
            on_bytes()
        return data


def ask(address: Address, question: Mapping[str, Any]) -> Header:
    with Connection.to(address) as connection:
        connection.send(question)
        return connection.receive(may_have_data=False)[0]


class Listener:
    """Gives each connection a thread, in which the handler for its first message's ``kind`` runs."""

    def __init__(self, address: Address) -> None:
        self._socket = socket.create_server(
            address, family=socket.AF_INET6 if ":" in address[0] else socket.AF_INET, backlog=socket.SOMAXCONN
        )
        _open.add(self._socket)
        self.port: int = self._socket.getsockname()[1]
        self.handlers: dict[str, Callable[[Connection, Header], None]] = {}

    def start(self) -> None:
        start_thread(self._accept)

    def close(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()

    def _accept(self) -> None:
        while self._socket.fileno() >= 0:
            with suppress(OSError):
                start_thread(self._serve, self._socket.accept()[0])

    def _serve(self, accepted: socket.socket) -> None:
        with suppress(OSError), accepted, Connection(accepted) as connection:
            accepted.settimeout(CONNECT_SECONDS)
            header, _ = connection.receive(may_have_data=False)
            handler = self.handlers.get(str(header.get("kind")))
            if handler is not None:
                handler(connection, header)


def start_thread(function: Callable[..., None], *args: Any) -> threading.Thread:
    thread = threading.Thread(target=function, args=args, name="lightning-demo network", daemon=True)
    thread.start()
    return thread


def _close_in_child() -> None:
    """A data loader's process would keep a killed rank's connections open, and so hide its death."""
    for each in list(_open):
        each.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_in_child)
