"""Lets a model use the weights of an FSDP unit anywhere, and not only in the unit's `forward`.

FSDP gathers a unit's weights when the unit is called, and again when the backward pass reaches its
output. It frees them as soon as it can. That is wrong for any other use, such as a weight penalty,
a submodule that is called from outside, or the graph that `autograd.grad(create_graph=True)` makes.

So a unit that is used in any other way is *held*: its weights stay gathered, and its gradients are
reduced, at the end of the backward pass. To notice such a use, the modules of an idle unit have a
`WeightProxy` in place of each weight. A model that only calls its units never has one held.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from oarlock import compat
from oarlock.compat import fsdp as fsdp_compat
from oarlock.parallel import effects
from oarlock.parallel.expert_parallel import FsdpUnit
from oarlock.parallel.weight_proxy import make_proxy
from oarlock.parallel.weight_writes import WriteBack, WriteTracker


@dataclass
class PassState:
    """What the units of one model have to know about the pass that is running.

    Attributes:
        check_lockstep: Checks that all ranks have reached the event that it is given.
        on_gather: Is called with each weight when it is first gathered to be trained.
        before_collectives: An optional function that is called before FSDP gathers or reduces.
        shows_proxies: Whether idle units show proxies. If not, they show their shards.
        awaits_backward: Whether the engine has yet to start the backward pass that it will make.
        is_finishing: Whether FSDP is reducing the units that are left at the end of that pass.
        is_after_forward: Whether the model has returned, so that it is the task that runs.
        is_used_by_task: Whether the task has ever used a weight or called a unit.
        held: The units that are held, in the order in which that began.
    """

    check_lockstep: Callable[[str], None]
    on_gather: Callable[["ShardedWeight"], None]
    before_collectives: Callable[[], None] | None = None
    shows_proxies: bool = False
    awaits_backward: bool = False
    is_finishing: bool = False
    is_after_forward: bool = False
    is_used_by_task: bool = False
    held: list["Unit"] = field(default_factory=list)


class ShardedWeight:
    """One weight in its three forms: the shard, the gathered whole and the proxy.

    It decides which of them the modules show, in FSDP's place. FSDP would overwrite a tensor that
    `torch.func.functional_call` has put there.

    Attributes:
        whole: The tensor that FSDP gathers into, or None before the first gather.
    """

    def __init__(
        self,
        name: str,
        managed: fsdp_compat.ManagedParameter,
        original: nn.Parameter,
        unit: "Unit",
        device: torch.device,
    ) -> None:
        self.name = name
        self.whole: nn.Parameter | None = None
        self._managed = managed
        self._unit = unit
        self._is_gathered = False
        self._has_hooks = False
        self._writes: WriteTracker | None = None
        self._users_hooks = fsdp_compat.gradient_hooks(original)
        self._proxy = make_proxy(self, original, device)
        self._shown = self.shard
        # An LSTM, for example, overrides `__setattr__` to keep a list of its weights up to date.
        self._slots = [
            (module, compat.parameter_and_buffer_dicts(module)[0], name, _has_own_setattr(module))
            for module, name in managed.slots
        ]
        managed.redirect_swaps(self._swap)

    @property
    def shard(self) -> nn.Parameter:
        """The parameter that the optimizer updates."""
        return self._managed.shard

    def shown(self) -> nn.Parameter:
        """Returns the form that the modules are to have now."""
        return self._shown

    def _swap(self, tensor: nn.Parameter) -> None:
        """Is called by FSDP just after it has gathered the weight, and just before it frees it."""
        self._is_gathered = tensor is not self.shard
        if self._is_gathered and self.whole is None:
            self.whole = tensor
            self._writes = WriteTracker(tensor)
        if self._is_gathered and tensor.requires_grad and not self._has_hooks:
            self._has_hooks = True
            for hook in self._users_hooks:
                tensor.register_hook(hook)
            self._unit.state.on_gather(self)
        if self._is_gathered:
            self.forget_writes()
        self.show(self._unit.shows_proxies)

    def _current(self) -> nn.Parameter:
        return self.whole if self.whole is not None and self._is_gathered else self.shard

    def show(self, is_idle: bool) -> None:
        """Puts the form that is right for now into each slot that has any form of the weight."""
        if is_idle or (not self._is_gathered and self._unit.state.shows_proxies):
            wanted: nn.Parameter = self._proxy
        else:
            wanted = self._current()
        if wanted is self._shown:
            return
        self._shown = wanted
        for module, parameters, name, has_own_setattr in self._slots:
            found = parameters.get(name)
            if found is None:
                continue
            if found is self._proxy or found is self.whole or found is self.shard:
                if has_own_setattr:
                    setattr(module, name, wanted)
                else:
                    parameters[name] = wanted

    def resolve(self) -> Tensor:
        """Returns the whole weight during a pass, and otherwise what the modules show."""
        if self._unit.shows_proxies:
            self._unit.hold()
        return self._current()

    def set_requires_grad(self, requires_grad: bool) -> None:
        """Freezes or thaws all forms of the weight."""
        with fsdp_compat.without_subclass_functions():
            for tensor in (self.shard, self.whole, self._proxy):
                if tensor is not None:
                    tensor.requires_grad_(requires_grad)

    def keep_writes(self, write_back: WriteBack) -> None:
        """Copies into the shard what has been written to the whole weight."""
        if self._is_gathered and self._writes and self._writes.is_written():
            holders = [module for module, _ in self._managed.slots]
            with fsdp_compat.outside_transforms():
                self._writes.store(write_back(self.name, self._current(), self.shard, holders))

    def forget_writes(self) -> None:
        """Treats the whole weight as unchanged."""
        if self._writes:
            self._writes.reset()


class Unit:
    """Shards a module, and decides when its weights are gathered, freed and reduced.

    Args:
        path: The module's path in the model, which is empty for the root.
        shard: A function that applies `fully_shard` to the module.
        names: The name in the whole model of each parameter, as it is before sharding.
        finish_backward: Is given the function with which FSDP ends a backward pass, to call it.
    """

    def __init__(
        self,
        path: str,
        module: FsdpUnit,
        shard: Callable[[FsdpUnit], object],
        names: dict[nn.Parameter, str],
        state: PassState,
        write_back: WriteBack,
        finish_backward: Callable[[Callable[[], object]], None],
        device: torch.device,
    ) -> None:
        self.path = path
        self.module = module
        self.state = state
        self._write_back = write_back
        self._is_held = False
        self._open_calls = 0
        self._is_in_backward = False
        # The mutable arguments of the call that is running, and the number of its first node.
        self._containers: list[object] = []
        self._first_node = 0

        originals = {
            (holder, name): parameter
            for holder in module.modules()
            for name, parameter in holder.named_parameters(recurse=False, remove_duplicate=False)
        }
        # Each of these hooks runs before FSDP's own.
        module.register_forward_hook(self._finish_forward)
        module.register_forward_hook(self._leave, always_call=True)
        shard(module)
        module.register_forward_pre_hook(self._enter, prepend=True)

        # FSDP has to sum the gradients, because its own averaging is wrong in some layouts. The
        # optimizer divides them later by the loss's global count, such as the number of tokens.
        module.set_gradient_divide_factor(1.0)
        module.set_force_sum_reduction_for_comms(True)
        fsdp_compat.reduce_unused_parameters(module)
        fsdp_compat.control_unit(module, self, finish_backward)
        self.weights = []
        for managed in fsdp_compat.managed_parameters(module):
            original = originals[managed.slots[0]]
            self.weights.append(ShardedWeight(names[original], managed, original, self, device))

    @property
    def is_running(self) -> bool:
        """Whether a call of the module has begun and not yet returned."""
        return self._open_calls > 0

    @property
    def shows_proxies(self) -> bool:
        """Whether a use of the weights would now be one that FSDP does not know of."""
        return self.state.shows_proxies and not self._open_calls and not self._is_in_backward

    def show_weights(self) -> None:
        """Gives the modules the form of each weight that is right for now."""
        is_idle = self.shows_proxies
        for weight in self.weights:
            weight.show(is_idle)

    def keep_writes(self) -> None:
        """Copies into the shards what has been written to the gathered weights."""
        if not compat.is_in_backward():  # A recomputation only repeats the writes.
            for weight in self.weights:
                weight.keep_writes(self._write_back)

    # Holding.

    def hold(self) -> None:
        """Gathers the weights, and keeps them and their gradients until `release`."""
        self._note_use()
        if self._is_held:
            return
        with fsdp_compat.outside_transforms():
            if self.path:
                self.state.check_lockstep(f"a use of {self.path} outside its forward")
            self._is_held = True
            self.state.held.append(self)
            fsdp_compat.reduce_again(self.module)
            self.module.unshard()

    def release(self) -> None:
        """Ends a hold, after which FSDP may free the weights."""
        if self._is_held:
            self._is_held = False
            self.state.held.remove(self)

    def may_reshard(self) -> bool:
        """Returns whether the gathered weights may be freed now."""
        return not self._open_calls and (self.state.is_finishing or not self._is_held)

    def reset(self) -> None:
        """Forgets the calls and the backward pass that an exception has left unfinished."""
        self._open_calls = 0
        self._is_in_backward = False

    def _note_use(self) -> None:
        if self.state.is_after_forward and not compat.is_in_backward():
            self.state.is_used_by_task = True

    # The forward pass.

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Treats a `with` block as a call of the module. FSDP's own hooks are not included."""
        try:
            self._enter()
            yield
        finally:
            self._leave()

    @compat.disable_dynamo
    def _enter(self, *_: object) -> None:
        self._open_calls += 1
        self._note_use()
        # The root's weights have no better moment to go than the end of the backward pass.
        is_awaiting_root = not self.path and self.state.awaits_backward
        if self._open_calls > 1 or fsdp_compat.is_in_transform():
            self.hold()
        elif is_awaiting_root and not self._is_held:
            self._is_held = True
            self.state.held.append(self)
        if self.path and not self._is_held:
            self.state.check_lockstep(f"the forward pass of {self.path}")
        self.show_weights()

    def hook_inputs(
        self, values: list[Any], proceed: Callable[[list[Any]], list[Any]]
    ) -> list[Any]:
        """Returns a call's arguments, with the hook that ends the unit's backward pass.

        FSDP would copy a list or a dict to hook its tensors, and what the unit then wrote to the
        copy would be lost. So it is shown only the other arguments.
        """
        shown = [value if effects.is_immutable(value) else None for value in values]
        self._containers = [value for value in values if not effects.is_immutable(value)]
        self._first_node = fsdp_compat.next_sequence_number()
        if self.path and torch.is_grad_enabled() and not _differentiable(shown):
            results = _results_in(self._containers)
            if results:
                fsdp_compat.end_backward_at(self.module, results[max(results)])
        hooked = zip(values, proceed(shown), strict=True)
        return [value if new is None else new for value, new in hooked]

    @compat.disable_dynamo
    def _finish_forward(self, _module: object, _inputs: object, output: Any) -> Any:
        self.keep_writes()
        if fsdp_compat.is_in_transform():
            return None
        results = _results_in(self._containers)
        written = [tensor for node, tensor in results.items() if node >= self._first_node]
        if written:
            fsdp_compat.begin_backward_at(self.module, written)
        if not any(output is container for container in self._containers):
            output = _protect_outputs(output, is_root=not self.path)
        if self.path:
            self._check_backward_order([output, written])
        return output

    @compat.disable_dynamo
    def _leave(self, *_: object) -> None:
        self._open_calls = max(self._open_calls - 1, 0)
        self._containers = []
        self.show_weights()

    # The backward pass.

    def _check_backward_order(self, output: Any) -> None:
        """Arranges a lockstep check for when the backward pass first reaches the output."""

        @functools.cache
        def check_once() -> None:
            self.state.check_lockstep(f"the backward pass of {self.path}")

        for tensor in _differentiable(output):
            tensor.register_hook(lambda _: check_once())

    def _is_in_users_backward(self) -> bool:
        """Returns whether the backward pass is one that the model or the task has started."""
        return self.state.awaits_backward or torch.is_grad_enabled()

    def begin_backward(self, proceed: Callable[[], object]) -> None:
        """Gathers the weights for a backward pass that has reached the unit's output."""
        if torch.is_grad_enabled():  # The pass is making a graph, which refers to the weights.
            self.hold()
        elif self.state.awaits_backward:
            self.module.unshard()
        else:
            self._is_in_backward = True
            proceed()
            self.show_weights()

    def end_backward(self, proceed: Callable[[], object]) -> None:
        """Reduces the gradients when a backward pass is done with the unit, unless it is held."""
        if self.state.is_finishing or not (self._is_held or self._is_in_users_backward()):
            if self.state.before_collectives:
                self.state.before_collectives()
            self._is_in_backward = False
            for weight in self.weights:
                weight.forget_writes()
            proceed()
            self.show_weights()
        elif not self._is_held:
            self.module.reshard()


