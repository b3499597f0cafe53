"""Has the buffers and weights that a forward pass changes change once a step, on any layout.

Every pass starts from the values that the step began with, as the one pass of a whole batch would.
What the passes of all ranks have made of a tensor is then merged by a rule. Which rule gives the
whole batch's result is found by `engine.independence`, which tries them all on two cuts.
"""

from collections.abc import Iterable, Mapping
from typing import Literal, get_args

import torch
import torch.distributed as dist
from torch import Tensor, nn

from oarlock import compat
from oarlock.distributed.mesh import Mesh
from oarlock.errors import LayoutMismatch
from oarlock.parallel.buffers import BufferSlot, BufferVersion

Rule = Literal["mean", "any", "sum", "max", "min"]
"""How the results of the passes are merged.

- `mean` weights them by their samples. It suits a change that does not depend on the samples, as
  spectral norm's, and a moving average of a mean over the samples.
- `any` takes each element from the passes that changed it, as for an embedding's `max_norm`.
- `sum` adds up the changes, as for a count of tokens.
- `max` and `min` suit a running extreme.
"""

RULES: tuple[Rule, ...] = get_args(Rule)


class _Merge:
    """Merges, by one rule, what the passes of a step make of a tensor."""

    def __init__(self, rule: Rule, initial: Tensor) -> None:
        self._rule = rule
        self._initial = initial
        if rule in ("max", "min"):
            self._state = _as_real(initial).clone()
        else:
            # For `any`, the second row counts the passes that have changed each element.
            rows = 2 if rule == "any" else 1
            self._state = _as_real(initial).new_zeros(rows, *_as_real(initial).shape)

    def add(self, result: Tensor, share: float) -> None:
        """Adds the result of a pass that has this share of the batch's samples."""
        initial = _as_real(self._initial)
        result = _as_real(result)
        if self._rule == "max":
            self._state = torch.maximum(self._state, result)
        elif self._rule == "min":
            self._state = torch.minimum(self._state, result)
        else:
            is_changed = result != initial
            change = torch.where(is_changed, result - _finite(initial), 0)
            self._state[0] += change * share if self._rule == "mean" else change
            if self._rule == "any":
                self._state[1] += is_changed

    def start_all_reduce(self, group: dist.ProcessGroup, sums: list[Tensor]) -> None:
        """Merges over the ranks, or for a sum adds its state to those that the caller will sum."""
        if self._rule in ("max", "min"):
            operation = dist.ReduceOp.MAX if self._rule == "max" else dist.ReduceOp.MIN
            self._state = self._state.contiguous()
            dist.all_reduce(self._state, operation, group)
        else:
            sums.append(self._state)

    def result(self) -> Tensor:
        """Returns the merged value, in the tensor's own dtype."""
        merged = self._state
        initial = _as_real(self._initial)
        if self._rule not in ("max", "min"):
            change = merged[0] / merged[1].clamp(min=1) if self._rule == "any" else merged[0]
            merged = torch.where(change != 0, _finite(initial) + change, initial)
        if self._initial.is_complex():
            merged = torch.view_as_complex(merged.contiguous())
        elif not self._initial.is_floating_point():
            merged = merged.round()
        return merged.to(self._initial.dtype)


def _as_real(tensor: Tensor) -> Tensor:
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).double()


def _finite(tensor: Tensor) -> Tensor:
    """Replaces infinity and NaN, with which a buffer may mark that it is not set yet, by zero."""
    return tensor.nan_to_num(0, 0, 0)


class _TrackedTensor:
    """A tensor that the passes change, during one step."""

    def __init__(self, slots: list[BufferSlot], rules: Iterable[Rule]) -> None:
        self.slots = slots
        self.original: Tensor = getattr(*slots[0])
        self.initial = self.original.detach().clone()
        self.merges = {rule: _Merge(rule, self.initial) for rule in rules}

    @property
    def current(self) -> Tensor | None:
        return getattr(*self.slots[0])

    def reset(self) -> None:
        """Gives the modules the step's first value.

        A buffer is replaced, because a backward pass that is still to come may need the old one.
        """
        if isinstance(self.original, nn.Parameter):
            self.original.data.copy_(self.initial)
        else:
            self._fill_slots(self.initial.clone())

    def end_with(self, value: Tensor) -> None:
        """Gives the modules back the tensor that the step began with, with a new value."""
        self.original.data.copy_(value)
        self._fill_slots(self.original)

    def _fill_slots(self, tensor: Tensor) -> None:
        for slot in self.slots:
            if getattr(*slot) is not tensor:
                setattr(*slot, tensor)


