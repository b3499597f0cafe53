"""Finds out which means a scalar is made of, and over how many things each was taken.

`F.cross_entropy` with `ignore_index` divides by the number of scored labels, which its result does
not show. `MeanTracker` watches PyTorch's calls, notes each mean with its count, and follows it
through sums and constant factors. `0.5 * ce + mse` is thus known to have two `Term`s.

A function of one such scalar, such as a perplexity, has no terms, but its `Formula` is noted. Any
other scalar is weighted by its samples, and `engine.independence` finds out whether that is right.
"""

import contextlib
import math
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import PurePath
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from oarlock import compat
from oarlock.compat import interception
from oarlock.distributed import scalars
from oarlock.distributed.scalars import Scalar
from oarlock.engine.whole_batch.loss_counts import LOSS_COUNTS, zero_if_empty
from oarlock.engine.whole_batch.mean_notes import (
    CONSTANT,
    EVERY_MEAN,
    TOTAL,
    UNKNOWN,
    Formula,
    Note,
    Routing,
    Sign,
    Site,
    Term,
    as_optional,
    detach_term,
    is_one_mean,
    scaled,
    sum_of,
)
from oarlock.patching import Patch

Call = Callable[..., Any]


class MeanTracker(TorchFunctionMode):
    """Notes the terms of the scalars that are computed while it is active.

    It changes one result: a mean over nothing is 0, and not NaN, because the rest of the batch may
    well have something to score.

    Attributes:
        ignored: The sites whose results are no means over parts of the batch, such as the mean of
            a weight, or a mean within one sample.
        breaks_graphs: Whether to leave compiled code in order to see its means.
        terms: The means that have been taken in this pass.
        remarks: What else this pass has done that needs a trial.
    """

    def __init__(self) -> None:
        super().__init__()
        self.ignored: set[Site] = set()
        self.breaks_graphs = False
        self.reset()

    def reset(self) -> None:
        """Forgets the last pass."""
        self.terms: list[Term] = []
        self.remarks: set[Sign] = set()
        # By `id`: the value itself, which keeps the id in use, its version, and its note.
        self._notes: dict[int, tuple[object, int, Note]] = {}
        self._has_formulas = False
        self._means_by_line: Counter[tuple[str, int]] = Counter()
        self._last_read_total: Tensor | None = None

    def note_of(self, value: object) -> Note:
        """Returns what is known about a value."""
        _, version, note = self._notes.get(id(value), (None, 0, None))
        if note is None:
            return UNKNOWN if isinstance(value, Tensor) else CONSTANT
        return note if version == _version(value) else UNKNOWN

    def add_mean(
        self, mean: Tensor, things: Any, routing: Routing | None = None, divisor: Any = None
    ) -> Tensor:
        """Notes a mean that the caller has just taken, and returns the tensor to go on with.

        Without a `divisor`, the sum has been divided by the number of `things`, even by zero.
        """
        site = self._next_site()
        if site in self.ignored or (*site[:2], EVERY_MEAN) in self.ignored:
            return self._noted(mean, UNKNOWN)
        things = _as_number(things)
        if divisor is None and (isinstance(things, Tensor) or things == 0):
            mean = zero_if_empty(mean, things)
        if self._may_stand_for_zero(divisor):
            things = 0
            self.remarks.add(("a divisor of 1 after a count of 0", site))
        divisor = things if divisor is None else _as_number(divisor)
        # The term has a copy, because the caller may go on to write `loss += ...`.
        term = Term(site, mean.clone(), things, divisor, routing=routing)
        self.terms.append(term)
        return self._noted(mean, Note((term,), has_rest=False))

    def _may_stand_for_zero(self, divisor: object) -> bool:
        """Returns whether a divisor may be from `max(1, count)`, which cannot be watched."""
        total = self._last_read_total
        return not isinstance(divisor, Tensor) and divisor == 1 and total is not None and not total

    @contextlib.contextmanager
    def outside_of(self, blocks: Sequence[nn.Module]) -> Iterator[None]:
        """Is active within the `with` block, but not in these modules, which it would slow down."""
        was_suspended: list[bool] = []

        def suspend(*_: object) -> None:
            was_suspended.append(interception.current_function_mode() is self)
            if was_suspended[-1]:
                self.__exit__(None, None, None)

        def resume(*_: object) -> None:
            if was_suspended and was_suspended.pop():
                self.__enter__()

        with contextlib.ExitStack() as undo:
            for block in blocks:
                undo.enter_context(block.register_forward_pre_hook(suspend, prepend=True))
                undo.enter_context(block.register_forward_hook(resume, always_call=True))
            with self:
                yield

    def __torch_function__(
        self, function: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(function, "__name__", "")
        if name not in _RULES or not args:
            return function(*args, **kwargs)
        if not torch.compiler.is_compiling():
            if interception.is_in_function_transform():  # Its scalars may stand for whole batches.
                return function(*args, **kwargs)
            return self.apply_rule(name, function, args, kwargs)
        if self.breaks_graphs and _may_give_scalar(name, args, kwargs):
            return _apply_rule_eagerly(self, name, function, args, kwargs)
        return function(*args, **kwargs)

    def apply_rule(self, name: str, function: Call, args: Any, kwargs: Any) -> Any:
        """Makes a call that has a rule, and notes what its result is made of."""
        if self._has_formulas and any(self.note_of(arg).formula for arg in args):
            return self._nonlinear(function, args, kwargs)
        return _RULES[name](self, function, args, kwargs)

    def math_patches(self) -> list[Patch]:
        """Returns patches with which `math.exp(loss.item())` and the like get their formulas."""

        def follow(function: Call) -> Call:
            def call(*args: Any) -> Any:
                if torch.compiler.is_compiling():
                    return function(*args)
                return self._nonlinear(function, args, {})

            return call

        return [Patch(math, name, follow(getattr(math, name))) for name in _MATH_FUNCTIONS]

    def _next_site(self) -> Site:
        frame: Any = sys._getframe(1)
        while frame.f_back and frame.f_globals.get("__name__", "").startswith(_NOT_CALLERS):
            frame = frame.f_back
        line = (frame.f_code.co_filename, frame.f_lineno)
        self._means_by_line[line] += 1
        # Each host may have the file in another folder.
        return PurePath(line[0]).name, line[1], self._means_by_line[line] - 1

    def _noted(self, result: Any, note: Note) -> Any:
        """Attaches a note to a result, if that is one number, and returns the result."""
        is_scalar = isinstance(result, Tensor) and (result.numel() == 1 or note.stacked)
        if is_scalar or type(result) is float:  # Equal integers may be one shared object.
            self._notes[id(result)] = (result, _version(result), note)
        return result

    def _knows_any(self, values: Sequence[object]) -> bool:
        return any(id(value) in self._notes for value in values)

    # The rules. Each makes one call, and notes what its result is made of.

    def _nonlinear(self, function: Call, args: Any, kwargs: Any) -> Any:
        noted = [index for index, arg in enumerate(args) if id(arg) in self._notes]
        tensors = [arg for arg in (*args, *kwargs.values()) if isinstance(arg, Tensor)]
        if len(noted) != 1 or any(tensor is not args[noted[0]] for tensor in tensors):
            return function(*args, **kwargs)
        (index,) = noted
        value = args[index]
        note = self.note_of(value)
        before = list(args[:index])
        after = list(args[index + 1 :])
        inner = note.formula or Formula(_unchanged, _copy_of(value), note)
        try:
            result = function(*args, **kwargs)
        except ValueError:
            if any(term.things for term in inner.note.terms) or not inner.note.terms:
                raise
            result = math.nan  # `math.log` has been given the 0 that stands for an empty mean.
        if not inner.note.terms or note.stacked:
            return result
        is_conversion = function.__name__ in _CONVERSIONS
        takes_tensor = getattr(function, "__module__", None) != "math"

        def formula(whole: Any) -> Any:
            whole = inner.function(whole)
            if is_conversion:
                return whole
            whole = _as_tensor(whole) if takes_tensor else whole
            return function(*before, whole, *after, **kwargs)

        self._has_formulas = True
        return self._noted(result, Note(formula=inner._replace(function=formula)))

    def _loss(self, function: Call, args: Any, kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        if result.ndim or not isinstance(args[0], Tensor):
            return result
        if kwargs.get("reduction") == "sum" or kwargs.get("size_average") is False:
            return self._noted(result, TOTAL)
        if "reduction" not in kwargs:  # It is an operator of the same name, not the function in F.
            return result
        return self.add_mean(result, LOSS_COUNTS[function.__name__](*args, **kwargs))

    def _mean(self, function: Call, args: Any, kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        note = self.note_of(args[0])
        if note.terms:
            return self._noted(result, scaled(note, 1 / (note.stacked or 1)))
        if result.ndim or not args[0].ndim:
            return result
        return self.add_mean(result, args[0].numel())

    def _sum(self, function: Call, args: Any, kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        note = self.note_of(args[0])
        if note.terms:
            return self._noted(result, scaled(note, 1))
        return result if result.ndim else self._noted(result, TOTAL)

    def _dot(self, function: Call, args: Any, kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        return result if self._knows_any(args) else self._noted(result, TOTAL)

    def _read(self, function: Call, args: Any, kwargs: Any) -> Any:
        if self.note_of(args[0]).is_total:
            self._last_read_total = args[0].detach()
        return function(*args, **kwargs)

    def _stack(self, function: Call, args: Any, kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        if result.numel() != len(args[0]) or not self._knows_any(args[0]):
            return result
        return self._noted(
            result, sum_of(map(self.note_of, args[0]))._replace(stacked=len(args[0]))
        )

    def _convert(self, function: Call, args: Any, kwargs: Any) -> Any:
        is_read = function.__name__ in ("item", "__float__")
        result = self._read(function, args, kwargs) if is_read else function(*args, **kwargs)
        if id(args[0]) not in self._notes or result is args[0]:
            return result
        note = self.note_of(args[0])
        is_rounded = isinstance(result, Tensor) and not result.is_floating_point()
        if note.stacked or (is_rounded and note.terms):
            return result
        if function.__name__ == "detach":
            note = note._replace(terms=tuple(map(detach_term, note.terms)))
        return self._noted(result, note._replace(unscaled=None))

    def _clamp(self, function: Call, args: Any, kwargs: Any) -> Any:
        if self.note_of(args[0]).terms:
            return self._nonlinear(function, args, kwargs)
        is_total = self.note_of(args[0]).is_total
        total = args[0].clone() if is_total else None
        result = function(*args, **kwargs)
        return self._noted(result, TOTAL._replace(unclamped=total)) if is_total else result

    def _add(self, function: Call, args: Any, kwargs: Any) -> Any:
        if len(args) != 2 or not self._knows_any(args):
            return function(*args, **kwargs)
        first, second = map(self.note_of, args)
        name = function.__name__
        sign = -1 if "sub" in name else 1
        if "rsub" in name:
            first, second = second, first
        note = sum_of([first, scaled(second, sign * kwargs.get("alpha", 1))])
        note = as_optional(note) if any(map(_is_zero, args)) else note
        return self._noted(function(*args, **kwargs), note)

    def _negate(self, function: Call, args: Any, kwargs: Any) -> Any:
        if not self._knows_any(args):
            return function(*args, **kwargs)
        note = scaled(self.note_of(args[0]), -1)
        return self._noted(function(*args, **kwargs), note)

    def _multiply(self, function: Call, args: Any, kwargs: Any) -> Any:
        if any(_is_zero(arg) and id(arg) not in self._notes for arg in args):
            return self._noted(function(*args, **kwargs), CONSTANT)
        if len(args) != 2 or not self._knows_any(args):
            return function(*args, **kwargs)
        value, multiplier = args if self.note_of(args[0]).terms else reversed(args)
        note = self.note_of(value)
        other = self.note_of(multiplier)
        result = function(*args, **kwargs)
        if not isinstance(result, Tensor) or result.numel() != 1 or other.terms:
            return result
        # A mean times its count is a total again.
        product = TOTAL if other.is_total else scaled(note, _as_factor(multiplier))
        if note.terms and result is not value:
            product = product._replace(unscaled=(value, note, multiplier))
        return self._noted(result, product)

    def _divide(self, function: Call, args: Any, kwargs: Any) -> Any:
        if len(args) != 2 or kwargs or not self._knows_any(args):
            return function(*args, **kwargs)
        top, bottom = args
        top_note, bottom_note = map(self.note_of, args)
        is_count = not isinstance(bottom, Tensor) or not (bottom.requires_grad or bottom.ndim)
        if top_note.is_total and is_count and not bottom_note.terms and not top.ndim:
            things = bottom if bottom_note.unclamped is None else bottom_note.unclamped
            scale: Scalar = 1
        elif is_count and is_one_mean(top_note) and is_one_mean(bottom_note):
            scale = bottom_note.terms[0].divisor  # As in `(x * mask).mean() / mask.mean()`.
            things = bottom * scale
        else:
            result = function(*args)
            if bottom_note.terms or bottom_note.is_total or result.numel() != 1 or _is_zero(bottom):
                return result
            return self._noted(result, scaled(top_note, 1 / _as_factor(bottom)))
        bottom = bottom + (bottom == 0)  # The rest of the batch may well have something to count.
        return self.add_mean(function(top, bottom), things, divisor=bottom * scale)


def _as_number(value: Any) -> Scalar:
    return scalars.item_if_free(value.detach()) if isinstance(value, Tensor) else value


def _as_tensor(value: Scalar) -> Tensor:
    if isinstance(value, Tensor):
        return value.to(torch.float64, copy=True)
    return torch.tensor(value, dtype=torch.float64, device="cpu")


def _is_zero(value: object) -> bool:
    return isinstance(value, int | float) and value == 0


def _unchanged(value: Any) -> Any:
    return value


def _copy_of(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, Tensor) else value


def _version(value: object) -> int:
    return compat.version_of(value) if isinstance(value, Tensor) else 0


def _as_factor(multiplier: Any) -> Scalar:
    return multiplier.reshape(()) if isinstance(multiplier, Tensor) else multiplier


def _may_give_scalar(name: str, args: Any, kwargs: Any) -> bool:
    """Says from the arguments alone, as compiled code must, whether a rule may have work to do."""
    if name in LOSS_COUNTS:
        return kwargs.get("reduction") != "none"
    if name in ("mean", "sum"):
        return len(args) == 1 and kwargs.get("dim") is None
    return isinstance(args[0], Tensor) and args[0].ndim == 0 and args[0].is_floating_point()


@compat.disable_dynamo
def _apply_rule_eagerly(
    tracker: MeanTracker, name: str, function: Call, args: Any, kwargs: Any
) -> Any:
    return tracker.apply_rule(name, function, args, kwargs)


def _with_variants(*names: str) -> list[str]:
    """Returns each operation's name as a function, an in-place method and Python's operators."""
    return [form.format(name) for name in names for form in ("{}", "{}_", "__{}__", "__i{}__")]


_NOT_CALLERS = ("torch.", "oarlock.engine.whole_batch.", "oarlock.parallel.pipeline.")
_MATH_FUNCTIONS = ("exp", "sqrt", "log", "log2", "log10")
_CONVERSIONS = (
    *("to", "type", "type_as", "float", "double", "half", "bfloat16", "cpu", "cuda"),
    *("clone", "contiguous", "detach", "squeeze", "unsqueeze", "reshape", "view", "flatten"),
    *("item", "__float__"),
)
_RULES: dict[str, Callable[[MeanTracker, Call, Any, Any], Any]] = {
    **dict.fromkeys(LOSS_COUNTS, MeanTracker._loss),
    **dict.fromkeys(_CONVERSIONS, MeanTracker._convert),
    **dict.fromkeys(("sum", "nansum", "count_nonzero"), MeanTracker._sum),
    **dict.fromkeys(("__int__", "lt", "gt", "__lt__", "__gt__"), MeanTracker._read),
    **dict.fromkeys(_with_variants("clamp", "clamp_min", "clip"), MeanTracker._clamp),
    **dict.fromkeys(_with_variants("add", "radd", "sub", "rsub"), MeanTracker._add),
    **dict.fromkeys(_with_variants("mul", "rmul"), MeanTracker._multiply),
    **dict.fromkeys(_with_variants("div", "truediv", "true_divide"), MeanTracker._divide),
    **dict.fromkeys(_with_variants("neg"), MeanTracker._negate),
    **dict.fromkeys(
        _with_variants(*_MATH_FUNCTIONS, "exp2", "pow", "rpow", "reciprocal", "rdiv", "rtruediv"),
        MeanTracker._nonlinear,
    ),
    "dot": MeanTracker._dot,
    "mean": MeanTracker._mean,
    "stack": MeanTracker._stack,
}
