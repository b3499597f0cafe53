"""Finds the operator that treats a rank's part of the features or of the tokens as the whole.

It reads a trace that `operator_trace` has paired, which says along which dimension each tensor is
split. An operator is at fault if it reduces or mixes along that dimension, or if it rearranges the
features so that a rank's part is no longer a part of the whole result. A fault counts only if it
reaches a `rows` layer or the model's output. Where too little is known, there is no fault.
"""

import enum
import itertools
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from oarlock.errors import LayoutMismatch
from oarlock.parallel.operator_trace import COLUMNS, OUTPUT, ROWS, Call, Value
from oarlock.parallel.plan import ResolvedPlan
from oarlock.settings.patterns import wildcard_indices

Runs = tuple[int, ...]
"""The lengths of the stretches of a rank's features that are neighbours in the whole tensor too.

The pattern repeats along the split dimension. With 8 features on a rank, a plain `columns` layer
gives `(8,)`, one of two equal parts gives `(4,)`, and one with parts of `[2, 1, 1]` `(4, 2, 2)`.
"""

# These operators keep the shape, and mix along the dimensions in their argument `dim` or `dims`.
_MIXES_ALONG_DIM = frozenset(
    {
        *("softmax", "safe_softmax", "log_softmax", "flip", "roll"),
        *("cumsum", "cumprod", "cummax", "cummin", "logcumsumexp"),
        *("fft_r2c", "fft_c2r", "fft_c2c"),
    }
)
_INDEXING = frozenset(
    {"index", "index_put", "index_select", "index_add", "gather", "scatter", "scatter_add"}
)
_CUTTING = frozenset({"split", "slice", "glu"})
_PRODUCTS = frozenset({"mm", "addmm", "bmm", "baddbmm"})


class _Kind(enum.Enum):
    """What an operator does wrong, as the verb of a sentence."""

    MIXES = "mixes"
    REDUCES = "reduces over"
    RESHAPES = "reshapes"
    CUTS = "cuts"
    NUMBERS = "numbers"
    COUNTS = "depends on the number of"
    MISORDERS = "expects another order of"


class _Fault(NamedTuple):
    """An operator's mistake. `columns` is the layer that split the features, or None for tokens.

    A fault that `may_be_loss` is a reduction over a context rank's tokens. It is right as a loss,
    which the engine adds up over the ranks, and wrong once the model computes on with it.
    """

    kind: _Kind
    call: Call
    columns: str | None
    may_be_loss: bool = False


@dataclass(frozen=True)
class _State:
    """What is known of a tensor, beyond its shapes."""

    columns: str | None = None
    runs: Runs | None = None
    fault: _Fault | None = None


_NOTHING_KNOWN = _State()


def find_mismatch(calls: list[Call], plan: ResolvedPlan, axis: str) -> LayoutMismatch | None:
    """Returns the error for a paired trace's first fault. `axis` is "tensor" or "context"."""
    follower = _Follower(plan, axis)
    for call in calls:
        fault = follower.follow(call)
        if fault is not None:
            return _explain(fault, plan, axis)
    return None


