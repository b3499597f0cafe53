"""Turns a micro-batch into columns of predictions, with a row for each sample."""

import contextlib
import copy
import logging
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from oarlock import compat
from oarlock.data.loader import MicroBatch
from oarlock.data.transfer import to_device
from oarlock.engine.inference.prediction_file import Columns
from oarlock.engine.training.trainer import Trainer
from oarlock.errors import InputError, listing
from oarlock.random.context import Context
from oarlock.settings.blocks.arguments import Signature

log = logging.getLogger(__name__)


class Predictor:
    """Sequences are whole, and every stage of a pipeline gets the output, as in the loop's body."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._predict = trainer, getattr(trainer.task.object, "predict", None)
        self._names = list(Signature(self._predict).parameters) if self._predict else []
        self._left_out: list[str] = []
        self._needs_every_rank = any(trainer.mesh.gather(trainer.model.gradients.needs_every_rank))

    def __call__(self, micro: MicroBatch) -> Columns:
        trainer = self._trainer
        passes, model = trainer.passes, trainer.model
        batch = to_device(micro.batch, model.device, model.dtype)
        context = passes.context(trainer.finished_steps, "predict", micro.positions)
        with passes.keyed("predict", micro.positions, is_whole=True), passes.autocast():
            if self._names[:1] == ["model"]:  # The task runs it as it likes.
                with self._keeping_step(batch, context):
                    result = self._by_task(model.module, batch, context)
            else:
                args, kwargs = passes.inputs.of(batch, context)
                with model.gradients.forward_pass("predict"):
                    result = model.module(*args, **kwargs)
                result = self._by_task(result, batch, context) if self._predict else result
        samples = len(micro.positions)
        return _columns(
            _named(result) if self._predict else self._with_rows(result, samples), samples
        )

    def _by_task(self, first: Any, batch: Any, context: Context) -> Any:
        assert self._predict is not None
        return self._predict(
            first, batch, **({"context": context} if "context" in self._names else {})
        )

    @contextlib.contextmanager
    def _keeping_step(self, batch: Any, context: Context) -> Iterator[None]:
        """Ranks that need each other make as many calls of the model as the one that makes most."""
        trainer, module, calls = self._trainer, self._trainer.model.module, list[Any]()
        if not self._needs_every_rank:
            yield
            return

        def announce(_: Any, args: Any, kwargs: Any) -> None:
            trainer.mesh.gather(True)
            if not calls:  # A copy, because it may hold a cache.
                calls.append(copy.deepcopy((args, kwargs), {id(context): context}))

        with module.register_forward_pre_hook(announce, prepend=True, with_kwargs=True):
            yield
        while any(trainer.mesh.gather(False)):
            call = calls[0] if calls else trainer.passes.inputs.of(batch, context)
            args, kwargs = copy.deepcopy(call, {id(context): context})
            module(*args, **kwargs)

    def _with_rows(self, output: Any, samples: int) -> dict[str, Any]:
        """What has no rows is left out, such as a model's loss or its cache."""
        parts = dict(_unnested(output, ""))
        kept = {
            n: part for n, part in parts.items() if getattr(part, "shape", ())[:1] == (samples,)
        }
        if others := [name for name in parts if name not in kept and name not in self._left_out]:
            log.info("Left out, for want of a row for each sample: %s", listing(others))
            self._left_out += others
        return {name: part for name, part in kept.items() if name not in self._left_out}


def _unnested(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    value = value._asdict() if hasattr(value, "_asdict") else value
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _unnested(item, f"{name}_{key}" if name else str(key))
    elif isinstance(value, tuple | list):
        for number, item in enumerate(value):
            yield from _unnested(item, f"{name or 'output'}_{number}")
    else:
        yield name or "output", value


def _named(result: Any) -> Mapping[str, Any]:
    if hasattr(result, "_asdict"):
        return result._asdict()
    if isinstance(result, tuple):
        return {f"output_{number}": part for number, part in enumerate(result)}
    return result if isinstance(result, Mapping) else {"output": result}


def _columns(result: Mapping[str, Any], samples: int) -> Columns:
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
