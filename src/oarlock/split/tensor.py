"""`SplitTensor`, and the functions that change how one is split."""

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from oarlock import compat
from oarlock.compat import fsdp as fsdp_compat
from oarlock.compat import subclasses
from oarlock.errors import OarlockError
from oarlock.split import exchange, layouts
from oarlock.split.layouts import Axis, Layout
from oarlock.split.state import state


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
    _gathered: dict[Axis, tuple[tuple[int, int, bool], Tensor]] | None = None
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
        raise OarlockError(
            f"{operator} was given a tensor that mesh.tensor or mesh.context has split, by code "
            "that goes round PyTorch's Python functions, such as a C++ extension or a torch.func "
            "transform. Pass that code oarlock.nn.whole(tensor) instead."
        )

    def gathered(self, axis: Axis) -> Tensor:
        """Returns the tensor without its split on `axis`. Calls share one all-gather."""
        local = self.local
        if self._gathered is not None and axis in self._gathered:
            versions, result = self._gathered[axis]
            is_current = versions[:2] == (compat.version_of(local), _version_of(result))
            needs_graph = local.requires_grad and torch.is_grad_enabled()
            if is_current and (versions[2] or not needs_graph):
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
            versions = compat.version_of(local), _version_of(result), torch.is_grad_enabled()
            self._gathered = {**(self._gathered or {}), axis: (versions, result)}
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
    def of(
        cls, source: Callable[[], Tensor], splits: Layout, device: torch.device
    ) -> "SplitWeight":
        """Returns the stand-in for a parameter that has these splits."""
        parameter = source()
        shape = whole_shape(parameter, splits)
        weight = subclasses.make_wrapper(cls, shape, None, parameter, device)
        weight.source = source
        weight.splits = splits
        weight._local_shape = tuple(layouts.local_shape(shape, splits))
        subclasses.mark_as_parameter(weight)
        return weight

    @property
    def local(self) -> Tensor:  # type: ignore[override]
        """This rank's part of the parameter, through which gradients flow."""
        local = compat.to_local(self.source())
        if local.shape != self._local_shape:
            raise OarlockError(
                "A weight that mesh.shard has sharded was used outside a call of the model."
            )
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
        self._source_version = compat.version_of(self._source.local)
        self._whole_version = compat.version_of(self.whole)

    def refresh(self) -> None:
        """Brings the copy up to date, if the split tensor has been written to."""
        if compat.version_of(self._source.local) != self._source_version:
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


def wrap(local: Tensor, splits: Layout) -> Tensor:
    """Returns the tensor of which this rank holds `local`. Without splits that is `local`."""
    if not splits:
        return local
    if len(splits) > 1 and splits[0].axis.kind != "tensor":
        splits = splits[::-1]
    return make_split_tensor(local, splits)


def make_split_tensor(
    local: Tensor, splits: Layout, shape: Any = None, strides: Any = None
) -> SplitTensor:
    """Returns a `SplitTensor`, even without splits. Only the compiler gives a shape and strides."""
    if shape is None:
        shape = whole_shape(local, splits)
        strides = None if local.is_contiguous() else _dense_strides(shape, local)
    result = subclasses.make_wrapper(SplitTensor, shape, strides, local, local.device)
    result.local = local
    result.splits = splits
    if state.made is not None and not subclasses.is_traced(local):
        state.made.append(weakref.ref(result))
    return result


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


def _version_of(tensor: Tensor) -> int:
    return compat.version_of(tensor.local if isinstance(tensor, SplitTensor) else tensor)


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

    All ranks of the tensor and context axes have to call it together.
    """
    return local_part(tensor, ())


def all_whole(value: Any) -> Any:
    """Returns a value in which each split tensor has been replaced with a plain one."""
    if not any(isinstance(leaf, SplitTensor) for leaf in compat.tree_leaves(value)):
        return value
    return compat.tree_map(lambda x: whole(x) if isinstance(x, SplitTensor) else x, value)
