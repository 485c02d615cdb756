"""Numbers with units, as people type them."""

import re
import reprlib
from argparse import ArgumentTypeError
from collections.abc import Mapping

_NUMBER_AND_UNIT = re.compile(r"\s*((?:\d[\d_]*\.?\d*|\.\d+)(?:[eE][-+]?\d{1,2})?)\s*(.*?)\s*")
_COUNTS = {"": 1, "k": 1e3, "m": 1e6, "b": 1e9, "t": 1e12}
_MOST_PARAMETERS = 10**13
_SECONDS = {"us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "min": 60}
_PREFIXES = {"k": 1e3, "m": 1e6, "g": 1e9, "t": 1e12}
_BITS_A_SECOND = {p + unit: size for p, size in _PREFIXES.items() for unit in ("bit", "bit/s", "bps", "b/s", "be")}
_BYTES = {"mb": 1e6, "gb": 1e9, "mib": 2**20, "gib": 2**30}
_DTYPES = {"float32": "fp32", "float": "fp32", "bfloat16": "bf16", "float16": "fp16", "half": "fp16"}


class BadInput(ArgumentTypeError):
    """The user's mistake, which is shown without a traceback."""


def count(text: str, most: int = 10**6) -> int:
    if not (text.isdecimal() and len(text) < 10 and 0 < int(text) <= most):
        raise BadInput(f"expected a whole number from 1 to {most:,}, got {reprlib.repr(text)}")
    return int(text)


def ranks_of_a_node(text: str) -> int:
    return count(text, most=128)


def parameters(text: str) -> int:
    """
    >>> parameters("1.3B"), parameters("124m"), parameters("7e9")
    (1300000000, 124000000, 7000000000)
    """
    number = _parse(text, _COUNTS, "a count such as 124M, 1.3B or 7e9")
    if not 100 <= number <= _MOST_PARAMETERS:
        raise BadInput(f"expected from 100 to 10T parameters, got {reprlib.repr(text)}. Write billions as in 7B")
    return round(number)


def bandwidth(text: str) -> float:
    """In bits a second.

    >>> bandwidth("100Mbit/s"), bandwidth("25GbE"), bandwidth("1Gb/s"), bandwidth("1GB/s")
    (100000000.0, 25000000000.0, 1000000000.0, 8000000000.0)
    """
    bits = _parse(text, _BITS_A_SECOND, "bits a second, such as 100Mbit/s or 25GbE, or bytes, such as 1.2GB/s")
    bits *= 8 if text.rstrip().endswith("B/s") else 1
    if not 1e3 <= bits <= 1e14:
        raise BadInput(f"expected a rate above 0, from 1kbit/s to 100Tbit/s, got {reprlib.repr(text)}")
    return bits


def seconds(text: str) -> float:
    number = _parse(text, _SECONDS, "a time with its unit, such as 50ms or 1.5s")
    if number and not 1e-6 <= number <= 86400:
        raise BadInput(f"expected a time from a microsecond to a day, got {reprlib.repr(text)}")
    return number


def memory(text: str) -> float:
    number = _parse(text, _BYTES, "a size with its unit, such as 80GB")
    if not 1e6 <= number <= 1e13:
        raise BadInput(f"expected a size from 1MB to 10,000GB, got {reprlib.repr(text)}")
    return number


def price(text: str) -> float:
    number = _parse(text.strip().lstrip("$€£"), {"": 1}, "a number, such as 24.5")
    if number > 1e9:
        raise BadInput(f"expected a price of at most a billion, got {reprlib.repr(text)}")
    return number


def dtype(text: str) -> str:
    """
    >>> dtype("torch.bfloat16"), dtype("FP32")
    ('bf16', 'fp32')
    """
    name = text.strip().lower().removeprefix("torch.")
    return _DTYPES.get(name, name)


def _parse(text: str, units: Mapping[str, float], expected: str) -> float:
    match = _NUMBER_AND_UNIT.fullmatch(text)
    if match is None or match[2].lower() not in units:
        raise BadInput(f"expected {expected}, got {reprlib.repr(text)}")
    return float(match[1].replace("_", "")) * units[match[2].lower()]
