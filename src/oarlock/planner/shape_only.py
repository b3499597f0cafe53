"""Runs PyTorch code on tensors that have a shape and no memory, and notes what they would take.

They are ordinary CPU tensors to all that looks at them, so the engine, FSDP and the user's code
take their usual paths. Small tensors are real, so that code can read ids, masks and counts.
"""

import collections
import contextlib
import functools
import math
import mmap
import os
import sys
import traceback
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from oarlock import compat, errors
from oarlock.compat import tracing
from oarlock.planner.ledger import Allocation, Ledger
from oarlock.planner.shape_inference import (
    PLAIN,
    Form,
    Operator,
    Outcome,
    mapped,
    operator_for,
    tensors_in,
)

# The largest results that are computed, in elements; the largest inputs and work for that.
_MOST_FLOATS = 1 << 16
_MOST_OTHERS = 1 << 20
_MOST_READ = 1 << 22
_MOST_FLOPS = 1e8
_MOST_REAL_BYTES = 256 << 20
_MOST_GUESSES = 10_000
_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0  # From mman.h.
_TORCH, _OARLOCK, _PLANNER = (
    f"{Path(file).parent}{os.sep}" for file in (torch.__file__, errors.__file__, __file__)
)
_MASKS = (torch.bool, torch.uint8)

Special = Callable[..., Any]


class Unfollowable(Exception):
    """The step needs values that there are no stand-ins for."""


@functools.cache
def _zeros(power: int) -> mmap.mmap:
    """Address space that all hollow tensors share. Nothing writes to it, so it takes no memory."""
    return mmap.mmap(-1, 1 << power, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE)


@functools.cache
def _noise(dtype: torch.dtype) -> Tensor:
    """Above 0 and below 1: fit for a probability or a logarithm, and even among experts."""
    drawn = torch.rand(_MOST_READ, generator=torch.Generator().manual_seed(0), device="cpu")
    return drawn.mul_(0.98).add_(0.01).to(dtype)


