"""Chart axes: labels, limits and ticks."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from bids_app.reports._drawing.svg import truncate_label

MINUS = "\N{MINUS SIGN}"


@dataclass(frozen=True)
class Axis:
    """An axis from `low` (left or bottom) to `high`. `ticks` maps positions to labels."""

    label: str
    low: float
    high: float
    ticks: dict[float, str]
    grid: bool = True

    def normalize(self, values: ArrayLike) -> np.ndarray:
        """Map values from [`low`, `high`] to [0, 1]."""
        return (np.asarray(values, float) - self.low) / (self.high - self.low)


def build_linear_axis(label: str, *values: ArrayLike, pad: float = 0.04, ticks: int = 6) -> Axis:
    """Return an axis that spans the finite `values`, with at most about `ticks` round ticks."""
    flat = np.concatenate([np.ravel(np.asarray(array, float)) for array in values])
    flat = flat[np.isfinite(flat)]
    low, high = (flat.min(), flat.max()) if flat.size else (0.0, 1.0)
    if np.isclose(low, high, atol=0):
        low, high = low - (abs(low) or 1) / 2, high + (abs(high) or 1) / 2
    margin = pad * (high - low)
    low, high = low - margin * (low != 0), high + margin
    return Axis(
        label,
        low,
        high,
        {position: format_number(position, 6) for position in compute_ticks(low, high, ticks)},
    )


def build_log_axis(label: str, high: float) -> Axis:
    """Return an axis of counts, on which a count x lies at log10(1 + x)."""
    counts = [0, *(10**power for power in range(1, int(high) + 1))]
    ticks = {np.log10(1 + n): format_number(n) for n in counts if np.log10(1 + n) <= high}
    return Axis(label, 0, high, ticks)


def build_category_axis(names: Sequence[str], label: str = "", max_length: int = 18) -> Axis:
    """Return a horizontal axis with name i at position i."""
    ticks = {float(i): truncate_label(name, max_length) for i, name in enumerate(names)}
    return Axis(label, -0.5, len(names) - 0.5, ticks, grid=False)


def build_row_axis(names: Sequence[str], label: str = "", max_length: int = 34) -> Axis:
    """Return a vertical axis with name i at position i, counted from the top."""
    axis = build_category_axis(names, label, max_length)
    return Axis(label, axis.high, axis.low, axis.ticks, grid=False)


def compute_ticks(low: float, high: float, max_count: int) -> list[float]:
    """Return the multiples of 1, 2 or 5 times a power of ten that lie from `low` to `high`."""
    min_step = (high - low) / max_count
    power = 10 ** np.floor(np.log10(min_step))
    step = next(power * m for m in (1, 2, 5, 10) if power * m >= min_step * 0.999)
    multiples = range(int(np.ceil(low / step - 1e-9)), int(np.floor(high / step + 1e-9)) + 1)
    if len(multiples) < 2:  # a single tick gives no scale
        return compute_ticks(low, high, max_count + 1)
    return [float(multiple * step) for multiple in multiples]


def format_number(value: float, digits: int = 3) -> str:
    """Format a number with `digits` significant digits, never rounding its integer part."""
    if np.isnan(value):
        return "n/a"
    text = f"{value:,.0f}" if abs(value) >= min(10 ** (digits - 1), 1000) else f"{value:.{digits}g}"
    return text.replace("-", MINUS).replace("inf", "∞")
