"""Runs a checkpoint over a dataset, and writes each sample's prediction once and in order.

Turns a micro-batch into columns of predictions, with a row for each sample.
"""

import contextlib
import copy
import logging
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from oarlock import compat
from oarlock.checkpoint import settings_changes
from oarlock.checkpoint.reader import Checkpoint
from oarlock.checkpoint.saved_run import SavedRun, StepChoice
from oarlock.data import fingerprint
from oarlock.data.loader import MicroBatch
from oarlock.data.transfer import to_device
from oarlock.distributed.mesh import Mesh
from oarlock.engine.building.settings_checks import check_settings
from oarlock.engine.trainer import Trainer
from oarlock.errors import InputError, join_names
from oarlock.inference.loading import load_trainer, open_chosen_checkpoint
from oarlock.inference.prediction_file import Columns, PredictionFile
from oarlock.random.context import Context
from oarlock.random.seeds import derive_key
from oarlock.settings import Settings, to_stored_data
from oarlock.settings.blocks import Signature

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 10
# What predictions depend on, beside the weights and the samples.
_DECISIVE = ("model", "lora", "task", "companions", "seed", "precision", "evaluate")


def predict(
    run: SavedRun, settings: Settings, choice: StepChoice, to: Path, overwrite: bool
) -> None:
    """`data.validation` is the dataset."""
    mesh = Mesh(settings)
    with contextlib.ExitStack() as cleanup:
        cleanup.enter_context(mesh.configure_process())
        with mesh.sync_errors():
            check_settings(settings, mesh.size)
            if predictions := PredictionFile(to, overwrite) if mesh.is_main else None:
                predictions.claim(cleanup)
        earlier = mesh.run_on_main(lambda: predictions.earlier_origin() if predictions else None)
        # A run that is still training may have a newer checkpoint by now.
        choice = earlier["step"] if earlier and choice is None else choice
        checkpoint = open_chosen_checkpoint(run, mesh, choice)
        trainer = load_trainer(checkpoint, settings, mesh)
        trainer.data.open_where_needed(needs_batches=True)
        with mesh.sync_errors():
            if predictions:
                origin = _origin(trainer, checkpoint)
                _refuse_mixing(earlier, origin, to)
                predictions.begin(origin)
                cleanup.callback(predictions.flush)
        _write_all(trainer, predictions)


def _origin(trainer: Trainer, checkpoint: Checkpoint) -> dict[str, Any]:
    settings = settings_changes.as_json(to_stored_data(trainer.resolved_settings))
    weights = {key: [c.crc32 for c in stored.chunks] for key, stored in checkpoint.tensors.items()}
    return {
        "step": checkpoint.step,
        "weights": derive_key(sorted(weights.items()), trainer.companions.checksums),
        "settings": {key: settings[key] for key in _DECISIVE}
        | {"data.collate": settings["data"]["collate"]},
        "data": trainer.data.validation_loader.run_in_worker(fingerprint.compute_fingerprint),
    }


def _refuse_mixing(earlier: dict[str, Any] | None, now: dict[str, Any], to: Path) -> None:
    if earlier is None:
        return
    problems = [
        str(change)
        for change in settings_changes.diff_settings(earlier["settings"], now["settings"])
    ]
    if earlier["weights"] != now["weights"]:
        problems.append(f"The weights are not those that step {earlier['step']} had.")
    if problem := fingerprint.describe_difference(earlier["data"], now["data"]):
        problems.append(f"The data is not the same: {problem}.")
    if problems:
        lines = "".join(f"\n  {problem}" for problem in problems)
        raise InputError(
            f"{to} is partly written, and cannot go on with these changes:{lines}\n"
            "Choose another --to, or add --overwrite."
        )


def _write_all(trainer: Trainer, predictions: PredictionFile | None) -> None:
    mesh = trainer.mesh
    loader = trainer.data.validation_loader
    predictor = Predictor(trainer)
    start = mesh.broadcast_object(predictions.count if predictions else 0)
    speaks = not any(mesh.coordinates[axis] for axis in ("pipeline", "context", "tensor"))
    of_all = f" of {loader.source.size:,}" if loader.source.size else ""
    if start:
        log.info("Resuming after %s%s samples", f"{start:,}", of_all)
    shown = time.monotonic()
    with trainer.eval_mode():
        for micro_batches in loader.epoch_batches_from(start, trainer.settings.evaluate.samples):
            trainer.seed("predict", micro_batches[0].start)
            mine = [(micro.start, micro.size, predictor(micro)) for micro in micro_batches]
            for theirs in mesh.gather_object(mine if speaks else []):
                for part in theirs:
                    if predictions:
                        predictions.add(*part)
            if predictions and time.monotonic() > shown + _SECONDS_BETWEEN_LINES:
                shown = time.monotonic()
                log.info("%s%s samples", f"{predictions.count:,}", of_all)
    with mesh.sync_errors():
        if predictions:
            predictions.finish()
            weights = (
                f", with its '{trainer.evaluated_weights}' weights"
                if trainer.evaluated_weights
                else ""
            )
            log.info(
                "Wrote %s predictions of step %d%s to %s",
                *(f"{predictions.count:,}", trainer.finished_steps, weights, predictions.path),
            )


class Predictor:
    """Sequences are whole, and every stage of a pipeline gets the output, as in the loop's body."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._predict = getattr(trainer.task.user_task, "predict", None)
        self._names = list(Signature(self._predict).parameters) if self._predict else []
        self._left_out: list[str] = []
        self._needs_every_rank = any(
            trainer.mesh.all_gather_object(trainer.model.gradients.needs_every_rank)
        )

    def __call__(self, micro: MicroBatch) -> Columns:
        trainer = self._trainer
        passes = trainer.forward_backward
        model = trainer.model
        batch = to_device(micro.batch, model.device, model.dtype)
        context = passes.make_context(trainer.finished_steps, "predict", micro.positions)
        with passes.keyed_randomness("predict", micro.positions, is_whole=True), passes.autocast():
            if self._names[:1] == ["model"]:  # The task runs it as it likes.
                with self._keeping_step(batch, context):
                    result = self._by_task(model.module, batch, context)
            else:
                args, kwargs = passes.inputs.from_batch(batch, context)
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
        trainer = self._trainer
        module = self._trainer.model.module
        calls = list[Any]()
        if not self._needs_every_rank:
            yield
            return

        def announce(_: Any, args: Any, kwargs: Any) -> None:
            trainer.mesh.all_gather_object(True)
            if not calls:  # A copy, because it may hold a cache.
                calls.append(copy.deepcopy((args, kwargs), {id(context): context}))

        with module.register_forward_pre_hook(announce, prepend=True, with_kwargs=True):
            yield
        while any(trainer.mesh.all_gather_object(False)):
            call = calls[0] if calls else trainer.forward_backward.inputs.from_batch(batch, context)
            args, kwargs = copy.deepcopy(call, {id(context): context})
            module(*args, **kwargs)

    def _with_rows(self, output: Any, samples: int) -> dict[str, Any]:
        """What has no rows is left out, such as a model's loss or its cache."""
        parts = dict(_unnested(output, ""))
        kept = {
            n: part for n, part in parts.items() if getattr(part, "shape", ())[:1] == (samples,)
        }
        if others := [name for name in parts if name not in kept and name not in self._left_out]:
            log.info("Left out, for want of a row for each sample: %s", join_names(others))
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
