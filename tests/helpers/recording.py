"""Catching what a run emits: its warnings, and what it saves."""

import io
import warnings
from contextlib import contextmanager

import torch


def through_a_file(item):
    file = io.BytesIO()
    torch.save(item, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


@contextmanager
def recorded_warnings(category=Warning):
    """The messages of the warnings in the block, once it has ended."""
    messages = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield messages
    messages += [str(warning.message) for warning in caught if issubclass(warning.category, category)]


def warnings_of(run):
    """The result of the call, and its warnings as one text."""
    with recorded_warnings() as messages:
        result = run()
    return result, "\n".join(messages)
