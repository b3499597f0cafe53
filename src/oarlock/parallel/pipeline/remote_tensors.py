"""Notices when the task, or a stage, uses a tensor that belongs to another rank's stage.

The task runs on the last stage's rank, whose model has lost the other stages. A penalty over
`model.parameters()` would silently cover only that rank's weights, and a list from `prepare_model`
would hold weights that are never updated. So while the task runs, the model shows all its modules
again, and each tensor that this rank does not keep up to date is a `RemoteTensor`.

A use is only noted, and the pass goes on. All ranks can then refuse the run together.
"""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from oarlock import compat
from oarlock.errors import LayoutMismatch
from oarlock.parallel.weight_proxy import FACTORIES, METADATA

_ABSENT = object()


class RemoteTensor(nn.Parameter):
    """A tensor of another stage. It tells its `RemoteTensors` when its values are used."""

    _name: str
    _owner: "RemoteTensors | None" = None  # A copy has none.

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        return _call_function(function, types, args, kwargs or {})


@compat.disable_dynamo
def _call_function(function: Any, types: Any, args: tuple[Any, ...], kwargs: Any) -> Any:
    name = getattr(function, "__name__", "")
    if name == "__get__":
        name = function.__self__.__name__
    if name not in METADATA and name not in FACTORIES and name != "requires_grad":
        args, kwargs = compat.tree_map(_use, (args, kwargs))
    return nn.Parameter.__torch_function__(function, types, args, kwargs)


def _use(item: Any) -> Any:
    """Notes the use of a watched tensor, and returns an alias that keeps gradients away from it."""
    owner = item._owner if isinstance(item, RemoteTensor) else None
    if owner is None or not owner.is_watching:
        return item
    owner.used = owner.used or item._name
    alias = nn.Parameter.__torch_function__(Tensor.detach, (), (item,))
    return alias.requires_grad_(item.requires_grad)


class _Slot(NamedTuple):
    """Where a stand-in goes: in `holder[key]`, as long as that is still `original`."""

    holder: dict[str, Any]
    key: str
    original: object
    stand_in: RemoteTensor


class RemoteTensors:
    """The tensors that other ranks' stages have, as this rank sees them.

    Attributes:
        used: The name of the first of them that has been used within `watching`, if any has.
        is_watching: Whether a block of `watching` is running.
    """

    def __init__(self) -> None:
        self.used: str | None = None
        self.is_watching = False
        self._slots: list[_Slot] = []

    def mark(self, name: str, parameter: nn.Parameter) -> None:
        """Marks a weight that this rank gives up, in case the user's code has kept it."""
        if type(parameter) is nn.Parameter:
            parameter.__class__ = RemoteTensor
            vars(parameter).update(_name=name, _owner=self)

    def add_stand_in(
        self, path: str, holder: dict[str, Any], key: str, like: Tensor, device: torch.device
    ) -> None:
        """Has `holder[key]` be a `RemoteTensor` within `standing_in`, unless it is assigned to.

        `holder` has the parameters or the attributes of the module at `path`.
        """
        zero = torch.zeros((), dtype=like.dtype, device=device)
        stand_in = nn.Parameter(zero.expand(like.shape), like.requires_grad)
        self.mark(f"{path}.{key}".lstrip("."), stand_in)
        assert isinstance(stand_in, RemoteTensor)
        self._slots.append(_Slot(holder, key, holder.get(key, _ABSENT), stand_in))

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Notes the uses within a `with` block."""
        was_watching = self.is_watching
        self.is_watching = True
        try:
            yield
        finally:
            self.is_watching = was_watching

    @contextlib.contextmanager
    def standing_in(self) -> Iterator[None]:
        """Puts the stand-ins in their places for a `with` block."""
        slots = [slot for slot in self._slots if _holds(slot.holder, slot.key, slot.original)]
        for holder, key, _, stand_in in slots:
            holder[key] = stand_in
        try:
            yield
        finally:
            for holder, key, original, _ in slots:
                if original is _ABSENT:
                    holder.pop(key, None)
                else:
                    holder[key] = original

    def refuse_use(self) -> None:
        """Raises if this rank has used a tensor of another stage."""
        if self.used is not None:
            raise LayoutMismatch(
                f"mesh.pipeline would change the result: the task or a module uses {self.used}, "
                "which its rank does not keep up to date. The task runs on the last stage, and has "
                "only that stage's weights. Compute a penalty in the module of plan.chain that has "
                "the weights and return it through forward, use optimizer.weight_decay, or train "
                "without mesh.pipeline.\n"
                "To accept a result that depends on the layout, add 'layout_independent: false'.",
                self.used,
            )


def _holds(holder: Mapping[str, Any], key: str, value: object) -> bool:
    return holder.get(key, _ABSENT) is value
