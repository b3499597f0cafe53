"""`SplitTensor`, and the functions that change how one is split."""

import contextlib
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from oarlock import compat
from oarlock.compat import fsdp as fsdp_compat
from oarlock.compat import interception, subclasses
from oarlock.errors import OarlockError
from oarlock.logits import lazy
from oarlock.split import exchange, layouts
from oarlock.split.layouts import Axis, Layout
from oarlock.split.state import state

_ORIGIN = "oarlock_origin"
_SPLITS = "oarlock_splits"


def bypass_error(operation: str) -> OarlockError:
    """Returns the error for code that would need a split tensor's memory or its autograd node."""
    return OarlockError(
        f"{operation} was given a tensor that mesh.tensor or mesh.context has split, by code that "
        "goes round PyTorch's Python functions, as a C++ extension, a Triton kernel, a torch.func "
        "transform and torch.as_tensor do. Pass that code oarlock.nn.whole(tensor) instead."
    )


class SplitTensor(Tensor):
    """A tensor with the shape that it has in one process, of which this rank holds a part.

    It has no memory of its own, and autograd never sees it. `wrap` makes one.

    Attributes:
        local: This rank's part, which is a plain tensor.
        splits: How the tensor is split. It is empty for a view of a `Mirror`, and after
            `make_whole`.
        mirror: The `Mirror` whose memory `local` is a view of, if any.
    """

    local: Tensor
    splits: Layout
    mirror: "Mirror | None" = None
    dispatch: Callable[..., Any]
    """Handles a call. `split.dispatch` sets it."""
    _gathered: dict[Axis, tuple[tuple[int, ...], Tensor]] | None = None
    _is_lost = False

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        return SplitTensor.dispatch(function, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        operands = [x for x in compat.tree_leaves((args, kwargs)) if isinstance(x, SplitTensor)]
        needs_graph = torch.is_grad_enabled() and any(x.local.requires_grad for x in operands)
        if needs_graph or compat.mutated_arguments(operator, args, kwargs):
            raise bypass_error(str(operator))
        with fsdp_compat.outside_transforms():
            args, kwargs = all_whole((args, kwargs))
        return operator(*args, **kwargs)

    def gathered(self, axis: Axis) -> Tensor:
        """Returns the tensor without its split on `axis`. Calls share one all-gather."""
        local = self.local
        if self._gathered is not None and axis in self._gathered:
            versions, result = self._gathered[axis]
            needs_graph = local.requires_grad and torch.is_grad_enabled()
            if versions == _versions(local, result) and (result.requires_grad or not needs_graph):
                return result
        if self._is_lost:
            raise OarlockError(
                "Only this rank has kept a tensor that mesh.tensor or mesh.context had split, so "
                "the other ranks' parts are gone. Keep oarlock.nn.whole(tensor), and call that "
                "function on every rank."
            )
        if state.observer is not None:
            state.observer.on_gather(state.operation, self, axis)
        split = next(split for split in self.splits if split.axis == axis)
        owners = layouts.local_owners(split, self.splits)
        joined = _laid_out_like(exchange.gather(local, split.dim, owners, axis), local)
        result = wrap(joined, tuple(other for other in self.splits if other is not split))
        if self.keeps_gathered and not local.is_inference():
            self._gathered = {**(self._gathered or {}), axis: (_versions(local, result), result)}
        return result

    @property
    def keeps_gathered(self) -> bool:
        """Whether a gathered copy may be used again, for as long as this object lives."""
        return True

    def make_whole(self) -> None:
        """Turns this very object into a plain tensor, which a rank can use without the others."""
        values = whole(self)
        self.local = values
        self.splits = ()
        self.mirror = None
        self._gathered = None
        with contextlib.suppress(RuntimeError):  # PyTorch's own code may refer to the object.
            fsdp_compat.take_over(self, values.clone())
            vars(self).clear()

    def mark_lost(self) -> None:
        """Notes that the other ranks no longer have their parts."""
        self._is_lost = True


class SplitWeight(SplitTensor):
    """What a module has in place of a split parameter, while the model is being called.

    Attributes:
        source: Returns the parameter, which is a DTensor. FSDP may give a different one each time.
    """

    source: Callable[[], Tensor]
    _local_shape: tuple[int, ...]

    @classmethod
    def replace(
        cls, original: Tensor, parameter: Tensor, splits: Layout, device: torch.device
    ) -> "SplitWeight":
        """Returns the stand-in for a parameter that has just been made from `original`.

        It is the very object that the model had before, if possible. So whoever has kept that
        object, for example in a list of weights to penalise, goes on to use the trained weight.
        """
        shape = list(original.shape)
        weight: Any = subclasses.make_wrapper(cls, shape, None, parameter, device)
        vars(weight).update(vars(original))
        if type(original) is nn.Parameter:
            with contextlib.suppress(RuntimeError):  # PyTorch's own code may refer to it.
                fsdp_compat.take_over(original, weight)
                weight = original
        weight.source = lambda: parameter
        weight.splits = splits
        weight._local_shape = tuple(layouts.local_shape(shape, splits))
        subclasses.mark_as_parameter(weight)
        return weight

    def gathered(self, axis: Axis) -> Tensor:
        """Returns the whole weight, which `weight_behind` can trace back to this one."""
        result = super().gathered(axis)
        vars(result)[_ORIGIN] = self
        return result

    @property
    def local(self) -> Tensor:  # type: ignore[override]
        """This rank's part of the parameter, through which gradients flow."""
        if interception.is_in_function_transform():
            with fsdp_compat.outside_transforms():
                local = compat.to_local(self.source())
        else:
            local = compat.to_local(self.source())
        if local.shape != self._local_shape:
            raise OarlockError(
                "A weight that mesh.shard has sharded was used outside a call of the model."
            )
        if state.guarded is not None:
            state.guarded.append(local)
        return local

    @property
    def keeps_gathered(self) -> bool:
        """False, because the object outlives the step."""
        return False


class Mirror:
    """A gathered copy of a split tensor, which is kept equal to it.

    A view that has no rule is taken from such a copy. A write to either still reaches the other.
    """

    def __init__(self, source: SplitTensor) -> None:
        self._source = source
        self.whole = whole(source)
        self._note_versions()

    def _note_versions(self) -> None:
        self._source_versions = _versions(self._source.local)
        self._whole_version = compat.version_of(self.whole)

    def _has_source_changed(self) -> bool:
        local = self._source.local
        versions = _versions(local)
        # Copying without need would invalidate what autograd has saved of the copy.
        first = 0 if local.is_inference() else 1
        return versions[first:] != self._source_versions[first:]

    def refresh(self) -> None:
        """Brings the copy up to date, if the split tensor has been written to."""
        if self._has_source_changed():
            current = whole(self._source)
            if current is not self.whole:
                self.whole.copy_(current)
            self._note_versions()

    def write_back(self, is_written: bool = False) -> None:
        """Brings the split tensor up to date, if the copy has been written to."""
        if is_written or compat.version_of(self.whole) != self._whole_version:
            source = self._source
            with torch.set_grad_enabled(torch.is_grad_enabled() and source.keeps_gathered):
                source.local.copy_(local_part(self.whole, source.splits))
            self._note_versions()

    def view(self, tensor: Tensor) -> SplitTensor:
        """Wraps a view of the copy, so that reads and writes are noticed."""
        result = make_split_tensor(tensor, ())
        result.mirror = self
        return result


def whole_shape(local: Tensor, splits: Layout) -> list[int]:
    """Returns the shape of the tensor of which `local` is a part."""
    shape = list(local.shape)
    for split in splits:
        shape[split.dim] = len(split.owners)
    return shape


def wrap(local: Tensor, splits: Layout, strides: Sequence[int] | None = None) -> Tensor:
    """Returns the tensor of which this rank holds `local`. Without splits that is `local`.

    A view is given the `strides` that it has in one process. They decide whether `contiguous` and
    `reshape` copy it, which the strides of a rank's part would not do in the same way on all ranks.
    """
    if not splits:
        return local
    if len(splits) > 1 and splits[0].axis.kind != "tensor":
        splits = splits[::-1]
    return make_split_tensor(local, splits, None, strides)


def make_split_tensor(
    local: Tensor, splits: Layout, shape: Any = None, strides: Any = None
) -> SplitTensor:
    """Returns a `SplitTensor`, even without splits. Only the compiler gives a shape."""
    if shape is None:
        shape = whole_shape(local, splits)
    if strides is None and not local.is_contiguous():
        strides = _dense_strides(shape, local)
    if local.is_leaf and local.requires_grad:
        note_splits(local, splits)
    result = subclasses.make_wrapper(SplitTensor, shape, strides, local, local.device)
    result.local = local
    result.splits = splits
    if state.made is not None and not subclasses.is_traced(local):
        state.made.append(weakref.ref(result))
    return result


def note_splits(leaf: Tensor, splits: Layout) -> None:
    """Notes on a local tensor that autograd accumulates in how it is split."""
    vars(leaf)[_SPLITS] = splits


def noted_splits(leaf: Tensor) -> Layout:
    """Returns what `note_splits` was told, or no splits."""
    return vars(leaf).get(_SPLITS, ())


def weight_behind(tensor: Any) -> Any:
    """Returns the split weight of which a tensor is the gathered copy, or else the tensor."""
    return getattr(tensor, "__dict__", {}).get(_ORIGIN, tensor)


def _outermost_first(tensor: Tensor) -> list[int]:
    strides = tensor.stride()
    return sorted(range(tensor.ndim), key=lambda dim: -strides[dim])


def _dense_strides(shape: list[int], like: Tensor) -> list[int]:
    strides = [0] * len(shape)
    stride = 1
    for dim in reversed(_outermost_first(like)):
        strides[dim] = stride
        stride = stride * shape[dim]
    return strides


def _laid_out_like(tensor: Tensor, like: Tensor) -> Tensor:
    """Orders a tensor's dimensions in memory as in `like`, so that the same views are possible."""
    if like.is_contiguous() or 0 in like.stride():
        return tensor
    strides = _dense_strides(list(tensor.shape), like)
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def _versions(*tensors: Tensor) -> tuple[int, ...]:
    """Returns numbers that change whenever one of the tensors may have been written to."""
    return state.writes, *map(compat.version_of, tensors)


def splits_of(value: object) -> Layout:
    """Returns how a value is split, which a plain tensor or any other value is not."""
    return value.splits if isinstance(value, SplitTensor) else ()


def local_part(tensor: Tensor, splits: Layout) -> Tensor:
    """Returns the part of a tensor that this rank has under `splits`, however it is split now."""
    if not isinstance(tensor, SplitTensor):
        local = tensor
        present: Layout = ()
    else:
        for split in tensor.splits:
            if split not in splits:
                return local_part(tensor.gathered(split.axis), splits)
        if tensor.mirror is not None:
            tensor.mirror.refresh()
        local = tensor.local
        present = tensor.splits
    for split in splits:
        if split not in present:
            owners = layouts.local_owners(split, present)
            local = exchange.take(local, split.dim, owners, split.axis.rank)
            present = (*present, split)
    return local


def whole(tensor: Tensor) -> Tensor:
    """Returns a plain tensor with all the values of a tensor that may be split between ranks.

    All ranks of the tensor and context axes have to call it together. It also computes the logits
    of an output layer, if they have been put off.
    """
    return lazy.computed(local_part(tensor, ()))


def all_whole(value: Any) -> Any:
    """Returns a value in which each split tensor has been replaced with a plain one."""
    if not any(isinstance(leaf, SplitTensor) for leaf in compat.tree_leaves(value)):
        return value
    return compat.tree_map(lambda x: whole(x) if isinstance(x, SplitTensor) else x, value)
