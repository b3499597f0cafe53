"""Traces the model's `forward` once, to learn how it calls the modules of the chain.

A pipeline calls those modules itself, so it has to know where each of their arguments comes from.
Hooks on the modules record that, by the identity of the values. The trace also proves that
`forward` does nothing but pass values from one call to the next, since a pipeline would not repeat
any other work. And it counts each call's floating-point operations, to balance the stages.

Each call of a chain's module is a *link*.
"""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from oarlock import compat
from oarlock.compat.flops import flop_counter
from oarlock.compat.graph_walk import dry_run_backward
from oarlock.errors import LayoutMismatch, join_names

MODEL = "self"
"""The producer of the model's own parameters and buffers. No argument can have this name."""


@dataclass(frozen=True)
class ValueSource:
    """Where a value that `forward` passes on comes from.

    Attributes:
        producer: The name of an argument of `forward`, the index of the link that returned the
            value, or `MODEL`.
        key: If the value is an item of that argument or output, its key or index there. It is None
            if the value is the entire argument or output. Under `MODEL`, it is the name of the
            parameter or buffer.
    """

    producer: str | int
    key: Any = None

    def select(self, produced: Any) -> Any:
        """Returns the value, given the producer's whole argument or output."""
        return produced if self.key is None else produced[self.key]


@dataclass(frozen=True)
class ChainTrace:
    """What `forward` does, as a list of calls that a pipeline can repeat.

    Attributes:
        calls: Each link's positional and keyword arguments, made of `ValueSource`s and constants.
        result: What `forward` returns, in the same form.
        costs: Each link's floating-point operations. In training, they include the backward pass.
        no_grad_links: The links that `forward` calls under `torch.no_grad()`.
        given_arguments: The parameters of `forward` that had a value other than None.
        stashed: The results with a gradient that the call has left in attributes of modules, such
            as an auxiliary loss. Each has its shape and dtype, under its module's path and name.
    """

    calls: list[tuple[tuple[Any, ...], dict[str, Any]]]
    result: Any
    costs: list[int]
    no_grad_links: set[int]
    given_arguments: set[str]
    stashed: dict[tuple[str, str], tuple[torch.Size, torch.dtype]]

    @functools.cached_property
    def sources_needed_from(self) -> list[list[ValueSource]]:
        """For each link, the values that are still needed when it starts.

        Those are the arguments of that link and of later links, and the values that `forward`
        returns. One more entry at the end has only the values that `forward` returns.
        """
        return [sources_in((self.calls[n:], self.result)) for n in range(len(self.calls) + 1)]

    @functools.cached_property
    def producers_needed_from(self) -> list[set[str | int]]:
        """The producers of the values in each entry of `sources_needed_from`."""
        return [{source.producer for source in sources} for sources in self.sources_needed_from]


def sources_in(value: object) -> list[ValueSource]:
    """Returns the distinct `ValueSource`s in a nested structure."""
    return list(dict.fromkeys(x for x in compat.tree_leaves(value) if isinstance(x, ValueSource)))


def trace_chain(
    model: nn.Module, paths: list[str], args: Any, kwargs: Any, named: Mapping[str, Any]
) -> ChainTrace:
    """Calls `model(*args, **kwargs)`, and returns how it called the modules at `paths`.

    `named` has the same arguments, by the names of the parameters of `forward`.

    Raises:
        LayoutMismatch: If `forward` does not call exactly these modules in this order, or if it
            does any work outside them.
    """
    tracer = _ChainTracer(model, paths)
    if "context" in kwargs:
        guarded = {"context": _GuardedContext(kwargs["context"], tracer)}
        kwargs = kwargs | guarded
        named = {**named, **guarded}
    # Every rank keeps the tensors that are outside the chain's modules, so any link may take them.
    tensors = dict(model.named_parameters()) | dict(model.named_buffers())
    prefixes = tuple(f"{path}." for path in paths)
    tracer.register(
        MODEL, {n: tensor for n, tensor in tensors.items() if not n.startswith(prefixes)}
    )
    for name, value in named.items():
        tracer.register(name, value)
    with tracer.flops, torch.enable_grad():
        with tracer.hooks():
            output = model(*args, **kwargs)
        if model.training and tracer.calls:
            tracer.add_backward_costs(output)
    uncalled = paths[len(tracer.calls) :]
    if uncalled:
        raise LayoutMismatch(f"plan.chain: forward does not call {join_names(uncalled)}.")
    return ChainTrace(
        calls=tracer.calls,
        result=tracer.to_sources(output, "returns"),
        costs=tracer.costs,
        no_grad_links=tracer.no_grad_links,
        given_arguments={name for name, value in named.items() if value is not None},
        stashed={
            (path, name): (value.shape, value.dtype)
            for path, module in model.named_modules()
            for name, value in vars(module).items()
            if isinstance(value, Tensor) and value.grad_fn is not None
        },
    )


class _KnownValue(NamedTuple):
    """A value whose source is known. It is kept alive, so that no other value can take its `id`."""

    source: ValueSource
    value: object
    version: int


