"""Holds the axes of the call that is running, and what else its split tensors have to know."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any, Protocol

from torch import Tensor

from oarlock.split.layouts import Axis, Layout

NO_TENSOR_AXIS = Axis(kind="tensor")
NO_CONTEXT_AXIS = Axis(kind="context")


class Observer(Protocol):
    """Is told what a trial of the layout splits and gathers."""

    def on_gather(self, operation: str, tensor: Tensor, axis: Axis) -> None:
        """Is called when an operation makes a rank gather one of its operands."""

    def on_product(self, layout: Layout) -> None:
        """Is called with the splits that have divided the work of a matrix product."""


class _State:
    """There is one for the process, because a GPU recomputes activations on another thread.

    Attributes:
        tensor: The tensor axis. It has one rank outside a call of a model that uses it.
        context: The context axis. It has one rank except in a pass that splits the tokens.
        sequence_parallel: Whether a sum over the tensor ranks leaves each a part of the tokens.
        operation: The name of the call that is being dispatched.
        writes: The number of operations that have written to a split tensor. It shows writes
            that a version counter misses, such as those through `.data`.
        guarded: During a call of compiled code, it keeps the weights' local tensors alive.
        made: Within a batch, weak references to the split tensors that it has made.
        observer: An optional observer.
    """

    def __init__(self) -> None:
        self.tensor = NO_TENSOR_AXIS
        self.context = NO_CONTEXT_AXIS
        self.sequence_parallel = False
        self.operation = ""
        self.writes = 0
        self.made: list[weakref.ref[Any]] | None = None
        self.guarded: list[Any] | None = None
        self.observer: Observer | None = None

    @property
    def axes(self) -> list[Axis]:
        """The axes that have several ranks. Without any, each operation is computed whole."""
        return [axis for axis in (self.tensor, self.context) if axis.size > 1]

    @contextlib.contextmanager
    def replaced(self, **values: Any) -> Iterator[None]:
        """Sets some of the attributes for the length of a `with` block."""
        outer = {name: getattr(self, name) for name in values}
        vars(self).update(values)
        try:
            yield
        finally:
            vars(self).update(outer)

    def without_axes(self) -> contextlib.AbstractContextManager[None]:
        """Returns a context in which every result is a plain tensor."""
        return self.replaced(tensor=NO_TENSOR_AXIS, context=NO_CONTEXT_AXIS)


state = _State()
