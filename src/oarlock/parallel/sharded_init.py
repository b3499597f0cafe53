"""Runs a model's `reset_parameters` methods, which know nothing of shards, to fill a rank's shards.

The methods see whole tensors that have no memory. A write that treats each element alike, such as
`normal_` or `mul_`, is only noted, and in the end each rank carries it out on its own tiles. Any
other operator gets real whole tensors, on the host, for as long as it uses them.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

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
    unwritten,
    values_of,
)
from oarlock.random.seeds import derive_key, seed_generators

_aten = torch.ops.aten
_DRAWS = (_aten.normal_, _aten.uniform_, _aten.bernoulli_, _aten.exponential_, _aten.log_normal_)
_FILLS = (_aten.fill_, _aten.zero_)


@dataclass(eq=False)
class _Page:
    """A whole tensor on the host that has memory only while it is in use."""

    name: str
    home: Tensor | None
    """None for one of another pipeline stage, which is made only to keep the draws the same."""
    whole: Tensor
    writes: list[TileWrite] | None = field(default_factory=list)
    """They give its values. None once an operator has changed the real tensor."""
    has_gaps: bool = False

    def load(self) -> None:
        shape = self.whole.shape
        dtype = self.whole.dtype
        if self.writes:
            values = values_of(tuple(map(range, shape)), self.writes, shape, dtype)
        elif self.writes is None and self.home is not None:
            values = gather_full_tensor(self.home)
        else:
            values = unwritten((), dtype)
        self.whole.untyped_storage().resize_(self.whole.nbytes)
        self.whole.data.copy_(values)

    def store(self) -> None:
        if self.writes is None and self.home is not None:
            self.has_gaps = bool(self.whole.data.isnan().any())
            local_shard(self.home).copy_from(self.whole.data)
        self.whole.untyped_storage().resize_(0)

    def carry_out_writes(self) -> None:
        if self.writes is None or self.home is None:
            return
        self.has_gaps = not self.writes
        for piece in local_shard(self.home).pieces:
            box = box_at(piece.offsets, piece.tensor.shape)
            values = values_of(box, self.writes, self.whole.shape, self.whole.dtype)
            self.has_gaps |= bool(values.isnan().any())
            piece.tensor.copy_(values)


class _Pager(compat.TorchDispatchMode):
    """Notes writes to pages, or gives memory to those that an operator needs and to no others."""

    def __init__(self, pages: list[_Page], in_tiles: bool) -> None:
        super().__init__()
        self._pages = {page.whole.untyped_storage(): page for page in pages}
        self._in_tiles = in_tiles
        self._loaded: list[_Page] = []

    def _pages_in(self, values: Any) -> list[_Page]:
        tensors = [value for value in compat.tree_leaves(values) if isinstance(value, Tensor)]
        found = (self._pages.get(tensor.untyped_storage()) for tensor in tensors)
        return list(dict.fromkeys(page for page in found if page is not None))

    def keep_only(self, pages: list[_Page]) -> None:
        for page in self._loaded:
            if page not in pages:
                page.store()
        for page in pages:
            if page not in self._loaded:
                page.load()
        self._loaded = pages

    def _seed_from(self, generator: torch.Generator | None) -> int:
        """Each draw takes one number from its generator, whether it is noted or made at once."""
        source = generator or torch.default_generator
        return int(torch.randint(2**32, (), generator=source, device=source.device))

    def _note(
        self, target: Tensor, apply: TileOperation, seed: int | None, overwrites: bool
    ) -> bool:
        """Notes a write for later. Returns False if it has to be made on the real tensor."""
        page = self._pages[target.untyped_storage()]
        box = box_of_view(target, page.whole.shape)
        if box is None or target.dtype != page.whole.dtype:
            return False
        if overwrites and target.numel() == page.whole.numel():
            page.writes = []
        if page.writes is None:
            return False
        if page in self._loaded:
            self._loaded.remove(page)
            page.store()
        page.writes.append(TileWrite(box, apply, seed))
        return True

    def _is_elementwise_write(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> bool:
        """Whether it changes a page in place, from nothing but that and single numbers."""
        written = compat.mutated_arguments(operator, args, kwargs)
        others = [leaf for leaf in compat.tree_leaves((args[1:], kwargs)) if torch.is_tensor(leaf)]
        return (
            (operator.overloadpacket in _DRAWS + _FILLS or torch.Tag.pointwise in operator.tags)
            and len(written) == 1
            and written[0] is args[0]
            and not any(tensor.ndim for tensor in others)
            and not self._pages_in(others)
        )

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        touched = self._pages_in((args, kwargs))
        if not touched:
            return operator(*args, **kwargs)
        if operator.is_view:
            with _with_room([page for page in touched if page not in self._loaded]):
                return operator(*args, **kwargs)
        if self._in_tiles and self._is_elementwise_write(operator, args, kwargs):
            seed = None
            if operator.overloadpacket in _DRAWS:
                seed = self._seed_from(kwargs.get("generator"))
                kwargs = kwargs | {"generator": torch.Generator().manual_seed(seed)}
            overwrites = operator.overloadpacket in _DRAWS + _FILLS
            if self._note(args[0], _as_change(operator, args[1:], kwargs), seed, overwrites):
                return args[0]
        self.keep_only(touched)
        for page in self._pages_in(compat.mutated_arguments(operator, args, kwargs)):
            page.writes = None
        return operator(*args, **kwargs)

    def truncated_normal(self, plain: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """PyTorch draws again where a value is out of bounds, which would need the real tensor."""

        def draw(tensor: Tensor, *moments_and_bounds: float, generator: Any = None) -> Tensor:
            def apply(tile: Tensor, own: torch.Generator) -> Tensor:
                return plain(tile, *moments_and_bounds, generator=own)

            if not self._in_tiles or not self._pages_in(tensor):
                return apply(tensor, generator)
            seed = self._seed_from(generator)
            if self._note(tensor, apply, seed, overwrites=True):
                return tensor
            return apply(tensor, torch.Generator().manual_seed(seed))

        return draw


def _as_change(operator: Any, args: Any, kwargs: dict[str, Any]) -> TileOperation:
    """Binds an operator to copies of its other arguments, which the method may go on to change."""

    def copy(value: Any) -> Any:
        return value.to("cpu", copy=True) if isinstance(value, Tensor) else value

    args, kwargs = compat.tree_map(copy, (args, kwargs))

    def apply(tile: Tensor, generator: torch.Generator) -> None:
        own = {"generator": generator} if "generator" in kwargs else {}
        operator(tile, *args, **(kwargs | own))

    return apply


@contextlib.contextmanager
def _with_room(pages: list[_Page]) -> Iterator[None]:
    """A view has to lie within its storage. Memory that is never touched costs nothing."""
    for page in pages:
        page.whole.untyped_storage().resize_(page.whole.nbytes)
    try:
        yield
    finally:
        for page in pages:
            page.whole.untyped_storage().resize_(0)


def _resets(
    module: nn.Module, path: str = "", by_library: Callable[[nn.Module], None] | None = None
) -> Iterator[tuple[str, nn.Module, list[Callable[[], None]]]]:
    """Yields each module's, children first. A `transformers` model initialises all within it."""
    if is_transformers_model(module):
        by_library = compat.transformers_init_weights(module)
    for name, child in module.named_children():
        yield from _resets(child, f"{path}.{name}".lstrip("."), by_library)
    resets = [compat.reset_method(module), by_library and functools.partial(by_library, module)]
    yield path, module, list(filter(None, resets))


