"""Has the buffers and weights that a forward pass changes change once a step, on any layout.

Every pass starts from the values that the step began with, as the one pass of a whole batch would.
What the passes of all ranks have made of a tensor is then merged by a rule (`merge_rules`). Which
rule gives the whole batch's result is found by `engine.independence`, which tries them on two cuts.
One batch may not tell the rules apart. All that fit are then kept, until a batch does.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from oarlock import compat
from oarlock.distributed.mesh import Mesh
from oarlock.engine.whole_batch.merge_rules import RULES_ACROSS_RANKS, Merge, Rule, are_equal
from oarlock.errors import LayoutMismatch
from oarlock.parallel.buffers import BufferSlot, BufferVersion


class TrackedTensor:
    """A tensor that the passes change, during one step.

    Attributes:
        original: The tensor that the step began with. Of a split one, it is this rank's part.
        initial: A copy of its first value.
        results: Its value after the step by each rule that is possible, once those are merged.
    """

    def __init__(self, slots: list[BufferSlot], rules: Iterable[Rule]) -> None:
        self.slots = slots
        tensor = getattr(*slots[0])
        self.original = compat.local_tensor(tensor)
        self.is_split = self.original is not tensor
        self.initial = self.original.detach().clone()
        self.merges = {rule: Merge(rule, self.initial) for rule in rules}
        self.results: dict[Rule, Tensor] = {}

    @property
    def current(self) -> Tensor | None:
        """The tensor as the last pass has left it."""
        return self.original if self.is_split else getattr(*self.slots[0])

    def reset(self) -> None:
        """Gives the modules the step's first value.

        A buffer is replaced, because a backward pass that is still to come may need the old one.
        """
        if self.is_split or isinstance(self.original, nn.Parameter):
            self.original.data.copy_(self.initial)
        else:
            self._fill_slots(self.initial.clone())

    def end_with(self, value: Tensor) -> None:
        """Gives the modules back the tensor that the step began with, with a new value."""
        self.original.data.copy_(value)
        if not self.is_split:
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
        free_weights: Frees the gathered copies of sharded weights. Without it, no tensor that is
            split over ranks is tracked.

    Attributes:
        rules: The tensors that are tracked, by name, with the rules that have fitted each so far.
            A tensor has none if passes have written to it, but have never changed its value.
        tracked: Those tensors, during a step.
    """

    def __init__(
        self, modules: Mapping[str, nn.Module], free_weights: Callable[[], None] | None = None
    ) -> None:
        self.rules: dict[str, Sequence[Rule]] = {}
        self.tracked: dict[str, TrackedTensor] = {}
        self._free_weights = free_weights
        self._group: dist.ProcessGroup | None = None
        self._slots: dict[str, list[BufferSlot]] = {}
        names: dict[int, str] = {}
        for path, module in modules.items():
            own = [*module.named_buffers(recurse=False), *module.named_parameters(recurse=False)]
            for attribute, tensor in own:
                can_track = free_weights is not None or compat.local_tensor(tensor) is tensor
                if can_track and tensor.layout == torch.strided and not tensor.is_meta:
                    name = names.setdefault(id(tensor), f"{path}.{attribute}".lstrip("."))
                    self._slots.setdefault(name, []).append((module, attribute))
        self._saved_buffers = [name for name in self._slots if self._is_saved_buffer(name)]
        self._versions: dict[str, BufferVersion] = {}
        self._attributes: list[tuple[nn.Module, dict[str, object]]] = []
        self._batch_samples = 1
        self._pass_samples = 0

    def connect(self, mesh: Mesh) -> None:
        """Finds the ranks that hold the same tensors, and other samples. All ranks call this."""
        layout = mesh.layout
        ranks = layout.data_ranks
        if self._group is None and ranks > 1:
            axes = ("replicate", "shard")
            self._group = dist.group.WORLD if ranks == mesh.size else mesh.new_group(*axes)

    def _is_saved_buffer(self, name: str) -> bool:
        slot = self._slots[name][0]
        return not isinstance(getattr(*slot), nn.Parameter) and compat.is_persistent(*slot)

    def tensors(self) -> dict[str, Tensor]:
        """Returns all the buffers and parameters that could be tracked."""
        current = {name: getattr(*slots[0]) for name, slots in self._slots.items()}
        return {name: tensor for name, tensor in current.items() if isinstance(tensor, Tensor)}

    def track(self, names: Iterable[str]) -> None:
        """Tracks those of the named tensors that these modules have, if it does not yet."""
        self.set_rules({name: () for name in names if name not in self.rules})

    def set_rules(self, rules: Mapping[str, Sequence[Rule]]) -> None:
        """Tracks those of the named tensors that these modules have, with these rules."""
        own = {name: tuple(each) for name, each in rules.items() if name in self._slots}
        self.rules = dict(sorted({**self.rules, **own}.items()))

    def may_be_cache(self, name: str) -> bool:
        """Returns whether a tensor may be resized freely, as one that is not saved may."""
        slot = self._slots[name][0]
        return not compat.is_persistent(*slot)

    def _rules_to_try(self, name: str) -> Sequence[Rule]:
        """Returns the rules for a trial. Weights are many and large, so they start with one."""
        module, attribute = self._slots[name][0]
        tensor = getattr(module, attribute)
        if self.rules[name]:
            return self.rules[name]
        if compat.local_tensor(tensor) is not tensor:  # The ranks have other parts of it.
            return ("last",)
        if not isinstance(tensor, nn.Parameter):
            return RULES_ACROSS_RANKS
        return ("any",) if getattr(module, "max_norm", None) and self._group else ("last",)

    def begin_step(self, samples: int, is_trial: bool = False) -> None:
        """Notes the first values. `samples` is what the passes of all data ranks add up to."""
        self._batch_samples = samples
        self._pass_samples = 0
        self.tracked = {
            name: TrackedTensor(
                self._slots[name], self._rules_to_try(name) if is_trial else rules or ("last",)
            )
            for name, rules in self.rules.items()
        }
        owners = {module for name in self.rules for module, _ in self._slots[name]}
        self._attributes = [(module, _plain_attributes(module)) for module in owners]
        untracked = (name for name in self._saved_buffers if name not in self.rules)
        buffers = ((name, getattr(*self._slots[name][0])) for name in untracked)
        self._versions = {name: BufferVersion(b) for name, b in buffers if b is not None}

    def begin_pass(self, samples: int) -> None:
        """Takes the last pass's results, and resets the tensors for a pass of this many samples."""
        if not self.tracked:
            return
        self._take_results()
        self._pass_samples = samples
        if self._free_weights and any(tracked.is_split for tracked in self.tracked.values()):
            self._free_weights()
        for tracked in self.tracked.values():
            tracked.reset()
        for module, attributes in self._attributes:
            vars(module).update(attributes)

    def _take_results(self) -> None:
        for name, tracked in self.tracked.items():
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
        tracked = self.tracked[name]
        holder = nn.Module()
        holder.register_buffer("cache", tracked.original, persistent=False)
        self._slots[name] = tracked.slots = [(holder, "cache")]

    def merge(self) -> None:
        """Works out the `results` of the tracked tensors, once a step. All ranks call this."""
        if all(tracked.results for tracked in self.tracked.values()):
            return
        self._take_results()
        if self._group is not None:
            sums: list[Tensor] = []
            for tracked in self.tracked.values():
                for merge in tracked.merges.values():
                    merge.start_all_reduce(self._group, sums)
            for dtype in (torch.float32, torch.float64):
                _all_reduce_together([state for state in sums if state.dtype == dtype], self._group)
        for tracked in self.tracked.values():
            merges = tracked.merges.items()
            possible = {r: m for r, m in merges if len(merges) == 1 or m.is_possible()}
            tracked.results = {rule: merge.result() for rule, merge in (possible.items() or merges)}

    def unexplained_changes(self) -> list[str]:
        """Returns the tensors whose change in this step needs a trial. All ranks call this.

        They are the saved buffers that are not tracked and have been written to, the tensors that
        have changed for the first time, and those whose rules disagree.
        """
        versions = self._versions.items()
        names = [n for n, version in versions if not version.matches(getattr(*self._slots[n][0]))]
        self.merge()
        for name, tracked in self.tracked.items():
            first, *others = tracked.results.values()
            if not self.rules[name]:
                is_explained = are_equal(first, tracked.initial)
            else:
                is_explained = all(torch.allclose(first, each, equal_nan=True) for each in others)
            if not is_explained:
                names.append(name)
        return names

    def finish_step(self) -> None:
        """Gives the tensors their merged values. All ranks call this."""
        if self.tracked:
            self.merge()
            for tracked in self.tracked.values():
                tracked.end_with(next(iter(tracked.results.values())))
            self.tracked = {}
            self._attributes = []

    def forget_passes(self) -> None:
        """Has the passes so far count for nothing, as those that will be run again must."""
        self._pass_samples = 0
        for tracked in self.tracked.values():
            tracked.merges = {rule: Merge(rule, tracked.initial) for rule in tracked.merges}

    def discard_step(self) -> None:
        """Gives the tensors back the values that the step began with."""
        for tracked in self.tracked.values():
            tracked.end_with(tracked.initial)
        for module, attributes in self._attributes:
            vars(module).update(attributes)
        self.tracked = {}
        self._attributes = []


def _all_reduce_together(tensors: list[Tensor], group: dist.ProcessGroup) -> None:
    if tensors:
        flat = torch.cat([tensor.flatten() for tensor in tensors])
        dist.all_reduce(flat, group=group)
        for tensor, part in zip(tensors, flat.split([t.numel() for t in tensors]), strict=True):
            tensor.copy_(part.view_as(tensor))


def _plain_attributes(module: nn.Module) -> dict[str, object]:
    return {name: value for name, value in vars(module).items() if isinstance(value, int | float)}
