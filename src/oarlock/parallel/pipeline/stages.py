"""Says which stage runs which link, and leaves a rank with only the links of its own stages."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from oarlock import compat
from oarlock.errors import LayoutMismatch
from oarlock.parallel.buffers import BufferSlot, buffer_slots
from oarlock.parallel.effects import Roots
from oarlock.parallel.pipeline.interception import ModelMap
from oarlock.parallel.pipeline.stand_ins import RemoteTensors
from oarlock.parallel.pipeline.tape import WRITTEN, Tape, ValueSpec
from oarlock.parallel.pipeline.tracing import ChainTrace

# A buffer of another rank's stage keeps its memory, unless it is larger than this.
_MAX_KEPT_BUFFER_BYTES = 1 << 20


class _RemovedLink(NamedTuple):
    """A link of another rank's stage, and one of the places in the model that it was taken from."""

    parent: nn.Module
    name: str
    module: nn.Module
    stays_in_eval: bool


class PipelineStages:
    """The stages of a pipeline, as one of its ranks sees them. Make it while the model is whole.

    A stage holds the links that it calls, and any other link whose weights it uses. Every stage
    holds the tensors outside the links, and the links that the trace has seen no use of.

    Args:
        module: The model.
        trace: What `forward` does.
        spans: For each stage, its positions in the chain.
        owners: For each stage, the pipeline rank that runs it.
        rank: This rank's position along the pipeline axis.
        device: This rank's device.

    Attributes:
        model: The modules and the links of the whole model.
        local_stages: The stages that this rank runs.
        last: The number of the last stage.
        largest_share: The share of the parameters that the rank with the most of them holds.
        remote: Notices a use of the tensors that other ranks' stages have.
        shared_sites: The sites of random draws that more than one stage may run.
        missing: The origins of the values that this rank has used although they were not sent.
    """

    def __init__(
        self,
        module: nn.Module,
        trace: ChainTrace,
        spans: list[range],
        owners: list[int],
        rank: int,
        device: torch.device,
    ) -> None:
        self.model = ModelMap(module, trace.links)
        self.owners = owners
        self.local_stages = [stage for stage, owner in enumerate(owners) if owner == rank]
        self.last = len(spans) - 1
        self.remote = RemoteTensors()
        self.shared_sites: list[int] = []
        self.missing: set[str] = set()
        self._module = module
        self._trace = trace
        self._spans = spans
        self._device = device
        self._also_needed: set[str] = set()
        self._defers_misses = False
        self._removed: list[_RemovedLink] = []
        self._removed_buffers: dict[str, Tensor] = {}
        self._stage_at = [stage for stage, span in enumerate(spans) for _ in span]

        self._callers: dict[str, set[int]] = {path: set() for path in trace.links}
        for position, path in enumerate(trace.chain):
            self._callers[path].add(self._stage_at[position])
        self._holders: dict[str, set[int]] = {}
        for path, callers in self._callers.items():
            users = {self._stage_at[position] for position in trace.users.get(path, ())}
            self._holders[path] = callers | users or set(range(len(spans)))
        self._buffers = [slot for link in self.model.links.values() for slot in buffer_slots(link)]
        self._buffers += map(self._slot_of, trace.written_buffers)
        self.largest_share = self._find_largest_share()
        self._run_root_hooks = compat.take_forward_hooks(module)
        self._forward = module.forward

    def _slot_of(self, name: str) -> BufferSlot:
        path, _, key = name.rpartition(".")
        return self.model.modules[path], key

    def _find_largest_share(self) -> float:
        everything = set(self._module.parameters())
        outside = everything.difference(*(m.parameters() for m in self.model.links.values()))
        sizes = []
        for rank in set(self.owners):
            stages = [stage for stage, owner in enumerate(self.owners) if owner == rank]
            held = outside.union(*(link.parameters() for link in self._links_held_by(stages)))
            sizes.append(sum(parameter.numel() for parameter in held))
        return max(sizes) / max(1, sum(parameter.numel() for parameter in everything))

    def _links_held_by(self, stages: Iterable[int]) -> list[nn.Module]:
        stages = set(stages)
        return [link for path, link in self.model.links.items() if self._holders[path] & stages]

    def __str__(self) -> str:
        """Describes the stages, as in "embed to blocks.1 | blocks.2 to head"."""

        def describe(span: range) -> str:
            first = self._trace.chain[span[0]]
            last = self._trace.chain[span[-1]]
            return first if first == last else f"{first} to {last}"

        return " | ".join(map(describe, self._spans))

    # What this rank holds.

    def is_local(self, path: str) -> bool:
        """Returns whether a module is in a link that this rank holds, or is outside the links."""
        for link, holders in self._holders.items():
            if f"{path}.".startswith(f"{link}."):
                return not holders.isdisjoint(self.local_stages)
        return True

    def tensors_of(self, stage: int) -> set[Tensor]:
        """Returns the parameters to which one of this rank's stages may give a gradient."""
        in_links = {p for link in self._links_held_by(self.local_stages) for p in link.parameters()}
        own = {p for link in self._links_held_by([stage]) for p in link.parameters()}
        return own | (set(self._module.parameters()) - in_links)

    def needs_batch(self, rank: int) -> bool:
        """Returns whether a rank has to load the batches.

        All do, unless `forward` only calls the modules of `plan.chain`. A rank with neither the
        first nor the last stage then needs them only if one of its links is given a field.
        """
        readers = self._trace.batch_readers
        if readers is None:
            return True
        stages = {0, self.last, *(self._stage_at[position] for position in readers)}
        return any(self.owners[stage] == rank for stage in stages)

    def remove_other_stages(self) -> None:
        """Replaces the links of other ranks' stages with None, and frees their memory."""
        model = self._module
        parameters = dict(model.named_parameters())
        links = set(self.model.links.values())
        remote = links.difference(self._links_held_by(self.local_stages))
        for parent in self.model.modules.values():
            for name, child in compat.submodule_dict(parent).items():
                if child in remote:
                    self._removed.append(_RemovedLink(parent, name, child, not child.training))
        for parent, name, _, _ in self._removed:
            parent.register_module(name, None)
        for module in set(self.model.modules.values()) - set(model.modules()):
            _move_to_meta(module)
        kept = set(model.parameters())
        for name, parameter in parameters.items():
            if parameter not in kept:
                self.remote.mark(name, parameter)
        for name, position in self._trace.written_buffers.items():
            if self._stage_at[position] not in self.local_stages:
                module, key = self._slot_of(name)
                _, buffers = compat.parameter_and_buffer_dicts(module)
                self._removed_buffers[name] = torch.empty_like(buffers[key], device="meta")
                buffers[key] = None

    def prepare_for_passes(self, site_paths: list[str]) -> None:
        """Makes the stand-ins, once the model has its initial weights.

        `site_paths` has the module path of each site of random draws.
        """
        local = set(self._module.modules())
        for path, module in self.model.modules.items():
            if module not in local:
                for holder in compat.parameter_and_buffer_dicts(module):
                    for key, tensor in holder.items():
                        if tensor is not None:
                            self.remote.add_stand_in(f"{path}.{key}", holder, tensor, self._device)
        for name, buffer in self._removed_buffers.items():
            _, holder = compat.parameter_and_buffer_dicts(self._slot_of(name)[0])
            self.remote.add_stand_in(name, holder, buffer, self._device)
        unshared = tuple(f"{path}." for path, stages in self._holders.items() if len(stages) == 1)
        sites = enumerate(site_paths)
        self.shared_sites = [site for site, path in sites if not f"{path}.".startswith(unshared)]

    @contextlib.contextmanager
    def with_all_stages(self) -> Iterator[None]:
        """Puts the other ranks' links back for a `with` block. Their parameters are meta."""
        for parent, name, module, stays_in_eval in self._removed:
            compat.submodule_dict(parent)[name] = module
            if module.training != parent.training and not stays_in_eval:
                module.train(parent.training)
        try:
            yield
        finally:
            for parent, name, _, _ in self._removed:
                compat.submodule_dict(parent)[name] = None

    @contextlib.contextmanager
    def around_task(self) -> Iterator[None]:
        """Shows the task the whole model, and notes in `remote` if it uses another stage's part."""
        with self.with_all_stages(), self.remote.standing_in():
            yield

    # What a pass needs.

    @contextlib.contextmanager
    def around_forward(self) -> Iterator[None]:
        """Shows `forward` the whole model, and raises if it uses another stage's part."""
        with self.with_all_stages(), self.remote.refusing_uses():
            yield

    def call_forward(self, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
        """Calls the model's own `forward`, with the hooks that the user had put on the model."""
        return self._run_root_hooks(self._forward, args, kwargs)

    def new_tape(self) -> Tape:
        """Returns an empty tape."""
        return Tape(self.model.modules, self._device, self._note_missing)

    def buffer_ids(self) -> set[int]:
        """Returns the ids of the buffers that only some ranks have, within `around_forward`."""
        return {id(getattr(*slot)) for slot in self._buffers}

    def stage_for(self, link: str, current: int) -> int:
        """Returns the stage that is to run a link which `forward` calls during a stage."""
        later = [stage for stage in self._callers[link] if stage >= current]
        if later:
            return min(later)
        if current in self._holders[link]:
            return current
        raise LayoutMismatch(
            f"mesh.pipeline: forward calls {link} in stage {current}, but the module is on stage "
            f"{max(self._holders[link])}. The first batch called the modules in another order, and "
            "a pipeline runs only forwards. Set pipeline.cuts so that one stage has all the "
            "modules whose order varies.",
            link,
        )

    def lasting_roots(self, stage: int) -> Roots:
        """Returns the roots of the containers that outlive a pass, and that a stage may change."""
        return self.model.roots.of(
            *(path for path in self._holders if stage in self._holders[path])
        )

    def has_traced(self, call: str, next_call: str) -> bool:
        """Returns whether the trace has seen one call of a link follow another."""
        return (call, next_call) in self._trace.transitions

    def is_needed(self, stage: int, value: ValueSpec) -> bool:
        """Returns whether a stage from this one on is known to use a value."""
        last_use = self._trace.last_uses.get(value.origin, -1)
        return last_use >= self._spans[stage].start or value.origin in self._also_needed

    def may_need(self, stage: int, value: ValueSpec) -> bool:
        """Returns False if the trace has shown that no stage from this one on uses a value.

        Scalars are always sent, because the task may read an auxiliary loss from an attribute.
        """
        is_traced = value.origin in self._trace.last_uses and value.origin != WRITTEN
        return not (is_traced and value.shape) or self.is_needed(stage, value)

    # Values that were not sent, and that a later batch or the task turns out to need.

    @contextlib.contextmanager
    def deferring_misses(self) -> Iterator[None]:
        """Has a use of such a value only noted in `missing`, in passes that can be run again."""
        was_deferring = self._defers_misses
        self._defers_misses = True
        try:
            yield
        finally:
            self._defers_misses = was_deferring

    def _note_missing(self, origin: str) -> None:
        if not self._defers_misses:
            raise missing_value_error(origin)
        self.missing.add(origin)

    def send_from_now_on(self, origins: set[str]) -> None:
        """Has later passes send the values that any rank has missed. All ranks call this."""
        if origins <= self._also_needed:
            raise missing_value_error(min(origins))
        self._also_needed |= origins
        self.missing = set()


def missing_value_error(origin: str) -> LayoutMismatch:
    """Returns the error for a use of a value that was not sent, and that cannot be sent now."""
    return LayoutMismatch(
        f"mesh.pipeline: a result of {origin.rpartition(' ')[0]} is used on a later stage than in "
        "the first batch, or after its pass, and this rank does not have it. Return it from "
        "forward, or set pipeline.cuts so that one stage makes and uses it. A run without "
        "'layout_independent: false' learns to send a result that its own pass needs.",
        "forward",
    )


def _move_to_meta(module: nn.Module) -> None:
    """Replaces a module's own parameters, and its large buffers, with meta tensors."""
    parameters, buffers = compat.parameter_and_buffer_dicts(module)
    for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
        on_meta = torch.empty_like(parameter, device="meta")
        parameters[name] = nn.Parameter(on_meta, parameter.requires_grad)
    for name, buffer in module.named_buffers(recurse=False):
        if buffer.nbytes > _MAX_KEPT_BUFFER_BYTES:
            buffers[name] = torch.empty_like(buffer, device="meta")
