"""Decides what the tensor and context axes split, by trying a copy of the model.

The copy runs in a forked process, once to trace its features, and once split as on the first rank,
with collectives that send nothing. The second run shows what has to be gathered.
"""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from oarlock import compat
from oarlock.errors import InputError, OarlockError, first_line
from oarlock.parallel.meta import GuessedValues, run_in_subprocess
from oarlock.parallel.plan import ResolvedPlan
from oarlock.parallel.splitting import tokens, weight_plan
from oarlock.parallel.splitting.calls import SplitCalls, StoredWeight
from oarlock.parallel.splitting.feature_trace import FeatureTrace
from oarlock.parallel.splitting.tokens import TokenEntry
from oarlock.parallel.splitting.weight_plan import WeightPlan
from oarlock.parallel.splitting.weights import slots_by_parameter, split_weights
from oarlock.parallel.trial import ArgumentsFactory, copy_model
from oarlock.split.layouts import Axis, Layout, Split
from oarlock.split.state import state

_META = torch.device("meta")
_CPU = torch.device("cpu")
# A model with more parameters is tried on the meta device first. That is slower to start.
_MAX_PARAMETERS_FOR_CPU = 5_000_000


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
    """

    plan: ResolvedPlan
    tensor: int
    context: int
    samples: int
    left_whole: Collection[str]


class _CannotRun(Exception):
    """The model's `forward` has failed on every device."""


def find_split(model: nn.Module, request: SplitRequest, arguments: ArgumentsFactory) -> SplitPlan:
    """Returns the split of the model, or raises if an axis would split nothing."""
    return run_in_subprocess(_Trial(model, request, arguments).run)


class _Trial:
    def __init__(self, model: nn.Module, request: SplitRequest, arguments: ArgumentsFactory) -> None:
        self._model = model
        self._request = request
        self._arguments = arguments
        parameters = list(model.parameters())
        self._devices = [_META]
        if not any(parameter.is_meta for parameter in parameters):
            is_small = sum(map(Tensor.numel, parameters)) <= _MAX_PARAMETERS_FOR_CPU
            self._devices.insert(0 if is_small else 1, _CPU)

    def run(self) -> SplitPlan:
        torch.backends.mha.set_fastpath_enabled(False)
        plan = self._request.plan
        weights = self._choose_weights() if self._request.tensor > 1 else {}
        try:
            split = self._simulate(weights, plan.blocks)
            if self._request.context > 1 and not split.entries:
                split = self._simulate(weights, _layers_with_matrices(self._model))
        except _CannotRun:
            entry = TokenEntry(position=0, name="hidden_states", ndim=3, dim=1)
            split = SplitPlan(weights, dict.fromkeys(plan.blocks, entry))
        if self._request.context == 1:
            return replace(split, entries={})
        if not split.entries:
            raise InputError(
                "mesh.context would split nothing: no layer of the model multiplies a sequence, "
                "shaped like [samples, tokens, features], by a matrix. Use mesh.replicate or "
                "mesh.shard, or lower batch.micro."
            )
        return split

    def _choose_weights(self) -> WeightPlan:
        request = self._request
        plan = request.plan
        if plan.columns or plan.rows or plan.vocabulary:
            return weight_plan.given_plan(self._model, plan, request.tensor)

        def trace(model: nn.Module, call: Callable[[], object]) -> FeatureTrace:
            parameters = model.named_parameters()
            matrices = {n: p for n, p in parameters if p.ndim > 1 and n not in request.left_whole}
            with FeatureTrace(matrices, request.tensor) as features:
                call()
            return features

        try:
            features = self._on_a_copy(trace)
        except _CannotRun as error:
            raise InputError(
                "mesh.tensor finds what to split by running forward once, on the meta device or on "
                f"the CPU, and that has failed: {error}\n"
                "Name the layers instead, in plan.columns and plan.rows."
            ) from None
        weights = weight_plan.found_plan(features.uses, features.sets, request.tensor, plan.blocks)
        if not weights:
            raise InputError(
                f"mesh.tensor={request.tensor} would split nothing: the model has no large "
                "embedding, and no pair of linear layers whose features between them divide among "
                "the ranks. Use mesh.shard, which splits any weight."
            )
        return weights

    def _simulate(self, weights: WeightPlan, candidates: list[str]) -> SplitPlan:
        """Runs the split model, and keeps the `candidates` in which split tokens have saved work."""
        request = self._request
        tensor = Axis(request.tensor, kind="tensor")
        context = Axis(request.context, kind="context")

        def simulate(model: nn.Module, call: Callable[[], object]) -> SplitPlan:
            by_parameter = {model.get_parameter(name): split for name, split in weights.items()}
            split_weights(model, by_parameter, 0, lambda local, shape, dim: local)
            stored = stored_weights(model, weights, tensor, _constant)
            is_sequence_parallel = request.plan.sequence_parallel
            calls = SplitCalls(model, tensor, context, stored, is_sequence_parallel, _device(model))
            observer = _Observer(model, candidates if request.context > 1 else [], request.samples)
            with (
                observer.watching(),
                tokens.experts_on_own_tokens(model, are_spread=False),
                calls.active(splits_tokens=True),
            ):
                call()
            return SplitPlan(weights, observer.useful_entries, list(observer.gathers))

        return self._on_a_copy(simulate)

    def _on_a_copy(self, work: Callable[[nn.Module, Callable[[], object]], Any]) -> Any:
        """Gives `work` a copy of the model and a function that calls it, until that succeeds."""
        causes = []
        # A model that calls `autograd.grad` needs a graph.
        for is_grad_enabled in (False, True):
            for device in self._devices:
                try:
                    model = copy_model(self._model, device).eval()
                    guesses = GuessedValues() if device == _META else contextlib.nullcontext()
                    with self._arguments(device) as given, guesses:
                        call = functools.partial(model, *given.args, **given.kwargs)
                        with torch.set_grad_enabled(is_grad_enabled):
                            return work(model, call)
                except OarlockError:
                    raise
                except Exception as error:
                    causes.append(f"{type(error).__name__}: {first_line(error)}")
        raise _CannotRun(causes[self._devices.index(_CPU) if _CPU in self._devices else 0])


