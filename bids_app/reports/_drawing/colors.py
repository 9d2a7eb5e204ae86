"""Palettes and color scales that are safe for common color-vision deficiencies."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import cycle

import numpy as np

TEXT_COLOR, MUTED_COLOR, GRAY, LIGHT_GRAY = "#1c2530", "#5d6877", "#98a2ae", "#e8ebef"

# Okabe and Ito's palette.
BLUE, ORANGE, GREEN, VERMILION = "#0072b2", "#e69f00", "#009e73", "#d55e00"
SKY, PURPLE, YELLOW = "#56b4e9", "#cc79a7", "#f0e442"
CATEGORIES = (BLUE, ORANGE, GREEN, PURPLE, SKY, VERMILION, TEXT_COLOR, YELLOW)

# Lightness changes monotonically along each colormap, or along each half of the diverging one.
DIVERGING = ("#0b3a6b", "#2f79b5", "#9cc8e0", "#f9f9f7", "#f5b393", "#cb4a3f", "#6e0a20")
SEQUENTIAL = ("#fcfbf2", "#d5ebb8", "#79c6ba", "#2a93bd", "#25489b", "#0b1a4f")
HEAT = ("#f1f2f4", "#fbd9a0", "#f09a4a", "#cb4a3f", "#6e0a20")

LEVEL_COUNT = 255  # the last entry of a 256-color palette is for missing values
MISSING_COLOR = "#b4b9c0"


@dataclass(frozen=True)
class ColorScale:
    """A colormap with its limits and its colorbar label."""

    colormap: tuple[str, ...]
    low: float
    high: float
    label: str
    logarithmic: bool = False  # `low` and `high` are then values of log10(1 + x)

    def build_palette(self) -> np.ndarray:
        """Return a (256, 3) uint8 palette: the colormap, then `MISSING_COLOR`."""
        anchors = np.array([_parse_hex_color(color) for color in self.colormap])
        positions = np.linspace(0, len(anchors) - 1, LEVEL_COUNT)
        ramp = [np.interp(positions, range(len(anchors)), channel) for channel in anchors.T]
        return np.vstack([np.transpose(ramp).round(), _parse_hex_color(MISSING_COLOR)]).astype(
            np.uint8
        )

    def to_indices(self, values: np.ndarray) -> np.ndarray:
        """Return the palette index of each value."""
        values = np.log10(1 + np.maximum(values, 0)) if self.logarithmic else values
        fraction = np.clip((values - self.low) / (self.high - self.low), 0, 1)
        return np.nan_to_num((fraction * (LEVEL_COUNT - 1)).round(), nan=LEVEL_COUNT).astype(
            np.uint8
        )

    def to_hex(self, values: np.ndarray) -> list[str]:
        """Return the color of each value as `#rrggbb`."""
        return [f"#{rgb.tobytes().hex()}" for rgb in self.build_palette()[self.to_indices(values)]]


def build_diverging_scale(label: str, *values: np.ndarray) -> ColorScale:
    """Return a scale with white at 0, that spans nearly all of `values`."""
    limit = _compute_robust_max(values)
    return ColorScale(DIVERGING, -limit, limit, label)


def build_sequential_scale(label: str, *values: np.ndarray) -> ColorScale:
    """Return a scale from 0, that spans nearly all of `values`."""
    return ColorScale(SEQUENTIAL, 0, _compute_robust_max(values), label)


def build_sc_scale(label: str, *values: np.ndarray) -> ColorScale:
    """Return a scale for SC: logarithmic where the values span decades above 1, as counts do."""
    limit = _compute_robust_max(values)
    if limit < 50:
        return build_sequential_scale(label, *values)
    return ColorScale(SEQUENTIAL, 0, np.log10(1 + limit), label, logarithmic=True)


def assign_colors(names: Iterable[str]) -> dict[str, str]:
    """Assign a color to each distinct name, in order of appearance."""
    return dict(zip(dict.fromkeys(names), cycle(CATEGORIES), strict=False))


def _compute_robust_max(values: Iterable[np.ndarray]) -> float:
    magnitudes = np.abs(np.concatenate([np.ravel(array) for array in values]))
    magnitudes = magnitudes[np.isfinite(magnitudes) & (magnitudes > 0)]
    return float(np.percentile(magnitudes, 99.5)) if magnitudes.size else 1.0


def _parse_hex_color(color: str) -> list[int]:
    return list(bytes.fromhex(color[1:]))