def _page(name: str, like: Tensor, home: Tensor | None) -> _Page:
    # In fp32 even for an fp64 run, as a constructor would make it.
    dtype = torch.float32 if like.is_floating_point() else like.dtype
    # Under `deterministic`, `torch.empty` would fill the whole tensor.
    whole = torch.empty(0, dtype=dtype, device="cpu")
    whole.untyped_storage().resize_(like.numel() * dtype.itemsize)
    whole = whole.as_strided((like.numel(),), (1,)).view(like.shape).detach()
    whole.untyped_storage().resize_(0)
    whole = nn.Parameter(whole, like.requires_grad) if isinstance(like, nn.Parameter) else whole
    return _Page(name, home, whole)


@torch.no_grad()
def reset_parameters(
    model: nn.Module,
    names: Mapping[str, str],
    empty: Mapping[str, Tensor],
    seed: int,
    in_tiles: bool,
) -> list[str]:
    """Runs every `reset_parameters`, children first, and returns what in `empty` is not filled.

    Without `in_tiles`, every operator gets whole tensors, and the values are others.
    """
    pages: dict[str, _Page] = {}
    slots = []
    originals = []
    concerned = set()
    of_library = {module for part in find_transformers_models(model) for module in part.modules()}
    for path, module in model.named_modules():
        for table in compat.parameter_and_buffer_dicts(module):
            for own_name, tensor in table.items():
                name = f"{path}.{own_name}".lstrip(".")
                first = names.get(name, name)
                if tensor is not None and (first in empty or tensor.is_meta):
                    # The library ties weights after it has initialised them, so the first counts.
                    name = name if module in of_library else first
                    home = empty.get(first) if name == first else None
                    pages[name] = pages.get(name) or _page(name, tensor, home)
                    slots.append((table, own_name, pages[name]))
                    originals.append(tensor)
                    concerned |= {module} if name in empty else set()
    storages = {page: page.whole.untyped_storage() for page in pages.values()}
    for table, name, page in slots:
        table[name] = page.whole
    pager = _Pager(list(pages.values()), in_tiles)
    for path, module, resets in _resets(model):
        if resets and not concerned.isdisjoint(module.modules()):
            seed_generators(derive_key(seed, "reset", path))
            with pager, compat.patch_trunc_normal(pager.truncated_normal):
                for reset in resets:
                    reset()
            pager.keep_only([])
            _adopt_replacements(slots, storages, pager)
    for (table, name, _), tensor in zip(slots, originals, strict=True):
        table[name] = tensor
    for page in pages.values():
        page.carry_out_writes()
    return [page.name for page in pages.values() if page.has_gaps]


def _adopt_replacements(slots: list[Any], storages: dict[_Page, Any], pager: _Pager) -> None:
    """A method may assign a new tensor, or new `.data`, where most write in place."""
    for table, name, page in slots:
        found = table[name]
        if found.untyped_storage() is not storages[page]:
            values = found.data
            page.whole.data = page.whole.data.new_empty(0).set_(storages[page], 0, values.shape)
            table[name] = page.whole
            with pager:
                page.whole.copy_(values)
            pager.keep_only([])
