"""Cuts the chain into pipeline stages, and runs the stages of this rank.

No rank runs the model's own `forward`. A stage calls its links, which are calls of the chain's
modules, with the arguments that `tracing` saw `forward` give them.
"""

import contextlib
import itertools
import operator
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from oarlock import compat
from oarlock.errors import InputError, join_names, suggest
from oarlock.parallel.pipeline.remote_tensors import RemoteTensors
from oarlock.parallel.pipeline.tracing import MODEL, ChainTrace, ValueSource, sources_in

# A buffer of another rank's stage keeps its memory, unless it is larger than this.
_MAX_KEPT_BUFFER_BYTES = 1 << 20


def link_costs(
    paths: list[str], chains: Mapping[bool, ChainTrace], recomputed: list[str]
) -> list[int]:
    """Returns the floating-point operations of each link in a training step.

    Args:
        paths: The module path of each link.
        chains: The trace in training mode under True, and in evaluation mode under False.
        recomputed: The blocks whose backward pass repeats their forward pass.
    """
    costs = []
    for path, both, forward in zip(paths, chains[True].costs, chains[False].costs, strict=True):
        has_backward = both > forward
        is_recomputed = any(f"{block}.".startswith(f"{path}.") for block in recomputed)
        costs.append(both + forward if has_backward and is_recomputed else both)
    return costs


def partition_chain(
    paths: list[str], costs: list[int], count: int, given: list[str] | None, barred: Collection[str]
) -> list[range]:
    """Cuts the chain into `count` stages, and returns the indices of each stage's links.

    Args:
        paths: The module path of each link.
        costs: The cost of each link, by which the stages are balanced.
        given: The `pipeline.cuts` setting, which names the first module of each stage but the
            first. If it is None, the cuts are chosen to balance the costs.
        barred: The modules that must not start a stage.
    """
    # All calls of one module stay in one stage. A module's random draws are counted across its
    # calls (see `random.keys`), and that count is not sent between stages.
    allowed = [
        index
        for index in range(1, len(paths))
        if set(paths[:index]).isdisjoint(paths[index:]) and paths[index] not in barred
    ]
    if given is not None:
        starts = _given_starts(paths, given, allowed, count)
    elif len(allowed) < count - 1:
        raise InputError(
            f"mesh.pipeline: plan.chain can be cut into {len(allowed) + 1} stages at most, "
            f"but this schedule on these ranks needs {count}."
        )
    else:
        starts = _balanced_starts(costs, allowed, count)
    return [range(start, stop) for start, stop in itertools.pairwise([*starts, len(paths)])]


def _given_starts(paths: list[str], cuts: list[str], allowed: list[int], count: int) -> list[int]:
    """Returns the first link of each stage from `pipeline.cuts`, or raises if those are invalid."""
    for path in cuts:
        if path not in paths:
            raise InputError(
                f"pipeline.cuts: '{path}' is not in plan.chain. {suggest(path, paths)}"
            )
        if paths.index(path) not in (0, *allowed):
            raise InputError(
                f"pipeline.cuts: '{path}' comes between columns and their rows, "
                "or between two calls of one module."
            )
    starts = [0, *map(paths.index, cuts)]
    if len(starts) != count or starts != sorted(set(starts)):
        raise InputError(
            f"pipeline.cuts: {count} stages need {count - 1} cuts, in order and "
            f"after its start. Given: {join_names(cuts)}."
        )
    return starts


class _ChainSplit(NamedTuple):
    """A way to cut the chain's first links into stages. The split that sorts first is best."""

    max_cost: int
    sum_of_squared_costs: int
    starts: list[int]


