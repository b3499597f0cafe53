"""Initialises a rank's shards by running the model's own `reset_parameters` methods.

Those methods know nothing of shards, and the whole model may not fit in memory. So while they run,
each uninitialised tensor is replaced with a whole tensor on the host that has no memory, and a
dispatch mode watches what the methods do to it:

- An elementwise write, such as `normal_` or `mul_`, is only recorded. In the end, each rank replays
  the recorded writes on its own shard (see `tiled_init`).
- Any other operator, such as those of `orthogonal_`, gets real whole tensors. Their memory is
  freed again once an operator needs other tensors.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from oarlock import compat
from oarlock.distributed.shards import gather_full_tensor, local_shard
from oarlock.io.transformers_models import find_transformers_models, is_transformers_model
from oarlock.parallel.tiled_init import (
    TileOperation,
    TileWrite,
    box_at,
    box_of_view,
    replay_writes,
    unwritten_tensor,
    whole_box,
)
from oarlock.random.seeds import derive_key, seed_generators

_aten = torch.ops.aten
_DRAWS = (_aten.normal_, _aten.uniform_, _aten.bernoulli_, _aten.exponential_, _aten.log_normal_)
_FILLS = (_aten.fill_, _aten.zero_)


@dataclass(eq=False)
class _VirtualTensor:
    """A whole tensor that stands in for a sharded one, and has memory only while it is in use.

    Attributes:
        name: The tensor's name in the whole model.
        target: The real, sharded tensor that gets the values. It is None if the values are dropped,
            as for a tensor of another pipeline stage. Such a tensor is still initialised, so that
            the other tensors get the same random numbers.
        whole: The tensor that the `reset_parameters` methods see.
        writes: The recorded writes that give the values. It becomes None once an operator has
            changed the real whole tensor, and from then on `target` holds the values.
        has_gaps: Whether some elements of `target` were never written.
    """

    name: str
    target: Tensor | None
    whole: Tensor
    writes: list[TileWrite] | None = field(default_factory=list)
    has_gaps: bool = False

    def materialise(self) -> None:
        """Gives the whole tensor memory, and fills in the values that it has so far."""
        shape = self.whole.shape
        dtype = self.whole.dtype
        if self.writes:
            values = replay_writes(whole_box(shape), self.writes, shape, dtype)
        elif self.writes is None and self.target is not None:
            values = gather_full_tensor(self.target)
        else:
            values = unwritten_tensor((), dtype)
        self.whole.untyped_storage().resize_(self.whole.nbytes)
        self.whole.data.copy_(values)

    def release(self) -> None:
        """Frees the whole tensor, after copying it to `target` if an operator has changed it."""
        if self.writes is None and self.target is not None:
            self.has_gaps = bool(self.whole.data.isnan().any())
            local_shard(self.target).copy_from(self.whole.data)
        self.whole.untyped_storage().resize_(0)

    def replay_on_shard(self) -> None:
        """Fills this rank's shard of the target from the recorded writes."""
        if self.writes is None or self.target is None:
            return
        self.has_gaps = not self.writes
        for piece in local_shard(self.target).pieces:
            box = box_at(piece.offsets, piece.tensor.shape)
            values = replay_writes(box, self.writes, self.whole.shape, self.whole.dtype)
            self.has_gaps |= bool(values.isnan().any())
            piece.tensor.copy_(values)


class _Slot(NamedTuple):
    """A module's parameter or buffer, which a virtual tensor replaces during initialisation.

    Attributes:
        registry: The module's dict of parameters, or its dict of buffers.
        key: The tensor's name in that dict.
    """

    module: nn.Module
    registry: dict[str, Any]
    key: str
    original: Tensor
    virtual: _VirtualTensor


