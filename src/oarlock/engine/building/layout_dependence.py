"""Warns of the things in a model or a task that make a run's result depend on its layout.

Oarlock promises the same result for any number of ranks and any size of micro-batch. Some code
cannot keep that promise, such as batch norm, or a draw from a global random generator. The two
functions here find such code by looking at the model. `LayoutDependenceCheck` finds what shows only
while the model runs.
"""

import contextlib
import logging
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn

from oarlock import compat
from oarlock.checkpoint.weights.adapters import is_adapter_weight
from oarlock.distributed.mesh import Mesh
from oarlock.engine.building.construct import WAS_SPARSE
from oarlock.engine.building.model import ParallelModel
from oarlock.engine.building.task import Task
from oarlock.errors import join_names
from oarlock.metrics.metric_objects import is_metric_object
from oarlock.parallel.buffers import BufferVersion
from oarlock.random.seeds import generator_fingerprint
from oarlock.settings.patterns import wildcard_indices

log = logging.getLogger(__name__)

_SEQUENCE_LAYERS = (nn.MultiheadAttention, nn.RNNBase)
_EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)
_MIN_STEPS_BETWEEN_CHECKS = 50


def warn_of_layers(model: nn.Module) -> None:
    """Warns of layer options that make the result depend on the layout, such as `max_norm`.

    It also warns of each embedding whose `sparse=True` Oarlock has switched off.
    """
    modules = dict(model.named_modules())
    has_dropout = any(isinstance(module, nn.Dropout) and module.p for module in modules.values())
    sequence_first = [
        path
        for path, module in modules.items()
        if isinstance(module, _SEQUENCE_LAYERS) and not module.batch_first
    ]
    if has_dropout and sequence_first:
        log.warning(
            "Dropout is keyed on the first dimension, but %s has batch_first=False. "
            "Masks on such tensors repeat on the same layout only.",
            _format_paths(sequence_first),
        )
    embeddings = {path: m for path, m in modules.items() if isinstance(m, _EMBEDDINGS)}
    batch_dependent = [path for path, m in embeddings.items() if m.max_norm or m.scale_grad_by_freq]
    if batch_dependent:
        log.warning(
            "max_norm and scale_grad_by_freq (%s) act on the ids of each micro-batch, so the "
            "result depends on the layout.",
            _format_paths(batch_dependent),
        )
    were_sparse = [path for path, m in embeddings.items() if vars(m).get(WAS_SPARSE)]
    if were_sparse:
        log.warning(
            "sparse=True is switched off (%s), so each step updates every row. "
            "oarlock.nn.Table updates only those that were looked up.",
            _format_paths(were_sparse),
        )


class LayoutDependenceCheck:
    """Watches occasional steps for layout-dependent code, and gives each kind of warning once.

    It watches the first step, and then each step that is a multiple of `max(log_every, 50)`.
    """

    def __init__(self, model: ParallelModel, task: Task, mesh: Mesh, log_every: int) -> None:
        self._model = model
        self._task = task
        self._mesh = mesh
        self._warned: set[str] = set()
        self._period = max(log_every, _MIN_STEPS_BETWEEN_CHECKS)
        roots = [("", model.module)]
        if task.coupled != "all":  # Such a task runs once a step, on every layout.
            roots += [("task", module) for module in task.modules]
        # The model is visited last, so a module that is in both the model and the task is named by
        # its path in the model.
        paths = {
            module: path
            for prefix, root in reversed(roots)
            for path, module in root.named_modules(prefix=prefix)
        }
        self._modules_with_buffers = {
            module: path
            for module, path in paths.items()
            if list(module.buffers(recurse=False))
            and not (isinstance(module, compat.BatchNorm) or is_metric_object(module))
        }

    def watch(self, step: int) -> contextlib.AbstractContextManager[None]:
        """Returns the context for a step's passes. All ranks enter it together."""
        is_due = step == 1 or step % self._period == 0
        return self._watch_passes() if is_due else contextlib.nullcontext()

    @contextlib.contextmanager
    def _watch_passes(self) -> Iterator[None]:
        """Compares the state after the passes with that before them, and warns of what changed."""
        generator_before = generator_fingerprint(self._mesh.device)
        norms_before = self._frozen_weight_norms()
        versions = {name: BufferVersion(buffer) for name, buffer in self._buffers().items()}
        yield
        changed_tensors = [
            name
            for name, buffer in self._buffers().items()
            if name in versions and not versions[name].matches(buffer)
        ]
        norms = self._frozen_weight_norms()
        changed_tensors += [name for name, norm in norms.items() if norm != norms_before[name]]
        unused_adapters = [
            name
            for name, parameter in self._model.dense_parameters.items()
            if is_adapter_weight(name) and parameter.grad is None
        ]
        findings = (
            generator_fingerprint(self._mesh.device) != generator_before,
            self._model.scope.saw_folded_batch,
            changed_tensors,
            unused_adapters,
            self._task.unreturned_metrics(),
        )
        # Each of these has an item for every rank.
        drew, folded, changed, unused, unreturned = zip(
            *self._mesh.all_gather_object(findings), strict=True
        )
        if any(drew):
            self._warn_once(
                "The model or the task draws from a global random generator (as dropout inside "
                "fused attention does). Those draws repeat on the same layout only. Draws from "
                "context.rand, context.randn and F.dropout are the same on every layout."
            )
        if any(folded):
            self._warn_once(
                "Dropout meets several rows for each sample, and takes each sample's to be side by "
                "side, as after torch.stack([a, b], 1).flatten(0, 1). After torch.cat([a, b]) they "
                "are not, and its masks depend on the layout."
            )
        if any(changed):
            self._warn_once(
                "forward changes buffers or frozen weights, or the task does (%s). Each rank does "
                "so once for each pass, so what depends on them depends on the layout. Change "
                "them in the loop's body, or in a task that has coupled = 'all'.",
                _format_paths(name for names in changed for name in names),
            )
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

    def _buffers(self) -> dict[str, Tensor]:
        return {
            name: buffer
            for module, path in self._modules_with_buffers.items()
            for name, buffer in module.named_buffers(path, recurse=False)
        }

    def _frozen_weight_norms(self) -> dict[str, str]:
        """Returns the norm of each frozen weight, as text so that NaN is equal to itself.

        Changes to these weights are found by their norms, because a write through `.data` does not
        raise a tensor's version counter.
        """
        frozen = {
            name: compat.local_tensor(parameter)
            for name, parameter in self._model.dense_parameters.items()
            if parameter.is_floating_point() and not parameter.requires_grad
        }
        if not frozen:
            return {}
        norms = torch.stack(compat.foreach_norm(list(frozen.values()))).tolist()
        return dict(zip(frozen, map(repr, norms), strict=True))

    def _warn_once(self, message: str, *arguments: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            log.warning(message, *arguments)


def _format_paths(paths: Iterable[str]) -> str:
    """Lists module paths for a message. Those that differ only in an index are shown once."""
    return join_names(dict.fromkeys(wildcard_indices(path) or "the model" for path in paths))
