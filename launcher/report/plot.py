"""The geometry of a line plot, for the page's template to draw as SVG."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

WIDTH, HEIGHT = 440, 220
LEFT, RIGHT, TOP, BOTTOM = 62, WIDTH - 22, 12, HEIGHT - 28
MAX_POINTS = 400  # about one a pixel, however long the run


@dataclass(frozen=True)
class Plot:
    title: str
    points: list[tuple[float, float]]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    steps_per_point: int
    left_out: int  # values that were not finite


def line_plot(title: str, series: Sequence[tuple[int, float | None]]) -> Plot | None:
    finite = [(step, value) for step, value in series if value is not None]
    if not finite:
        return None
    width = math.ceil(len(finite) / MAX_POINTS)
    groups = (finite[start : start + width] for start in range(0, len(finite), width))
    means = [(fmean(s for s, _ in group), fmean(v for _, v in group)) for group in groups]
    values = [value for _, value in means]
    last_step = max(1, *(step for step, _ in series))
    x_ticks = [step for step in _round_numbers(0, last_step) if step % 1 == 0 and step <= last_step]
    y_ticks = _round_numbers(min(0, *values), max(values))

    def x(step: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * step / last_step, 1)

    def y(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (value - y_ticks[0]) / (y_ticks[-1] - y_ticks[0]), 1)

    return Plot(
        title,
        [(x(step), y(value)) for step, value in means],
        [(x(step), f"{step:,.0f}") for step in x_ticks],
        [(y(value), _label(value)) for value in y_ticks],
        width,
        len(series) - len(finite),
    )


def _round_numbers(low: float, high: float) -> list[float]:
    """About five multiples of 1, 2 or 5 times a power of ten, which span `low` to `high`."""
    high = high if high > low else low + 1
    power = 10.0 ** math.floor(math.log10((high - low) / 5))
    gap = next(power * factor for factor in (1, 2, 5, 10) if power * factor * 5 >= high - low)
    return [gap * count for count in range(math.floor(low / gap), math.ceil(high / gap) + 1)]


def _label(value: float) -> str:
    if value and not 0.01 <= abs(value) < 1e7:
        return f"{value:.1e}".replace(".0e", "e").replace("e-0", "e-")
    return f"{value:,.7g}"
