"""Builds and runs a model on the meta device, where tensors have shapes but no memory.

A model that is too large for one rank is constructed under `parameters_on_meta`. After it has been
split, `allocate` gives memory to this rank's shards, and `sharded_init` or a checkpoint fills them.
`run_in_subprocess` runs a model on the meta device without side effects, to trace or measure it.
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

Result = TypeVar("Result")

# These methods are named like in-place operators, but change no values.
_HARMLESS_IN_PLACE = ("requires_grad_", "share_memory_")


@contextlib.contextmanager
def parameters_on_meta() -> Iterator[None]:
    """Moves each parameter to the meta device when a module registers it.

    Buffers and plain tensors stay real, so rotary tables and masks get their values from the
    constructor as usual.
    """

    # The hook may return a replacement, although PyTorch's annotation says that it returns None.
    def to_meta(_module: nn.Module, _name: str, parameter: nn.Parameter) -> Any:
        if parameter.is_meta:
            return None  # It is being tied to another layer, and a copy would break the tie.
        return nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with register_module_parameter_registration_hook(to_meta):
        yield


@contextlib.contextmanager
def hide_parameters(parameters: Iterable[tuple[nn.Module, str]]) -> Iterator[None]:
    """Takes parameters out of their modules for a `with` block, so that `parameters()` omits them.

    Each item of `parameters` is a module and the name of a parameter in that module.
    """
    slots = [(compat.parameter_and_buffer_dicts(module)[0], name) for module, name in parameters]
    hidden = [registry.pop(name) for registry, name in slots]
    try:
        yield
    finally:
        for (registry, name), parameter in zip(slots, hidden, strict=True):
            registry[name] = parameter


def allocate(model: nn.Module, device: torch.device, buffer_device: torch.device) -> list[str]:
    """Gives uninitialised memory to the model's meta tensors, and returns their names.

    Unlike `Module.to_empty`, it keeps weights tied, and leaves real tensors alone.
    """
    allocated = []
    for name, parameter in model.named_parameters():
        if parameter.is_meta:
            real = nn.Parameter(torch.empty_like(parameter, device=device), parameter.requires_grad)
            torch.utils.swap_tensors(parameter, real)
            allocated.append(name)
    for name, buffer in model.named_buffers():
        if buffer.is_meta:
            torch.utils.swap_tensors(buffer, torch.empty_like(buffer, device=buffer_device))
            allocated.append(name)
    return allocated


class UnbuiltParameter(nn.Parameter):
    """The weight of an embedding table that is too large to build whole. It raises if written to.

    It is a meta tensor, so a value that the model's constructor wrote would be silently lost. Its
    `is_meta` is False, because some functions of `nn.init` would otherwise skip it without writing.
    """

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function == Tensor.is_meta.__get__:  # type: ignore[attr-defined]
            return False
        if isinstance(_written_tensor(function, args, kwargs), cls):
            raise InputError(
                "the constructor writes to a table which is too large to be built whole, or is "
                "under meta_device. Give the table an init_std, or load it with init_from."
            )
        result = nn.Parameter.__torch_function__(function, types, args, kwargs)
        if type(result) is Tensor and result.is_meta:
            # A write through an alias, such as `.data`, `.detach()` or a view, has to raise too.
            is_alias = function.__name__ in ("__get__", "detach") or compat.is_view(result)
            if is_alias:
                result.__class__ = cls
        return result


def _written_tensor(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
    """Returns the argument that a PyTorch function writes values to, or None if there is none."""
    name = function.__name__
    if function == Tensor.data.__set__:  # type: ignore[attr-defined]
        return args[0] if args[1].device.type != "meta" else None
    if "out" in kwargs:
        return kwargs["out"]
    is_in_place = name.endswith("_") and not name.endswith("__") and name not in _HARMLESS_IN_PLACE
    if is_in_place or name == "__setitem__":
        return args[0] if args else kwargs.get("tensor")
    return None


class SubprocessFailure(Exception):
    """A function failed under `run_in_subprocess`, or gave no result.

    Most often the model has read values from a tensor, which the meta device does not have.
    """


def run_in_subprocess(work: Callable[[], Result], seconds: float | None = None) -> Result:
    """Calls `work` in a forked process, and returns its result, which must be picklable.

    A model that runs on the meta device may fill global caches with meta tensors. The fork keeps
    those tensors out of the calling process.

    Raises:
        OarlockError: If `work` raises one.
        SubprocessFailure: If `work` raises anything else, dies, or takes longer than `seconds`.
    """
    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe(duplex=False)

    def run_in_child() -> None:
        try:
            exit_with_parent()
            torch.set_num_threads(1)  # A fork does not have the parent's threads.
            with torch.autograd.set_multithreading_enabled(False):
                writer.send(work())
        except OarlockError as error:
            writer.send(error)
        except Exception as error:
            writer.send(SubprocessFailure(format_error(error)))
        finally:
            os._exit(0)

    process = context.Process(target=run_in_child)
    with reader, writer:
        process.start()
        try:
            has_result = reader in wait([reader, process.sentinel], seconds)
            result = reader.recv() if has_result else SubprocessFailure("it gave no result")
        finally:
            process.kill()
            process.join()
    if isinstance(result, Exception):
        raise result
    return result
