"""What one pass of the unsplit model costs, part by part. Every layout's formulas start from it."""

import bisect
import contextlib
import functools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, nn

from oarlock import compat
from oarlock.compat import tracing
from oarlock.nn import Attention, MixtureOfExperts, Table
from oarlock.planner.dry_run import Rank
from oarlock.planner.memory import Memory
from oarlock.planner.shape_only import Hollow


class Place(NamedTuple):
    link: int = 0
    """In the chain. A model without one is a single link."""
    block: str | None = None
    is_split: bool = False
    """Whether the tensor axis would share this work out."""

    def key(self, what: str) -> str:
        return f"{what} {'outside' if self.block is None else 'inside'} " + (
            "split" if self.is_split else "whole"
        )


class Weight(NamedTuple):
    size: int
    is_trained: bool
    axis: str
    """`tensor` or `expert` if that splits it, else `none`."""
    links: frozenset[int]
    """Empty for one outside the chain, which every stage has."""
    unit: str


@dataclass
class Profile:
    """Bytes, FLOPs and calls. Those that grow with the batch are for one sample."""

    links: list[Counter[str]]
    weights: list[Weight] = field(default_factory=list)
    largest_block: Counter[str] = field(default_factory=Counter)
    """What it keeps for its backward pass."""
    working: float = 0
    """What the pass needs at its peak, beyond what it keeps."""
    state_ratio: float = 0
    """The optimizer's state and the average, for each trained byte."""
    standing: Counter[str] = field(default_factory=Counter)
    """Tables with their state, companions and buffers."""


def _bytes_in(value: Any) -> int:
    tensors = (leaf for leaf in compat.tree_leaves(value) if isinstance(leaf, Tensor))
    return sum(tensor.nbytes for tensor in tensors if tensor.is_floating_point())


