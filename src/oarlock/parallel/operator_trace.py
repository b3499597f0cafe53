"""Records the operators of a forward pass on the meta device, and pairs two such records.

One pass is of the whole model on whole sequences, and the other is of what the first rank would
run. Where a tensor's shape differs between the two, the rank has only a part of it. `split_rules`
then checks what each operator does with such a part.
"""

import functools
import os
import sys
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from oarlock import compat
from oarlock.distributed import collectives
from oarlock.nn import lora
from oarlock.nn.experts import MixtureOfExperts
from oarlock.nn.loss import LinearCrossEntropy
from oarlock.nn.table import Table
from oarlock.parallel import sequence_parallel, tensor_parallel
from oarlock.parallel.plan import ResolvedPlan

COLUMNS = "plan.columns"
ROWS = "plan.rows"
OUTPUT = "the model's output"
"""The names of the calls that are no operators, but mark a place in the pass."""

_TORCH_FOLDER = f"{Path(torch.__file__).parent}{os.sep}"
_SPLIT_AWARE_LAYERS = (MixtureOfExperts, LinearCrossEntropy, Table, compat.BatchNorm)
_SPLIT_AWARE_FILES = {
    module.__file__ for module in (collectives, lora, sequence_parallel, tensor_parallel)
}
_SYNONYMS = {
    "unsafe_view": "view",
    "reshape_alias": "view",
    "split_with_sizes": "split",
    "unsafe_split": "split",
}
# A pass that asks for more values than this is taken to be in a loop that only real ones would end.
_MAX_STAND_INS = 1000


@dataclass(eq=False)
class Value:
    """A tensor, as one operator has left it.

    Attributes:
        storage: Identifies its memory, which its views share.
        whole_shape: Its shape in the whole pass, if `pair_traces` has found that.
    """

    shape: tuple[int, ...]
    is_float: bool
    storage: Hashable
    whole_shape: tuple[int, ...] | None = None

    @property
    def split_dims(self) -> list[int]:
        """The dimensions of which a rank is known to have only a part."""
        sizes = zip(self.shape, self.whole_shape or (), strict=False)
        return [dim for dim, (local, whole) in enumerate(sizes) if local != whole]


@dataclass
class Call:
    """One call of an operator.

    Attributes:
        name: The operator's name, without underscores at its ends.
        module: The path of the innermost module that was running.
        file: The file of the innermost code outside PyTorch, of which `line` is the line.
        arguments: The arguments that are no tensors, by name.
        is_in_place: Whether it writes to its first input.
        is_pointwise: Whether it works element by element.
        knows_split: Whether it is part of a layer that takes care of the split itself.
        whole_arguments: The `arguments` in the whole pass, if `pair_traces` has found them.
    """

    name: str
    module: str
    inputs: list[Value]
    outputs: list[Value]
    file: str = ""
    line: int = 0
    arguments: dict[str, Any] = field(default_factory=dict)
    is_in_place: bool = False
    is_pointwise: bool = False
    knows_split: bool = False
    whole_arguments: dict[str, Any] | None = None


