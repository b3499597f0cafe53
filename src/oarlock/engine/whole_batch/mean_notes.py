"""What is known about a scalar: the means that it is made of, with their counts and factors."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from torch import Tensor

from oarlock.distributed.scalars import Scalar

Site = tuple[str, int, int]
"""Where a mean was taken: the file, the line, and how many that line had taken in the pass."""

EVERY_MEAN = -1
"""As the last item of a site, it stands for all the means of the line."""

Sign = Site | tuple[str, Site] | str
"""Something that a batch has done, which needs a trial the first time: a site, or a remark."""

Routing = Callable[[], tuple[Tensor, Tensor]]
"""Returns each expert's mean router probability times the number of experts, and its load."""


class Term(NamedTuple):
    """One mean within a scalar, to which it contributes `mean * factor`.

    Attributes:
        things: The number of things that it was taken over.
        divisor: What its sum was divided by. That is the same number, unless the code has
            guarded against a zero, as in `total / count.clamp(min=1)`.
        is_optional: Whether it was added to a zero, as a term that not every pass has often is.
        routing: For a balancing loss, what it takes to compute that loss for the whole batch.
    """

    site: Site
    mean: Tensor
    things: Scalar
    divisor: Scalar
    factor: Scalar = 1.0
    routing: Routing | None = None
    is_optional: bool = False

    @property
    def is_guarded(self) -> bool:
        """Whether the divisor may differ from the number of things."""
        if isinstance(self.things, Tensor) or isinstance(self.divisor, Tensor):
            return self.divisor is not self.things
        return self.divisor != self.things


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


UNKNOWN = Note()
CONSTANT = Note(has_rest=False)
TOTAL = Note(is_total=True)


def detach_term(term: Term) -> Term:
    """Returns a term that has no part in the backward pass, and keeps no activations alive."""
    factor = term.factor.detach() if isinstance(term.factor, Tensor) else term.factor
    term = term._replace(mean=term.mean.detach(), factor=factor)
    if term.routing is None:
        return term
    probabilities, load = term.routing()
    detached = probabilities.detach(), load
    return term._replace(routing=lambda: detached)


def is_one_mean(note: Note) -> bool:
    """Returns whether a scalar is a multiple of a single mean."""
    return len(note.terms) == 1 and not note.has_rest and not note.stacked


def scaled(note: Note, factor: Scalar) -> Note:
    """Returns the note of a product. A factor of zero, as in a warm-up, hides what it scales."""
    if not isinstance(factor, Tensor) and factor == 0:
        return CONSTANT
    terms = tuple(term._replace(factor=term.factor * factor) for term in note.terms)
    return Note(terms, note.has_rest, note.is_total)


def sum_of(notes: Iterable[Note]) -> Note:
    """Returns the note of a sum. Adding a total to a mean leaves a mean with a rest."""
    notes = list(notes)
    terms = tuple(term for note in notes for term in note.terms)
    is_total = not terms and any(note.is_total for note in notes)
    return Note(terms, any(note.has_rest for note in notes), is_total)


def as_optional(note: Note) -> Note:
    """Returns the note of a scalar that has been added to a zero."""
    return note._replace(terms=tuple(term._replace(is_optional=True) for term in note.terms))