class _InitMode(compat.TorchDispatchMode):
    """Records elementwise writes to virtual tensors, and materialises them for other operators.

    At any time, only the virtual tensors that the latest unrecorded operator needed have memory.
    With `in_tiles` false, nothing is recorded, and every operator gets real whole tensors.
    """

    def __init__(self, tensors: list[_VirtualTensor], in_tiles: bool) -> None:
        super().__init__()
        self._by_storage = {virtual.whole.untyped_storage(): virtual for virtual in tensors}
        self._in_tiles = in_tiles
        self._materialised: list[_VirtualTensor] = []

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        used = self._find_virtual((args, kwargs))
        if not used:
            return operator(*args, **kwargs)
        if operator.is_view:
            with _reserve_storage([each for each in used if each not in self._materialised]):
                return operator(*args, **kwargs)
        if self._in_tiles and self._is_elementwise_write(operator, args, kwargs):
            seed = None
            if operator.overloadpacket in _DRAWS:
                seed = _draw_seed(kwargs.get("generator"))
                kwargs = kwargs | {"generator": torch.Generator().manual_seed(seed)}
            overwrites = operator.overloadpacket in _DRAWS + _FILLS
            operation = _bind_operator(operator, args[1:], kwargs)
            if self._try_to_record(args[0], operation, seed, overwrites):
                return args[0]
        self.materialise_only(used)
        for virtual in self._find_virtual(compat.mutated_arguments(operator, args, kwargs)):
            virtual.writes = None
        return operator(*args, **kwargs)

    def _find_virtual(self, values: object) -> list[_VirtualTensor]:
        """Returns the virtual tensors that share storage with any tensor nested in `values`."""
        tensors = [value for value in compat.tree_leaves(values) if isinstance(value, Tensor)]
        found = (self._by_storage.get(tensor.untyped_storage()) for tensor in tensors)
        return list(dict.fromkeys(virtual for virtual in found if virtual is not None))

    def materialise_only(self, needed: list[_VirtualTensor]) -> None:
        """Gives memory to these virtual tensors, after releasing all others."""
        for virtual in self._materialised:
            if virtual not in needed:
                virtual.release()
        for virtual in needed:
            if virtual not in self._materialised:
                virtual.materialise()
        self._materialised = needed

    def _is_elementwise_write(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> bool:
        """Returns whether an operator is elementwise and in place, with no other tensor as input.

        Tensors of no dimensions are allowed as inputs, unless they are virtual.
        """
        written = compat.mutated_arguments(operator, args, kwargs)
        others = [leaf for leaf in compat.tree_leaves((args[1:], kwargs)) if torch.is_tensor(leaf)]
        return (
            (operator.overloadpacket in _DRAWS + _FILLS or torch.Tag.pointwise in operator.tags)
            and len(written) == 1
            and written[0] is args[0]
            and not any(tensor.ndim for tensor in others)
            and not self._find_virtual(others)
        )

    def _try_to_record(
        self, view: Tensor, apply: TileOperation, seed: int | None, overwrites: bool
    ) -> bool:
        """Records a write to a view of a virtual tensor.

        Returns False if it cannot be recorded, and so has to be made on the real whole tensor.
        `overwrites` says that the write ignores the previous values.
        """
        virtual = self._by_storage[view.untyped_storage()]
        box = box_of_view(view, virtual.whole.shape)
        if box is None or view.dtype != virtual.whole.dtype:
            return False
        if overwrites and view.numel() == virtual.whole.numel():
            virtual.writes = []
        if virtual.writes is None:
            return False
        if virtual in self._materialised:
            self._materialised.remove(virtual)
            virtual.release()
        virtual.writes.append(TileWrite(box, apply, seed))
        return True

    def wrap_trunc_normal(self, plain: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """Wraps PyTorch's truncated normal so that a call is recorded as a single write.

        PyTorch draws again wherever a value is out of bounds, which would need the real tensor.
        """

        def draw(tensor: Tensor, *moments_and_bounds: float, generator: Any = None) -> Tensor:
            def apply(tile: Tensor, tile_generator: torch.Generator) -> Tensor:
                return plain(tile, *moments_and_bounds, generator=tile_generator)

            if not self._in_tiles or not self._find_virtual(tensor):
                return apply(tensor, generator)
            seed = _draw_seed(generator)
            if self._try_to_record(tensor, apply, seed, overwrites=True):
                return tensor
            return apply(tensor, torch.Generator().manual_seed(seed))

        return draw


def _draw_seed(generator: torch.Generator | None) -> int:
    """Returns the seed of one random write.

    A write takes only this one number from `generator`, whether the write is recorded for later or
    carried out at once. So the writes after it get the same seeds in both cases.
    """
    source = generator or torch.default_generator
    return int(torch.randint(2**32, (), generator=source, device=source.device))


def _bind_operator(operator: Any, args: Any, kwargs: dict[str, Any]) -> TileOperation:
    """Binds an operator to copies of its other arguments, which the caller may go on to change."""

    def copy(value: object) -> object:
        return value.to("cpu", copy=True) if isinstance(value, Tensor) else value

    args, kwargs = compat.tree_map(copy, (args, kwargs))

    def apply(tile: Tensor, generator: torch.Generator) -> None:
        replaced = {"generator": generator} if "generator" in kwargs else {}
        operator(tile, *args, **(kwargs | replaced))

    return apply


@contextlib.contextmanager
def _reserve_storage(tensors: list[_VirtualTensor]) -> Iterator[None]:
    """Gives the tensors' storages their full size for a `with` block, so that views can be made.

    PyTorch refuses a view that extends past its storage. The memory is never touched, so the
    operating system does not have to provide it.
    """
    for virtual in tensors:
        virtual.whole.untyped_storage().resize_(virtual.whole.nbytes)
    try:
        yield
    finally:
        for virtual in tensors:
            virtual.whole.untyped_storage().resize_(0)


@torch.no_grad()
def reset_parameters(
    model: nn.Module,
    names: Mapping[str, str],
    empty: Mapping[str, Tensor],
    seed: int,
    in_tiles: bool,
) -> list[str]:
    """Fills this rank's uninitialised tensors by running each `reset_parameters`, children first.

    Args:
        model: The whole model. The parameters of other pipeline stages are on the meta device.
        names: Maps each name of a tied tensor to the first name that the tensor has in the model.
        empty: The tensors to fill, by name. A tied tensor is listed under its first name.
        seed: The run's seed. Each module's method gets a seed from this and the module's path.
        in_tiles: Whether elementwise writes are recorded and replayed. If not, every operator gets
            whole tensors, which gives other random values.

    Returns:
        The names of the tensors in `empty` that the methods did not fill completely.
    """
    slots = _find_slots(model, names, empty)
    tensors = list(dict.fromkeys(slot.virtual for slot in slots))
    modules_to_fill = {slot.module for slot in slots if slot.virtual.name in empty}
    storages = {virtual: virtual.whole.untyped_storage() for virtual in tensors}
    for slot in slots:
        slot.registry[slot.key] = slot.virtual.whole
    mode = _InitMode(tensors, in_tiles)
    for path, module, methods in _reset_methods(model):
        if methods and not modules_to_fill.isdisjoint(module.modules()):
            seed_generators(derive_key(seed, "reset", path))
            with mode, compat.patch_trunc_normal(mode.wrap_trunc_normal):
                for method in methods:
                    method()
            mode.materialise_only([])
            _adopt_replacements(slots, storages, mode)
    for slot in slots:
        slot.registry[slot.key] = slot.original
    for virtual in tensors:
        virtual.replay_on_shard()
    return [virtual.name for virtual in tensors if virtual.has_gaps]


def _find_slots(
    model: nn.Module, names: Mapping[str, str], empty: Mapping[str, Tensor]
) -> list[_Slot]:
    """Returns a slot with a virtual tensor for each parameter and buffer that has no values."""
    in_transformers = {m for part in find_transformers_models(model) for m in part.modules()}
    by_name: dict[str, _VirtualTensor] = {}
    slots = []
    for path, module in model.named_modules():
        for registry in compat.parameter_and_buffer_dicts(module):
            for key, tensor in registry.items():
                name = f"{path}.{key}".lstrip(".")
                first_name = names.get(name, name)
                if tensor is None or not (first_name in empty or tensor.is_meta):
                    continue
                # Tied tensors share a virtual tensor. But `transformers` ties weights only after
                # initialising them. So in its models each name gets a separate virtual tensor, and
                # the values that are kept are those of the first name.
                if module not in in_transformers:
                    name = first_name
                if name not in by_name:
                    target = empty.get(name) if name == first_name else None
                    by_name[name] = _VirtualTensor(name, target, _tensor_without_memory(tensor))
                slots.append(_Slot(module, registry, key, tensor, by_name[name]))
    return slots


def _tensor_without_memory(like: Tensor) -> Tensor:
    """Returns a host tensor with the whole shape of `like`, on a storage of no bytes."""
    # It is in fp32 even for an fp64 run, as a constructor would make it.
    dtype = torch.float32 if like.is_floating_point() else like.dtype
    # `torch.empty(like.shape)` would fill the whole tensor if deterministic algorithms are on.
    whole = torch.empty(0, dtype=dtype, device="cpu")
    whole.untyped_storage().resize_(like.numel() * dtype.itemsize)
    whole = whole.as_strided((like.numel(),), (1,)).view(like.shape).detach()
    whole.untyped_storage().resize_(0)
    return nn.Parameter(whole, like.requires_grad) if isinstance(like, nn.Parameter) else whole


def _reset_methods(
    module: nn.Module, path: str = "", transformers_init: Callable[[nn.Module], None] | None = None
) -> Iterator[tuple[str, nn.Module, list[Callable[[], None]]]]:
    """Yields the path, the module and its initialising methods for each module, children first.

    Within a `transformers` model, that model's initialiser follows each module's own method.
    """
    if is_transformers_model(module):
        transformers_init = compat.transformers_init_weights(module)
    for name, child in module.named_children():
        yield from _reset_methods(child, f"{path}.{name}".lstrip("."), transformers_init)
    methods = []
    own_method = compat.reset_method(module)
    if own_method:
        methods.append(own_method)
    if transformers_init:
        methods.append(functools.partial(transformers_init, module))
    yield path, module, methods


def _adopt_replacements(
    slots: list[_Slot], storages: Mapping[_VirtualTensor, torch.UntypedStorage], mode: _InitMode
) -> None:
    """Takes over the values where a method assigned a new tensor, or new `.data`, to a slot.

    The virtual tensor goes back into the slot, on its own storage, and the values are copied in.
    """
    for slot in slots:
        found = slot.registry[slot.key]
        whole = slot.virtual.whole
        storage = storages[slot.virtual]
        if found.untyped_storage() is not storage:
            values = found.data
            # PyTorch's annotations lack this form of `set_`, which gives contiguous strides.
            blank: Any = whole.data.new_empty(0)
            whole.data = blank.set_(storage, 0, values.shape)
            slot.registry[slot.key] = whole
            with mode:
                whole.copy_(values)
            mode.materialise_only([])