def _has_own_setattr(module: nn.Module) -> bool:
    return type(module).__setattr__ is not nn.Module.__setattr__


def _differentiable(output: Any) -> list[Tensor]:
    leaves = compat.tree_leaves(output)
    return [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.requires_grad]


def _results_in(containers: list[object]) -> dict[int, Tensor]:
    """Returns the tensors in containers that autograd has made, by the numbers of their nodes."""
    tensors = effects.Snapshot({"arguments": containers}, {}).tensors if containers else []
    return {compat.node_sequence_number(t.grad_fn): t for t in tensors if t.grad_fn}


def _protect_outputs(output: Any, is_root: bool) -> Any:
    """Replaces with copies the tensors in a unit's output that FSDP would get wrong.

    - A weight, or a view of one, is about to be freed.
    - A view that is later changed in place loses the hook that gathers for the backward pass.
    - Autograd runs the newest nodes first. If the unit has computed something after its outputs,
      such as an auxiliary loss that it keeps in an attribute, that hook would come too late.
    """
    nodes = [tensor.grad_fn for tensor in _differentiable(output) if tensor.grad_fn]
    newest = max(map(compat.node_sequence_number, nodes), default=None)
    is_late = newest is not None and newest + 1 < fsdp_compat.next_sequence_number()

    def needs_copy(leaf: object) -> bool:
        if not isinstance(leaf, Tensor):
            return False
        base = fsdp_compat.view_base(leaf)
        if isinstance(base, nn.Parameter) or (base is not None and leaf.requires_grad):
            return True
        return not is_root and (isinstance(leaf, nn.Parameter) or (is_late and leaf.requires_grad))

    if not any(map(needs_copy, compat.tree_leaves(output))):
        return output
    return compat.tree_map(lambda leaf: leaf.clone() if needs_copy(leaf) else leaf, output)
