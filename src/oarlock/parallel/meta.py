"""Builds a model without memory for its parameters, and allocates each rank's shards.

Stands for the weight of a table that is too large to build whole, and refuses to be written.

Runs the model on the meta device in a fork, where a cache that it fills does no harm.
"""

import contextlib
import multiprocessing
import os
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import wait
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from oarlock import compat
from oarlock.distributed.child_processes import exit_with_parent
from oarlock.errors import InputError, OarlockError
from oarlock.settings.registry import format_error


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
def hide_parameters(parameters: Iterable[tuple[nn.Module, str]]) -> Iterator[None]:
    """Takes these out of their modules meanwhile, away from code that goes through them all."""
    slots = [(compat.parameter_and_buffer_dicts(module)[0], name) for module, name in parameters]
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


_HARMLESS = ("requires_grad_", "share_memory_")


def _refusal() -> InputError:
    return InputError(
        "the constructor writes to a table which is too large to be built whole, or is under "
        "meta_device. "
        "Give the table an init_std, or load it with init_from."
    )


class UnbuiltParameter(nn.Parameter):
    """A meta tensor that does not say so, because some of `nn.init` would pass over it."""

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name = function.__name__
        target = kwargs.get("out", args[0] if args else kwargs.get("tensor"))
        if function == Tensor.is_meta.__get__:  # type: ignore[attr-defined]
            return False
        is_in_place = name.endswith("_") and not name.endswith("__") and name not in _HARMLESS
        is_written = is_in_place or name == "__setitem__" or "out" in kwargs
        if function == Tensor.data.__set__:  # type: ignore[attr-defined]
            is_written = args[1].device.type != "meta"
        if is_written and isinstance(target, cls):
            raise _refusal()
        result = nn.Parameter.__torch_function__(function, types, args, kwargs)
        if (
            type(result) is Tensor
            and result.is_meta
            and (name in ("__get__", "detach") or compat.is_view(result))
        ):
            result.__class__ = cls
        return result


Result = TypeVar("Result")


class SubprocessFailure(Exception):
    """Most often the model reads values, which the meta device does not have."""


def run_in_subprocess(work: Callable[[], Result], seconds: float | None = None) -> Result:
    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe(duplex=False)

    def answer() -> None:
        try:
            exit_with_parent()
            torch.set_num_threads(1)  # The parent's threads are not here.
            with torch.autograd.set_multithreading_enabled(False):
                writer.send(work())
        except Exception as error:
            writer.send(
                error if isinstance(error, OarlockError) else SubprocessFailure(format_error(error))
            )
        finally:
            os._exit(0)

    process = context.Process(target=answer)
    with reader, writer:
        process.start()
        try:
            is_done = reader in wait([reader, process.sentinel], seconds)
            result = reader.recv() if is_done else SubprocessFailure("it gave no result")
        finally:
            process.kill()
            process.join()
    if isinstance(result, Exception):
        raise result
    return result
