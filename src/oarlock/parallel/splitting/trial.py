"""Decides what the tensor and context axes split, by trying the model.

The model runs twice, each time in a forked process and without its large computations (see
`shape_only`). The first run traces its features. In the second it is split as on the first rank,
with collectives that send nothing, which shows what has to be gathered.
"""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from oarlock.errors import InputError
from oarlock.parallel import meta
from oarlock.parallel.plan import ResolvedPlan
from oarlock.parallel.splitting import tokens, weight_plan
from oarlock.parallel.splitting.calls import SplitCalls
from oarlock.parallel.splitting.feature_trace import FeatureTrace
from oarlock.parallel.splitting.tokens import TokenEntry
from oarlock.parallel.splitting.weight_plan import WeightPlan
from oarlock.parallel.splitting.weights import split_weights
from oarlock.parallel.trial import ArgumentsFactory
from oarlock.random.seeds import seed_generators
from oarlock.shape_only.mode import shape_only
from oarlock.split.layouts import MAX_RANKS, Axis, Layout
from oarlock.split.state import state

Result = TypeVar("Result")

_CPU = torch.device("cpu")
# Without a trial, a block is taken to begin like those of `transformers`.
_USUAL_ENTRY = TokenEntry(position=0, name="hidden_states", ndim=3, dim=1)
# These gather only a number or two for each row.
_SMALL_GATHERS = {"cross_entropy", "log_softmax", "softmax", "logsumexp", "argmax", "any", "all"}
# With split tokens, it is part of the plan that these gather keys and values.
_PRODUCTS = {
    *("scaled_dot_product_attention", "multi_head_attention_forward"),
    *("matmul", "__matmul__", "bmm", "baddbmm", "einsum", "linear"),
}


class Gather(NamedTuple):
    """An operation that has to gather what an axis has split, and the module that makes it."""

    axis: str
    operation: str
    module: str


@dataclass(frozen=True)
class SplitPlan:
    """What the tensor and context axes do to a model.

    Attributes:
        weights: The weights that the tensor axis splits.
        entries: The modules at which the context axis splits the tokens, by path.
        gathers: What is computed whole, or None if the model could not be tried.
    """

    weights: WeightPlan = field(default_factory=dict)
    entries: dict[str, TokenEntry] = field(default_factory=dict)
    gathers: list[Gather] | None = None


class SplitRequest(NamedTuple):
    """What a split is to be found for.

    Attributes:
        tensor: The degree of the tensor axis.
        context: The degree of the context axis.
        samples: The number of samples in the trial's arguments.
        left_whole: The names of the weights that the tensor axis must not choose.
        is_optional: Whether an axis may split nothing, as in a companion.
    """

    plan: ResolvedPlan
    tensor: int
    context: int
    samples: int
    left_whole: Collection[str]
    is_optional: bool


def find_split(model: nn.Module, request: SplitRequest, arguments: ArgumentsFactory) -> SplitPlan:
    """Returns the split of the model, or raises if an axis would split nothing."""
    if max(request.tensor, request.context) > MAX_RANKS:
        raise InputError(f"mesh.tensor and mesh.context can each be {MAX_RANKS} at most.")
    run = functools.partial(_run_in_fork, model, arguments)
    weights = _choose_weights(model, request, run) if request.tensor > 1 else {}
    blocks = request.plan.blocks if request.context > 1 else []
    try:
        split = run(functools.partial(_simulate, model, request, weights, blocks))
        # Where it saves nothing to split a block's input, its linear layers are tried instead.
        layers = _layers_outside(model, split.entries) if request.context > 1 else []
        idle = tuple(f"{path}." for path in blocks if path not in split.entries)
        layers = [path for path in layers if not split.entries or path.startswith(idle)]
        if idle or layers:
            candidates = [*split.entries, *layers]
            split = run(functools.partial(_simulate, model, request, weights, candidates))
    except meta.SubprocessFailure:
        split = SplitPlan(weights, dict.fromkeys(blocks, _USUAL_ENTRY))
    is_told = request.plan.sequence_fields and split.gathers is None
    if request.context > 1 and not (split.entries or is_told or request.is_optional):
        raise InputError(
            "mesh.context would split nothing: no layer of the model multiplies a sequence, "
            "shaped like [samples, tokens, features], by a matrix. Use mesh.replicate or "
            "mesh.shard, or lower batch.micro."
        )
    return split


def _choose_weights(model: nn.Module, request: SplitRequest, run: Callable[..., Any]) -> WeightPlan:
    plan = request.plan
    if plan.columns or plan.rows or plan.vocabulary:
        return weight_plan.given_plan(model, plan, request.tensor)

    def trace(call: Callable[[], object]) -> WeightPlan:
        parameters = model.named_parameters()
        matrices = {n: p for n, p in parameters if p.ndim > 1 and n not in request.left_whole}
        with FeatureTrace(matrices, request.tensor) as features:
            call()
        return weight_plan.found_plan(features.uses, features.sets, request.tensor, plan.blocks)

    try:
        weights: WeightPlan = run(trace)
    except meta.SubprocessFailure as error:
        if request.is_optional:
            return {}
        raise InputError(
            "mesh.tensor: forward has to run once on the CPU, to find what to split, and it "
            f"fails: {error}\nName the layers instead, in plan.columns and plan.rows."
        ) from None
    if not weights and not request.is_optional:
        raise InputError(
            f"mesh.tensor={request.tensor} would split nothing: the model has no large embedding, "
            "and no pair of linear layers whose features between them divide among the ranks. Use "
            "mesh.shard, which splits any weight."
        )
    return weights


