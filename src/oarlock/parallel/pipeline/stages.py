"""Cuts the chain into stages, and runs those of this rank."""

import contextlib
import itertools
import operator
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from oarlock import compat
from oarlock.errors import InputError, join_names, suggest
from oarlock.parallel.pipeline.tracing import OWN, ChainTrace, ValueSource, origins_in


def link_costs(
    paths: list[str], chains: Mapping[bool, ChainTrace], recomputed: list[str]
) -> list[int]:
    """Each link's in a step. The backward pass of a recomputed one repeats its forward pass."""
    costs = []
    for path, both, forward in zip(paths, chains[True].costs, chains[False].costs, strict=True):
        repeats = both > forward and any(f"{block}.".startswith(f"{path}.") for block in recomputed)
        costs.append(both + forward * repeats)
    return costs


def partition_chain(
    paths: list[str], costs: list[int], count: int, given: list[str] | None, barred: Collection[str]
) -> list[range]:
    """The links of each stage. None may begin with one of the `barred`."""
    # The calls of one module stay together, because its draws are numbered through them.
    allowed = [n for n in range(1, len(paths)) if set(paths[:n]).isdisjoint(paths[n:])]
    allowed = [n for n in allowed if paths[n] not in barred]
    if given is None:
        if len(allowed) < count - 1:
            raise InputError(
                f"mesh.pipeline: plan.chain can be cut into {len(allowed) + 1} stages at most, "
                f"but this schedule on these ranks needs {count}."
            )
        starts = _balanced(costs, allowed, count)
    else:
        for path in given:
            if path not in paths:
                raise InputError(
                    f"pipeline.cuts: '{path}' is not in plan.chain. {suggest(path, paths)}"
                )
            if paths.index(path) not in (0, *allowed):
                raise InputError(
                    f"pipeline.cuts: '{path}' comes between columns and their rows, "
                    "or between two calls of one module."
                )
        starts = [0, *map(paths.index, given)]
        if len(starts) != count or starts != sorted(set(starts)):
            raise InputError(
                f"pipeline.cuts: {count} stages need {count - 1} cuts, in order and "
                f"after its start. Given: {join_names(given)}."
            )
    return [range(start, stop) for start, stop in itertools.pairwise([*starts, len(paths)])]


def _balanced(costs: list[int], allowed: list[int], count: int) -> list[int]:
    """The slowest stage sets the pace, so it is made as cheap as can be; then the rest even."""
    before = list(itertools.accumulate((cost + 1 for cost in costs), initial=0))
    best = {stop: (before[stop], before[stop] ** 2, [0]) for stop in [*allowed, len(costs)]}
    for _ in range(count - 1):
        options: dict[int, list[tuple[int, int, list[int]]]] = {}
        for start, (worst, squares, starts) in best.items():
            for stop in (stop for stop in best if stop > start):
                cost = before[stop] - before[start]
                options.setdefault(stop, []).append(
                    (max(worst, cost), squares + cost**2, [*starts, start])
                )
        best = {stop: min(found) for stop, found in options.items()}
    return best[len(costs)][2]


