"""Cuts a long curve down to what a page can hold, and loses no spike and no NaN."""

from typing import Any

import numpy as np

from oarlock.report.records import Numbers, Series


def thinned(series: Series, stretches: int) -> dict[str, Any]:
    """A curve as the page takes it.

    `x` and `y` are real records: the first, the last, and the lowest and highest of each stretch.
    `y` is null where a whole stretch is not finite. `bad` has, for each stretch with such values,
    the first one's step and their count. `means` are those of the stretches, to smooth from.
    """
    steps, values = series.steps, series.values
    size = 1 if len(steps) <= 2 * stretches else -(-len(steps) // stretches)
    starts = np.arange(0, len(steps), size)

    def in_rows(array: Any, padding: Any) -> Any:
        return np.pad(array, (0, -len(array) % size), constant_values=padding).reshape(-1, size)

    is_bad = np.isnan(values)
    lowest = starts + in_rows(np.where(is_bad, np.inf, values), np.inf).argmin(1)
    highest = starts + in_rows(np.where(is_bad, -np.inf, values), -np.inf).argmax(1)
    ends = np.flatnonzero(~is_bad)
    kept = np.unique(np.concatenate([lowest, highest, ends[:1], ends[-1:]]))
    bad = in_rows(is_bad, False)
    has_bad = bad.any(1)
    curve: dict[str, Any] = {
        "x": _whole(steps[kept]),
        "y": rounded(values[kept]),
        "bad": {"x": _whole(steps[starts + bad.argmax(1)][has_bad])},
    }
    curve["bad"]["count"] = _whole(bad.sum(1)[has_bad])
    if size > 1:
        counts = in_rows(~is_bad, False).sum(1, keepdims=True)

        def means(array: Numbers) -> Numbers:
            # Divided first, so that huge values do not overflow.
            shares = in_rows(np.where(is_bad, 0, array), 0) / np.maximum(counts, 1)
            return shares.sum(1)[counts[:, 0] > 0]

        curve["means"] = {"x": _whole(means(steps).round()), "y": rounded(means(values))}
        curve["stretch"] = size
    return curve


def rounded(values: Numbers) -> list[float | None]:
    return [float(f"{value:.6g}") if value == value else None for value in values.tolist()]


def _whole(values: Any) -> list[int]:
    return values.astype(np.int64).tolist()
