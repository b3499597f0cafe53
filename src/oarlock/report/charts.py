"""Turns the runs' metrics into charts, within a limit on the size of the page.

A long curve is downsampled. Its logged values are cut into buckets of equal length, and only the
lowest and the highest of each bucket are drawn, so that no spike is lost. Values that are not
finite are counted and marked. The page has a limit on its total number of buckets, so the more
curves there are, the fewer buckets each one gets.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple, NotRequired, TypedDict, TypeVar

import numpy as np
from numpy.typing import NDArray

from oarlock.report.runs import FloatArray, Series

RunMetrics = Mapping[str, Mapping[str, Series]]
"""A run's metrics, by split and then by name."""
_Scalar = TypeVar("_Scalar", bound=np.generic)

_GROUPS = ("Loss", "Metrics", "Optimization", "Speed and memory", "Weights", "Gradients")
_TOTAL_BUCKETS = 100_000  # A bucket takes about 25 bytes of the page.
_MIN_BUCKETS = 12
_MAX_BUCKETS = 1000
_MAX_CHARTS = 2000
_DETAILED_METRICS = ("loss", "grad_norm")  # These get four times as many buckets as the others.
_UNSMOOTHED_METRICS = ("loss_scale", "peak_memory", "seconds/save", "seconds/evaluate")
_UNITS = {"peak_memory": "bytes", "peak_flops_share": "share"}
# Within each section of the page (`_GROUPS`), these metrics come first, and in this order.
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


class Points(TypedDict):
    """Steps, and the value at each. None stands for a value that is not finite."""

    x: list[int]
    y: list[float | None]


class NonFiniteCounts(TypedDict):
    """Where a series has NaN or infinite values, with one entry for each bucket that has any.

    Attributes:
        x: The step of the bucket's first such value.
        count: How many such values the bucket has.
    """

    x: list[int]
    count: list[int]


class Downsampled(Points):
    """A series as the page draws it.

    `x` and `y` are points that were really logged: the first and the last finite point, and the
    lowest and the highest of each bucket. `y` is None for a bucket that has no finite value.

    Attributes:
        bad: The values that are not finite.
        means: The mean of each bucket, from which the page smooths the curve.
        stretch: The number of logged values in a bucket. If the series was short enough to be kept
            whole, both `stretch` and `means` are absent.
    """

    bad: NonFiniteCounts
    means: NotRequired[Points]
    stretch: NotRequired[int]


class Curve(Downsampled):
    """A downsampled series, with the index of its run and the name of its split."""

    run: int
    split: str


class Chart(TypedDict):
    """The chart of one metric.

    Attributes:
        group: The section of the page that the chart is in.
        unit: `bytes`, `share` (a fraction, shown as a percentage), or None for plain numbers.
        smooth: Whether the smoothing slider applies.
        fromZero: Whether the y axis starts at zero.
        checkpoints: Whether checkpoints are marked.
        log: Whether the y axis is logarithmic at first.
    """

    name: str
    title: str
    group: str
    unit: str | None
    smooth: bool
    fromZero: bool
    checkpoints: bool
    log: bool
    curves: list[Curve]


class _RunSeries(NamedTuple):
    run: int
    split: str
    series: Series


def build_charts(runs: Sequence[RunMetrics], notes: list[str]) -> list[Chart]:
    """Returns a chart for each metric, with a curve for each run and split that recorded it.

    The charts are in the order of the page. If there are too many, the last ones are left out, and
    a sentence that says so is appended to `notes`.
    """
    by_name: dict[str, list[_RunSeries]] = defaultdict(list)
    for run, splits in enumerate(runs):
        for split, metrics in splits.items():
            for name, series in metrics.items():
                by_name[name].append(_RunSeries(run, split, series))
    names = sorted((name for name in by_name if not _is_redundant(name, runs)), key=_sort_key)

    cumulative_weights = np.cumsum([len(by_name[name]) * _weight(name) for name in names])
    chart_count = int((cumulative_weights * _MIN_BUCKETS <= _TOTAL_BUCKETS).sum())
    chart_count = min(max(chart_count, 1), _MAX_CHARTS)
    left_out = names[chart_count:]
    if left_out:
        notes.append(f"There is no room for {len(left_out):,} charts, from {left_out[0]} on.")
    names = names[:chart_count]

    sizes = [(_weight(name), len(one.series.steps)) for name in names for one in by_name[name]]
    buckets = _buckets_that_fit(sizes)
    return [_build_chart(name, by_name[name], buckets * _weight(name)) for name in names]


