"""Tracks which row and class of an output layer each element of lazy logits stands for.

Lazy logits are a strided view of a `Buffer`, as any tensor is of its storage. The buffer is a
contiguous matrix of logits that has not been computed: the layer's own result, or a copy of it.
"""

import copy
import weakref
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class LayerCall:
    """One call of an output layer, with copies of all that it takes to compute its logits later.

    Attributes:
        hidden: The input, with a row for each row of logits.
        weight: The weight, through which gradients flow. Its values may have changed since.
        bias: The bias, if there is one.
        matrix: The weight's values, in the dtype of the logits.
        is_computed: Whether some use has needed the logits' values.
        is_watched: Whether the user's code wants to see the gradient of the logits.
        buffers: The buffers that hold this call's logits.
    """

    def __init__(self, hidden: Tensor, weight: Tensor, bias: Tensor | None, matrix: Tensor) -> None:
        self.hidden = hidden
        self.weight = weight
        self.bias = bias
        self.matrix = matrix
        self.is_computed = False
        self.is_watched = False
        self.buffers: weakref.WeakSet[Buffer] = weakref.WeakSet()

    def compute(self, rows: Tensor | None, classes: range) -> Tensor:
        """Returns the logits of these rows, or of all, for these classes."""
        self.is_computed = True
        columns = slice(classes.start, classes.stop)
        hidden = self.hidden if rows is None else self.hidden[rows]
        bias = None if self.bias is None else self.bias[columns].to(hidden.dtype)
        with torch.autocast(hidden.device.type, enabled=False):
            return F.linear(hidden, self.matrix[columns], bias)

    def compute_all(self) -> None:
        """Computes all the buffers, so that a write to one of them does not reach its copies."""
        for buffer in sorted(self.buffers, key=lambda buffer: buffer.rows is not None):
            buffer.values()

    def release_if_smaller(self) -> None:
        """Computes the buffers and drops the copies, if that leaves less in memory."""
        elements = sum(len(buffer) * len(buffer.classes) for buffer in self.buffers)
        if self.is_computed or elements <= self.matrix.numel() + self.hidden.numel():
            self.compute_all()
            self.is_computed = True
            self.hidden = self.hidden.new_empty(0).detach()
            self.weight = self.hidden
            self.matrix = self.hidden
            self.bias = None


class Buffer:
    """A matrix of logits that is computed when it is first needed.

    Attributes:
        call: The call of the layer.
        rows: For each row, its row in `call.hidden`. It is None for the layer's own result.
        classes: For each column, its row in the weight.
    """

    def __init__(
        self, call: LayerCall, rows: Tensor | None, classes: range, dtype: torch.dtype
    ) -> None:
        self.call = call
        self.rows = rows
        self.classes = classes
        self._length = len(call.hidden if rows is None else rows)
        self._dtype = dtype
        self._values: Tensor | None = None
        call.buffers.add(self)

    def __len__(self) -> int:
        return self._length

    def values(self) -> Tensor:
        """Returns the logits, as a plain tensor that autograd does not know of."""
        if self._values is None:
            with torch.inference_mode(False), torch.no_grad():
                self._values = self._compute().to(self._dtype)
        return self._values

    def _compute(self) -> Tensor:
        for other in self.call.buffers:
            if other.rows is None and other._values is not None:
                columns = other._values[:, self.classes.start : self.classes.stop]
                return columns[self.rows].contiguous()
        return self.call.compute(self.rows, self.classes)

    def copy(self) -> "Buffer":
        """Returns a buffer with a copy of this one's values."""
        result = copy.copy(self)
        result._values = self.values().clone()
        return result


class Selection(NamedTuple):
    """What a view of a buffer stands for.

    Attributes:
        rows: The row of `LayerCall.hidden` for each index of the view's other dimensions.
        classes: The classes along the view's dimension of classes.
    """

    rows: Tensor
    classes: range


def class_dim(view: Tensor, buffer: Buffer) -> int | None:
    """Returns the dimension along which a view has the classes, if the others have only rows."""
    width = len(buffer.classes)
    sizes = view.shape
    dims = [dim for dim, stride in enumerate(view.stride()) if stride % width and sizes[dim] > 1]
    if len(dims) != 1 or view.stride(dims[0]) != 1:
        return None
    return dims[0] if view.storage_offset() % width + sizes[dims[0]] <= width else None


def selection_of(view: Tensor, buffer: Buffer, dim: int) -> Selection:
    """Returns what a view stands for, given its `class_dim`."""
    width = len(buffer.classes)
    first_row, first_column = divmod(int(view.storage_offset()), width)
    sizes = [size for index, size in enumerate(view.shape) if index != dim]
    strides = [stride // width for index, stride in enumerate(view.stride()) if index != dim]
    rows = torch.arange(len(buffer), device=view.device) if buffer.rows is None else buffer.rows
    classes = buffer.classes[first_column : first_column + view.shape[dim]]
    return Selection(rows.as_strided(sizes, strides, first_row), classes)
