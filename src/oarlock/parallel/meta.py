"""Builds a model without memory for its parameters, and fills each rank's shards afterwards."""

import contextlib
import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from oarlock import compat
from oarlock.errors import InputError, listing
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
    home: Tensor
    whole: Tensor
    was_written: bool = False
    has_gaps: bool = True

    def load(self) -> None:
        self.whole.untyped_storage().resize_(self.whole.nbytes)
        home: Any = self.home.detach()
        if self.was_written:
            self.whole.data.copy_(home if compat.local(home) is home else home.full_tensor())
        else:
            self.whole.data.fill_(math.nan if self.whole.is_floating_point() else 0)

    def store(self) -> None:
        part, whole = compat.local(self.home), self.whole.data
        self.has_gaps = not self.was_written or bool(whole.isnan().any())
        for dimension, start in enumerate(compat.local_offset(self.home)):
            whole = whole.narrow(dimension, start if part.numel() else 0, part.shape[dimension])
        part.data.copy_(whole)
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


@torch.no_grad()
def reset_parameters(
    model: nn.Module, empty: list[str], seed: int, to_be_loaded: Collection[str]
) -> None:
    """Runs every `reset_parameters`, children first, on whole tensors and one at a time.

    So the methods need know nothing of shards, and give the same values on every layout.
    """
    if all(name in to_be_loaded for name in empty):
        return
    homes = dict(model.named_parameters()) | dict(model.named_buffers())
    pages = {}
    for name in empty:
        home = homes[name]
        # In fp32 even for an fp64 run, as a constructor would make it.
        whole = torch.empty(
            home.shape, dtype=torch.float32 if home.is_floating_point() else home.dtype
        )
        whole.untyped_storage().resize_(0)
        whole = nn.Parameter(whole, home.requires_grad) if isinstance(home, nn.Parameter) else whole
        pages[home] = _Page(name, home, whole)
    tables = [table for module in model.modules() for table in compat.tensor_tables(module)]
    slots = [(table, n, pages[t]) for table in tables for n, t in table.items() if t in pages]
    storages = {page: page.whole.untyped_storage() for page in pages.values()}
    for table, name, page in slots:
        table[name] = page.whole
    pager = _Pager(list(pages.values()))
    for path, module in _children_first(model):
        if reset := compat.reset_method(module):
            seed_generators(derive(seed, "reset", path))
            with pager:
                reset()
            pager.keep_only([])
            _adopt_replacements(slots, storages, pager)
    for table, name, page in slots:
        table[name] = page.home
    if missing := [
        page.name for page in pages.values() if page.has_gaps and page.name not in to_be_loaded
    ]:
        raise InputError(
            f"meta_device: no reset_parameters method gives values to {listing(missing)}. "
            "Add one to the module that holds each, load them with init_from, "
            "or build with meta_device=false."
        )


def _adopt_replacements(slots: list[Any], storages: dict[_Page, Any], pager: _Pager) -> None:
    """A method may assign a new tensor, or new `.data`, where most write in place."""
    for table, name, page in slots:
        found = table[name]
        if found.untyped_storage() is not storages[page]:
            values = found.data
            page.whole.data = page.whole.data.new_empty(0).set_(storages[page], 0, page.home.shape)
            table[name] = page.whole
            with pager:
                page.whole.copy_(values)
            pager.keep_only([])
