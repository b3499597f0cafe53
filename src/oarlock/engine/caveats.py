"""Names what the layout promise cannot cover in this model."""

import logging

from torch import nn

from oarlock import compat
from oarlock.errors import listing
from oarlock.settings.patterns import generalise

log = logging.getLogger(__name__)

_SEQUENCE_LAYERS = (nn.MultiheadAttention, nn.RNNBase)


def warn_of_layers(model: nn.Module) -> None:
    def paths(found: list[str]) -> str:
        return listing(dict.fromkeys(generalise(path) or "the model" for path in found))

    modules = dict(model.named_modules())
    if norms := [p for p, m in modules.items() if isinstance(m, compat.BatchNorm) and m.training]:
        log.warning(
            "Batch norm (%s) takes its statistics from each micro-batch, so the result depends "
            "on the number of ranks and on batch.micro.",
            paths(norms),
        )
    drops = any(isinstance(module, nn.Dropout) and module.p for module in modules.values())
    late = [p for p, m in modules.items() if isinstance(m, _SEQUENCE_LAYERS) and not m.batch_first]
    if drops and late:
        log.warning(
            "Dropout is keyed on the first dimension, but %s has batch_first=False. "
            "Masks on such tensors repeat on the same layout only.",
            paths(late),
        )


def warn_of_unkeyed_draws() -> None:
    log.warning(
        "The model or the task draws from a global random generator (as dropout inside fused "
        "attention does). Those draws repeat on the same layout only. "
        "Draws from context.rand, context.randn and F.dropout are the same on every layout."
    )


def warn_of_task_parameters(names: list[str]) -> None:
    if names:
        log.warning(
            "The task has parameters (%s), but only the model's are trained. "
            "Move them into the model, or freeze them.",
            listing(names),
        )
