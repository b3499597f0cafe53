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
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from oarlock import compat
from oarlock.compat import interception
from oarlock.distributed import scalars
from oarlock.distributed.scalars import Scalar
from oarlock.engine.whole_batch.loss_counts import LOSS_COUNTS, zero_if_empty
from oarlock.patching import Patch

Site = tuple[str, int, int]
"""Where a mean was taken: the file, the line, and how many that line had taken in the pass."""

Routing = Callable[[], tuple[Tensor, Tensor]]
"""Returns each expert's mean router probability times the number of experts, and its load."""


class Term(NamedTuple):
    """One mean within a scalar, to which it contributes `mean * factor`.

    Attributes:
        divisor: The mean's count, by which its sum was divided.
        routing: For a balancing loss, what it takes to compute that loss for the whole batch.
    """

    site: Site
    mean: Tensor
    divisor: Scalar
    factor: Scalar = 1.0
    routing: Routing | None = None


class Note(NamedTuple):
    """What is known about a scalar.

    Attributes:
        terms: The means that it is a weighted sum of.
        has_rest: Whether it also has a part that is neither a term nor a constant.
        is_total: Whether it comes from a sum, and so may be divided into a mean or be a count.
        unclamped: If it is a total that was clamped to avoid a division by zero, the total itself.
        unscaled: If it is a product, the operand that had the terms, its note, and the multiplier.
        stacked: If it is not a scalar but a stack of them, their number.
        formula: If it is a function of one scalar with terms, as a perplexity is, that formula.
    """

    terms: tuple[Term, ...] = ()
    has_rest: bool = True
    is_total: bool = False
    unclamped: Any = None
    unscaled: "tuple[Any, Note, Any] | None" = None
    stacked: int = 0
    formula: "Formula | None" = None


class Formula(NamedTuple):
    """A function of one scalar, with that scalar's value and note."""

    function: Callable[[Any], Any]
    argument: Any
    note: Note


_UNKNOWN = Note()
_CONSTANT = Note(has_rest=False)
_TOTAL = Note(is_total=True)

Call = Callable[..., Any]