def downsample(series: Series, buckets: int) -> Downsampled:
    """Reduces a series to at most about two points a bucket. A short series is kept whole."""
    steps = series.steps
    values = series.values
    bucket_size = 1 if len(steps) <= 2 * buckets else math.ceil(len(steps) / buckets)
    starts = np.arange(0, len(steps), bucket_size)

    def by_bucket(array: NDArray[_Scalar], padding: float) -> NDArray[_Scalar]:
        """Returns the array with a row for each bucket, the last one filled up with `padding`."""
        padded = np.pad(array, (0, -len(array) % bucket_size), constant_values=padding)
        return padded.reshape(-1, bucket_size)

    is_nan = np.isnan(values)
    lowest = starts + by_bucket(np.where(is_nan, np.inf, values), np.inf).argmin(1)
    highest = starts + by_bucket(np.where(is_nan, -np.inf, values), -np.inf).argmax(1)
    finite = np.flatnonzero(~is_nan)
    kept = np.unique(np.concatenate([lowest, highest, finite[:1], finite[-1:]]))
    nans = by_bucket(is_nan, False)
    has_nan = nans.any(1)
    curve: Downsampled = {
        "x": _to_ints(steps[kept]),
        "y": to_json_floats(values[kept]),
        "bad": {
            "x": _to_ints(steps[starts + nans.argmax(1)][has_nan]),
            "count": _to_ints(nans.sum(1)[has_nan]),
        },
    }
    if bucket_size == 1:
        return curve

    finite_counts = by_bucket(~is_nan, False).sum(1, keepdims=True)

    def bucket_means(array: FloatArray) -> FloatArray:
        # Dividing before summing keeps huge values from overflowing.
        shares = by_bucket(np.where(is_nan, 0, array), 0) / np.maximum(finite_counts, 1)
        return shares.sum(1)[finite_counts[:, 0] > 0]

    curve["means"] = {
        "x": _to_ints(bucket_means(steps).round()),
        "y": to_json_floats(bucket_means(values)),
    }
    curve["stretch"] = bucket_size
    return curve


def to_json_floats(values: FloatArray) -> list[float | None]:
    """Returns the values rounded to six significant digits, and None for each NaN."""
    return [None if math.isnan(value) else float(f"{value:.6g}") for value in values.tolist()]


def _to_ints(values: FloatArray) -> list[int]:
    return values.astype(np.int64).tolist()


def _build_chart(name: str, all_series: list[_RunSeries], buckets: int) -> Chart:
    curves: list[Curve] = []
    for run, split, series in all_series:
        if name.startswith("seconds/"):
            # A logged time covers all steps since the previous one. Divide by their number, so that
            # runs with different logging intervals can be compared.
            steps_per_record = np.maximum(np.diff(series.steps, prepend=0), 1)
            series = Series(series.steps, series.values / steps_per_record)
        curves.append({"run": run, "split": split, **downsample(series, buckets)})
    values = [y for curve in curves for y in curve["y"] if y is not None]
    lowest = min(values, default=0)
    highest = max(values, default=math.inf)
    return {
        "name": name,
        "title": _title(name),
        "group": _group(name),
        "unit": _UNITS.get(name),
        "smooth": not _is_learning_rate(name) and name not in _UNSMOOTHED_METRICS,
        "fromZero": _is_learning_rate(name) or _group(name) == "Speed and memory",
        "checkpoints": name in ("loss", "seconds/save"),
        # On a linear scale, one spike would flatten the rest of the curve.
        "log": name in (*_DETAILED_METRICS, "loss_scale") and 0 < 50 * lowest < highest,
        "curves": curves,
    }


def _is_redundant(name: str, runs: Sequence[RunMetrics]) -> bool:
    """Returns whether a metric's chart would tell the reader nothing.

    That holds for `peak_memory` or `peak_flops_share` if it was never measured, for a parameter
    group's learning rate if it always equals `lr`, and for the counts `samples` and `tokens` if
    `samples_per_second` or `tokens_per_second` has a chart.
    """
    training = [splits.get("train", {}) for splits in runs]
    with_metric = [metrics for metrics in training if name in metrics]
    if name in ("peak_memory", "peak_flops_share"):
        return all(np.isnan(metrics[name].values).all() for metrics in with_metric)
    if name.startswith("lr/"):
        return all(
            "lr" in metrics and np.array_equal(metrics[name].values, metrics["lr"].values)
            for metrics in with_metric
        )
    if name in ("samples", "tokens"):
        return any(f"{name}_per_second" in metrics for metrics in training)
    return False


def _buckets_that_fit(sizes: list[tuple[int, int]]) -> int:
    """Returns how many buckets a curve of `_weight` 1 may have, for all curves to fit on the page.

    `sizes` has the weight and the number of points of every curve. A short curve does not use all
    the buckets that it may have, which leaves more for the other curves.
    """
    buckets = _MAX_BUCKETS
    while buckets > 1:
        total = sum(min(weight * buckets, length / 2) for weight, length in sizes)
        if total <= _TOTAL_BUCKETS:
            break
        buckets = int(buckets * 0.9)
    return buckets


def _weight(name: str) -> int:
    """Returns how many times the usual number of buckets each curve of a metric gets."""
    return 4 if name in _DETAILED_METRICS else 1


def _sort_key(name: str) -> tuple[int, int]:
    """Orders charts by section of the page, and within one puts the metrics of `_TITLES` first."""
    return _GROUPS.index(_group(name)), [*_TITLES, name].index(name)


def _is_learning_rate(name: str) -> bool:
    return name == "lr" or name.startswith("lr/")


def _group(name: str) -> str:
    if name == "loss":
        return "Loss"
    if name in ("grad_norm", "loss_scale") or _is_learning_rate(name):
        return "Optimization"
    if name.endswith("_per_second") or name.startswith(("seconds/", "peak_")):
        return "Speed and memory"
    if name.startswith("weights/"):
        return "Weights"
    if name.startswith("gradients/"):
        return "Gradients"
    return "Metrics"


def _title(name: str) -> str:
    if name.startswith("lr/"):
        return f"Learning rate: {name.removeprefix('lr/')}"
    if name.startswith("seconds/"):
        return f"Seconds a step: {name.removeprefix('seconds/')}"
    return _TITLES.get(name, name)
