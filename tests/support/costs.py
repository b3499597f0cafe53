"""Counts what a step asks of other ranks and of the host, at the level of PyTorch's operators."""

import contextlib
import threading
import traceback
from collections import Counter
from pathlib import Path
from unittest import mock

import torch
from torch.distributed.tensor import DTensor

import oarlock
from oarlock import compat

_PACKAGE = Path(oarlock.__file__).parent
# For each operator, its kind and the argument that holds what this rank brings or, for one, gets.
_COLLECTIVES = {
    "c10d::allreduce_": ("sum", 0),
    "c10d::allgather_": ("gather", 1),
    "c10d::_allgather_base_": ("gather", 1),
    "c10d::_reduce_scatter_base_": ("scatter", 1),
    "c10d::send": ("send", 0),
    "c10d::recv_": ("receive", 0),
    "_c10d_functional::all_reduce": ("sum", 0),
    "_c10d_functional::all_gather_into_tensor": ("gather", 0),
    "_c10d_functional::reduce_scatter_tensor": ("scatter", 0),
}
_LOCAL = ("_c10d_functional::wait_tensor", "_c10d_functional::_wrap_tensor_autograd")


def _needs_values(operator, args):
    if operator is torch.ops.aten.index.Tensor:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return bool(
        {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*operator.tags}
    )


class Costs(compat.TorchDispatchMode):
    """Under it, code that would be compiled runs eagerly."""

    def __init__(self):
        super().__init__()
        self.traffic = Counter()
        """How often each kind of collective was made with each number of bytes."""
        self.reads = Counter()
        """How often each of Oarlock's files had the host read a tensor's values."""
        self._thread = threading.current_thread()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # Its own operators come back here, with any collectives.
        name = operator.name()
        if "c10d" in name and name not in _LOCAL:
            kind, place = _COLLECTIVES.get(name, (name, 0))
            tensors = [t for t in compat.tree_leaves(args[place]) if isinstance(t, torch.Tensor)]
            self.traffic[kind, sum(tensor.nbytes for tensor in tensors)] += 1
        elif _needs_values(operator, args):
            self._note_read()
        return operator(*args, **(kwargs or {}))

    def _note_read(self):
        if threading.current_thread() is self._thread:
            files = (Path(frame.filename) for frame in reversed(traceback.extract_stack()))
            ours = (file.relative_to(_PACKAGE) for file in files if file.is_relative_to(_PACKAGE))
            self.reads[str(next(ours, "the caller"))] += 1

    def _noting(self, method):
        def noted(*args, **kwargs):
            self._note_read()
            return method(*args, **kwargs)

        return noted

    @contextlib.contextmanager
    def counting(self):
        past_operators = {n: self._noting(getattr(torch.Tensor, n)) for n in ("tolist", "numpy")}
        with self, mock.patch.multiple(torch.Tensor, **past_operators):
            yield self