def _balanced_starts(costs: list[int], allowed: list[int], count: int) -> list[int]:
    """Returns the first link of each stage, chosen among `allowed` by dynamic programming.

    The slowest stage sets the pace, so it is made as cheap as possible. Ties go to the split with
    the most even stages.
    """
    # Each cost is raised by 1, so that links without any counted operation are spread out too.
    cost_before = list(itertools.accumulate((cost + 1 for cost in costs), initial=0))
    # For each `stop`, the best split of the links before it. Each round adds one stage.
    best = {
        stop: _ChainSplit(cost_before[stop], cost_before[stop] ** 2, [0])
        for stop in [*allowed, len(costs)]
    }
    for _ in range(count - 1):
        candidates: dict[int, list[_ChainSplit]] = {}
        for start, split in best.items():
            for stop in best:
                if stop > start:
                    cost = cost_before[stop] - cost_before[start]
                    extended = _ChainSplit(
                        max(split.max_cost, cost),
                        split.sum_of_squared_costs + cost**2,
                        [*split.starts, start],
                    )
                    candidates.setdefault(stop, []).append(extended)
        best = {stop: min(splits) for stop, splits in candidates.items()}
    return best[len(costs)].starts


class PipelineStages:
    """The stages of a pipeline, as one of its ranks sees them.

    Args:
        chains: The trace in training mode under True, and in evaluation mode under False.
        rank: This rank's position along the pipeline axis.

    Attributes:
        paths: The module path of each link.
        links: For each stage, the indices of its links.
        owners: For each stage, the pipeline rank that runs it.
        local_stages: The stages that this rank runs.
        last: The number of the last stage.
        traced_arguments: The parameters of `forward` that had a value when it was traced.
        remote: Notices a use of the tensors that other ranks' stages have.
    """

    def __init__(
        self,
        paths: list[str],
        chains: Mapping[bool, ChainTrace],
        links: list[range],
        owners: list[int],
        rank: int,
    ) -> None:
        self.paths = paths
        self.links = links
        self.owners = owners
        self._chains = chains
        self.local_stages = [stage for stage, owner in enumerate(owners) if owner == rank]
        self.last = len(links) - 1
        self.traced_arguments = chains[True].given_arguments
        self.remote = RemoteTensors()
        # A tuple of (parent, name in the parent, module) for each module of another rank's stage.
        self._removed: list[tuple[nn.Module, str, nn.Module]] = []

    def is_local(self, path: str) -> bool:
        """Returns whether a module is in one of this rank's stages, or is outside the chain."""
        for link, link_path in enumerate(self.paths):
            if f"{path}.".startswith(f"{link_path}."):
                return any(link in self.links[stage] for stage in self.local_stages)
        return True

    def _sources_read_by(self, stage: int) -> list[ValueSource]:
        """Returns the values that a stage's links take as arguments, in training or evaluation."""
        chains = self._chains.values()
        return sources_in([chain.calls[link] for chain in chains for link in self.links[stage]])

    def tensors_of(self, model: nn.Module, stage: int) -> set[torch.Tensor]:
        """Returns the model's tensors to which `stage`, one of this rank's, may give a gradient."""
        modules = [model.get_submodule(self.paths[link]) for link in self.links[stage]]
        found: set[torch.Tensor] = {p for module in modules for p in module.parameters()}
        sources = self._sources_read_by(stage)
        if stage == self.last:
            # The last stage also runs the task, which may use parameters outside the chain.
            in_chain = [model.get_submodule(path) for path in self.paths if self.is_local(path)]
            found |= set(model.parameters()).difference(*(m.parameters() for m in in_chain))
            sources += sources_in([chain.result for chain in self._chains.values()])
        for source in sources:
            if source.producer == MODEL:
                found.add(operator.attrgetter(source.key)(model))
        return found

    def needs_batch(self) -> bool:
        """Returns whether this rank has to load the batches.

        The first stage needs them, and so does the last stage, to compute the loss. Any other stage
        needs them only if `forward` passes a field of the batch to one of that stage's links.
        """
        if 0 in self.local_stages or self.last in self.local_stages:
            return True
        return any(
            isinstance(source.producer, str) and source.producer not in ("context", MODEL)
            for stage in self.local_stages
            for source in self._sources_read_by(stage)
        )

    def remove_other_stages(self, model: nn.Module) -> None:
        """Replaces the modules of other ranks' stages with None, and frees their memory."""
        parameters = dict(model.named_parameters())
        for path in self.paths:
            if not self.is_local(path):
                parent, _, name = path.rpartition(".")
                self._removed.append((model.get_submodule(parent), name, model.get_submodule(path)))
        for holder, name, _ in self._removed:
            holder.register_module(name, None)
        removed = {inner for _, _, module in self._removed for inner in module.modules()}
        for module in removed - set(model.modules()):
            _move_to_meta(module)
        kept = set(model.parameters())
        for name, parameter in parameters.items():
            if parameter not in kept:
                self.remote.mark(name, parameter)

    def prepare_for_task(self, model: nn.Module, device: torch.device) -> None:
        """Makes the stand-ins for `around_task`, once the model has its initial weights."""
        local = set(model.modules())
        with self.with_all_stages():
            modules = dict(model.named_modules())
        for path, module in modules.items():
            if module not in local:
                parameters, _ = compat.parameter_and_buffer_dicts(module)
                for name, parameter in module.named_parameters(recurse=False):
                    self.remote.add_stand_in(path, parameters, name, parameter, device)
        for (path, name), (shape, dtype) in self._chains[True].stashed.items():
            if path in modules:
                like = torch.empty(shape, dtype=dtype, device="meta", requires_grad=True)
                self.remote.add_stand_in(path, vars(modules[path]), name, like, device)

    @contextlib.contextmanager
    def around_task(self) -> Iterator[None]:
        """Shows the task the whole model, and notes in `remote` if it uses another stage's part."""
        with self.with_all_stages(), self.remote.standing_in(), self.remote.watching():
            yield

    @contextlib.contextmanager
    def with_all_stages(self) -> Iterator[None]:
        """Puts the other ranks' modules back for a `with` block. Their parameters are meta."""
        for parent, name, module in self._removed:
            parent.register_module(name, module)
        try:
            yield
        finally:
            for parent, name, _ in self._removed:
                parent.register_module(name, None)

    def run(
        self,
        model: nn.Module,
        stage: int,
        received: dict[ValueSource, Any],
        named: Mapping[str, Any],
    ) -> Any:
        """Runs the forward pass of one stage.

        Args:
            received: What `run` returned for the stage before.
            named: The arguments of the model's `forward`, by name.

        Returns:
            From the last stage, the model's output. From any other, the outputs of this and
            earlier stages that later stages need.
        """
        chain = self._chains[model.training]
        links = self.links[stage]
        outputs: dict[int, Any] = {}

        def resolve(source: object) -> Any:
            if not isinstance(source, ValueSource):
                return source  # A constant.
            if source.producer == MODEL:
                return operator.attrgetter(source.key)(model)
            if isinstance(source.producer, str):
                return source.select(named[source.producer])
            if source.producer in links:
                return source.select(outputs[source.producer])
            return received[source]

        for link in links:
            args, kwargs = compat.tree_map(resolve, chain.calls[link])
            with (
                torch.no_grad() if link in chain.no_grad_links else contextlib.nullcontext(),
                self.remote.watching(),
            ):
                outputs[link] = model.get_submodule(self.paths[link])(*args, **kwargs)
            for unneeded in outputs.keys() - chain.producers_needed_from[link + 1]:
                del outputs[unneeded]
        if stage == self.last:
            return compat.tree_map(resolve, chain.result)
        return {
            source: resolve(source)
            for source in chain.sources_needed_from[links.stop]
            if isinstance(source.producer, int) and source.producer < links.stop
        }

    def __str__(self) -> str:
        """Describes the stages, as in "embed to blocks.1 | blocks.2 to head"."""

        def describe(links: range) -> str:
            first = self.paths[links[0]]
            last = self.paths[links[-1]]
            return first if first == last else f"{first} to {last}"

        return " | ".join(map(describe, self.links))


def _move_to_meta(module: nn.Module) -> None:
    """Replaces a module's own parameters, and its large buffers, with meta tensors."""
    parameters, buffers = compat.parameter_and_buffer_dicts(module)
    for name, parameter in module.named_parameters(recurse=False):
        on_meta = torch.empty_like(parameter, device="meta")
        parameters[name] = nn.Parameter(on_meta, parameter.requires_grad)
    for name, buffer in module.named_buffers(recurse=False):
        if buffer.nbytes > _MAX_KEPT_BUFFER_BYTES:
            buffers[name] = torch.empty_like(buffer, device="meta")
