"""Bytes that travel with a step's exchange, if it has one, and so cost no round trip of their own."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from lightning_demo.distributed.communicator import Pending


class Enclosure(Protocol):
    def read(self, exchange: int) -> Tensor:
        """The bytes for the exchange of this number. Every rank gives as many."""

    def deliver(self, received: Pending, is_late: bool = False) -> None:
        """The first worker's bytes. ``is_late``: they should only be waited for after the next step."""


@dataclass
class CurrentStep:
    """What an engine's parts know of the step that has begun."""

    enclosure: Enclosure | None = None
