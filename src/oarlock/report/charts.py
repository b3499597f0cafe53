"""Cuts a long curve down to what a page can hold, and loses no spike and no NaN.

Arranges curves in charts, and charts in groups, within the page's size.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from oarlock.report.runs import Numbers, Series


def downsample(series: Series, stretches: int) -> dict[str, Any]:
    """A curve as the page takes it.

    `x` and `y` are real records: the first, the last, and the lowest and highest of each stretch.
    `y` is null where a whole stretch is not finite. `bad` has, for each stretch with such values,
    the first one's step and their count. `means` are those of the stretches, to smooth from.
    """
    steps = series.steps
    values = series.values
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


Splits = Mapping[str, Mapping[str, Series]]

_GROUPS = ("Loss", "Metrics", "Optimization", "Speed and memory", "Weights", "Gradients")
# A stretch of a curve takes about 25 bytes of the page.
_STRETCHES_IN_ALL = 100_000
_FEWEST_STRETCHES = 12
_MOST_STRETCHES = 1000
_MOST_CHARTS = 2000
_LEADING = ("loss", "grad_norm")  # These get four times as many.
_UNSMOOTHED = ("loss_scale", "peak_memory", "seconds/save", "seconds/evaluate")
_TITLES = {
    "loss": "Loss",
    "lr": "Learning rate",
    "grad_norm": "Gradient norm",
    "loss_scale": "Loss scale",
    "tokens_per_second": "Tokens a second",
    "samples_per_second": "Samples a second",
    "peak_flops_share": "Share of peak FLOP/s",
    "peak_memory": "Peak memory",
}


def arrange(runs: Sequence[Splits], notes: list[str]) -> list[dict[str, Any]]:
    """One chart for each name, with a curve for each run and split that has it."""
    curves: dict[str, list[tuple[int, str, Series]]] = defaultdict(list)
    for run, splits in enumerate(runs):
        for split, columns in splits.items():
            for name, series in columns.items():
                curves[name].append((run, split, series))
    names = sorted(
        (name for name in curves if not _says_nothing_new(name, runs)),
        key=lambda name: (_GROUPS.index(_group(name)), [*_TITLES, name].index(name)),
    )
    shares = np.cumsum([len(curves[name]) * _weight(name) for name in names])
    fitting = int((shares * _FEWEST_STRETCHES <= _STRETCHES_IN_ALL).sum())
    fitting = min(max(fitting, 1), _MOST_CHARTS)
    if fitting < len(names):
        left_out = names[fitting:]
        notes.append(f"There is no room for {len(left_out):,} charts, from {left_out[0]} on.")
    names = names[:fitting]
    stretches = _stretches([(_weight(n), len(s.steps)) for n in names for *_, s in curves[n]])
    return [_chart(name, curves[name], stretches * _weight(name)) for name in names]


def _says_nothing_new(name: str, runs: Sequence[Splits]) -> bool:
    """A group's rate that is `lr`, a count whose speed is drawn, or a peak that is not known."""
    trains = [splits.get("train", {}) for splits in runs]
    if name in ("peak_memory", "peak_flops_share"):
        return all(np.isnan(train[name].values).all() for train in trains if name in train)
    if name.startswith("lr/"):
        return all(
            "lr" in train and np.array_equal(train[name].values, train["lr"].values)
            for train in trains
            if name in train
        )
    return name in ("samples", "tokens") and any(f"{name}_per_second" in one for one in trains)


def _weight(name: str) -> int:
    return 4 if name in _LEADING else 1


def _stretches(curves: list[tuple[int, int]]) -> int:
    """The most that fit, given each curve's weight and length. Short curves leave more room."""
    stretches = _MOST_STRETCHES
    while stretches > 1 and (
        sum(min(weight * stretches, length / 2) for weight, length in curves) > _STRETCHES_IN_ALL
    ):
        stretches = int(stretches * 0.9)
    return stretches


def _is_rate(name: str) -> bool:
    return name == "lr" or name.startswith("lr/")


def _group(name: str) -> str:
    if name == "loss":
        return "Loss"
    if name in ("grad_norm", "loss_scale") or _is_rate(name):
        return "Optimization"
    if name.endswith("_per_second") or name.startswith(("seconds/", "peak_")):
        return "Speed and memory"
    return (
        name.partition("/")[0].title() if name.startswith(("weights/", "gradients/")) else "Metrics"
    )


def _title(name: str) -> str:
    if name.startswith("lr/"):
        return f"Learning rate: {name.removeprefix('lr/')}"
    if name.startswith("seconds/"):
        return f"Seconds a step: {name.removeprefix('seconds/')}"
    return _TITLES.get(name, name)


def _chart(name: str, curves: list[tuple[int, str, Series]], stretches: int) -> dict[str, Any]:
    if name.startswith("seconds/"):  # So that runs that log at different periods compare.
        curves = [
            (run, split, Series(s.steps, s.values / np.maximum(np.diff(s.steps, prepend=0), 1)))
            for run, split, s in curves
        ]
    drawn = [{"run": run, "split": split, **downsample(s, stretches)} for run, split, s in curves]
    values = [y for curve in drawn for y in curve["y"] if y is not None]
    is_noisy = not _is_rate(name) and name not in _UNSMOOTHED
    lowest = min(values, default=0)
    highest = max(values, default=math.inf)
    return {
        "name": name,
        "title": _title(name),
        "group": _group(name),
        "unit": {"peak_memory": "bytes", "peak_flops_share": "share"}.get(name),
        "smooth": is_noisy,
        "fromZero": _is_rate(name) or _group(name) == "Speed and memory",
        "checkpoints": name in ("loss", "seconds/save"),
        # On a linear scale, one spike would flatten the rest.
        "log": name in (*_LEADING, "loss_scale") and 0 < 50 * lowest < highest,
        "curves": drawn,
    }
