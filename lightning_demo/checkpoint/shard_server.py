"""A way for a worker's first rank to ask the others, while they wait for it in a collective."""

import io
import os
import pickle
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Client, Connection, Listener
from typing import Any

import torch

from lightning_demo.distributed.communicator import Communicator


class ShardServer:
    """Each other rank of the worker has a thread that answers over a Unix socket. Building it is collective."""

    def __init__(self, node: Communicator, answer: Callable[[str], Any]) -> None:
        self._peers: list[Connection] = []
        self._thread: threading.Thread | None = None
        self._is_answering, key = threading.Lock(), os.urandom(16)
        listener = Listener(family="AF_UNIX", authkey=key) if node.rank else None
        addresses = node.all_gather_object((listener and listener.address, key))
        if listener is not None:
            self._thread = threading.Thread(target=self._serve, args=(listener, answer), daemon=True)
            self._thread.start()
            return
        with suppress(OSError):  # a worker that spans machines has to save on every rank
            self._peers = [Client(address, "AF_UNIX", authkey=theirs) for address, theirs in addresses[1:]]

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
        with suppress(OSError, EOFError), listener, listener.accept() as connection:
            while question := connection.recv_bytes():
                with self._is_answering, io.BytesIO() as data:
                    torch.save(answer(question.decode()), data)
                    connection.send_bytes(data.getbuffer())
