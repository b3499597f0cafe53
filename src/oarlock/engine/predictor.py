"""Turns a micro-batch into columns of predictions, with a row for each sample."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from oarlock import compat
from oarlock.data.loader import MicroBatch
from oarlock.data.transfer import to_device
from oarlock.engine.trainer import Trainer
from oarlock.errors import InputError
from oarlock.settings.arguments import Signature
from oarlock.tracking.predictions import Columns


class Predictor:
    """Sequences are whole, and every stage of a pipeline gets the output, as in the loop's body."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._predict = trainer, getattr(trainer.task.object, "predict", None)
        self._names = list(Signature(self._predict).parameters) if self._predict else []

    def __call__(self, micro: MicroBatch) -> Columns:
        trainer = self._trainer
        passes, model = trainer.passes, trainer.model
        batch = to_device(micro.batch, model.device, model.dtype)
        context = passes.context(trainer.finished_steps, "predict", micro.positions)
        with passes.keyed("predict", micro.positions, is_whole=True), passes.autocast():
            # A task that names the model runs it as it likes.
            result: Any = model.module
            if self._names[:1] != ["model"]:
                args, kwargs = passes.inputs.of(batch, context)
                with model.gradients.forward_pass("predict"):
                    result = model.module(*args, **kwargs)
            if self._predict:
                extra = {"context": context} if "context" in self._names else {}
                result = self._predict(result, batch, **extra)
        return _columns(result, len(micro.positions), is_chosen=self._predict is not None)


def _columns(result: Any, samples: int, is_chosen: bool) -> Columns:
    """Of a model's own output, what has no rows is left out: its loss, or its cache."""
    if hasattr(result, "_asdict"):
        result = result._asdict()
    elif isinstance(result, tuple) or (isinstance(result, list) and not is_chosen):
        result = {f"output_{number}": part for number, part in enumerate(result)}
    elif not isinstance(result, Mapping):
        result = {"output": result}
    if not is_chosen:
        result = {n: v for n, v in result.items() if getattr(v, "shape", ())[:1] == (samples,)}
    if not result:
        raise InputError(
            "task: the model's output has no tensor with a row for each sample. "
            "Give the task a method predict(output, batch) that returns what to write."
        )
    for name, column in result.items():
        if name == "index":
            raise InputError("task: predictions have an 'index' already. Choose another name.")
        has_rows = isinstance(column, list | tuple) or getattr(column, "ndim", 0) > 0
        if not has_rows or len(column) != samples:
            raise InputError(f"task: predict gave '{name}' without a row for each sample.")
    return {str(name): _on_host(column) for name, column in result.items()}


def _on_host(column: Any) -> Any:
    if isinstance(column, Tensor):
        is_half = column.dtype in (torch.bfloat16, torch.float16)
        return (column.float() if is_half else column).numpy(force=True)
    if isinstance(column, np.ndarray):
        return column
    return compat.tree_map(lambda x: x.tolist() if hasattr(x, "tolist") else x, list(column))