def _simulate(
    model: nn.Module,
    request: SplitRequest,
    weights: WeightPlan,
    candidates: list[str],
    call: Callable[[], object],
) -> SplitPlan:
    """Runs the split model, and keeps the `candidates` in which split tokens have saved work."""
    tensor = Axis(request.tensor, kind="tensor")
    context = Axis(request.context, kind="context")
    splits = {name: (model.get_parameter(name), split) for name, split in weights.items()}
    stored = split_weights(model, splits, tensor, lambda local, shape, dim: local, _CPU)
    calls = SplitCalls(model, tensor, context, stored.values(), request.plan.sequence_parallel)
    observer = _Observer(model, candidates, request.samples)
    with (
        observer.watching(),
        tokens.experts_on_own_tokens(model, are_spread=False),
        calls.active(splits_tokens=True),
    ):
        call()
    return SplitPlan(weights, observer.useful_entries, list(observer.gathers))


def _run_in_fork(
    model: nn.Module, arguments: ArgumentsFactory, work: Callable[[Callable[[], object]], Result]
) -> Result:
    """Gives `work` a function that calls the model. What it changes is lost with the process."""

    def attempt(has_values: bool, is_grad_enabled: bool) -> Result:
        torch.backends.mha.set_fastpath_enabled(False)
        seed_generators(0, _CPU)
        for tensor in (*model.parameters(), *model.buffers()):
            if not tensor.is_meta and tensor.is_shared():  # A write would reach the parent process.
                tensor.data = tensor.data.clone()
        with contextlib.nullcontext() if has_values else shape_only():
            meta.allocate(model, _CPU, _CPU)
            model.eval()  # No layer is then dropped at random.
            with arguments(_CPU) as given, torch.set_grad_enabled(is_grad_enabled):
                return work(functools.partial(model, *given.args, **given.kwargs))

    # A model that calls `autograd.grad` needs a graph.
    attempts = [(False, False), (False, True)]
    if not any(parameter.is_meta for parameter in model.parameters()):
        attempts.append((True, False))
    for options in attempts[:-1]:
        with contextlib.suppress(meta.SubprocessFailure):
            return meta.run_in_subprocess(functools.partial(attempt, *options))
    return meta.run_in_subprocess(functools.partial(attempt, *attempts[-1]))


def _layers_outside(model: nn.Module, blocks: Collection[str]) -> list[str]:
    """Returns the modules that hold a matrix themselves, and are in none of these blocks."""
    prefixes = tuple(f"{path}." for path in blocks)
    return [
        path
        for path, module in model.named_modules()
        if any(parameter.ndim == 2 for parameter in module.parameters(recurse=False))
        and not f"{path}.".startswith(prefixes)
    ]


class _Observer:
    """Splits the tokens at each candidate module, and notes what comes of that."""

    def __init__(self, model: nn.Module, candidates: list[str], samples: int) -> None:
        self.gathers: dict[Gather, None] = {}
        self.useful_entries: dict[str, TokenEntry] = {}
        self._model = model
        self._candidates = set(candidates)
        self._samples = samples
        self._entries: dict[str, TokenEntry] = {}
        self._running: list[str] = []

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        for path, module in self._model.named_modules():
            before = functools.partial(self._before, path)
            module.register_forward_pre_hook(before, with_kwargs=True)
            module.register_forward_hook(self._after, always_call=True)
        with state.replaced(observer=self):
            yield

    def _before(self, path: str, module: nn.Module, args: Any, kwargs: Any) -> Any:
        self._running.append(path)
        if path in self._candidates and path not in self._entries:
            entry = tokens.find_entry(module, args, kwargs, self._samples)
            if entry is not None:
                self._entries[path] = entry
        if path not in self._entries:
            return None
        return tokens.SplitTokens(self._entries[path]).before(module, args, kwargs)

    def _after(self, *_: object) -> None:
        self._running.pop()

    def on_gather(self, operation: str, tensor: Tensor, axis: Axis) -> None:
        """Notes a gather, unless it is one of those by which the axes work."""
        is_planned = axis.kind == "context" or state.sequence_parallel
        is_expected = operation in _SMALL_GATHERS or (is_planned and operation in _PRODUCTS)
        if operation and not is_expected:
            self.gathers[Gather(axis.kind, operation, self._running[-1])] = None

    def on_product(self, layout: Layout) -> None:
        """Notes that the running candidates have saved work, if the product had split tokens."""
        if any(split.axis.kind == "context" for split in layout):
            for path in self._entries.keys() & self._running:
                self.useful_entries[path] = self._entries[path]