class MeanTracker(TorchFunctionMode):
    """Notes the terms of the scalars that are computed while it is active.

    It changes one result: a mean over nothing is 0, and not NaN, because the rest of the batch may
    well have something to score.

    Attributes:
        ignored: The sites whose results are no means over parts of the batch, such as the mean of
            a weight, or a mean within one sample.
        breaks_graphs: Whether to leave compiled code in order to see its means.
    """

    def __init__(self) -> None:
        super().__init__()
        self.ignored: set[Site] = set()
        self.breaks_graphs = False
        # By `id`: the value itself, which keeps the id in use, its version, and its note.
        self._notes: dict[int, tuple[object, int, Note]] = {}
        self._has_formulas = False
        self._means_by_line: Counter[tuple[str, int]] = Counter()

    def reset(self) -> None:
        """Forgets the last pass."""
        self._notes = {}
        self._has_formulas = False
        self._means_by_line.clear()

    def sites(self) -> set[Site]:
        """Returns the sites of the terms that have been noted in this pass."""
        return {term.site for _, _, note in self._notes.values() for term in note.terms}

    def note_of(self, value: object) -> Note:
        """Returns what is known about a value."""
        _, version, note = self._notes.get(id(value), (None, 0, None))
        if note is None:
            return _UNKNOWN if isinstance(value, Tensor) else _CONSTANT
        return note if version == _version(value) else _UNKNOWN

    def add_mean(self, mean: Tensor, count: Any, routing: Routing | None = None) -> Tensor:
        """Notes a mean that the caller has just taken, and returns the tensor to go on with."""
        site = self._next_site()
        if site in self.ignored:
            return self._noted(mean, _UNKNOWN)
        if isinstance(count, Tensor):
            count = scalars.item_if_free(count.detach())
        if isinstance(count, Tensor) or count == 0:
            mean = zero_if_empty(mean, count)
        # The term has a copy, because the caller may go on to write `loss += ...`.
        term = Term(site, mean.clone(), count, routing=routing)
        return self._noted(mean, Note((term,), has_rest=False))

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
        # Small integers are shared objects, but do no harm as totals.
        if is_scalar or type(result) is float or (type(result) is int and note.is_total):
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
        result = function(*args, **kwargs)
        if not inner.note.terms or note.stacked:
            return result
        is_conversion = function.__name__ in _CONVERSIONS
        takes_tensor = getattr(function, "__module__", None) != "math"

        def formula(whole: Any) -> Any:
            whole = inner.function(whole)
            if is_conversion:
                return whole
            whole = torch.as_tensor(whole, dtype=torch.float64).clone() if takes_tensor else whole
            return function(*before, whole, *after, **kwargs)

        self._has_formulas = True
        return self._noted(result, Note(formula=inner._replace(function=formula)))

    def _loss(self, function: Call, args: Any, kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        if result.ndim or not isinstance(args[0], Tensor):
            return result
        if kwargs.get("reduction") == "sum" or kwargs.get("size_average") is False:
            return self._noted(result, _TOTAL)
        if "reduction" not in kwargs:  # It is an operator of the same name, not the function in F.
            return result
        return self.add_mean(result, LOSS_COUNTS[function.__name__](*args, **kwargs))

    def _mean(self, function: Call, args: Any, kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        note = self.note_of(args[0])
        if note.terms:
            return self._noted(result, _scaled(note, 1 / (note.stacked or 1)))
        if result.ndim or not args[0].ndim:
            return result
        return self.add_mean(result, args[0].numel())

    def _sum(self, function: Call, args: Any, kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        note = self.note_of(args[0])
        if note.terms:
            return self._noted(result, _scaled(note, 1))
        return result if result.ndim else self._noted(result, _TOTAL)

    def _stack(self, function: Call, args: Any, kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        if result.numel() != len(args[0]) or not self._knows_any(args[0]):
            return result
        return self._noted(
            result, _sum_of(map(self.note_of, args[0]))._replace(stacked=len(args[0]))
        )

    def _convert(self, function: Call, args: Any, kwargs: Any) -> Any:
        result = function(*args, **kwargs)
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
        return self._noted(result, _TOTAL._replace(unclamped=total)) if is_total else result

    def _add(self, function: Call, args: Any, kwargs: Any) -> Any:
        if len(args) != 2 or not self._knows_any(args):
            return function(*args, **kwargs)
        first, second = map(self.note_of, args)
        name = function.__name__
        sign = -1 if "sub" in name else 1
        if "rsub" in name:
            first, second = second, first
        note = _sum_of([first, _scaled(second, sign * kwargs.get("alpha", 1))])
        return self._noted(function(*args, **kwargs), note)

    def _negate(self, function: Call, args: Any, kwargs: Any) -> Any:
        if not self._knows_any(args):
            return function(*args, **kwargs)
        note = _scaled(self.note_of(args[0]), -1)
        return self._noted(function(*args, **kwargs), note)

    def _multiply(self, function: Call, args: Any, kwargs: Any) -> Any:
        if len(args) != 2 or not self._knows_any(args):
            return function(*args, **kwargs)
        value, multiplier = args if self.note_of(args[0]).terms else reversed(args)
        note = self.note_of(value)
        other = self.note_of(multiplier)
        result = function(*args, **kwargs)
        if not isinstance(result, Tensor) or result.numel() != 1 or other.terms:
            return result
        # A mean times its count is a total again.
        product = _TOTAL if other.is_total else _scaled(note, _as_factor(multiplier))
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
            count = bottom if bottom_note.unclamped is None else bottom_note.unclamped
        elif is_count and _is_one_mean(top_note) and _is_one_mean(bottom_note):
            count = (
                bottom * bottom_note.terms[0].divisor
            )  # As in `(x * mask).mean() / mask.mean()`.
        else:
            result = function(*args)
            if bottom_note.terms or bottom_note.is_total or result.numel() != 1:
                return result
            is_zero = not isinstance(bottom, Tensor) and bottom == 0
            return (
                result
                if is_zero
                else self._noted(result, _scaled(top_note, 1 / _as_factor(bottom)))
            )
        if isinstance(bottom, Tensor) or bottom == 0:
            bottom = bottom + ((bottom == 0) & (top == 0))  # The gradient of 0 / 0 would be NaN.
        return self.add_mean(function(top, bottom), count)


def detach_term(term: Term) -> Term:
    """Returns a term that has no part in the backward pass, and keeps no activations alive."""
    factor = term.factor.detach() if isinstance(term.factor, Tensor) else term.factor
    term = term._replace(mean=term.mean.detach(), factor=factor)
    if term.routing is None:
        return term
    probabilities, load = term.routing()
    detached = probabilities.detach(), load
    return term._replace(routing=lambda: detached)


def _unchanged(value: Any) -> Any:
    return value


def _copy_of(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, Tensor) else value


def _version(value: object) -> int:
    return compat.version_of(value) if isinstance(value, Tensor) else 0


def _as_factor(multiplier: Any) -> Scalar:
    return multiplier.reshape(()) if isinstance(multiplier, Tensor) else multiplier


def _is_one_mean(note: Note) -> bool:
    return len(note.terms) == 1 and not note.has_rest and not note.stacked


def _scaled(note: Note, factor: Scalar) -> Note:
    terms = tuple(term._replace(factor=term.factor * factor) for term in note.terms)
    return Note(terms, note.has_rest, note.is_total)


def _sum_of(notes: Any) -> Note:
    """Returns the note of a sum. Adding a total to a mean leaves a mean with a rest."""
    notes = list(notes)
    terms = tuple(term for note in notes for term in note.terms)
    is_total = not terms and any(note.is_total for note in notes)
    return Note(terms, any(note.has_rest for note in notes), is_total)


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


_NOT_CALLERS = ("torch.", "oarlock.engine.whole_batch.")
_MATH_FUNCTIONS = ("exp", "sqrt", "log", "log2", "log10")
_CONVERSIONS = (
    *("to", "type", "type_as", "float", "double", "half", "bfloat16", "cpu", "cuda"),
    *("clone", "contiguous", "detach", "squeeze", "unsqueeze", "reshape", "view", "flatten"),
    *("item", "__float__"),
)
_RULES: dict[str, Callable[[MeanTracker, Call, Any, Any], Any]] = {
    **dict.fromkeys(LOSS_COUNTS, MeanTracker._loss),
    **dict.fromkeys(_CONVERSIONS, MeanTracker._convert),
    **dict.fromkeys(("sum", "nansum", "count_nonzero", "dot"), MeanTracker._sum),
    **dict.fromkeys(_with_variants("clamp", "clamp_min", "clip"), MeanTracker._clamp),
    **dict.fromkeys(_with_variants("add", "radd", "sub", "rsub"), MeanTracker._add),
    **dict.fromkeys(_with_variants("mul", "rmul"), MeanTracker._multiply),
    **dict.fromkeys(_with_variants("div", "truediv", "true_divide"), MeanTracker._divide),
    **dict.fromkeys(_with_variants("neg"), MeanTracker._negate),
    **dict.fromkeys(
        _with_variants(*_MATH_FUNCTIONS, "exp2", "pow", "rpow", "reciprocal", "rdiv", "rtruediv"),
        MeanTracker._nonlinear,
    ),
    "mean": MeanTracker._mean,
    "stack": MeanTracker._stack,
}
