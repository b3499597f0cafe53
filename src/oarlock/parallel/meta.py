"""Builds a model without memory for its parameters, and fills each rank's shards afterwards."""

import contextlib
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from oarlock import compat
from oarlock.mesh.parts import part_of, whole_of
from oarlock.random.seeds import derive, seed_generators


@contextlib.contextmanager
def parameters_on_meta() -> Iterator[None]:
    """Buffers and plain tensors stay real, so rotary tables and masks are right by construction."""

    def to_meta(_module: nn.Module, _name: str, parameter: nn.Parameter) -> Any:
        if parameter.is_meta:
            return None  # It is being tied.
        return nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with register_module_parameter_registration_hook(to_meta):
        yield


@contextlib.contextmanager
def hidden(parameters: Iterable[tuple[nn.Module, str]]) -> Iterator[None]:
    """Takes these out of their modules meanwhile, away from code that goes through them all."""
    slots = [(compat.tensor_tables(module)[0], name) for module, name in parameters]
    taken = [table.pop(name) for table, name in slots]
    try:
        yield
    finally:
        for (table, name), parameter in zip(slots, taken, strict=True):
            table[name] = parameter


def allocate(model: nn.Module, device: torch.device, buffer_device: torch.device) -> list[str]:
    """Like `to_empty`, but keeps ties and real buffers. Returns the names of what has no values."""
    empty = []
    for name, parameter in model.named_parameters():
        if parameter.is_meta:
            real = nn.Parameter(torch.empty_like(parameter, device=device), parameter.requires_grad)
            torch.utils.swap_tensors(parameter, real)
            empty.append(name)
    for name, buffer in model.named_buffers():
        if buffer.is_meta:
            torch.utils.swap_tensors(buffer, torch.empty_like(buffer, device=buffer_device))
            empty.append(name)
    return empty


@dataclass(eq=False)
class _Page:
    """A whole tensor on the host that has memory only while it is in use."""

    name: str
    home: Tensor | None
    """None for one of another pipeline stage, which is made only to keep the draws the same."""
    whole: Tensor
    was_written: bool = False
    has_gaps: bool = True

    def load(self) -> None:
        self.whole.untyped_storage().resize_(self.whole.nbytes)
        if self.was_written and self.home is not None:
            self.whole.data.copy_(whole_of(self.home))
        else:
            self.whole.data.fill_(math.nan if self.whole.is_floating_point() else 0)

    def store(self) -> None:
        if self.home is not None:
            self.has_gaps = not self.was_written or bool(self.whole.data.isnan().any())
            part_of(self.home).copy_from(self.whole.data)
        self.whole.untyped_storage().resize_(0)


class _Pager(compat.TorchDispatchMode):
    """Gives memory to the pages that an operator touches, and takes it from the others."""

    def __init__(self, pages: list[_Page]) -> None:
        super().__init__()
        self._pages = {page.whole.untyped_storage(): page for page in pages}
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

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if touched := self._pages_in((args, kwargs)):
            self.keep_only(touched)
            for page in self._pages_in(compat.written_arguments(operator, args, kwargs)):
                page.was_written = True
        return operator(*args, **kwargs)


def _children_first(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    for name, child in module.named_children():
        yield from _children_first(child, f"{path}.{name}".lstrip("."))
    yield path, module


def _page(name: str, like: Tensor, home: Tensor | None) -> _Page:
    # In fp32 even for an fp64 run, as a constructor would make it.
    whole = torch.empty(like.shape, dtype=torch.float32 if like.is_floating_point() else like.dtype)
    whole.untyped_storage().resize_(0)
    whole = nn.Parameter(whole, like.requires_grad) if isinstance(like, nn.Parameter) else whole
    return _Page(name, home, whole, has_gaps=home is not None)


@torch.no_grad()
def reset_parameters(
    model: nn.Module, names: Mapping[str, str], empty: Mapping[str, Tensor], seed: int
) -> list[str]:
    """Runs every `reset_parameters`, children first, on whole tensors and one at a time.

    So the methods need know nothing of shards, and give the same values on every layout.
    Returns the names of those tensors in `empty` that are still not filled.
    """
    pages: dict[str, _Page] = {}
    slots, originals, concerned = [], [], set()
    for path, module in model.named_modules():
        for table in compat.tensor_tables(module):
            for own_name, tensor in table.items():
                name = f"{path}.{own_name}".lstrip(".")
                name = names.get(name, name)
                if tensor is not None and (name in empty or tensor.is_meta):
                    pages[name] = pages.get(name) or _page(name, tensor, empty.get(name))
                    slots.append((table, own_name, pages[name]))
                    originals.append(tensor)
                    concerned |= {module} if name in empty else set()
    storages = {page: page.whole.untyped_storage() for page in pages.values()}
    for table, name, page in slots:
        table[name] = page.whole
    pager = _Pager(list(pages.values()))
    for path, module in _children_first(model):
        if (reset := compat.reset_method(module)) and not concerned.isdisjoint(module.modules()):
            seed_generators(derive(seed, "reset", path))
            with pager:
                reset()
            pager.keep_only([])
            _adopt_replacements(slots, storages, pager)
    for (table, name, _), tensor in zip(slots, originals, strict=True):
        table[name] = tensor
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
