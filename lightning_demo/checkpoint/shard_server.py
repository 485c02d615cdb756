"""A way for a worker's first rank to ask the others, and to keep their hosts from running ahead of its own."""

import io
import os
import pickle
import threading
from collections.abc import Callable
from contextlib import suppress
from math import inf
from multiprocessing.connection import Client, Connection, Listener
from typing import Any

import torch

from lightning_demo.distributed.communicator import Communicator

_ARRIVAL = b"arrival"


class ShardServer:
    """Each other rank of the worker has a thread that answers over a Unix socket. Building it is collective."""

    def __init__(self, node: Communicator, answer: Callable[[str], Any]) -> None:
        self._peers: list[Connection] = []
        self._thread: threading.Thread | None = None
        self._is_answering, key = threading.Lock(), os.urandom(16)
        self._lead: float = 0  # how many more points the first rank has passed than this one
        self._has_moved = threading.Condition()
        listener = Listener(family="AF_UNIX", authkey=key) if node.rank else None
        addresses = node.all_gather_object((listener and listener.address, key))
        if listener is not None:
            self._thread = threading.Thread(target=self._serve, args=(listener, answer), daemon=True)
            self._thread.start()
        else:
            with suppress(OSError):  # a worker that spans machines has to save on every rank
                self._peers = [Client(address, "AF_UNIX", authkey=theirs) for address, theirs in addresses[1:]]
        is_connected = node.all_gather_object(bool(self._peers))[0]
        if listener is None or not is_connected:
            self._add_to_lead(inf)

    def pass_point(self, timeout: float) -> bool:
        """The first rank passes at once, and each other one after it. False if this one has to try again."""
        for peer in self._peers:
            with suppress(OSError):  # the next collective will say what has become of it
                peer.send_bytes(_ARRIVAL)
        with self._has_moved:
            may_pass = self._has_moved.wait_for(lambda: self._lead > 0, timeout)
            self._lead -= may_pass
        return may_pass

    def ask(self, question: str, timeout: float) -> list[Any]:
        """On the first rank: each other one's answer. The list is empty if one of them cannot be had."""
        with suppress(OSError, EOFError, pickle.UnpicklingError):
            for peer in self._peers:
                peer.send_bytes(question.encode())
            if all(peer.poll(timeout) for peer in self._peers):
                return [torch.load(io.BytesIO(each.recv_bytes()), "cpu", weights_only=True) for each in self._peers]
        self.close()
        return []

    def close(self, patience: float = 0) -> None:
        """Another rank goes on answering for ``patience`` seconds, or until the first has closed its end."""
        while self._peers:
            peer = self._peers.pop()
            with peer, suppress(OSError):
                peer.send_bytes(b"")  # a forked data loader may hold the socket open
        if self._thread is not None:
            self._thread.join(patience)
            with self._is_answering:
                self._thread = None

    def _serve(self, listener: Listener, answer: Callable[[str], Any]) -> None:
        try:
            with suppress(OSError, EOFError), listener, listener.accept() as connection:
                for message in iter(connection.recv_bytes, b""):
                    if message == _ARRIVAL:
                        self._add_to_lead(1)
                        continue
                    with self._is_answering, io.BytesIO() as data:
                        torch.save(answer(message.decode()), data)
                        connection.send_bytes(data.getbuffer())
        finally:
            self._add_to_lead(inf)

    def _add_to_lead(self, points: float) -> None:
        with self._has_moved:
            self._lead += points
            self._has_moved.notify()