class ChangedTensors:
    """Tracks the changed tensors among the buffers and parameters of some modules.

    A module that has such a tensor also starts each pass with the numbers and flags that were its
    attributes at the start of the step, because those tend to belong with it.

    Args:
        modules: The modules, by path.

    Attributes:
        rules: The tensors that are tracked, by name, with the rule for each.
    """

    def __init__(self, modules: Mapping[str, nn.Module]) -> None:
        self.rules: dict[str, Rule] = {}
        self._group: dist.ProcessGroup | None = None
        self._slots: dict[str, list[BufferSlot]] = {}
        names: dict[int, str] = {}
        for path, module in modules.items():
            own = [*module.named_buffers(recurse=False), *module.named_parameters(recurse=False)]
            for attribute, tensor in own:
                # A weight that is split over ranks is not the same on the ranks that would merge.
                is_plain = compat.local_tensor(tensor) is tensor and tensor.layout == torch.strided
                if is_plain and not tensor.is_meta:
                    name = names.setdefault(id(tensor), f"{path}.{attribute}".lstrip("."))
                    self._slots.setdefault(name, []).append((module, attribute))
        self._saved_buffers = [name for name in self._slots if self._is_saved_buffer(name)]
        self._tracked: dict[str, _TrackedTensor] = {}
        self._versions: dict[str, BufferVersion] = {}
        self._attributes: list[tuple[nn.Module, dict[str, object]]] = []
        self._batch_samples = 1
        self._pass_samples = 0

    def connect(self, mesh: Mesh) -> None:
        """Finds the ranks that hold the same tensors, and other samples. All ranks call this."""
        layout = mesh.layout
        ranks = layout.data_ranks * layout.context
        if self._group is None and ranks > 1:
            axes = ("replicate", "shard", "context")
            self._group = dist.group.WORLD if ranks == mesh.size else mesh.new_group(*axes)

    def _is_saved_buffer(self, name: str) -> bool:
        slot = self._slots[name][0]
        return not isinstance(getattr(*slot), nn.Parameter) and compat.is_persistent(*slot)

    def tensors(self) -> dict[str, Tensor]:
        """Returns all the buffers and parameters that could be tracked."""
        current = {name: getattr(*slots[0]) for name, slots in self._slots.items()}
        return {name: tensor for name, tensor in current.items() if isinstance(tensor, Tensor)}

    def track(self, names: Iterable[str]) -> None:
        """Tracks those of the named tensors that these modules have."""
        new = {name: "mean" for name in names if name in self._slots}
        self.rules = dict(sorted((new | self.rules).items()))  # type: ignore[arg-type]

    def may_be_cache(self, name: str) -> bool:
        """Returns whether a tensor may be resized freely, as one that is not saved may."""
        slot = self._slots[name][0]
        return not compat.is_persistent(*slot)

    def begin_step(self, samples: int, tries_all_rules: bool = False) -> None:
        """Notes the first values. `samples` is what the passes of all data ranks add up to."""
        self._batch_samples = samples
        self._pass_samples = 0
        self._tracked = {
            name: _TrackedTensor(self._slots[name], RULES if tries_all_rules else [rule])
            for name, rule in self.rules.items()
        }
        owners = {module for name in self.rules for module, _ in self._slots[name]}
        self._attributes = [(module, _plain_attributes(module)) for module in owners]
        untracked = (name for name in self._saved_buffers if name not in self.rules)
        buffers = ((name, getattr(*self._slots[name][0])) for name in untracked)
        self._versions = {name: BufferVersion(b) for name, b in buffers if b is not None}

    def begin_pass(self, samples: int) -> None:
        """Takes the last pass's results, and resets the tensors for a pass of this many samples."""
        if not self._tracked:
            return
        self._take_results()
        self._pass_samples = samples
        for tracked in self._tracked.values():
            tracked.reset()
        for module, attributes in self._attributes:
            vars(module).update(attributes)

    def _take_results(self) -> None:
        for name, tracked in list(self._tracked.items()):
            current = tracked.current
            if current is None or current.shape != tracked.initial.shape:
                self._release_resized(name)
            elif self._pass_samples:
                for merge in tracked.merges.values():
                    merge.add(current.detach(), self._pass_samples / self._batch_samples)
        self._pass_samples = 0

    def _release_resized(self, name: str) -> None:
        if not self.may_be_cache(name):
            raise LayoutMismatch(
                f"A forward pass changes the shape of the buffer {name}, so the result would "
                "depend on how the batch is cut. Give the buffer a fixed shape, or add "
                "'layout_independent: false'.",
                name.rpartition(".")[0] or "the model",
            )
        # The ranks have to go on merging the same tensors, so this one becomes a stand-in.
        tracked = self._tracked[name]
        holder = nn.Module()
        holder.register_buffer("cache", tracked.original, persistent=False)
        self._slots[name] = tracked.slots = [(holder, "cache")]

    def untracked_changes(self) -> list[str]:
        """Returns the saved buffers that have been written to in this step, and are not tracked."""
        versions = self._versions.items()
        return [n for n, version in versions if not version.matches(getattr(*self._slots[n][0]))]

    def merge(self) -> dict[str, dict[Rule, Tensor]]:
        """Returns each tensor's value after the step, by rule. All ranks call this."""
        self._take_results()
        merges = [merge for tracked in self._tracked.values() for merge in tracked.merges.values()]
        if self._group is not None and merges:
            sums: list[Tensor] = []
            for merge in merges:
                merge.start_all_reduce(self._group, sums)
            if sums:
                flat = torch.cat([state.flatten() for state in sums])
                dist.all_reduce(flat, group=self._group)
                for state, part in zip(sums, flat.split([s.numel() for s in sums]), strict=True):
                    state.copy_(part.view_as(state))
        return {
            name: {rule: merge.result() for rule, merge in tracked.merges.items()}
            for name, tracked in self._tracked.items()
        }

    def finish_step(self) -> None:
        """Gives the tensors their merged values. All ranks call this."""
        if self._tracked:
            for name, values in self.merge().items():
                self._tracked[name].end_with(values[self.rules[name]])
            self._tracked = {}
            self._attributes = []

    def forget_passes(self) -> None:
        """Has the passes so far count for nothing, as those that will be run again must."""
        self._pass_samples = 0
        for tracked in self._tracked.values():
            tracked.merges = {rule: _Merge(rule, tracked.initial) for rule in tracked.merges}

    def discard_step(self) -> None:
        """Gives the tensors back the values that the step began with."""
        for tracked in self._tracked.values():
            tracked.end_with(tracked.initial)
        for module, attributes in self._attributes:
            vars(module).update(attributes)
        self._tracked = {}
        self._attributes = []


def _plain_attributes(module: nn.Module) -> dict[str, object]:
    return {name: value for name, value in vars(module).items() if isinstance(value, int | float)}