def stored_weights(
    model: nn.Module,
    weights: WeightPlan,
    axis: Axis,
    source_of: Callable[[nn.Parameter], Callable[[], Tensor]],
) -> list[StoredWeight]:
    """Describes the split weights of a model, given a function that makes their `source`."""
    slots = slots_by_parameter(model)
    stored = []
    for name, (_, dim, owners) in weights.items():
        parameter = model.get_parameter(name)
        splits = (Split(axis, dim, owners),)
        stored.append(StoredWeight(source_of(parameter), splits, slots[parameter]))
    return stored


def _constant(parameter: nn.Parameter) -> Callable[[], Tensor]:
    return lambda: parameter


def _device(model: nn.Module) -> torch.device:
    return next((parameter.device for parameter in model.parameters()), _CPU)


def _layers_with_matrices(model: nn.Module) -> list[str]:
    return [
        path
        for path, module in model.named_modules()
        if any(parameter.ndim == 2 for parameter in module.parameters(recurse=False))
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

    @compat.disable_dynamo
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
        if operation and operation not in _SMALL_GATHERS:
            if not (is_planned and operation in _PRODUCTS):
                self.gathers[Gather(axis.kind, operation, self._running[-1])] = None

    def on_product(self, layout: Layout) -> None:
        """Notes that the running candidates have saved work, if the product had split tokens."""
        if any(split.axis.kind == "context" for split in layout):
            for path in self._entries.keys() & self._running:
                self.useful_entries[path] = self._entries[path]


_SMALL_GATHERS = {"cross_entropy", "log_softmax", "softmax", "logsumexp", "any", "all"}
_PRODUCTS = {
    *("scaled_dot_product_attention", "multi_head_attention_forward"),
    *("matmul", "__matmul__", "bmm", "baddbmm", "einsum", "linear"),
}