def _stand_in(tensor: Tensor) -> Tensor:
    """A mask keeps everything, which takes the most memory."""
    if tensor.numel() * tensor.itemsize > _MOST_REAL_BYTES:
        raise Unfollowable(f"it needs the values of a tensor of shape {list(tensor.shape)}")
    if not tensor.is_floating_point():
        return torch.full_like(tensor, tensor.dtype == torch.bool)
    noise = _noise(tensor.dtype)
    count = tensor.numel()
    noise = noise if count <= len(noise) else noise.repeat(-(-count // len(noise)))
    return noise[:count].view(tensor.shape)


def users_line(frames: Iterable[tuple[Any, int]]) -> str | None:
    """The innermost that is not PyTorch's or the planner's, unless it is the engine's."""
    places = ((frame.f_code.co_filename, line) for frame, line in frames)
    file, line = next((p for p in places if not p[0].startswith((_TORCH, _PLANNER))), ("", 0))
    return None if not file or file.startswith(_OARLOCK) else f"{Path(file).name}:{line}"


class Hollow(compat.TorchDispatchMode):
    def __init__(self, widened: Collection[torch.dtype]) -> None:
        """`widened` are the types whose products the device makes by way of fp32 copies."""
        super().__init__()
        self.ledger = Ledger()
        self.specials: dict[str, Special] = {}
        """Stand-ins for operators, by name or by namespace."""
        self.on_operator: Callable[[float], None] = lambda flops: None
        self.is_in_step = False
        self.guesses: collections.Counter[str] = collections.Counter()
        """The lines of the user's code that got stand-ins for values."""
        self._widened = widened
        self._real_bytes = 0
        self._allocations: dict[int, Allocation] = {}

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """FSDP frees a weight by resizing its storage, which is no operator."""
        plain_resize = torch.UntypedStorage.resize_
        plain_size = torch.UntypedStorage.size

        def resize(storage: Any, size: int) -> Any:
            if (allocation := self._allocations.get(id(storage))) is None:
                return plain_resize(storage, size)
            allocation.resize(size)
            allocation.values = "unknown"
            allocation.kind = "gathered"
            return plain_resize(storage, size) if size > storage.nbytes() else storage

        def size(storage: Any) -> int:
            allocation = self._allocations.get(id(storage))
            return plain_size(storage) if allocation is None else allocation.size

        with mock.patch.multiple(torch.UntypedStorage, resize_=resize, size=size), self:
            yield

    def allocation_of(self, tensor: Tensor, is_real: bool = True) -> Allocation:
        """A tensor that was made elsewhere enters the ledger now."""
        storage = tensor.untyped_storage()
        if (key := id(storage)) not in self._allocations:
            allocation = self._allocations[key] = self.ledger.allocate(storage.nbytes())
            real_bytes = allocation.size * is_real
            self._real_bytes += real_bytes

            def freed(_: Any) -> None:
                self._allocations.pop(key).resize(0)
                self._real_bytes -= real_bytes

            allocation.watcher = weakref.ref(storage, freed)
        return self._allocations[key]

    def empty(self, form: Form) -> Tensor:
        if not form.nbytes:
            return torch.empty_strided(form.shape, form.stride, dtype=form.dtype, device="cpu")
        zeros = _zeros(max(30, form.nbytes.bit_length()))
        count = form.nbytes // form.dtype.itemsize
        tensor = torch.frombuffer(zeros, dtype=form.dtype, count=count)
        self.allocation_of(tensor, is_real=False).values = "unknown"
        return tensor.as_strided_(form.shape, form.stride, form.offset)

    def _found(self, tensor: Tensor) -> Allocation | None:
        is_dense = tensor.layout is torch.strided
        return self._allocations.get(id(tensor.untyped_storage())) if is_dense else None

    def values_of(self, tensor: Tensor) -> str:
        return found.values if (found := self._found(tensor)) else "known"

    def __torch_dispatch__(self, call: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operator = operator_for(call)
        kwargs = kwargs or {}
        if tracing.is_faking():
            return call(*args, **kwargs)
        if not PLAIN.issuperset(types):
            return NotImplemented  # A DTensor comes back as operators on its local part.
        if operator.only_relabels:
            return call(*args, **kwargs)
        if special := self.specials.get(operator.name) or self.specials.get(operator.namespace):
            with self:
                return special(call, *args, **kwargs)
        inputs = tensors_in([args, *kwargs.values()])
        device = kwargs.get("device")
        if device.type == "meta" if device else any(tensor.is_meta for tensor in inputs):
            return _on_meta(operator, args, kwargs, inputs)
        self.ledger.operators += 1
        return self._run(operator, args, kwargs, inputs)

    def _run(self, operator: Operator, args: Any, kwargs: Any, inputs: list[Tensor]) -> Any:
        name = operator.name
        sources = list(map(self._found, inputs))
        states = set[str](() if operator.is_blind else (found.values for found in sources if found))
        if name in (tracing.READ_SCALAR, "aten::equal"):
            return self._scalar(operator, args, states)
        if name == "aten::index" and any(i is not None and i.dtype in _MASKS for i in args[1]):
            args = args[0], self._positions(args[1])
            inputs = tensors_in(args)
        written = operator.written(args, kwargs)
        is_unknown = "unknown" in states
        if is_unknown and operator.returns_nothing:
            return self._mark(written, "unknown")
        is_dense = all(tensor.layout is torch.strided for tensor in inputs)
        outcome = operator.outcome(args, kwargs) if is_dense else None
        self.on_operator(outcome.flops if isinstance(outcome, Outcome) else 0)
        if not isinstance(outcome, Outcome):
            result = self._without_outcome(operator, args, kwargs, states, written, outcome)
        elif is_unknown and name in ("aten::any", "aten::all") and not outcome.results[0].shape:
            # So that a check for NaNs, or for ids in range, passes.
            self._mark([result := torch.tensor(name == "aten::all", device="cpu")], "guessed")
        elif self._is_computed(outcome, [] if operator.is_blind else inputs, written, is_unknown):
            result = self._computed(operator, args, kwargs, states, written)
            result = result.zero_() if "empty" in name else result
        else:
            result = outcome.filled(functools.partial(self._hollow, inputs))
            self._mark(written, "unknown")
        of_weights = sources and all(found and found.is_of_weights for found in sources)
        if of_weights and not name.startswith("aten::new_"):
            for made in filter(None, map(self._found, tensors_in([result]))):
                made.is_of_weights = True
        if inputs and inputs[0].dtype in self._widened and tracing.is_widened(operator.call):
            self._note_wide_copies(inputs, tensors_in([result]))
        return result

    def _is_computed(
        self, outcome: Outcome, read: list[Tensor], written: list[Tensor], is_unknown: bool
    ) -> bool:
        """Choices that are made from unknown values, as a router's are, come from stand-ins."""
        forms = [form for form in outcome.results if type(form) is Form]
        has_choices = not all(f.dtype.is_floating_point or f.dtype.is_complex for f in forms)
        if is_unknown and (written or not has_choices or not self.is_in_step):
            return False
        most = _MOST_OTHERS if has_choices else _MOST_FLOATS
        if (
            any(math.prod(form.shape) > most for form in forms)
            or any(tensor.numel() > _MOST_READ for tensor in read)
            or outcome.flops > _MOST_FLOPS
            or self._real_bytes > _MOST_REAL_BYTES * (1 + has_choices)
        ):
            return False
        return all(t.is_floating_point() or self.values_of(t) != "unknown" for t in read)

    def _computed(
        self, operator: Operator, args: Any, kwargs: Any, states: set[str], written: list[Tensor]
    ) -> Any:
        def readable(tensor: Tensor) -> Tensor:
            return _stand_in(tensor) if self.values_of(tensor) == "unknown" else tensor

        if "unknown" in states:
            args = mapped(readable, args)
            kwargs = {n: mapped(readable, v) for n, v in kwargs.items()}
        result = operator.call(*args, **kwargs)
        for tensor in tensors_in([result]):
            if tensor.layout == torch.strided and not any(tensor is w for w in written):
                self.allocation_of(tensor)
        if states - {"known"}:
            self._mark([*written, *tensors_in([result])], "guessed")
        return result

    def _without_outcome(
        self,
        operator: Operator,
        args: Any,
        kwargs: Any,
        states: set[str],
        written: list[Tensor],
        error: Exception | None,
    ) -> Any:
        """The result's shape depends on values, or the operator has no rule for its shape."""
        if "unknown" in states and written:
            raise error or Unfollowable(f"{operator.name} writes a sparse tensor into a large one")
        if operator.name == "aten::masked_select" and "unknown" in states:
            mask = args[1].expand(torch.broadcast_shapes(args[0].shape, args[1].shape))
            count = len(self._positions([mask])[0])
            return self.empty(
                Form(torch.Size([count]), (1,), args[0].dtype, count * args[0].itemsize)
            )
        if states - {"known"}:
            self._note_guess()
        return self._computed(operator, args, kwargs, states, written)

    def _positions(self, indices: list[Any]) -> list[Any]:
        """Masks as the positions that they select, so that the result's shape can be told."""
        found: list[Any] = []
        for index in indices:
            if index is None or index.dtype not in _MASKS:
                found.append(index)
                continue
            if (values := self.values_of(index)) != "known":
                self._note_guess()
            if values == "unknown":
                every = Form(torch.Size([index.numel()]), (1,), torch.long, 8 * index.numel())
                found += [self.empty(every) for _ in range(index.ndim)]
            else:
                found += index.nonzero().unbind(1)
        return found

    def _scalar(self, operator: Operator, args: Any, states: set[str]) -> Any:
        if states - {"known"}:
            self._note_guess()
        if "unknown" not in states:
            return operator.call(*args)
        if len(args) > 1 or args[0].dtype == torch.bool:
            return len(args) > 1
        return 0.5 if args[0].is_floating_point() else 1

    def _note_guess(self) -> None:
        if line := users_line(traceback.walk_stack(sys._getframe())):
            self.guesses[line] += 1
            if self.guesses[line] > _MOST_GUESSES:
                raise Unfollowable("it has a loop that ends only on real values")

    def _hollow(self, inputs: list[Tensor], form: Form) -> Tensor:
        if form.within is None:
            return self.empty(form)
        given = inputs[form.within]
        if not form.is_input:
            return given.as_strided(form.shape, form.stride, given.storage_offset() + form.offset)
        if given.shape != form.shape:  # It is an `out`, or is being resized.
            given.set_(self.empty(form).untyped_storage(), 0, form.shape, form.stride)
        return given

    def _mark(self, tensors: list[Tensor], values: Any) -> None:
        for tensor in tensors:
            if tensor.layout is torch.strided and self.values_of(tensor) != "unknown":
                self.allocation_of(tensor).values = values

    def _note_wide_copies(self, inputs: list[Tensor], results: list[Tensor]) -> None:
        """The result is rounded once the inputs' copies have gone."""
        given, made = (
            sum(t.numel() for t in some if t.itemsize == 2) for some in (inputs, results)
        )
        self.ledger.allocate(max(4 * given + 2 * made, 4 * made)).resize(0)


def _on_meta(operator: Operator, args: Any, kwargs: Any, inputs: list[Tensor]) -> Any:
    """The engine's trials run there. PyTorch would work each shape out anew, in Python."""
    if inputs and all(tensor.is_meta and tensor.layout is torch.strided for tensor in inputs):
        outcome = operator.outcome(args, kwargs)
        if isinstance(outcome, Outcome) and not operator.returns_nothing:
            forms = [form for form in outcome.results if type(form) is Form]
            if all(form.within is None for form in forms):
                return outcome.filled(
                    lambda f: torch.empty_strided(f.shape, f.stride, dtype=f.dtype, device="meta")
                )
    return operator.call(*args, **kwargs)
