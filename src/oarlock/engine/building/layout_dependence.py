"""Names what the layout promise cannot cover in this model."""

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
from oarlock.parallel.batch_norm import BatchNormSync
from oarlock.parallel.buffers import BufferVersion
from oarlock.random.seeds import generator_fingerprint
from oarlock.settings.patterns import wildcard_indices

log = logging.getLogger(__name__)

_SEQUENCE_LAYERS = (nn.MultiheadAttention, nn.RNNBase)
_EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)
_LEAST_STEPS_UNWATCHED = 50


def _paths(found: Iterable[str]) -> str:
    return join_names(dict.fromkeys(wildcard_indices(path) or "the model" for path in found))


def warn_of_batch_norm(norms: BatchNormSync, passes: int) -> None:
    paths = _paths(path for path, layer in norms.layers.items() if layer.training)
    if paths and norms.is_synchronised:
        log.log(
            logging.WARNING if passes > 1 else logging.INFO,
            "Batch norm (%s) is synchronised across ranks. Accumulation still changes its "
            "statistics, which are those of one pass, and a step here has %d.",
            *(paths, passes),
        )
    elif paths:
        log.warning(
            "Batch norm (%s) takes its statistics from each micro-batch, so the result depends on "
            "accumulation (batch.micro) and, unless sync_batch_norm=true, on the number of ranks.",
            paths,
        )


def warn_of_layers(model: nn.Module) -> None:
    modules = dict(model.named_modules())
    drops = any(isinstance(module, nn.Dropout) and module.p for module in modules.values())
    late = [p for p, m in modules.items() if isinstance(m, _SEQUENCE_LAYERS) and not m.batch_first]
    if drops and late:
        log.warning(
            "Dropout is keyed on the first dimension, but %s has batch_first=False. "
            "Masks on such tensors repeat on the same layout only.",
            _paths(late),
        )
    embeddings = {p: m for p, m in modules.items() if isinstance(m, _EMBEDDINGS)}
    if per_pass := [p for p, m in embeddings.items() if m.max_norm or m.scale_grad_by_freq]:
        log.warning(
            "max_norm and scale_grad_by_freq (%s) act on the ids of each micro-batch, so the "
            "result depends on the layout.",
            _paths(per_pass),
        )
    if sparse := [path for path, m in embeddings.items() if vars(m).get(WAS_SPARSE)]:
        log.warning(
            "sparse=True is switched off (%s), so each step updates every row. "
            "oarlock.nn.Table updates only those that were looked up.",
            _paths(sparse),
        )


class LayoutDependenceCheck:
    """Watches some steps for what shows only as the model runs. It warns of each thing once."""

    def __init__(self, model: ParallelModel, task: Task, mesh: Mesh, log_every: int) -> None:
        self._model = model
        self._task = task
        self._mesh = mesh
        self._warned = set[str]()
        self._period = max(log_every, _LEAST_STEPS_UNWATCHED)
        roots = [("", model.module)]
        if task.coupled != "all":  # Such a task runs once a step, on every layout.
            roots += [("task", module) for module in task.modules]
        modules = {
            m: path for name, root in reversed(roots) for path, m in root.named_modules(prefix=name)
        }
        self._holders = {
            module: path
            for module, path in modules.items()
            if list(module.buffers(recurse=False))
            and not (isinstance(module, compat.BatchNorm) or is_metric_object(module))
        }

    def _buffers(self) -> dict[str, Tensor]:
        return {
            name: buffer
            for module, path in self._holders.items()
            for name, buffer in module.named_buffers(path, recurse=False)
        }

    def _frozen_norms(self) -> dict[str, str]:
        """By value, because a write through `.data` leaves no other trace."""
        dense = self._model.dense_parameters.items()
        frozen = {
            n: compat.local_tensor(p)
            for n, p in dense
            if p.is_floating_point() and not p.requires_grad
        }
        norms = torch.stack(compat.foreach_norm(list(frozen.values()))).tolist() if frozen else []
        return dict(zip(frozen, map(repr, norms), strict=True))

    def watch(self, step: int) -> contextlib.AbstractContextManager[None]:
        is_due = step == 1 or step % self._period == 0
        return self._watching() if is_due else contextlib.nullcontext()

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        state = generator_fingerprint(self._mesh.device)
        norms = self._frozen_norms()
        before = {name: BufferVersion(buffer) for name, buffer in self._buffers().items()}
        yield
        changed = [
            n for n, b in self._buffers().items() if n in before and not before[n].matches(b)
        ]
        changed += [name for name, norm in self._frozen_norms().items() if norm != norms[name]]
        idle = [
            n
            for n, p in self._model.dense_parameters.items()
            if is_adapter_weight(n) and p.grad is None
        ]
        has_drawn = generator_fingerprint(self._mesh.device) != state
        mine = has_drawn, self._model.scope.saw_folded_batch, changed, idle, self._task.unreturned()
        drawing, unfolding, changes, idling, keeping = zip(
            *self._mesh.all_gather_object(mine), strict=True
        )
        if any(drawing):
            self._warn(
                "The model or the task draws from a global random generator (as dropout inside "
                "fused attention does). Those draws repeat on the same layout only. Draws from "
                "context.rand, context.randn and F.dropout are the same on every layout."
            )
        if any(unfolding):
            self._warn(
                "Dropout meets several rows for each sample, and takes each sample's to be side by "
                "side, as after torch.stack([a, b], 1).flatten(0, 1). After torch.cat([a, b]) they "
                "are not, and its masks depend on the layout."
            )
        if changed := [name for names in changes for name in names]:
            self._warn(
                "forward changes buffers or frozen weights, or the task does (%s). Each rank does "
                "so once for each pass, so what depends on them depends on the layout. Change "
                "them in the loop's body, or in a task that has coupled = 'all'.",
                _paths(changed),
            )
        if idle := [name.rpartition(".")[0] for names in idling for name in names]:
            self._warn(
                "The adapters of %s got no gradient. A layer has to be called for its adapter to "
                "run: it is not enough to use its weight.",
                _paths(idle),
            )
        if kept := [name for names in keeping for name in names]:
            self._warn(
                "The task updates %s, but does not return the object. Its values then cover only "
                "what one rank has seen, and a mean of them is not the metric of the whole. Call "
                "its update method, and return the object itself beside the loss.",
                _paths(kept),
            )

    def _warn(self, message: str, *arguments: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            log.warning(message, *arguments)
