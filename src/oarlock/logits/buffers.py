"""Tracks which row and class of an output layer each element of lazy logits stands for.

Lazy logits are a strided view of a `Buffer`, as any tensor is of its storage. The buffer is a
contiguous matrix of logits that has not been computed: the layer's own result, or a copy of it.
"""

import threading
import weakref
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from oarlock import compat
from oarlock.errors import OarlockError


class LayerCall:
    """One call of an output layer, with all that it takes to compute its logits later.

    Attributes:
        hidden: A copy of the input, with a row for each row of logits.
        weight: The weight, through which gradients flow.
        bias: A copy of the bias, if there is one.
        is_computed: Whether some use has needed the logits' values.
        watch: Is set if the user's code wants to see the gradient of the logits.
        buffers: The buffers that hold this call's logits.
    """

    def __init__(self, hidden: Tensor, weight: Tensor, bias: Tensor | None, matrix: Tensor) -> None:
        self.hidden = hidden
        self.weight = weight
        self.bias = bias
        self.is_computed = False
        self.watch = threading.Event()
        self.buffers: weakref.WeakSet[Buffer] = weakref.WeakSet()
        self._matrix = matrix
        self._version = compat.version_of(matrix)
        self._is_copy = matrix.dtype != weight.dtype

    @property
    def matrix(self) -> Tensor:
        """The weight as it was during the call, in the dtype of the logits."""
        if compat.version_of(self._matrix) != self._version:
            raise OarlockError(
                "The output layer's weight was changed in place while its logits were still to be "
                "used. Call `logits = oarlock.nn.whole(logits)` before that change."
            )
        return self._matrix

    def keep_weight(self) -> None:
        """Copies the weight, which is about to be updated or freed."""
        if not self._is_copy and compat.version_of(self._matrix) == self._version:
            self._matrix = self._matrix.clone()
            self._version = compat.version_of(self._matrix)
            self._is_copy = True

    def compute(self) -> Tensor:
        """Returns the layer's result."""
        bias = None if self.bias is None else self.bias.detach().to(self.hidden.dtype)
        with torch.autocast(self.hidden.device.type, enabled=False):
            return F.linear(self.hidden.detach(), self.matrix, bias)


class Buffer:
    """A matrix of logits that is computed when it is first needed.

    Attributes:
        call: The call of the layer.
        rows: For each row, its row in `call.hidden`. It is None if they are the same.
        classes: For each column, its row in the weight.
    """

    def __init__(
        self, call: LayerCall, rows: Tensor | None, classes: range, compute: Callable[[], Tensor]
    ) -> None:
        self.call = call
        self.rows = rows
        self.classes = classes
        self._content: Tensor | Callable[[], Tensor] = compute
        call.buffers.add(self)

    def __len__(self) -> int:
        return len(self.call.hidden if self.rows is None else self.rows)

    def values(self) -> Tensor:
        """Returns the logits, as a plain tensor that autograd does not know of."""
        if not isinstance(self._content, Tensor):
            self.call.is_computed = True
            with torch.no_grad():
                self._content = self._content()
        return self._content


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
