"""Names what the layout promise cannot cover in this model."""

import contextlib
import logging
from collections.abc import Iterable, Iterator

from torch import Tensor, nn

from oarlock import compat
from oarlock.errors import listing
from oarlock.mesh import Mesh
from oarlock.parallel.batch_norm import BatchNorms
from oarlock.parallel.buffers import Stamp
from oarlock.random.seeds import generator_state
from oarlock.settings.patterns import generalise

log = logging.getLogger(__name__)

_SEQUENCE_LAYERS = (nn.MultiheadAttention, nn.RNNBase)


def _paths(found: Iterable[str]) -> str:
    return listing(dict.fromkeys(generalise(path) or "the model" for path in found))


def warn_of_batch_norm(norms: BatchNorms, passes: int) -> None:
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


def warn_of_task_parameters(names: list[str]) -> None:
    if names:
        log.warning(
            "The task has parameters (%s), but only the model's are trained. "
            "Move them into the model, or freeze them.",
            listing(names),
        )


class Lookout:
    """Watches some steps for what shows only as the model runs. It warns of each thing once."""

    def __init__(self, model: nn.Module, mesh: Mesh) -> None:
        self._mesh, self._warned = mesh, set[str]()
        self._holders = {
            path: module
            for path, module in model.named_modules()
            if list(module.buffers(recurse=False)) and not isinstance(module, compat.BatchNorm)
        }

    def _buffers(self) -> dict[str, Tensor]:
        return {
            name: buffer
            for path, module in self._holders.items()
            for name, buffer in module.named_buffers(path, recurse=False)
        }

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        state = generator_state(self._mesh.device)
        before = {name: Stamp(buffer) for name, buffer in self._buffers().items()}
        yield
        changed = [
            n for n, b in self._buffers().items() if n in before and not before[n].matches(b)
        ]
        reports = self._mesh.gather((generator_state(self._mesh.device) != state, changed))
        if any(has_drawn for has_drawn, _ in reports):
            self._warn(
                "The model or the task draws from a global random generator (as dropout inside "
                "fused attention does). Those draws repeat on the same layout only. Draws from "
                "context.rand, context.randn and F.dropout are the same on every layout."
            )
        if changed := [name for _, names in reports for name in names]:
            self._warn(
                "forward changes buffers (%s). Each rank does so once for each of its "
                "micro-batches, so what depends on them depends on the layout.",
                _paths(changed),
            )

    def _warn(self, message: str, *arguments: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            log.warning(message, *arguments)
