"""Self-contained HTML pages with plots. Every string that is passed in is shown as text."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from html import escape
from math import ceil, floor, isfinite, log10

Points = Sequence[Sequence[float]]

_COLOURS = ("#0b6bcb", "#c2620a", "#555f6b", "#2e8540", "#8a3ffc")
_WIDTH, _HEIGHT, _LEFT, _BOTTOM, _MARGIN = 720, 280, 70, 44, 12
_MOST_DOTS = 30
_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1b1f24; max-width: 760px; margin: 2em auto; padding: 0 1em }
h1 { font-size: 1.5em } h2 { font-size: 1.15em; margin-top: 1.8em } h1, p, td { overflow-wrap: anywhere }
table { border-collapse: collapse; width: 100% } td, th { padding: .3em .5em; border-bottom: 1px solid #dde1e6 }
td { white-space: pre-wrap } th { text-align: left } td + td, th + th { text-align: right; white-space: nowrap }
.lead { font-size: 1.3em; line-height: 1.4 }
svg { width: 100%; margin-top: 1em; font-size: 13px; overflow: visible }
.key { margin-right: 1.5em; white-space: nowrap }
.key i { display: inline-block; width: .8em; height: .8em; margin-right: .4em }
"""


def page(title: str, parts: Iterable[str]) -> str:
    """``parts`` are from the other functions of this module."""
    return (
        '<!doctype html>\n<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">\n'
        f"<title>{escape(title)}</title><style>{_STYLE}</style>\n<h1>{escape(title)}</h1>\n"
        + "\n".join(parts)
        + "\n</html>\n"
    )


def heading(text: str) -> str:
    return f"<h2>{escape(text)}</h2>"


def paragraph(text: str) -> str:
    return f"<p>{escape(text)}</p>"


def lead(text: str) -> str:
    """The paragraph that a reader who stops there should have read."""
    return f'<p class="lead">{escape(text)}</p>'


def table(rows: Sequence[Sequence[str]]) -> str:
    """The first row has the headings."""
    tagged = ((row, "td" if number else "th") for number, row in enumerate(rows))
    cells = ("".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in row) for row, tag in tagged)
    return "<table>" + "".join(f"<tr>{row}</tr>" for row in cells) + "</table>"


def curves(series: Mapping[str, Points], y_label: str) -> str:
    """Against the step. Values that are not finite are left out."""
    lines = {name: [(x, y) for x, y in points if isfinite(y)] for name, points in series.items()}
    everything = [point for points in lines.values() for point in points]
    if not everything:
        return paragraph("Nothing was recorded.")
    x_ticks, y_ticks = (_ticks(min(side), max(side)) for side in zip(*everything, strict=True))

    def across(x: float) -> float:
        return _LEFT + (x - x_ticks[0]) / (x_ticks[-1] - x_ticks[0]) * (_WIDTH - _LEFT - 2 * _MARGIN)

    def down(y: float) -> float:
        return _MARGIN + (y_ticks[-1] - y) / (y_ticks[-1] - y_ticks[0]) * (_HEIGHT - _BOTTOM - _MARGIN)

    marks = [f'<path d="M{_LEFT} {down(y):.1f}H{across(x_ticks[-1]):.1f}" stroke="#dde1e6"/>' for y in y_ticks]
    marks += [_text(_LEFT - 8, down(y) + 4, f"{y:.6g}", "end") for y in y_ticks]
    marks += [_text(across(x), _HEIGHT - _BOTTOM + 18, f"{x:.9g}") for x in x_ticks]
    marks += [_text((_WIDTH + _LEFT) / 2, _HEIGHT - 4, "step")]
    marks += [f'<g transform="rotate(-90)">{_text((_BOTTOM - _HEIGHT) / 2, 12, y_label)}</g>']
    for points, colour in zip(lines.values(), _COLOURS, strict=False):
        path = " ".join(f"{across(x):.1f},{down(y):.1f}" for x, y in points)
        marks.append(f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="2"/>')
        if len(points) <= _MOST_DOTS:  # a single point makes no line
            marks += [f'<circle cx="{across(x):.1f}" cy="{down(y):.1f}" r="3.5" fill="{colour}"/>' for x, y in points]
    return _figure(marks, _HEIGHT, y_label, lines)


def stacked_bars(bars: Mapping[str, Mapping[str, float]], label: str, show: Callable[[float], str]) -> str:
    """A bar for each name. All have the same parts."""
    longest, marks = max(sum(parts.values()) for parts in bars.values()) or 1, []
    for number, (name, parts) in enumerate(bars.items()):
        top, left = 56 * number + 22, 0.0
        marks.append(_text(0, top - 6, f"{name}: {show(sum(parts.values()))}", "start"))
        for size, colour in zip(parts.values(), _COLOURS, strict=False):
            width = size / longest * _WIDTH
            marks.append(f'<rect x="{left:.1f}" y="{top}" width="{width:.1f}" height="26" fill="{colour}"/>')
            left += width
    return _figure(marks, 56 * len(bars), label, next(iter(bars.values())))


def _figure(marks: Iterable[str], height: int, label: str, names: Iterable[str]) -> str:
    keys = (
        f'<span class="key"><i style="background:{colour}"></i>{escape(name)}</span> '
        for name, colour in zip(names, _COLOURS, strict=False)
    )
    svg = f'<svg viewBox="0 0 {_WIDTH} {height}" role="img" aria-label="{escape(label)}">{"".join(marks)}</svg>'
    return f"{svg}<p>{''.join(keys)}</p>"


def _text(x: float, y: float, text: str, anchor: str = "middle") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'


def _ticks(low: float, high: float) -> list[float]:
    """Round numbers that enclose the range.

    >>> _ticks(3, 97), _ticks(5, 5)
    ([0, 20, 40, 60, 80, 100], [5, 6])
    """
    least = (high - low) / 6 or 1
    power = 10 ** floor(log10(least))
    gap = next(times * power for times in (1, 2, 5, 10) if times * power >= least)
    first = floor(low / gap)
    return [gap * count for count in range(first, max(ceil(high / gap), first + 1) + 1)]