class PipelineStages:
    def __init__(
        self,
        paths: list[str],
        chains: Mapping[bool, ChainTrace],
        links: list[range],
        owners: list[int],
        rank: int,
    ) -> None:
        """`chains` has that of training under True, and that of evaluation under False."""
        self.paths = paths
        self.links = links
        self.owners = owners
        self._chains = chains
        self.local_stages = [stage for stage, owner in enumerate(owners) if owner == rank]
        self.last = len(links) - 1
        self.traced_arguments = chains[True].given
        self._absent: list[tuple[nn.Module, str, nn.Module]] = []

    def is_local(self, path: str) -> bool:
        """Whether the module at this path is on this rank, or is outside the chain."""
        links = [n for n, link in enumerate(self.paths) if f"{path}.".startswith(f"{link}.")]
        return not links or any(links[0] in self.links[stage] for stage in self.local_stages)

    def tensors_of(self, model: nn.Module, stage: int) -> set[torch.Tensor]:
        """Returns the tensors of the model that one of this rank's stages may give a gradient."""
        modules = [model.get_submodule(self.paths[link]) for link in self.links[stage]]
        found: set[torch.Tensor] = {p for module in modules for p in module.parameters()}
        calls = [chain.calls[link] for chain in self._chains.values() for link in self.links[stage]]
        for origin in origins_in(calls):
            if origin.maker == OWN:
                found.add(operator.attrgetter(origin.item)(model))
        if stage == self.last:  # The result, and so the task, may have those outside the chain.
            chained = (model.get_submodule(path) for path in self.paths if self.is_local(path))
            found |= set(model.parameters()).difference(*(m.parameters() for m in chained))
            results = origins_in([chain.result for chain in self._chains.values()])
            found |= {operator.attrgetter(o.item)(model) for o in results if o.maker == OWN}
        return found

    def needs_batch(self) -> bool:
        """The last stage does, for the task."""
        calls = [
            c.calls[n]
            for c in self._chains.values()
            for s in self.local_stages
            for n in self.links[s]
        ]
        read = [
            o.maker
            for o in origins_in(calls)
            if isinstance(o.maker, str) and o.maker not in ("context", OWN)
        ]
        return bool(read) or 0 in self.local_stages or self.last in self.local_stages

    def remove_other_stages(self, model: nn.Module) -> None:
        for path in self.paths:
            if not self.is_local(path):
                parent, _, name = path.rpartition(".")
                self._absent.append((model.get_submodule(parent), name, model.get_submodule(path)))
        for holder, name, _ in self._absent:
            holder.register_module(name, None)
        kept = set(model.modules())
        for module in {m for _, _, absent in self._absent for m in absent.modules()} - kept:
            parameters, buffers = compat.parameter_and_buffer_dicts(module)
            for name, tensor in module.named_parameters(recurse=False):
                parameters[name] = nn.Parameter(
                    torch.empty_like(tensor, device="meta"), tensor.requires_grad
                )
            for name, buffer in module.named_buffers(recurse=False):
                buffers[name] = (
                    torch.empty_like(buffer, device="meta") if buffer.nbytes > 1 << 20 else buffer
                )

    @contextlib.contextmanager
    def with_all_stages(self) -> Iterator[None]:
        """Puts back the other ranks' modules, whose parameters have no memory."""
        for parent, name, module in self._absent:
            parent.register_module(name, module)
        try:
            yield
        finally:
            for parent, name, _ in self._absent:
                parent.register_module(name, None)

    def run(
        self,
        model: nn.Module,
        stage: int,
        received: dict[ValueSource, Any],
        named: Mapping[str, Any],
    ) -> Any:
        """What later stages need of this one and of those before; or from the last, the result."""
        chain = self._chains[model.training]
        links = self.links[stage]
        outputs: dict[int, Any] = {}

        def value(origin: Any) -> Any:
            if not isinstance(origin, ValueSource):
                return origin
            if origin.maker == OWN:
                return operator.attrgetter(origin.item)(model)
            if isinstance(origin.maker, str):
                return origin.take(named[origin.maker])
            return origin.take(outputs[origin.maker]) if origin.maker in links else received[origin]

        for link in links:
            args, kwargs = compat.tree_map(value, chain.calls[link])
            with torch.no_grad() if link in chain.without_gradients else contextlib.nullcontext():
                outputs[link] = model.get_submodule(self.paths[link])(*args, **kwargs)
            for finished in outputs.keys() - chain.makers_read_after[link + 1]:
                del outputs[finished]
        if stage == self.last:
            return compat.tree_map(value, chain.result)
        later = chain.origins_after[links.stop]
        return {o: value(o) for o in later if isinstance(o.maker, int) and o.maker < links.stop}

    def __str__(self) -> str:
        def span(links: range) -> str:
            return " to ".join(dict.fromkeys([self.paths[links[0]], self.paths[links[-1]]]))

        return " | ".join(map(span, self.links))
