"""Warns of things in a model or a task that are allowed, but are most likely mistakes."""

import logging
from collections.abc import Iterable

from torch import nn

from oarlock.checkpoint.weights.adapters import is_adapter_weight
from oarlock.distributed.mesh import Mesh
from oarlock.engine.building.construct import WAS_SPARSE
from oarlock.engine.building.model import ParallelModel
from oarlock.engine.building.task import Task
from oarlock.errors import join_names
from oarlock.settings.patterns import wildcard_indices

log = logging.getLogger(__name__)

_MIN_STEPS_BETWEEN_CHECKS = 50


def warn_of_sparse_embeddings(model: nn.Module) -> None:
    """Warns of each embedding whose `sparse=True` Oarlock has switched off."""
    were_sparse = [path for path, module in model.named_modules() if vars(module).get(WAS_SPARSE)]
    if were_sparse:
        log.warning(
            "sparse=True is switched off (%s), so each step updates every row. "
            "oarlock.nn.Table updates only those that were looked up.",
            _format_paths(were_sparse),
        )


class MistakeWarnings:
    """Looks at occasional steps, and gives each kind of warning once.

    It looks at the first step, and then at each step that is a multiple of `max(log_every, 50)`.
    """

    def __init__(self, model: ParallelModel, task: Task, mesh: Mesh, log_every: int) -> None:
        self._model = model
        self._task = task
        self._mesh = mesh
        self._warned: set[str] = set()
        self._period = max(log_every, _MIN_STEPS_BETWEEN_CHECKS)

    def check(self, step: int) -> None:
        """Looks at a step whose passes have just ended. All ranks call this together."""
        if step != 1 and step % self._period:
            return
        unused_adapters = [
            name
            for name, parameter in self._model.dense_parameters.items()
            if is_adapter_weight(name) and parameter.requires_grad and parameter.grad is None
        ]
        findings = (unused_adapters, self._task.unreturned_metrics())
        # Each of these has an item for every rank.
        unused, unreturned = zip(*self._mesh.all_gather_object(findings), strict=True)
        if any(unused):
            self._warn_once(
                "The adapters of %s got no gradient. A layer has to be called for its adapter to "
                "run: it is not enough to use its weight.",
                _format_paths(name.rpartition(".")[0] for names in unused for name in names),
            )
        if any(unreturned):
            self._warn_once(
                "The task updates %s, but does not return the object. Its values then cover only "
                "what one rank has seen, and a mean of them is not the metric of the whole. Call "
                "its update method, and return the object itself beside the loss.",
                _format_paths(name for names in unreturned for name in names),
            )

    def _warn_once(self, message: str, *arguments: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            log.warning(message, *arguments)


def _format_paths(paths: Iterable[str]) -> str:
    """Lists module paths for a message. Those that differ only in an index are shown once."""
    return join_names(dict.fromkeys(wildcard_indices(path) or "the model" for path in paths))