class OperatorRecorder(compat.TorchDispatchMode):
    """Records a pass of a model on the meta device, for which it adds hooks to that model.

    Code that reads a number from a tensor gets a stand-in, so that more models run to their end.

    Args:
        split_aware: The classes of further layers that take care of the split themselves.
    """

    def __init__(self, model: nn.Module, plan: ResolvedPlan, split_aware: tuple[type, ...]) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self._split_aware = (*_SPLIT_AWARE_LAYERS, *split_aware)
        self._modules: list[tuple[str, nn.Module]] = []
        self._stand_ins = 0
        # The tensors are kept, so that their ids cannot be used again.
        self._values: dict[int, tuple[Tensor, Value]] = {}
        for path, module in model.named_modules():
            module.register_forward_pre_hook(functools.partial(self._enter, path))
            module.register_forward_hook(self._leave)
        for path in plan.columns:
            mark = functools.partial(self._mark_output, COLUMNS, path)
            model.get_submodule(path).register_forward_hook(mark)
        for path in plan.rows:
            mark = functools.partial(self._mark_input, ROWS, path)
            model.get_submodule(path).register_forward_pre_hook(mark)
        model.register_forward_hook(functools.partial(self._mark_output, OUTPUT, ""))

    def _enter(self, path: str, module: nn.Module, _args: object) -> None:
        self._modules.append((path, module))

    def _leave(self, *_: object) -> None:
        self._modules.pop()

    def _mark_input(self, name: str, path: str, _module: nn.Module, args: object) -> None:
        self.calls.append(Call(name, path, self._values_in(args), []))

    def _mark_output(self, name: str, path: str, module: nn.Module, _: object, output: Any) -> None:
        self._mark_input(name, path, module, (output, getattr(output, "__dict__", None)))

    def _values_in(self, nested: object, are_new: bool = False) -> list[Value]:
        values = []
        for leaf in compat.tree_leaves(nested):
            if isinstance(leaf, Tensor):
                if are_new or id(leaf) not in self._values:
                    storage = leaf.untyped_storage() if leaf.layout == torch.strided else object()
                    value = Value(tuple(leaf.shape), leaf.is_floating_point(), storage)
                    self._values[id(leaf)] = (leaf, value)
                values.append(self._values[id(leaf)][1])
        return values

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if operator.overloadpacket is compat.local_scalar_dense and args[0].is_meta:
            return self._stand_in(args[0])
        inputs = self._values_in((args, kwargs))
        if any(isinstance(arg, Tensor) and arg.is_meta for arg in args):
            # A tensor that the model keeps in a plain attribute has stayed on the CPU.
            args = [arg.to("meta") if isinstance(arg, Tensor) else arg for arg in args]
        result = operator(*args, **kwargs)

        frame = sys._getframe(1)
        while frame.f_back and frame.f_code.co_filename.startswith(_TORCH_FOLDER):
            frame = frame.f_back
        file = frame.f_code.co_filename
        in_aware_layer = any(isinstance(module, self._split_aware) for _, module in self._modules)
        name = operator.overloadpacket.__name__
        arguments = compat.named_arguments(operator, args, kwargs)
        call = Call(
            name=_SYNONYMS.get(name.strip("_"), name.strip("_")),
            module=self._modules[-1][0] if self._modules else "",
            inputs=inputs,
            outputs=self._values_in(result, are_new=True),
            file=file,
            line=frame.f_lineno,
            arguments={n: item for n, item in arguments.items() if not isinstance(item, Tensor)},
            is_in_place=name.endswith("_"),
            is_pointwise=torch.Tag.pointwise in operator.tags,
            knows_split=in_aware_layer or file in _SPLIT_AWARE_FILES,
        )
        self.calls.append(call)
        return result

    def _stand_in(self, tensor: Tensor) -> float:
        self._stand_ins += 1
        if self._stand_ins > _MAX_STAND_INS:
            raise RuntimeError("The pass needs real values.")
        if tensor.dtype == torch.bool:
            return False
        return 0.5 if tensor.is_floating_point() else 1


def pair_traces(local: list[Call], whole: list[Call]) -> None:
    """Notes in a rank's calls what their shapes and arguments are in the whole pass.

    Calls are paired in order among those of one operator on one line of one module. If their
    numbers differ, as in a loop over the heads, they stay unpaired, and nothing is known of them.
    """
    whole_by_site = _by_site(whole)
    for site, calls in _by_site(local).items():
        if len(calls) != len(whole_by_site[site]):
            continue
        for call, other in zip(calls, whole_by_site[site], strict=True):
            values = call.inputs + call.outputs
            others = other.inputs + other.outputs
            if [len(value.shape) for value in values] == [len(value.shape) for value in others]:
                call.whole_arguments = other.arguments
                for value, in_whole in zip(values, others, strict=True):
                    value.whole_shape = value.whole_shape or in_whole.shape


def _by_site(calls: list[Call]) -> dict[Hashable, list[Call]]:
    by_site: dict[Hashable, list[Call]] = defaultdict(list)
    for call in calls:
        if not call.knows_split:
            dim = str(call.arguments.get("dim"))
            by_site[call.module, call.file, call.line, call.name, dim].append(call)
    return by_site
