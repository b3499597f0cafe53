"""Runs PyTorch code on tensors that have a shape and no memory, and records what they would take.

Unlike meta or fake tensors, these *shape-only* tensors are ordinary CPU tensors to all code that
looks at them, so the engine, FSDP and the user's model take their usual paths. They all point into
one block of address space that is never written to. `ShapeOnlyMode` intercepts each operator, and
returns more such tensors in place of running it.

Small tensors are computed for real, so that code can read ids, masks and counts. Where code needs
the values of a shape-only tensor, as a router of experts does, it is given stand-ins. So the values
of every storage are in one of three states: "known", "guessed" from stand-ins, or "unknown".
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
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from oarlock import compat, errors
from oarlock.compat import tracing
from oarlock.patching import patch
from oarlock.shape_only.inference import (
    PLAIN_TENSOR_TYPES,
    InferredResult,
    OperatorInfo,
    TensorSpec,
    map_arguments,
    operator_info,
    tensors_in,
)
from oarlock.shape_only.memory import Allocation, MemoryTracker, ValueState

# An operator is computed for real only within all of these limits.
_MAX_FLOAT_RESULT_NUMEL = 1 << 16
_MAX_DISCRETE_RESULT_NUMEL = 1 << 20
_MAX_INPUT_NUMEL = 1 << 22
_MAX_FLOPS = 1e8
_MAX_REAL_BYTES = 256 << 20
# A line of the user's code that gets stand-ins more often than this is taken to be in a loop that
# only real values would end.
_MAX_GUESSES = 10_000

_MAP_NORESERVE = 0x4000 if sys.platform == "linux" else 0  # From mman.h.
_MASK_DTYPES = (torch.bool, torch.uint8)
_TORCH_FOLDER = f"{Path(torch.__file__).parent}{os.sep}"
_PACKAGE_FOLDER = f"{Path(errors.__file__).parent}{os.sep}"
_INTERCEPTING_FOLDERS = tuple(
    f"{_PACKAGE_FOLDER}{Path(folder)}{os.sep}"
    for folder in ("planner", "shape_only", "parallel/pipeline", "logits")
)

# A function that runs in place of an operator. It is given the operator, and then the operator's
# arguments.
OperatorOverride = Callable[..., object]


class ValuesNeededError(Exception):
    """The code needs values for which there are no stand-ins."""


class ShapeOnlyMode(compat.TorchDispatchMode):
    """A dispatch mode that skips all large computations. Enter it through `active`.

    Args:
        upcast_dtypes: The 16-bit dtypes whose matrix products the planned device computes by way
            of fp32 copies.

    Attributes:
        tracker: Where allocations are recorded. A dry run sets it to that of the current rank.
        overrides: Functions that run in place of operators, by an operator's name or namespace.
        on_operator: Is called with the FLOPs of each operator.
        is_in_step: Whether a training step is running, as opposed to the model's construction.
            Only then are integer and boolean results computed from stand-ins for unknown floats.
        guesses: How often each line of the user's code has been given stand-ins for values.
    """

    def __init__(self, upcast_dtypes: Collection[torch.dtype]) -> None:
        super().__init__()
        self.tracker = MemoryTracker()
        self.overrides: dict[str, OperatorOverride] = {}
        self.on_operator: Callable[[float], None] = lambda flops: None
        self.is_in_step = False
        self.guesses: collections.Counter[str] = collections.Counter()
        self._upcast_dtypes = upcast_dtypes
        self._real_bytes = 0
        self._allocations: dict[int, Allocation] = {}  # By the id of the storage.

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Enters the mode, and also intercepts the resizing of storages.

        FSDP frees and allocates gathered weights by resizing their storages. That is not an
        operator, so a dispatch mode alone would not see it.
        """
        real_resize = UntypedStorage.resize_
        real_size = UntypedStorage.size

        def resize(storage: UntypedStorage, size: int) -> object:
            allocation = self._allocations.get(id(storage))
            if allocation is None:
                return real_resize(storage, size)
            allocation.resize(size)
            allocation.values = "unknown"
            allocation.kind = "gathered"
            return real_resize(storage, size) if size > storage.nbytes() else storage

        def size(storage: UntypedStorage) -> int:
            allocation = self._allocations.get(id(storage))
            return real_size(storage) if allocation is None else allocation.size

        _active_modes.append(self)
        try:
            with patch(UntypedStorage, resize_=resize, size=size), self:
                yield
        finally:
            _active_modes.pop()

    def allocation_of(self, tensor: Tensor, is_real: bool = True) -> Allocation:
        """Returns the allocation of a tensor's storage, and records one if there is none yet."""
        storage = tensor.untyped_storage()
        key = id(storage)
        if key not in self._allocations:
            allocation = self.tracker.allocate(storage.nbytes())
            self._allocations[key] = allocation
            real_bytes = allocation.size if is_real else 0
            self._real_bytes += real_bytes

            def on_free(_: object) -> None:
                self._allocations.pop(key).resize(0)
                self._real_bytes -= real_bytes

            allocation.storage_ref = weakref.ref(storage, on_free)
        return self._allocations[key]

    def __torch_dispatch__(self, call: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operator = operator_info(call)
        kwargs = kwargs or {}
        if tracing.is_in_fake_mode():
            return call(*args, **kwargs)
        if not PLAIN_TENSOR_TYPES.issuperset(types):
            # Let the subclass handle it. A DTensor then calls operators on its local tensor, which
            # come back to this mode.
            return NotImplemented
        if operator.is_metadata_only:
            return call(*args, **kwargs)
        override = self.overrides.get(operator.name) or self.overrides.get(operator.namespace)
        if override:
            with self:
                return override(call, *args, **kwargs)
        inputs = tensors_in([args, *kwargs.values()])
        device = kwargs.get("device")
        is_on_meta = device.type == "meta" if device else any(x.is_meta for x in inputs)
        if is_on_meta:
            return _run_on_meta(operator, args, kwargs, inputs)
        self.tracker.operators += 1
        return self._run(operator, args, kwargs, inputs)

    def _run(
        self,
        operator: OperatorInfo,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        inputs: list[Tensor],
    ) -> object:
        """Returns the result of an operator on CPU tensors, for real or as shape-only tensors."""
        name = operator.name
        sources = [self._find_allocation(tensor) for tensor in inputs]
        states: set[ValueState] = set()
        if not operator.ignores_values:
            states = {source.values for source in sources if source}
        if name in (tracing.READ_SCALAR, "aten::equal"):
            return self._read_scalar(operator, args, states)
        if name == "aten::index" and any(map(_is_mask, args[1])):
            args = (args[0], self._masks_to_indices(args[1]))
            inputs = tensors_in(args)
        mutated = operator.mutated_tensors(args, kwargs)
        has_unknown = "unknown" in states
        if has_unknown and operator.returns_nothing:
            self._mark(mutated, "unknown")
            return None

        is_dense = all(tensor.layout is torch.strided for tensor in inputs)
        inferred = operator.infer(args, kwargs) if is_dense else None
        self.on_operator(inferred.flops if isinstance(inferred, InferredResult) else 0)
        read = [] if operator.ignores_values else inputs
        if not isinstance(inferred, InferredResult):
            result = self._run_without_shapes(operator, args, kwargs, states, mutated, inferred)
        elif has_unknown and name in ("aten::any", "aten::all") and not inferred.leaves[0].shape:
            # `any` is false and `all` is true, so a check for NaNs, or for ids in range, passes.
            result = torch.tensor(name == "aten::all", device="cpu")
            self._mark([result], "guessed")
        elif self._should_compute(inferred, read, mutated, has_unknown):
            result = self._compute(operator, args, kwargs, states, mutated)
            if "empty" in name:  # Whatever was in that memory would make the plan vary.
                result = result.zero_()
        else:
            result = inferred.build(functools.partial(self._make_result, inputs))
            self._mark(mutated, "unknown")

        is_from_weights = bool(sources) and all(s and s.is_from_weights for s in sources)
        if is_from_weights and not name.startswith("aten::new_"):
            for allocation in filter(None, map(self._find_allocation, tensors_in([result]))):
                allocation.is_from_weights = True
        is_slow_dtype = bool(inputs) and inputs[0].dtype in self._upcast_dtypes
        if is_slow_dtype and tracing.is_upcast_on_cpu(operator.call):
            self._record_upcast_copies(inputs, tensors_in([result]))
        return result

    def _should_compute(
        self, inferred: InferredResult, read: list[Tensor], mutated: list[Tensor], has_unknown: bool
    ) -> bool:
        """Returns whether to run an operator for real.

        Unknown floats are replaced by stand-ins only to get discrete results, which are integers or
        booleans. The shapes of later tensors may depend on those, as they do on the experts that a
        router picks.
        """
        specs = inferred.specs
        is_discrete = not all(s.dtype.is_floating_point or s.dtype.is_complex for s in specs)
        if has_unknown and (mutated or not is_discrete or not self.is_in_step):
            return False
        max_numel = _MAX_DISCRETE_RESULT_NUMEL if is_discrete else _MAX_FLOAT_RESULT_NUMEL
        max_real_bytes = 2 * _MAX_REAL_BYTES if is_discrete else _MAX_REAL_BYTES
        if (
            any(math.prod(spec.shape) > max_numel for spec in specs)
            or any(tensor.numel() > _MAX_INPUT_NUMEL for tensor in read)
            or inferred.flops > _MAX_FLOPS
            or self._real_bytes > max_real_bytes
        ):
            return False
        return all(x.is_floating_point() or self._value_state(x) != "unknown" for x in read)

    def _compute(
        self,
        operator: OperatorInfo,
        args: Sequence[object],
        kwargs: dict[str, object],
        states: set[ValueState],
        mutated: list[Tensor],
    ) -> Any:
        """Runs an operator for real, with stand-ins for the inputs whose values are unknown."""
        if "unknown" in states:
            args, kwargs = map_arguments(self._with_values, args, kwargs)
        result = operator.call(*args, **kwargs)
        for tensor in tensors_in([result]):
            if tensor.layout == torch.strided and not any(tensor is other for other in mutated):
                self.allocation_of(tensor)
        if states - {"known"}:
            self._mark([*mutated, *tensors_in([result])], "guessed")
        return result

    def _run_without_shapes(
        self,
        operator: OperatorInfo,
        args: Sequence[Any],
        kwargs: dict[str, object],
        states: set[ValueState],
        mutated: list[Tensor],
        error: Exception | None,
    ) -> Any:
        """Runs an operator whose result's shape depends on values, or that has no shape rule.

        `error` is what the shape rule raised, or None if an input is sparse.
        """
        if "unknown" in states and mutated:
            if error is not None:
                raise error
            raise ValuesNeededError(f"{operator.name} writes a sparse tensor into a large one")
        if operator.name == "aten::masked_select" and "unknown" in states:
            source = args[0]
            mask = args[1].expand(torch.broadcast_shapes(source.shape, args[1].shape))
            count = len(self._masks_to_indices([mask])[0])
            return self._empty(_vector_spec(count, source.dtype))
        if states - {"known"}:
            self._record_guess()
        return self._compute(operator, args, kwargs, states, mutated)

    def _masks_to_indices(self, indices: Sequence[Any]) -> list[Any]:
        """Replaces masks by the indices that they select, so that a result's shape can be told.

        An unknown mask is taken to select everything, which takes the most memory.
        """
        replaced = []
        for index in indices:
            if not _is_mask(index):
                replaced.append(index)
                continue
            state = self._value_state(index)
            if state != "known":
                self._record_guess()
            if state == "unknown":
                spec = _vector_spec(index.numel(), torch.long)
                replaced += [self._empty(spec) for _ in range(index.ndim)]
            else:
                replaced += index.nonzero().unbind(1)
        return replaced

    def _read_scalar(
        self, operator: OperatorInfo, args: Sequence[Tensor], states: set[ValueState]
    ) -> object:
        """Answers `Tensor.item` or `torch.equal`, with a stand-in if the values are unknown."""
        if states - {"known"}:
            self._record_guess()
        if "unknown" not in states:
            return operator.call(*args)
        if operator.name == "aten::equal":
            return True
        if args[0].dtype == torch.bool:
            return False
        return 0.5 if args[0].is_floating_point() else 1

    def _record_guess(self) -> None:
        """Counts a use of stand-ins against the user's line that caused it, if there is one."""
        line = find_user_line(traceback.walk_stack(sys._getframe()))
        if line:
            self.guesses[line] += 1
            if self.guesses[line] > _MAX_GUESSES:
                raise ValuesNeededError("it has a loop that ends only on real values")

    def _record_upcast_copies(self, inputs: list[Tensor], results: list[Tensor]) -> None:
        """Records the brief extra memory that a 16-bit product takes when it is computed in fp32.

        The result is rounded to 16 bits only after the fp32 copies of the inputs have been freed.
        """
        input_numel = sum(tensor.numel() for tensor in inputs if tensor.itemsize == 2)
        result_numel = sum(tensor.numel() for tensor in results if tensor.itemsize == 2)
        extra_bytes = max(4 * input_numel + 2 * result_numel, 4 * result_numel)
        self.tracker.allocate(extra_bytes).resize(0)

    def _make_result(self, inputs: list[Tensor], spec: TensorSpec) -> Tensor:
        """Returns one result of a skipped operator: a new tensor, a view, or one of its inputs."""
        if spec.aliased_input is None:
            return self._empty(spec)
        base = inputs[spec.aliased_input]
        if not spec.is_input:
            return base.as_strided(spec.shape, spec.stride, base.storage_offset() + spec.offset)
        if base.shape != spec.shape:  # It is an `out` argument, or is being resized.
            base.set_(self._empty(spec).untyped_storage(), 0, spec.shape, spec.stride)
        return base

    def _empty(self, spec: TensorSpec) -> Tensor:
        """Returns a new shape-only tensor."""
        if not spec.nbytes:
            return torch.empty_strided(spec.shape, spec.stride, dtype=spec.dtype, device="cpu")
        address_space = _address_space(max(30, spec.nbytes.bit_length()))
        count = spec.nbytes // spec.dtype.itemsize
        tensor = torch.frombuffer(address_space, dtype=spec.dtype, count=count)
        self.allocation_of(tensor, is_real=False).values = "unknown"
        return tensor.as_strided_(spec.shape, spec.stride, spec.offset)

    def _find_allocation(self, tensor: Tensor) -> Allocation | None:
        if tensor.layout is not torch.strided:
            return None
        return self._allocations.get(id(tensor.untyped_storage()))

    def _value_state(self, tensor: Tensor) -> ValueState:
        allocation = self._find_allocation(tensor)
        return allocation.values if allocation else "known"

    def _with_values(self, tensor: Tensor) -> Tensor:
        """Returns the tensor itself if it has values, and otherwise a stand-in."""
        return _stand_in(tensor) if self._value_state(tensor) == "unknown" else tensor

    def _mark(self, tensors: list[Tensor], state: ValueState) -> None:
        """Sets the `ValueState` of the tensors. A tensor that is "unknown" stays "unknown"."""
        for tensor in tensors:
            if tensor.layout is torch.strided and self._value_state(tensor) != "unknown":
                self.allocation_of(tensor).values = state


_active_modes: list[ShapeOnlyMode] = []


@contextlib.contextmanager
def shape_only() -> Iterator[None]:
    """Runs a model without its large computations, in the mode that is active or in a new one."""
    with contextlib.ExitStack() as undo:
        if not _active_modes:
            undo.enter_context(ShapeOnlyMode(()).active())
        mode = _active_modes[-1]
        undo.callback(setattr, mode, "is_in_step", mode.is_in_step)
        mode.is_in_step = True
        yield


def find_user_line(frames: Iterable[tuple[FrameType, int]]) -> str | None:
    """Returns `file:line` for the code that called PyTorch, or None if that code is Oarlock's.

    `frames` go from the innermost outwards, each with its line number.
    """
    for frame, line in frames:
        file = frame.f_code.co_filename
        if file.startswith((_TORCH_FOLDER, *_INTERCEPTING_FOLDERS)):
            continue
        if not file or file.startswith(_PACKAGE_FOLDER):
            return None
        return f"{Path(file).name}:{line}"
    return None


def _run_on_meta(
    operator: OperatorInfo, args: Sequence[object], kwargs: dict[str, object], inputs: list[Tensor]
) -> object:
    """Runs an operator on the meta device, from the cache of shapes if possible.

    The engine tries layouts on the meta device (see `parallel.trial`). Without the cache, PyTorch
    would work out each shape anew there, in Python.
    """
    if inputs and all(tensor.is_meta and tensor.layout is torch.strided for tensor in inputs):
        inferred = operator.infer(args, kwargs)
        if (
            isinstance(inferred, InferredResult)
            and not operator.returns_nothing
            and all(spec.aliased_input is None for spec in inferred.specs)
        ):
            return inferred.build(_empty_on_meta)
    return operator.call(*args, **kwargs)


def _empty_on_meta(spec: TensorSpec) -> Tensor:
    return torch.empty_strided(spec.shape, spec.stride, dtype=spec.dtype, device="meta")


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in _MASK_DTYPES


def _vector_spec(length: int, dtype: torch.dtype) -> TensorSpec:
    return TensorSpec(torch.Size([length]), (1,), dtype, length * dtype.itemsize)


@functools.cache
def _address_space(log2_bytes: int) -> mmap.mmap:
    """Maps zeros that shape-only tensors share. Nothing writes to them, so they take no memory."""
    return mmap.mmap(-1, 1 << log2_bytes, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)


@functools.cache
def _noise(dtype: torch.dtype) -> Tensor:
    """Returns fixed random numbers, strictly between 0 and 1.

    They are valid as probabilities and for logarithms, and they route tokens evenly among experts.
    """
    drawn = torch.rand(_MAX_INPUT_NUMEL, generator=torch.Generator().manual_seed(0), device="cpu")
    return drawn.mul_(0.98).add_(0.01).to(dtype)


def _stand_in(tensor: Tensor) -> Tensor:
    """Returns made-up values for a tensor: noise for floats, and zeros for integers.

    A mask is all true, because keeping everything takes the most memory.
    """
    count = tensor.numel()
    if count * tensor.itemsize > _MAX_REAL_BYTES:
        raise ValuesNeededError(f"it needs the values of a tensor of shape {list(tensor.shape)}")
    if not tensor.is_floating_point():
        return torch.full_like(tensor, tensor.dtype == torch.bool)
    noise = _noise(tensor.dtype)
    if count > len(noise):
        noise = noise.repeat(math.ceil(count / len(noise)))
    return noise[:count].view(tensor.shape)
