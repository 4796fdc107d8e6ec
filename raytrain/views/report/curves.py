"""A history of any length, thinned to what a chart can show."""

from typing import Any

import numpy as np

from raytrain.records.columns import Column

MAX_POINTS = 1200
NOT_DRAWN = ("perf/time",)


def thinned(column: Column, points: int = MAX_POINTS, *, band: bool = True) -> dict[str, Any]:
    """At most so many means, each at the last of its steps, and the steps that were not finite.

    The `band` has the extremes beside each mean, so that no spike is lost.
    """
    is_finite = np.isfinite(column.values)
    steps, values = column.steps[is_finite], column.values[is_finite]
    curve = {"x": [], "y": [], "nonFinite": column.steps[~is_finite][:points].tolist()}
    if not len(steps):
        return curve
    starts = np.arange(0, len(steps), -(-len(steps) // points))
    ends = np.append(starts[1:], len(steps))
    sizes = ends - starts
    means = np.add.reduceat(values / np.repeat(sizes, sizes), starts)
    curve |= {"x": steps[ends - 1].tolist(), "y": _short(means)}
    if band and len(starts) < len(steps):
        curve["low"] = _short(np.minimum.reduceat(values, starts))
        curve["high"] = _short(np.maximum.reduceat(values, starts))
    return curve


def _short(values: np.ndarray) -> list[float]:
    return [float(f"{value:.6g}") for value in values.tolist()]