class _ChainTracer:
    """Records the calls of the chain's modules during one call of `forward`."""

    def __init__(self, model: nn.Module, paths: list[str]) -> None:
        self._model = model
        self._paths = paths
        self.flops = flop_counter()
        self._known: dict[int, _KnownValue] = {}
        # How many calls of the chain's modules are running. Only the outermost is a link.
        self._depth = 0
        self._link_of_node: dict[Node | None, int] = {}
        self.calls: list[tuple[tuple[Any, ...], dict[str, Any]]] = []
        self.costs: list[int] = []
        self.no_grad_links: set[int] = set()

    @property
    def is_outside_links(self) -> bool:
        """Whether the code that is running belongs to `forward` itself, and not to a link."""
        return self._depth == 0

    def register(self, producer: str | int, value: object) -> None:
        """Remembers the source of a value, and of each item if it is a mapping, tuple or list."""
        items: list[tuple[object, object]] = []
        if isinstance(value, tuple | list):
            items += enumerate(value)
        elif isinstance(value, Mapping):
            items += value.items()
        for key, item in [*items, (None, value)]:
            self._known[id(item)] = _KnownValue(ValueSource(producer, key), item, _version(item))

    def to_sources(self, value: Any, use: str) -> Any:
        """Returns a value's `ValueSource`, or for a new dict, tuple or list those of its items.

        None, bools and strings stay as constants. Any other value of unknown source raises an
        error. `use` is the verb for that error, such as "returns" or "gives blocks.3".
        """
        if value is None or isinstance(value, bool | str):
            return value
        known = self._known.get(id(value))
        if known is not None:
            # Equal integers may be one object, so the identity of an integer proves nothing.
            if known.version == _version(value) and not isinstance(value, int):
                return known.source
        elif type(value) is dict:
            return {key: self.to_sources(item, use) for key, item in value.items()}
        elif type(value) in (tuple, list):
            return type(value)(self.to_sources(item, use) for item in value)
        if isinstance(value, Tensor):
            raise self.outside_work_error(f"{use} a tensor that it made or changed itself")
        raise self.outside_work_error(f"{use} a {type(value).__name__}")

    def outside_work_error(self, action: str) -> LayoutMismatch:
        """Returns the error for a `forward` that does `action` outside the chain."""
        where = f"after {self._paths[len(self.calls) - 1]}" if self.calls else "at its start"
        return LayoutMismatch(
            f"plan.chain: forward does work outside the chain, {where}: it {action}. "
            "A pipeline would not repeat that. Move it into a module that plan.chain lists.",
            f"forward, {where}",
        )

    @contextlib.contextmanager
    def hooks(self) -> Iterator[None]:
        """Hooks the chain's modules for the length of a `with` block."""
        with contextlib.ExitStack() as handles:
            for module in dict.fromkeys(map(self._model.get_submodule, self._paths)):
                before = module.register_forward_pre_hook(
                    self._before_call, with_kwargs=True, prepend=True
                )
                handles.enter_context(before)
                handles.enter_context(module.register_forward_hook(self._after_call))
            yield

    def _before_call(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        self._depth += 1
        if self._depth > 1:
            return
        link = len(self.calls)
        self._check_is_next(module, link)
        if torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda"):
            raise self.outside_work_error("switches autocast on")
        if not torch.is_grad_enabled():
            self.no_grad_links.add(link)
        use = f"gives {self._paths[link]}"
        self.calls.append((self.to_sources(args, use), self.to_sources(kwargs, use)))
        self.costs.append(-self.flops.get_total_flops())  # `_after_call` adds the later total.

    def _check_is_next(self, module: nn.Module, link: int) -> None:
        """Raises unless `module` is the one that the chain lists at position `link`."""
        if link >= len(self._paths):
            expected = "after the end of the chain"
        elif self._model.get_submodule(self._paths[link]) is not module:
            expected = f"where the chain has {self._paths[link]}"
        else:
            return
        called = next(path for path in self._paths if self._model.get_submodule(path) is module)
        raise LayoutMismatch(f"plan.chain: forward calls {called} {expected}.")

    def _after_call(self, _module: nn.Module, _args: object, output: Any) -> None:
        self._depth -= 1
        if self._depth == 0:
            link = len(self.calls) - 1
            self.costs[link] += self.flops.get_total_flops()
            self.register(link, output)
            for tensor in _tensors_with_grad_fn(output):
                self._link_of_node.setdefault(tensor.grad_fn, link)

    def add_backward_costs(self, output: object) -> None:
        """Adds the operations of each link's backward pass to its cost.

        The usual estimate, twice the operations of the forward pass, is wrong where weights are
        frozen or a loss is fused. So the operations are counted.
        """
        costs = self.costs.copy()
        link = len(costs) - 1
        counted = self.flops.get_total_flops()

        def before_node(node: Node | None) -> None:
            nonlocal link, counted
            costs[link] += self.flops.get_total_flops() - counted
            counted = self.flops.get_total_flops()
            # The newest nodes run first, so each link is finished before the previous one starts.
            link = min(link, self._link_of_node.get(node, link))

        # An operator may have no backward pass on this device. Then only the forward costs count.
        with contextlib.suppress(Exception):
            dry_run_backward(_tensors_with_grad_fn(output), before_node)
            before_node(None)
            self.costs = costs


class _GuardedContext:
    """Wraps the `context` argument of `forward`, and raises if it is read outside a link.

    The context's values, such as `context.step`, change from step to step. A pipeline repeats the
    traced calls without running `forward`, so it would miss anything that `forward` did with them.
    """

    def __init__(self, context: object, tracer: _ChainTracer) -> None:
        self._context = context
        self._tracer = tracer

    def __getattr__(self, name: str) -> object:
        if self._tracer.is_outside_links:
            raise self._tracer.outside_work_error(f"reads context.{name}")
        return getattr(self._context, name)


def _tensors_with_grad_fn(value: object) -> list[Tensor]:
    return [leaf for leaf in compat.tree_leaves(value) if getattr(leaf, "grad_fn", None)]


def _version(value: object) -> int:
    """Returns a tensor's count of in-place changes, or 0 for any other value."""
    return compat.version_of(value) if isinstance(value, Tensor) else 0
