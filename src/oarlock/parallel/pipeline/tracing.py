"""Watches `forward` once, to learn how it calls the chain and to prove that it does no more."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from oarlock import compat
from oarlock.compat.flops import flop_counter
from oarlock.compat.graph_walk import dry_run_backward
from oarlock.errors import LayoutMismatch, join_names

# The maker of the model's own parameters and buffers.
OWN = "self"


@dataclass(frozen=True)
class ValueSource:
    """An argument of `forward` by name, or a link's output by number; or an item in either."""

    maker: str | int
    item: Any = None

    def take(self, made: Any) -> Any:
        return made if self.item is None else made[self.item]


@dataclass(frozen=True)
class ChainTrace:
    calls: list[tuple[tuple[Any, ...], dict[str, Any]]]
    """Each link's arguments, made of origins and constants."""
    result: Any
    costs: list[int]
    """Each link's floating-point operations: in training, those of both passes."""
    without_gradients: set[int]
    """The links that `forward` calls under `torch.no_grad()`."""
    given: set[str]
    """The parameters of `forward` that had a value."""

    @functools.cached_property
    def origins_after(self) -> list[list[ValueSource]]:
        """For each link, what it, those after it and the result read."""
        return [origins_in((self.calls[n:], self.result)) for n in range(len(self.calls) + 1)]

    @functools.cached_property
    def makers_read_after(self) -> list[set[str | int]]:
        return [{origin.maker for origin in origins} for origins in self.origins_after]


def origins_in(value: Any) -> list[ValueSource]:
    return list(dict.fromkeys(x for x in compat.tree_leaves(value) if isinstance(x, ValueSource)))


class _Watch:
    def __init__(self, model: nn.Module, paths: list[str]) -> None:
        self._model = model
        self._paths = paths
        self.flops = flop_counter()
        self._known: dict[int, tuple[ValueSource, Any, int]] = {}
        self._depth = 0
        self._link_of_node: dict[Any, int] = {}
        self.calls: list[Any] = []
        self.costs: list[int] = []
        self.without_gradients: set[int] = set()

    def learn(self, maker: str | int, value: Any) -> None:
        items: Any = value.items() if isinstance(value, Mapping) else ()
        items = enumerate(value) if isinstance(value, tuple | list) else items
        for item, part in [*items, (None, value)]:
            # The value is kept, so that no other can take its id.
            self._known[id(part)] = ValueSource(maker, item), part, _version(part)

    def origins(self, value: Any, use: str) -> Any:
        if value is None or isinstance(value, bool | str):
            return value
        origin, _, version = self._known.get(id(value), (None, None, 0))
        if origin is not None and version == _version(value) and not isinstance(value, int):
            return origin
        if origin is None and type(value) in (tuple, list, dict):
            if isinstance(value, dict):
                return {name: self.origins(item, use) for name, item in value.items()}
            return type(value)(self.origins(item, use) for item in value)
        kind = (
            "a tensor that it made or changed itself"
            if isinstance(value, Tensor)
            else f"a {type(value).__name__}"
        )
        raise self.outside(f"{use} {kind}")

    def outside(self, what: str) -> LayoutMismatch:
        after = f"after {self._paths[len(self.calls) - 1]}" if self.calls else "at its start"
        return LayoutMismatch(
            f"plan.chain: forward does work outside the chain, {after}: it {what}. "
            "A pipeline would not repeat that. Move it into a module that plan.chain lists.",
            f"forward, {after}",
        )

    @property
    def is_outside(self) -> bool:
        return self._depth == 0

    def before(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        self._depth += 1
        if self._depth > 1:
            return
        due = self._paths[len(self.calls) : len(self.calls) + 1]
        if not due or self._model.get_submodule(due[0]) is not module:
            found = next(path for path in self._paths if self._model.get_submodule(path) is module)
            expected = f"where the chain has {due[0]}" if due else "after the end of the chain"
            raise LayoutMismatch(f"plan.chain: forward calls {found} {expected}.")
        if torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda"):
            raise self.outside("switches autocast on")
        self.without_gradients |= set() if torch.is_grad_enabled() else {len(self.calls)}
        self.calls.append(
            (self.origins(args, f"gives {due[0]}"), self.origins(kwargs, f"gives {due[0]}"))
        )
        self.costs.append(-self.flops.get_total_flops())

    def after(self, _module: nn.Module, _args: Any, output: Any) -> None:
        self._depth -= 1
        if self._depth == 0:
            self.costs[-1] += self.flops.get_total_flops()
            self.learn(len(self.calls) - 1, output)
            for tensor in _computed(output):
                self._link_of_node.setdefault(tensor.grad_fn, len(self.calls) - 1)

    def count_backward(self, output: Any) -> None:
        """It is not twice the forward pass where weights are frozen, or a loss is fused."""
        costs = self.costs.copy()
        link = len(costs) - 1
        counted = self.flops.get_total_flops()

        def reach(node: Any) -> None:
            nonlocal link, counted
            costs[link] += self.flops.get_total_flops() - counted
            counted = self.flops.get_total_flops()
            # The latest nodes run first, so each link is finished before the one before.
            link = min(link, self._link_of_node.get(node, link))

        # An operator may have no backward pass on this device. The forward costs then have to do.
        with contextlib.suppress(Exception):
            dry_run_backward(_computed(output), reach)
            reach(None)
            self.costs = costs

    @contextlib.contextmanager
    def hooked(self) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            for module in dict.fromkeys(map(self._model.get_submodule, self._paths)):
                before = module.register_forward_pre_hook(
                    self.before, with_kwargs=True, prepend=True
                )
                hooks.enter_context(before)
                hooks.enter_context(module.register_forward_hook(self.after))
            yield


class _GuardedContext:
    """What `forward` reads from it changes with the step, and a pipeline's calls do not."""

    def __init__(self, context: Any, watch: _Watch) -> None:
        self._context = context
        self._watch = watch

    def __getattr__(self, name: str) -> Any:
        if self._watch.is_outside:
            raise self._watch.outside(f"reads context.{name}")
        return getattr(self._context, name)


def _computed(value: Any) -> list[Tensor]:
    return [leaf for leaf in compat.tree_leaves(value) if getattr(leaf, "grad_fn", None)]


def _version(value: Any) -> int:
    return compat.version_of(value) if isinstance(value, Tensor) else 0


def trace_chain(
    model: nn.Module, paths: list[str], args: Any, kwargs: Any, named: Mapping[str, Any]
) -> ChainTrace:
    """`named` has the same arguments, by the names of `forward`'s parameters."""
    watch = _Watch(model, paths)
    if "context" in kwargs:
        guarded = {"context": _GuardedContext(kwargs["context"], watch)}
        kwargs = kwargs | guarded
        named = {**named, **guarded}
    # Every rank keeps the tensors that are outside the chain's modules.
    tensors = dict(model.named_parameters()) | dict(model.named_buffers())
    inside = tuple(f"{path}." for path in paths)
    watch.learn(OWN, {name: t for name, t in tensors.items() if not name.startswith(inside)})
    for name, value in named.items():
        watch.learn(name, value)
    with watch.flops, torch.enable_grad():
        with watch.hooked():
            output = model(*args, **kwargs)
        if model.training and watch.calls:
            watch.count_backward(output)
    if uncalled := paths[len(watch.calls) :]:
        raise LayoutMismatch(f"plan.chain: forward does not call {join_names(uncalled)}.")
    given = {name for name, value in named.items() if value is not None}
    return ChainTrace(
        watch.calls, watch.origins(output, "returns"), watch.costs, watch.without_gradients, given
    )
