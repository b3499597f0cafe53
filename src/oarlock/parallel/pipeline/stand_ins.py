"""The objects that take the place of those which only another rank's stage has.

A stand-in for a tensor has its shape, dtype and device, and reports any use of its values. So a
penalty over `model.parameters()` cannot silently cover only one rank's weights, and an activation
that was not sent cannot be mistaken for zeros.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from oarlock import compat
from oarlock.compat.fsdp import without_subclass_functions
from oarlock.errors import InputError, LayoutMismatch
from oarlock.parallel.weight_proxy import FACTORIES, METADATA

NEEDS_NO_VALUES = METADATA | FACTORIES | {"requires_grad"}
"""The attributes and methods that a stand-in can serve."""


def function_name(function: Any) -> str:
    """Returns the name of what `__torch_function__` is given: a function, or an attribute read."""
    name: str = getattr(function, "__name__", "")
    return function.__self__.__name__ if name == "__get__" else name


class StandIn(Tensor):
    """A tensor without memory. A use of its values is reported, and then gets zeros."""

    _on_use: Callable[[], None]

    @classmethod
    def make(
        cls,
        shape: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
        requires_grad: bool,
        on_use: Callable[[], None],
    ) -> "StandIn":
        """Returns a stand-in that calls `on_use` before each use of its values."""
        stand_in = compat.make_wrapper_subclass(cls, shape, dtype, device, requires_grad)
        stand_in._on_use = on_use
        return stand_in

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        call = _call_eagerly if torch.compiler.is_dynamo_compiling() else _call_on_stand_ins
        return call(function, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        # TorchScript and `autograd.Function` go round `__torch_function__`.
        args, kwargs = compat.tree_map(_zeros_for, (args, kwargs or {}))
        return operator(*args, **kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Tensor of another pipeline stage, of shape {list(self.shape)}"


def _call_on_stand_ins(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name = function_name(function)
    if name in FACTORIES:
        args = (torch.empty(0, dtype=args[0].dtype, device=args[0].device), *args[1:])
    if name in NEEDS_NO_VALUES or not any(map(_is_stand_in, compat.tree_leaves((args, kwargs)))):
        with without_subclass_functions():
            return function(*args, **kwargs)
    args, kwargs = compat.tree_map(_zeros_for, (args, kwargs))
    return function(*args, **kwargs)


_call_eagerly = compat.disable_dynamo(_call_on_stand_ins)


def _is_stand_in(item: object) -> bool:
    return isinstance(item, StandIn)


def _zeros_for(item: Any) -> Any:
    if not isinstance(item, StandIn):
        return item
    item._on_use()
    zeros = torch.zeros(item.shape, dtype=item.dtype, device=item.device)
    return zeros.requires_grad_(item.requires_grad).clone()


class Unsendable:
    """Stands for an object that cannot travel between ranks. It may only be passed on."""

    def __init__(self, description: str) -> None:
        self._description = description

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise InputError(
            f"mesh.pipeline: {self._description} is used on another stage, and cannot be sent "
            "there. Make it tensors, numbers or text, in containers or in objects of a Python "
            "class that is defined at the top of a module."
        )

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        self._refuse()

    __call__ = __getitem__ = __iter__ = __len__ = __bool__ = _refuse


class RemoteParameter(nn.Parameter):
    """A weight of another stage. It tells its `RemoteTensors` when its values are used."""

    _name: str
    _owner: "RemoteTensors | None" = None  # A copy has none.

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        return _call_on_parameters(function, types, args, kwargs or {})


@compat.disable_dynamo
def _call_on_parameters(function: Any, types: Any, args: tuple[Any, ...], kwargs: Any) -> Any:
    if function_name(function) not in NEEDS_NO_VALUES:
        args, kwargs = compat.tree_map(_use, (args, kwargs))
    return nn.Parameter.__torch_function__(function, types, args, kwargs)


def _use(item: Any) -> Any:
    """Notes the use of a watched weight, and returns an alias that keeps gradients away from it."""
    owner = item._owner if isinstance(item, RemoteParameter) else None
    if owner is None or not owner.is_watching:
        return item
    owner.note_use(item._name)
    alias = nn.Parameter.__torch_function__(Tensor.detach, (), (item,))
    return alias.requires_grad_(item.requires_grad)


class _Slot(NamedTuple):
    """Where a stand-in goes, which is in `holder[key]`."""

    holder: dict[str, Any]
    key: str
    stand_in: Tensor


class RemoteTensors:
    """The weights and buffers that other ranks' stages have, as this rank sees them.

    A use is only noted, and the pass goes on. All ranks can then refuse the run together.

    Attributes:
        used: The name of the first of them that has been used within `standing_in`, if any has.
        is_watching: Whether a block of `standing_in` is running.
    """

    def __init__(self) -> None:
        self.used: str | None = None
        self.is_watching = False
        self._slots: list[_Slot] = []

    def note_use(self, name: str) -> None:
        """Notes that the values of a tensor have been used."""
        self.used = self.used or name

    def mark(self, name: str, parameter: nn.Parameter) -> None:
        """Marks a weight that this rank gives up, in case the user's code has kept it."""
        if type(parameter) is nn.Parameter:
            parameter.__class__ = RemoteParameter
            vars(parameter).update(_name=name, _owner=self)

    def add_stand_in(
        self, name: str, holder: dict[str, Any], like: Tensor, device: torch.device
    ) -> None:
        """Has a stand-in take the place of a tensor within `standing_in`.

        `holder` has the parameters or the buffers of the tensor's module.
        """
        stand_in: Tensor
        if isinstance(like, nn.Parameter):
            zero = torch.zeros((), dtype=like.dtype, device=device)
            stand_in = nn.Parameter(zero.expand(like.shape), like.requires_grad)
            self.mark(name, stand_in)
        else:
            on_use = functools.partial(self.note_use, name)
            stand_in = StandIn.make(like.shape, like.dtype, device, False, on_use)
        self._slots.append(_Slot(holder, name.rpartition(".")[2], stand_in))

    @contextlib.contextmanager
    def standing_in(self) -> Iterator[None]:
        """Puts the stand-ins in their places for a `with` block, and notes their uses."""
        originals = [holder[key] for holder, key, _ in self._slots]
        was_watching = self.is_watching
        self.is_watching = True
        for holder, key, stand_in in self._slots:
            holder[key] = stand_in
        try:
            yield
        finally:
            self.is_watching = was_watching
            for (holder, key, _), original in zip(self._slots, originals, strict=True):
                holder[key] = original

    def refuse_use_by_task(self) -> None:
        """Raises if the task has used a tensor of another stage."""
        if self.used is not None:
            raise LayoutMismatch(
                f"mesh.pipeline would change the result: the task uses {self.used}, which its rank "
                "does not keep up to date. The task runs on the last stage, and has only that "
                "stage's weights. Compute a penalty in the model, in the module that has the "
                "weights, use optimizer.weight_decay, or train without mesh.pipeline.\n"
                "To accept a result that depends on the layout, add 'layout_independent: false'.",
                self.used,
            )

    @contextlib.contextmanager
    def refusing_uses(self) -> Iterator[None]:
        """Is `standing_in` for the model's `forward`, and raises at its end after a use."""
        used_by_task = self.used
        self.used = None
        try:
            with self.standing_in():
                yield
            if self.used is not None:
                raise LayoutMismatch(
                    f"mesh.pipeline: forward uses {self.used} on a stage that does not hold it. "
                    "It did not do that in the first batch. Move the use into the module that has "
                    "the tensor, or set pipeline.cuts so that one stage has both.",
                    self.used,
                )
        finally:
            self.used = used_by_task
