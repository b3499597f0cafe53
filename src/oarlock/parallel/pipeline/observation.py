"""Watches one call of the whole model's `forward`, for `tracing`.

It sees every operator, also within the links, and knows a tensor by its storage. So it notices a
use however the tensor got there: as an argument, in a cache, or through a closure.
"""

import bisect
import contextlib
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from oarlock import compat
from oarlock.compat import tracing
from oarlock.compat.flops import operator_flops
from oarlock.compat.graph_walk import dry_run_backward
from oarlock.parallel.pipeline.interception import Call, Interceptor, ModelMap, tensors_in
from oarlock.parallel.pipeline.stand_ins import NEEDS_NO_VALUES
from oarlock.parallel.pipeline.tape import Tape

OUTPUT = "the output"
"""Stands for the end of `forward`, where a call of a link is expected."""

_DIFFERENTIATORS = (torch.autograd.grad, torch.autograd.backward, Tensor.backward)


class Observation(Interceptor):
    """What one pass has done. Each event is filed under the latest call of a link before it.

    Args:
        module: The model.
        model: Its modules and links.
        earlier: The observation of the pass before, if what that has left behind is to be followed.

    Attributes:
        calls: The path of each call of a link, in order, by the call's name.
        costs: The floating-point operations of each call, with those of its backward pass.
        value_uses: For each origin, the calls during which its values were used.
        link_uses: For each link, the calls during which other code used its tensors.
        tensor_uses: For each parameter and buffer, the calls during which it was used.
        tensor_writes: For each parameter and buffer, the calls during which it was changed.
        hidden_uses: Two calls, for each result with a gradient that has got from one to the other
            in a way that no tape records.
        carried_uses: For each tensor that the earlier pass has made or changed, the call that did
            so, whether that was within a link, and the call that has used it in this pass.
        differentiations: The calls after which `forward` itself has called autograd.
        batch_readers: The calls that were given a part of the batch.
        only_calls_links: Whether `forward` has run no operation of its own.
    """

    def __init__(
        self, module: nn.Module, model: ModelMap, earlier: "Observation | None" = None
    ) -> None:
        super().__init__(model, Tape(model.modules, torch.device("cpu"), lambda origin: None))
        self.calls: dict[str, str] = {}
        self.costs: Counter[str] = Counter()
        self.value_uses: dict[str, set[str]] = defaultdict(set)
        self.link_uses: dict[str, set[str]] = defaultdict(set)
        self.tensor_uses: dict[str, set[str]] = defaultdict(set)
        self.tensor_writes: dict[str, set[str]] = defaultdict(set)
        self.hidden_uses: set[tuple[str, str]] = set()
        self.carried_uses: set[tuple[str, bool, str]] = set()
        self.differentiations: set[str] = set()
        self.batch_readers: set[str] = set()
        self.only_calls_links = True
        self._module = module
        self._running_link: str | None = None
        self._is_in_backward = False
        self._batch_ids: set[int] = set()
        self._first_nodes: list[int] = []  # The number of each call's first autograd node.
        # These are keyed by storages, which they thereby keep alive.
        self._names: dict[object, list[str]] = defaultdict(list)
        self._links_holding: dict[object, set[str]] = defaultdict(set)
        self._origins: dict[object, set[str]] = defaultdict(set)
        self._made_during: dict[object, tuple[str, str | None]] = {}
        self._made_earlier = {} if earlier is None else earlier._made_during

        for name, tensor in _state_of(module):
            self._names[_storage_of(tensor)].append(name)
        for path, link in model.links.items():
            self.tape.state.update(map(id, link.buffers()))
            for _, tensor in _state_of(link):
                self._links_holding[_storage_of(tensor)].add(path)

    def watch(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Calls the model. In a first pass, it also counts the operations of the backward pass."""
        fields = [*args, *(value for name, value in kwargs.items() if name != "context")]
        self._batch_ids = set(map(id, [*fields, *compat.tree_leaves(fields)])) - {id(None)}
        buffers = dict(self._module.named_buffers())
        with _OperatorWatcher(self._see_operator):
            with self.active():
                output = self._module(*args, **kwargs)
            for name, buffer in self._module.named_buffers():
                if buffer is not buffers.get(name, buffer):
                    call, _ = self._made_during.get(_storage_of(buffer), (self.latest_call, None))
                    self.tensor_writes[name].add(call)
            for tensor in tensors_in([output]):
                for origin in self._origins.get(_storage_of(tensor), ()):
                    self.value_uses[origin].add(OUTPUT)
            if not self._made_earlier:
                self._count_backward([t for t in tensors_in([output]) if t.grad_fn is not None])

    def call_link(self, call: Call) -> Any:
        """Runs a link, and notes what it is given and what it makes."""
        self.calls[self.latest_call] = call.name
        self._first_nodes.append(tracing.next_sequence_number())
        given = [*call.args, *call.kwargs.values()]
        if not self._batch_ids.isdisjoint(map(id, [*given, *compat.tree_leaves(given)])):
            self.batch_readers.add(self.latest_call)
        self._running_link = call.name
        try:
            return self._record(self.record_link, call)
        finally:
            self._running_link = None

    def is_learned(self, call: Call) -> bool:
        """Also notes that `forward` has run an operation on a tensor."""
        self.only_calls_links &= next(call.tensors(), None) is None
        return super().is_learned(call)

    def call_operation(self, call: Call) -> Any:
        """Runs an operation, and notes what it is given and what it makes."""
        if call.function in _DIFFERENTIATORS:
            self.differentiations.add(self.latest_call)
        return self._record(self.record_operation, call)

    def _record(self, record: Callable[[Call], Any], call: Call) -> Any:
        if self._running_link or call.name not in NEEDS_NO_VALUES:
            self._see_uses(call.tensors())
        first = len(self.tape.specs)
        result = record(call)
        for number, tensor in self.tape.live_values(first):
            origin = self.tape.specs[number].origin
            self._origins[_storage_of(tensor)].add(origin)
            self.value_uses[origin].add(self.latest_call)
        return result

    def _see_operator(self, operator: Any, args: Any, kwargs: Any, result: Any) -> None:
        self.costs[self.latest_call] += operator_flops(operator, args, kwargs, result)
        if self._is_in_backward:
            return
        if not operator.name().startswith("aten::new_"):
            self._see_uses(tensors_in((args, kwargs)))
        now = (self.latest_call, self._running_link)
        for tensor in tensors_in(compat.mutated_arguments(operator, args, kwargs)):
            self._made_during[_storage_of(tensor)] = now
            for name in self._names.get(_storage_of(tensor), ()):
                self.tensor_writes[name].add(self.latest_call)
        given = {_storage_of(tensor) for tensor in tensors_in((args, kwargs))}
        for tensor in tensors_in([result]):
            if _storage_of(tensor) not in given:  # It is no view.
                self._made_during[_storage_of(tensor)] = now

    def _see_uses(self, tensors: Iterable[Tensor]) -> None:
        call = self.latest_call
        for tensor in tensors:
            storage = _storage_of(tensor)
            for origin in self._origins.get(storage, ()):
                self.value_uses[origin].add(call)
            for name in self._names.get(storage, ()):
                self.tensor_uses[name].add(call)
            holders = self._links_holding.get(storage, ())
            if self._running_link not in holders:
                for holder in holders:
                    self.link_uses[holder].add(call)
            if storage in self._made_earlier and storage not in self._made_during:
                maker, link = self._made_earlier[storage]
                self.carried_uses.add((maker, link is not None, call))
            maker, link = self._made_during.get(storage, (call, None))
            is_recorded = storage in self._origins or storage in self._names
            if link and maker != call and tensor.requires_grad and not is_recorded:
                self.hidden_uses.add((maker, call))

    def _count_backward(self, outputs: list[Tensor]) -> None:
        """Adds the operations of the backward pass to the costs.

        The usual estimate, twice the operations of the forward pass, is wrong where weights are
        frozen or a loss is fused. So the operations are counted.
        """
        calls = ["", *self.calls]
        forward_costs = self.costs.copy()

        def before_node(node: Node) -> None:
            position = bisect.bisect_right(self._first_nodes, compat.node_sequence_number(node))
            self.latest_call = calls[position]

        self._is_in_backward = True
        try:
            dry_run_backward(outputs, before_node)
        except Exception:  # An operator may have no backward pass on this device.
            self.costs = forward_costs


class _OperatorWatcher(compat.TorchDispatchMode):
    """Shows a function each operator, with its arguments and its result."""

    def __init__(self, see: Callable[[Any, Any, Any, Any], None]) -> None:
        super().__init__()
        self._see = see

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = operator(*args, **kwargs)
        with compat.without_torch_functions():
            self._see(operator, args, kwargs, result)
        return result


def _state_of(module: nn.Module) -> Iterable[tuple[str, Tensor]]:
    return itertools.chain(module.named_parameters(), module.named_buffers())


def _storage_of(tensor: Tensor) -> object:
    """Returns an object that all the tensors which share memory have in common."""
    with contextlib.suppress(RuntimeError, NotImplementedError):  # A sparse tensor has no storage.
        return tensor.untyped_storage()
    return id(tensor)