class Profiler:
    def __init__(self, rank: Rank, mode: Hollow, has_host: bool) -> None:
        self._rank = rank
        self._mode = mode
        self._ledger = rank.ledger
        self._model = rank.model.module
        self._plan = rank.model.plan
        self._samples = rank.data.batch_split.size
        self._has_host = has_host
        self._links = [Counter[str]() for _ in self._plan.chain or [""]]
        self._numbers = [0]
        self._places = [Place()]
        self._entered = 0
        self._turn: int | None = None

    def _move(self, **changes: Any) -> None:
        """The backward pass finds its way by the numbers of autograd's nodes."""
        if not compat.is_in_backward():
            self._ledger.place = self._ledger.place._replace(**changes)
            self._numbers.append(tracing.next_node_number())
            self._places.append(self._ledger.place)

    def _count(self, flops: float) -> None:
        place = self._ledger.place
        number = tracing.running_node_number()
        if number is not None:
            self._turn = self._turn or self._ledger.now()
            # Nodes that store gradients have the highest number of all.
            place = self._places[bisect.bisect_right(self._numbers, number) - 1]
        elif self._turn:
            return  # The update.
        link = self._links[place.link]
        half = "forward" if number is None else "backward"
        link[place.key(half)] += flops / self._samples
        link[place._replace(is_split=False).key(f"{half} calls")] += 1

    def _add(self, what: str, size: float) -> None:
        link = self._links[self._ledger.place.link]
        link[what] += size / self._samples
        link[f"{what} calls"] += 1

    def _before(self, path: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        plan = self._plan
        self._entered = self._ledger.now()
        if path in plan.chain:
            self._move(link=plan.chain.index(path))
        if path in plan.blocks:
            self._move(block=path)
            self._add("block inputs", _bytes_in((args, kwargs)))
        if path in (*plan.columns, *plan.rows, *plan.vocabulary):
            self._move(is_split=True)
        if isinstance(module, MixtureOfExperts):
            self._move(is_split=True)
            self._add("dispatched", _bytes_in((args, kwargs)) * module.top_k)
        if isinstance(module, Attention):
            self._add("keys", _bytes_in([*args, *kwargs.values()][1:3]))

    def _after(self, path: str, module: nn.Module, _: Any, output: Any) -> None:
        plan = self._plan
        is_mixture = isinstance(module, MixtureOfExperts)
        if path in plan.columns or path in plan.vocabulary:
            # Every tensor rank has all of the input of columns, and of the output of a vocabulary.
            made = self._mode.allocation_of(output)
            for allocation, _ in self._ledger.changes[self._entered :]:
                is_whole = (allocation is made) == (path in plan.vocabulary)
                if is_whole and allocation.place and not allocation.is_of_weights:
                    allocation.place = allocation.place._replace(is_split=False)
        if path in plan.rows or path in plan.vocabulary or is_mixture:
            self._move(is_split=False)
            is_summed = path in plan.rows or isinstance(module, nn.Embedding)
            self._add("joined", _bytes_in(output) * (2 if is_summed else 1))
        if isinstance(module, Table):
            self._add("looked up", _bytes_in(output))
        if path in plan.blocks:
            self._move(block=None)
        if path in plan.chain:
            self._links[plan.chain.index(path)]["output"] = _bytes_in(output) // self._samples

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        plan = self._plan
        named = {*plan.chain, *plan.blocks, *plan.columns, *plan.rows, *plan.vocabulary}
        with contextlib.ExitStack() as undo:
            for path, module in self._model.named_modules():
                if path in named or isinstance(module, Attention | MixtureOfExperts | Table):
                    before, after = (
                        functools.partial(f, path) for f in (self._before, self._after)
                    )
                    undo.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
                    undo.enter_context(module.register_forward_hook(after))
            undo.callback(setattr, self._mode, "on_operator", self._mode.on_operator)
            self._mode.on_operator = self._count
            self._ledger.place = Place()
            yield

    def profile(self, memory: Memory) -> Profile:
        profile = Profile(self._links)
        blocks = dict[Any, Counter[str]]()
        kept = 0
        for allocation, size in self._ledger.live_at(self._turn or 0).items():
            if (place := allocation.place) is not None and allocation.kind == "activations":
                is_fixed = allocation.is_of_weights
                kept = kept + size
                each = {
                    place.key("fixed" if is_fixed else "kept"): size / (is_fixed or self._samples)
                }
                self._links[place.link].update(each)
                blocks.setdefault(place.block, Counter()).update(each)
        blocks.pop(None, None)
        profile.largest_block = max(blocks.values(), key=Counter.total, default=Counter())
        profile.working = max(0, memory.activations - kept) / self._samples
        profile.weights = list(self._weights())
        profile.standing = self._standing()
        trained = sum(weight.size for weight in profile.weights if weight.is_trained)
        profile.state_ratio = (memory.optimizer - profile.standing["table state"]) / max(1, trained)
        return profile

    def _weights(self) -> Iterator[Weight]:
        plan = self._plan
        paths = dict[Tensor, list[str]]()
        for name, parameter in self._model.named_parameters(remove_duplicate=False):
            paths.setdefault(parameter, []).append(name)
        split = {*plan.columns, *plan.rows, *plan.vocabulary}
        for parameter in self._rank.model.dense_parameters.values():
            names = paths[parameter]
            holder = paths[parameter][0].rpartition(".")[0]
            outer = self._model.get_submodule(holder.rpartition(".")[0])
            is_expert = isinstance(outer, MixtureOfExperts) and holder.endswith("experts")
            units = {next((u for u in plan.units if n.startswith(f"{u}.")), "") for n in names}
            links = (
                k for k, link in enumerate(plan.chain) for n in names if n.startswith(f"{link}.")
            )
            yield Weight(
                parameter.nbytes,
                parameter.requires_grad,
                "expert" if is_expert else "tensor" if holder in split else "none",
                frozenset(links),
                units.pop() if len(units) == 1 else "",
            )

    def _standing(self) -> Counter[str]:
        rank = self._rank
        found = Counter[str]()
        for name, rows in rank.model.tables.rows.items():
            entry = rank.model.tables.entries[name]
            optimizer = rank.optimizer.tables.get(name)
            state = (
                sum(part.local.nbytes for part in optimizer.parts().values()) if optimizer else 0
            )
            if not (entry.on_host and self._has_host):
                found["table state"] += state
                found["whole" if entry.replicate else "tables"] += rows.local.nbytes + state
        for model in (rank.model, *rank.companions.models.values()):
            found["whole"] += sum(buffer.nbytes for buffer in model.module.buffers())
        for model in rank.companions.models.values():
            found["companions"] += sum(parameter.nbytes for parameter in model.module.parameters())
        return found
