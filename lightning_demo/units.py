"""Numbers as people read them: three digits, in the largest unit that fits."""

from collections.abc import Mapping

COUNTS = {"": 1, "k": 1e3, "M": 1e6, "B": 1e9, "T": 1e12}
BYTES = {"B": 1, "kB": 1e3, "MB": 1e6, "GB": 1e9, "TB": 1e12, "PB": 1e15}
BITS_A_SECOND = {"kbit/s": 1e3, "Mbit/s": 1e6, "Gbit/s": 1e9, "Tbit/s": 1e12}
SECONDS = {"ms": 1e-3, "s": 1, "min": 60, "h": 3600}


def show_count(number: float) -> str:
    """
    >>> show_count(124_439_808), show_count(999)
    ('124M', '999')
    """
    return _show(number, COUNTS).replace(" ", "")


def show_bytes(number: float) -> str:
    return _show(number, BYTES)


def show_bandwidth(bits: float) -> str:
    return _show(bits, BITS_A_SECOND)


def show_seconds(number: float) -> str:
    """
    >>> [show_seconds(each) for each in (1e-9, 0.01234, 0.9999, 90, -4321, 5e9)]
    ['0 ms', '12.3 ms', '1 s', '1.5 min', '-1.2 h', '1390000 h']
    """
    return _show(number, SECONDS)


def show_money(amount: float) -> str:
    """In the currency of the price that the user gave, which we do not know.

    >>> show_money(0.354), show_money(12345.6)
    ('0.35', '12,346')
    """
    return f"{amount:,.2f}" if abs(amount) < 100 else f"{amount:,.0f}"


def unit_for(number: float, units: Mapping[str, float]) -> str:
    fitting = [unit for unit, size in units.items() if size <= abs(_three_digits(number))]
    return fitting[-1] if fitting else next(iter(units))


def _show(number: float, units: Mapping[str, float]) -> str:
    unit = unit_for(number, units)
    return f"{round(_three_digits(number / units[unit]), 3):.12g} {unit}"


def _three_digits(number: float) -> float:
    return float(f"{number:.3g}")
