"""Applies a `SplitPlan` to the model on this rank, and says what it splits."""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import asdict
from typing import Any

from torch import Tensor, nn

from oarlock.compat import subclasses
from oarlock.distributed.mesh import Mesh
from oarlock.distributed.shards import set_index_order, sharded_dims
from oarlock.errors import join_names
from oarlock.parallel.plan import ResolvedPlan
from oarlock.parallel.splitting import tokens, weights
from oarlock.parallel.splitting.calls import SplitCalls
from oarlock.parallel.splitting.trial import SplitPlan
from oarlock.settings.patterns import wildcard_indices
from oarlock.split.gradients import with_true_gradient
from oarlock.split.layouts import Axis
from oarlock.split.state import state
from oarlock.split.tensor import SplitTensor

_MAX_NAMES = 5
# A weight that is left whole is named in the summary if its kind has this share of the parameters.
_NOTABLE_SHARE = 0.01


class SplitAxes:
    """The tensor and context axes of one model. All ranks construct it while the model is whole.

    Attributes:
        axes: The two axes.
        summary: The lines for the start of a run, by their titles.
        calls: Makes the axes active. `attach` sets it.
    """

    calls: SplitCalls

    def __init__(self, model: nn.Module, plan: ResolvedPlan, split: SplitPlan, mesh: Mesh) -> None:
        # The ranks' trials could differ if the model's code is not deterministic.
        self.plan = mesh.broadcast_object(split) if mesh.size > 1 else split
        self.axes = [
            Axis(**asdict(mesh.group_info("tensor")), kind="tensor"),
            Axis(**asdict(mesh.group_info("context")), kind="context"),
        ]
        self.summary = describe(model, self.plan)
        self._model = model
        self._mesh = mesh
        self._is_sequence_parallel = plan.sequence_parallel
        self._host_group = mesh.new_host_group("context", "tensor")
        self._whole_weights = {n: (model.get_parameter(n), w) for n, w in self.plan.weights.items()}
        self._entries = {model.get_submodule(p): entry for p, entry in self.plan.entries.items()}
        self._undo = contextlib.ExitStack()

    def apply(self) -> None:
        """Splits the weights that this rank still has, and prepares the splitting of tokens."""
        model = self._model
        layout = self._mesh.layout
        distribute = functools.partial(self._mesh.make_dtensor, "tensor")
        split = {parameter for parameter, _ in self._whole_weights.values()}
        for parameter in model.parameters():
            if parameter not in split and not sharded_dims(parameter):
                subclasses.wrap_gradient_hooks(parameter, with_true_gradient)
        self._stored = weights.split_weights(
            model, self._whole_weights, self.axes[0], distribute, self._mesh.device
        )
        self._whole_weights = {}
        self._undo.enter_context(tokens.splitting_tokens(self._entries))
        if layout.context > 1 or layout.expert > 1:
            self._undo.enter_context(tokens.experts_on_own_tokens(model, layout.expert > 1))

    def attach(
        self, parameters: Mapping[str, nn.Parameter], sources: Mapping[str, Callable[[], Tensor]]
    ) -> None:
        """Takes this rank's final parameters.

        `sources` has a function for each weight of which the modules have several forms in turn.
        """
        for name, order in weights.stored_orders(self.plan.weights).items():
            if name in parameters:
                set_index_order(parameters[name], order)
        tensor, context = self.axes
        for name, (weight, _) in self._stored.items():
            weight.source = sources.get(name, functools.partial(parameters.__getitem__, name))
            if name not in sources:  # `Module.to` has swapped the DTensor for a new one.
                subclasses.reinstall_gradient_hooks(parameters[name])
        stored = self._stored.values()
        self.calls = SplitCalls(self._model, tensor, context, stored, self._is_sequence_parallel)

    def close(self) -> None:
        """Removes the hooks of the context axis. Split weights go on needing theirs."""
        self._undo.close()

    @contextlib.contextmanager
    def gathering_what_is_kept(self) -> Iterator[None]:
        """Wraps a batch, and gathers the split tensors that the model or the task keeps from it.

        One rank alone can then use them, as it may when it writes out predictions.
        """
        made: list[Any] = []
        with state.replaced(made=made):
            yield
        tensors = enumerate(reference() for reference in made)
        kept = {number: tensor for number, tensor in tensors if isinstance(tensor, SplitTensor)}
        shapes = {number: list(tensor.shape) for number, tensor in kept.items()}
        reports = self._mesh.all_gather_distinct((len(made) * bool(kept), shapes), self._host_group)
        for number, tensor in reversed(kept.items()):  # A view comes before what it is a view of.
            if all(
                n == len(made) and theirs.get(number) == shapes[number] for n, theirs in reports
            ):
                tensor.make_whole()
            else:
                tensor.mark_lost()


def describe(model: nn.Module, plan: SplitPlan) -> dict[str, str]:
    """Says in a few lines what is split, and what is computed whole."""
    lines = {}
    sizes = {name: parameter.numel() for name, parameter in model.named_parameters()}
    total = sum(sizes.values())
    whole = []
    if plan.weights:
        by_role = collections.defaultdict(list)
        for name, split in plan.weights.items():
            by_role[split.role].append(name.removesuffix(".weight"))
        roles = "; ".join(f"{role} {_patterns(by_role[role])}" for role in sorted(by_role))
        share = sum(sizes[name] for name in plan.weights) / total
        lines["Tensor"] = f"splits {share:.0%} of the parameters: {roles}"
        unsplit: collections.Counter[str] = collections.Counter()
        for name in sizes.keys() - plan.weights.keys():
            if model.get_parameter(name).ndim > 1:
                unsplit[wildcard_indices(name.removesuffix(".weight"))] += sizes[name]
        notable = sorted(name for name, size in unsplit.items() if size >= _NOTABLE_SHARE * total)
        if notable:
            whole.append(f"the weights of {_patterns(notable)}")
    if plan.entries:
        lines["Context"] = f"splits the tokens in {_patterns(plan.entries)}, and from there on"
    operations = collections.defaultdict(list)
    for axis, operation, module in plan.gathers or ():
        place = f"{wildcard_indices(module) or 'forward'} ({axis})"
        operations[place].append(operation.strip("_"))
    whole += [f"{_patterns(names)} in {place}" for place, names in operations.items()]
    if whole:
        rest = len(whole) - _MAX_NAMES
        lines["Whole"] = "; ".join(whole[:_MAX_NAMES]) + (f"; and {rest} more" if rest > 0 else "")
    return lines


def _patterns(paths: Iterable[str]) -> str:
    """Lists paths briefly, as in "blocks.*.mlp.{gate,up}"."""
    by_parent = collections.defaultdict(list)
    for path in dict.fromkeys(map(wildcard_indices, paths)):
        parent, _, name = path.rpartition(".")
        by_parent[parent or path].append(name if parent else "")
    patterns = [
        f"{parent}.{{{','.join(names)}}}" if names[1:] else f"{parent}.{names[0]}".rstrip(".")
        for parent, names in by_parent.items()
    ]
    return join_names(patterns, _MAX_NAMES)
