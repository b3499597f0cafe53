"""The parameters that a task has outside the model, such as a temperature or a projection head.

They are trained with the model's, under names such as `task.temperature`. They are never sharded,
split or offloaded: every rank holds them whole on its device, in the user's own tensors, and makes
the same update. `task_gradients` sums their gradients.
"""

import logging
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

from oarlock import compat
from oarlock.checkpoint.reader import Checkpoint
from oarlock.checkpoint.snapshot import Snapshot
from oarlock.checkpoint.weights.sources import EMA_PREFIX
from oarlock.distributed.mesh import Mesh
from oarlock.distributed.shards import local_shard
from oarlock.engine.building.construct import sync_initial_weights
from oarlock.engine.building.task_members import find_members
from oarlock.errors import InputError, join_names
from oarlock.metrics.metric_objects import is_metric_object
from oarlock.parallel.overlap import leaf_of
from oarlock.parallel.weight_proxy import WeightProxy
from oarlock.settings.schema import WeightsKind

log = logging.getLogger(__name__)

_CHECKPOINT_PREFIX = "task_parameters/"


class TaskParameters:
    """Names, places, saves and restores a task's own parameters.

    Args:
        task: The user's task, after its `prepare_model`.
        models: The model, before it is split, and then the companions. The task may hold parts of
            them, which do not count as its own.

    Attributes:
        all: Each parameter by its name. The names start with `task.`, or with `task_.` if the model
            has a `task` of its own.
        saved: Those of them that a checkpoint holds. That leaves out what the user's code froze.
        modules: Each module by its name, submodules included.
        has_reached_model: Whether a loss of this step has depended on more than these parameters.
    """

    def __init__(self, task: object, models: Sequence[nn.Module]) -> None:
        self._task = task
        self._models = models
        self.all: dict[str, nn.Parameter] = {}
        self.modules: dict[str, nn.Module] = {}
        self._slots: dict[str, tuple[Any, Any]] = {}
        self.has_reached_model = False
        self._is_checked = False

        model = models[0]
        taken = dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers())
        prefix = "task"
        while any(name.partition(".")[0] == prefix for name in taken):
            prefix += "_"
        for path, value, slot in find_members(task, models):
            name = ".".join((prefix, *path))
            while name in self.all or name in self.modules:
                name += "_"
            if isinstance(value, nn.Module):
                self.modules[name] = value
            elif compat.local_tensor(value) is value:  # A sharded one is another run's.
                self.all[name] = cast(nn.Parameter, value)
                if slot:
                    self._slots[name] = slot
        self.saved = self.trained

    @property
    def trained(self) -> dict[str, nn.Parameter]:
        """The parameters that are not frozen."""
        return {name: parameter for name, parameter in self.all.items() if parameter.requires_grad}

    def move_to(self, device: torch.device, dtype: torch.dtype) -> None:
        """Moves the parameters and the modules to the device, in place.

        What can be trained gets the `dtype` of the model's weights. The rest keeps its own, unless
        that of the model is fp64.
        """
        unset = [name for name, p in self.saved.items() if nn.parameter.is_lazy(p) or p.is_meta]
        if unset:
            raise InputError(
                f"task: {join_names(unset)} has no values, being lazy or on the meta device. "
                "Construct it with its full shape, in the task or in its prepare_model."
            )

        def moved(tensor: Tensor, is_trainable: bool) -> Tensor:
            is_cast = tensor.is_floating_point() and (is_trainable or dtype == torch.float64)
            return tensor if tensor.is_meta else tensor.to(device, dtype if is_cast else None)

        for name, parameter in self.all.items():
            parameter.grad = None
            parameter.data = moved(parameter.data, name in self.saved)
        own = set(self.all.values())
        trainable = set(self.saved.values())
        for module in self.modules.values():
            if is_metric_object(module):
                module.to(device)
                continue
            is_trainable = not trainable.isdisjoint(module.parameters(recurse=False))
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, moved(buffer, is_trainable))
            if isinstance(module, nn.RNNBase) and own.issuperset(module.parameters()):
                module.flatten_parameters()

    def sync_initial_values(self, mesh: Mesh) -> None:
        """Gives every rank the first rank's values. All ranks call this together."""
        shapes = [(name, list(p.shape), p.requires_grad) for name, p in self.all.items()]
        if any(other != shapes for other in mesh.all_gather_object(shapes)):
            raise InputError("task: the ranks have built tasks with different parameters.")
        if self.all:
            views = [nn.Parameter(p.detach(), requires_grad=False) for p in self.all.values()]
            sync_initial_weights(nn.ParameterList(views), mesh)

    def zero_for_backward(self, totals: list[Any], output: Any) -> Tensor | None:
        """Returns a zero to add to a loss that does not depend on the model, and otherwise None.

        Other ranks may need this rank in the model's backward pass, which the zero brings about.
        `totals` are the terms of the loss.
        """
        roots = [total for total in totals if isinstance(total, Tensor) and total.requires_grad]
        leaves = compat.tree_leaves(output)
        outputs = [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.requires_grad]
        if roots and not self._leads_to_model(roots, outputs):
            zeros = [tensor.flatten()[:0].sum().float() for tensor in outputs]
            return torch.stack(zeros).sum() if zeros else None
        self.has_reached_model = True
        if not roots and not outputs and all(total == 0 for total in totals):
            # There was nothing to score, and the model is frozen.
            return next(iter(self.trained.values())).new_zeros((), requires_grad=True)
        return None

    def _leads_to_model(self, roots: list[Tensor], outputs: list[Tensor]) -> bool:
        """Returns whether backward from `roots` may reach more than the task's own parameters."""
        own = set(self.all.values())
        if any(root.is_leaf and root not in own for root in roots):
            return True
        output_nodes = {tensor.grad_fn for tensor in outputs}
        pending = [root.grad_fn for root in roots if root.grad_fn is not None]
        seen = set(pending)
        while pending:
            node = pending.pop()
            leaf = leaf_of(node)
            # A function that is written in Python may give gradients to any tensor.
            is_custom = isinstance(node, torch.autograd.function.BackwardCFunction)
            if node in output_nodes or is_custom or (leaf is not None and leaf not in own):
                return True
            children = {child for child, _ in node.next_functions if child is not None} - seen
            seen |= children
            pending += children
        return False

    def check_none_is_new(self) -> None:
        """Refuses parameters that the task has made in its first calls, which are in no optimizer.

        It is called after a step's passes, and acts only on the first step of a start or a resume.
        """
        if self._is_checked:
            return
        known = set(self.all.values())
        new = [
            ".".join(path)
            for path, value, _ in find_members(self._task, self._models)
            if isinstance(value, nn.Parameter) and value.grad is not None and value not in known
            if not isinstance(value, WeightProxy)  # That is a weight of the sharded model.
        ]
        if new:
            raise InputError(
                f"task: it made {join_names(new)} after the optimizer was built. Make parameters "
                "in its constructor, or in a method prepare_model(self, model, facts)."
            )
        self._is_checked = True

    def add_to_snapshot(self, snapshot: Snapshot) -> None:
        """Adds the parameters to a snapshot, apart from the model's so that no export has them."""
        for name, parameter in self.saved.items():
            snapshot.shared[_CHECKPOINT_PREFIX + name] = local_shard(parameter)

    @torch.no_grad()
    def restore(self, checkpoint: Checkpoint, kind: WeightsKind | None = None) -> None:
        """Reads the parameters in place, or their averages if `kind` is `ema`."""
        missing = []
        for name, parameter in self.all.items():
            key = _CHECKPOINT_PREFIX + name
            if key not in checkpoint.tensors:
                missing += [name] if name in self.saved else []
                continue
            shape = list(checkpoint.tensors[key].shape)
            if shape != list(parameter.shape):
                raise InputError(
                    f"{checkpoint.location} is not of this task: {name} was {shape}, and is "
                    f"{list(parameter.shape)}. Start a new run with init_from."
                )
            if kind == "ema" and EMA_PREFIX + name in checkpoint.tensors:
                key = EMA_PREFIX + name
            checkpoint.read_into(key, local_shard(parameter))
            self.saved[name] = parameter  # It may be frozen now, but it has been trained.
        if missing:
            log.warning("The checkpoint has no trained value for %s.", join_names(missing))

    @torch.no_grad()
    def put_back(self) -> None:
        """Gives the task its parameters again, if its `load_state_dict` has replaced any."""
        self._is_checked = False
        for name in self._slots.keys() & self.saved.keys():
            container, key = self._slots[name]
            parameter = self.all[name]
            current = container.get(key) if isinstance(container, dict) else container[key]
            if isinstance(current, Tensor) and current is not parameter:
                container[key] = parameter.copy_(current)