class _Follower:
    """Carries the state of the tensors from one call to the next."""

    def __init__(self, plan: ResolvedPlan, axis: str) -> None:
        self._plan = plan
        self._is_context = axis == "context"
        self._states: dict[Value, _State] = {}
        self._written: dict[Hashable, _Fault] = {}

    def _state(self, value: Value) -> _State:
        return self._states.get(value, _NOTHING_KNOWN)

    def follow(self, call: Call) -> _Fault | None:
        """Notes the states of a call's outputs. Returns a fault once that is known to matter."""
        if call.name.startswith("new_") or call.name.endswith("_like"):
            return None  # It reads no values.
        fault = self._inherited_fault(call)
        if call.name == COLUMNS:
            output = call.inputs[0]
            parts = self._plan.parts.get(call.module, [1])
            runs = _shortest([output.shape[-1] * part // sum(parts) for part in parts])
            self._states[output] = _State(call.module, runs, fault)
            return None
        if call.name in (ROWS, OUTPUT):
            if fault is None and call.name == ROWS and call.inputs:
                return self._check_rows(call)
            return None if fault is None or fault.may_be_loss else fault

        columns = next(filter(None, (self._state(value).columns for value in call.inputs)), None)
        if call.module in self._plan.rows:
            columns = None
        for output in call.outputs:
            state = _State(columns, None, fault)
            if not call.knows_split and (fault is None or fault.may_be_loss):
                found = self._apply_rules(call, output, columns)
                if isinstance(found, _Kind):
                    picks = call.name in ("select", "slice", "index", "gather")
                    may_be_loss = self._is_context and found is _Kind.REDUCES and not picks
                    state = replace(state, fault=_Fault(found, call, columns, may_be_loss))
                else:
                    state = replace(state, runs=found)
            self._states[output] = state
            if call.is_in_place and state.fault is not None and not state.fault.may_be_loss:
                self._written[output.storage] = state.fault
        return None

    def _inherited_fault(self, call: Call) -> _Fault | None:
        """Returns the fault that a call's outputs have from its inputs."""
        indexes_own_part = call.name in _INDEXING and call.inputs[0].split_dims
        computes_on = call.name in _PRODUCTS or any(value.split_dims for value in call.outputs)
        possible_loss = None
        for value in call.inputs:
            fault = self._state(value).fault or self._written.get(value.storage)
            if fault is None:
                continue
            if fault.kind is _Kind.NUMBERS and indexes_own_part and value is not call.inputs[0]:
                continue  # As in `log_probs[arange(rows), labels]`.
            if not fault.may_be_loss:
                return fault
            if value.is_float and value.shape:
                if computes_on:
                    return fault._replace(may_be_loss=False)
                possible_loss = fault
        return possible_loss

    def _check_rows(self, call: Call) -> _Fault | None:
        """Checks that a `rows` layer gets the very features that its part of the weight is for."""
        value = call.inputs[0]
        state = self._state(value)
        if state.runs is None or state.runs == value.shape[-1:]:
            return None
        return _Fault(_Kind.MISORDERS, call, state.columns) if value.split_dims else None

    def _apply_rules(self, call: Call, output: Value, columns: str | None) -> _Kind | Runs | None:
        """Returns what is wrong with one output of a call, or else its runs if they are known."""
        split = [value for value in call.inputs if value.split_dims]
        if not split:
            is_numbered = call.name in ("arange", "linspace", "slice")
            return _Kind.NUMBERS if is_numbered and output.split_dims else None
        source = split[0]
        dim = source.split_dims[0]
        if _mixes(call, source, dim, is_features=columns is not None):
            return _Kind.MIXES
        if output.whole_shape is None:
            return None
        if not output.split_dims:
            return _Kind.REDUCES
        if len(output.split_dims) > max(len(value.split_dims) for value in split):
            return _Kind.MIXES
        if call.name == "cat" and _names_dim(call, source, dim):
            if any(v.whole_shape == v.shape and math.prod(v.shape) for v in call.inputs):
                return _Kind.MIXES
            return self._concatenated_runs(call.inputs, dim)
        if columns is None:
            is_shift = call.name == "slice" and _is_even_part(source) and not _is_even_part(output)
            return _Kind.CUTS if is_shift else None
        if call.is_pointwise and _numbers_differ(call):
            return _Kind.COUNTS
        return self._rearranged_runs(call, split, output)

    def _concatenated_runs(self, inputs: list[Value], dim: int) -> Runs | None:
        lengths: list[int] = []
        for value in inputs:
            runs = self._state(value).runs
            if runs is None:
                return None
            lengths += runs * (value.shape[dim] // sum(runs))
        return _shortest(lengths)

    def _rearranged_runs(
        self, call: Call, split: list[Value], output: Value
    ) -> _Kind | Runs | None:
        """Returns the runs of an output whose features are split, or how they have gone wrong."""
        size = output.shape[output.split_dims[0]]
        source = split[0]
        dim = source.split_dims[0]
        runs = self._state(source).runs
        if runs is not None and call.name == "view":
            return _viewed_runs(runs, source, output)
        if runs is not None and call.name in _CUTTING and _names_dim(call, source, dim):
            return _cut_runs(runs, call, source.shape[dim], output)
        if call.name == "repeat":
            return runs
        alike = (value for value in split if value.shape[value.split_dims[0]] == size)
        patterns = {self._state(value).runs for value in alike} - {None}
        return _Kind.MISORDERS if len(patterns) > 1 else next(iter(patterns), None)


def _names_dim(call: Call, value: Value, dim: int) -> bool:
    """Returns whether the argument `dim` or `dims` of a call names this dimension of a value."""
    named = call.arguments.get("dim", call.arguments.get("dims"))
    dims = [named] if isinstance(named, int) else named or []
    return any(each % len(value.shape) == dim for each in dims)


def _mixes(call: Call, source: Value, dim: int, is_features: bool) -> bool:
    """Returns whether an operator mixes the entries along a dimension of one of its inputs."""
    name = call.name
    arguments = call.arguments
    from_end = dim - len(source.shape)
    if source is not call.inputs[0]:
        return False
    # Tokens may be sorted, as they are for experts. A loop over single tokens is a recurrence.
    of_this_axis = ("sort",) if is_features else ("select", "unbind")
    if name in _MIXES_ALONG_DIM or name in of_this_axis:
        return _names_dim(call, source, dim)
    if "normalized_shape" in arguments:
        return -from_end <= len(arguments["normalized_shape"])
    if name == "native_group_norm":
        has_all_groups = arguments["group"] == (call.whole_arguments or {}).get("group")
        return dim > 1 or (dim == 1 and has_all_groups)
    if name == "native_batch_norm":  # Instance norm calls it on a batch of one.
        return arguments["training"] and source.shape[0] == 1 and dim > 1
    if name == "constant_pad_nd":
        before = arguments["pad"][::2][::-1]
        return -from_end <= len(before) and before[from_end] != 0
    if name == "convolution":
        return _windows_overlap(call.inputs[1].shape[2:], arguments["stride"], from_end)
    if "pool2d" in name and "kernel_size" in arguments:
        kernel = (arguments["kernel_size"] * 2)[:2]
        return _windows_overlap(kernel, arguments["stride"] or kernel, from_end)
    return False


def _windows_overlap(kernel: Sequence[int], stride: Sequence[int], from_end: int) -> bool:
    if -from_end > len(kernel):
        return False
    return kernel[from_end] > stride[from_end if len(stride) > 1 else 0]


def _numbers_differ(call: Call) -> bool:
    """Returns whether a plain number among the arguments is another one in the whole pass."""
    whole = call.whole_arguments or {}
    numbers = ((n, x) for n, x in call.arguments.items() if isinstance(x, int | float))
    return any(not math.isnan(number) and whole.get(n, number) != number for n, number in numbers)


def _is_even_part(value: Value) -> bool:
    """Returns whether the whole tensor is a multiple of a rank's part."""
    assert value.whole_shape is not None
    return math.prod(value.whole_shape) % max(math.prod(value.shape), 1) == 0


def _shortest(lengths: Sequence[int]) -> Runs:
    """Returns the shortest pattern that gives these lengths when it is repeated."""
    count = len(lengths)
    patterns = (tuple(lengths[:n]) for n in range(1, count + 1))
    return next(runs for runs in patterns if runs * (count // len(runs)) == tuple(lengths))


def _viewed_runs(runs: Runs, source: Value, output: Value) -> _Kind | Runs:
    """Returns the runs after a reshape, which must leave each of them within one dimension."""
    dim = output.split_dims[0]
    elements = [run * math.prod(source.shape[source.split_dims[0] + 1 :]) for run in runs]
    inner = math.prod(output.shape[dim + 1 :])
    if any(run % inner for run in elements) or output.shape[dim] * inner % sum(elements):
        return _Kind.RESHAPES
    return tuple(run // inner for run in elements)


def _cut_runs(runs: Runs, call: Call, size: int, output: Value) -> _Kind | Runs:
    """Returns the runs of a piece of the features, which must consist of whole runs."""
    dim = output.split_dims[0]
    if call.name == "slice":
        given = (call.arguments[name] for name in ("start", "end", "step"))
        start, _, step = slice(*given).indices(size)
        start -= start % step  # Such as every second feature, from the second on.
    else:
        start = sum(piece.shape[dim] for piece in call.outputs[: call.outputs.index(output)])
        step = 1
    stop = start + output.shape[dim] * step
    edges = itertools.accumulate(runs * (size // sum(runs)), initial=0)
    within = [edge for edge in edges if start <= edge <= stop]
    if within[:1] != [start] or within[-1] != stop or any(edge % step for edge in within):
        return _Kind.CUTS
    return _shortest([(high - low) // step for low, high in itertools.pairwise(within)])


def _explain(fault: _Fault, plan: ResolvedPlan, axis: str) -> LayoutMismatch:
    call = fault.call
    where = call.module or "forward"
    operator = f"'{call.name}' ({call.file}, line {call.line})" if call.file else "the layer"
    setting = f"mesh.{axis}"
    if axis == "context":
        what = "the tokens"
        advice = (
            "Only oarlock.nn.Attention may mix tokens, and oarlock.nn.Positions gives their "
            "positions. Shift the labels in the dataset, or train without mesh.context."
        )
    elif fault.columns is None and plan.sequence_parallel:
        setting = "plan.sequence_parallel"
        what = "the tokens"
        advice = (
            "A block may mix tokens, or use their positions, only between its columns and its "
            "rows. Set plan.sequence_parallel=false."
        )
    else:
        what = f"the features of {fault.columns}" if fault.columns else "the heads or features"
        advice = _advice_on_features(fault)
    return LayoutMismatch(
        f"{setting} would change the result: in {where}, {operator} {fault.kind.value} {what}, of "
        f"which a rank has only some. {advice}\n"
        "To accept a result that depends on the layout, add 'layout_independent: false'.",
        where,
    )


def _advice_on_features(fault: _Fault) -> str:
    pattern = wildcard_indices(fault.columns or "")
    if fault.kind is _Kind.RESHAPES:
        return (
            "A fixed head count makes the heads smaller: write x.unflatten(-1, (-1, head_size)). "
            f"If the layer fuses several projections, add 'plan: {{parts: {{{pattern}: COUNT}}}}'."
        )
    if fault.kind is _Kind.CUTS:
        call = fault.call
        parts: object = 2 if call.name == "glu" else "[PROPORTIONS]"
        if call.name == "split":
            sizes = [piece.shape[call.inputs[0].split_dims[0]] for piece in call.outputs]
            is_even = len(set(sizes)) == 1
            parts = len(sizes) if is_even else [size // math.gcd(*sizes) for size in sizes]
        return (
            "A rank needs its share of each part of a fused projection. Add:\n"
            f"plan:\n  parts: {{{pattern}: {parts}}}"
        )
    return (
        "From columns to rows, each feature or head has to be treated by itself, and kept in its "
        "order. Take these layers out of plan.columns and plan.rows."
    )
