"""Implements `oarlock predict`, which runs a checkpoint over a dataset and saves the outputs.

Each rank turns its micro-batches into columns with a row for each sample. The first rank gathers
them, and writes each sample's row once and in order. A job that is killed can be started again, on
any layout, and goes on after the rows that it has written.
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
from torch import Tensor, nn

from oarlock import compat
from oarlock.checkpoint import settings_changes
from oarlock.checkpoint.reader import Checkpoint
from oarlock.checkpoint.saved_run import SavedRun, StepChoice
from oarlock.data import fingerprint
from oarlock.data.loader import MicroBatch
from oarlock.data.transfer import map_tensors, to_device
from oarlock.distributed.mesh import Mesh
from oarlock.engine.building.settings_checks import check_settings
from oarlock.engine.trainer import Trainer
from oarlock.errors import InputError, join_names
from oarlock.inference.loading import load_trainer, open_chosen_checkpoint
from oarlock.inference.prediction_file import Columns, PredictionFile, PredictionOrigin
from oarlock.random.context import Context
from oarlock.random.seeds import derive_key
from oarlock.settings import Settings, to_stored_data
from oarlock.settings.blocks import Signature
from oarlock.split.tensor import whole

log = logging.getLogger(__name__)

_PROGRESS_INTERVAL_SECONDS = 10
# Predictions depend on these settings, apart from the weights and the samples.
_RELEVANT_SETTINGS = ("model", "lora", "task", "companions", "seed", "precision", "evaluate")


def predict(
    run: SavedRun, settings: Settings, choice: StepChoice, to: Path, overwrite: bool
) -> None:
    """Writes a prediction for each sample of `data.validation`. All ranks call this together.

    Args:
        run: The run whose weights to use.
        settings: Its settings, with the dataset to predict on as `data.validation`.
        choice: Which of its checkpoints to use.
        to: The Parquet or JSON Lines file to write.
        overwrite: Whether to replace an existing file, and to start afresh rather than resume.
    """
    mesh = Mesh(settings)
    with contextlib.ExitStack() as cleanup:
        cleanup.enter_context(mesh.configure_process())
        file = None  # Only the first rank has one.
        with mesh.sync_errors():
            check_settings(settings, mesh.size)
            if mesh.is_main:
                file = PredictionFile(to, overwrite)
                file.lock(cleanup)

        earlier = mesh.run_on_main(lambda: file.earlier_origin() if file else None)
        if earlier and choice is None:
            # A run that is still training may have a newer checkpoint by now.
            choice = earlier["step"]
        checkpoint = open_chosen_checkpoint(run, mesh, choice)
        trainer = load_trainer(checkpoint, settings, mesh)
        trainer.data.set_collating(True)
        trainer.data.open_where_needed(needs_batches=True)

        with mesh.sync_errors():
            if file:
                origin = _describe_origin(trainer, checkpoint)
                if earlier is not None:
                    _check_same_origin(earlier, origin, to)
                file.begin(origin)
                cleanup.callback(file.flush)
        _predict_remaining_samples(trainer, file)
        with mesh.sync_errors():
            if file:
                file.finish()
                _log_summary(trainer, file)


def _describe_origin(trainer: Trainer, checkpoint: Checkpoint) -> PredictionOrigin:
    """Returns the weights, settings and data that this job predicts from, for `origin.json`."""
    settings = settings_changes.as_json(to_stored_data(trainer.resolved_settings))
    relevant_settings = {key: settings[key] for key in _RELEVANT_SETTINGS}
    relevant_settings["data.collate"] = settings["data"]["collate"]
    checksums = {
        key: [chunk.crc32 for chunk in stored.chunks] for key, stored in checkpoint.tensors.items()
    }
    return {
        "step": checkpoint.step,
        "weights": derive_key(sorted(checksums.items()), trainer.companions.checksums),
        "settings": relevant_settings,
        "data": trainer.data.validation_loader.run_without_trace(fingerprint.compute_fingerprint),
    }


def _check_same_origin(earlier: PredictionOrigin, current: PredictionOrigin, to: Path) -> None:
    """Refuses to resume a file whose rows came from other weights, settings or data."""
    changes = settings_changes.diff_settings(earlier["settings"], current["settings"])
    problems = [str(change) for change in changes]
    if earlier["weights"] != current["weights"]:
        problems.append(f"The weights are not those that step {earlier['step']} had.")
    if difference := fingerprint.describe_difference(earlier["data"], current["data"]):
        problems.append(f"The data is not the same: {difference}.")
    if problems:
        lines = "".join(f"\n  {problem}" for problem in problems)
        raise InputError(
            f"{to} is partly written, and cannot go on with these changes:{lines}\n"
            "Choose another --to, or add --overwrite."
        )


def _predict_remaining_samples(trainer: Trainer, file: PredictionFile | None) -> None:
    """Predicts, on all ranks, the samples that are not yet in the output file.

    Only the first rank has a `file`. It gathers the predictions and adds them to it.
    """
    mesh = trainer.mesh
    loader = trainer.data.validation_loader
    predictor = Predictor(trainer)
    first_sample = mesh.broadcast_object(file.row_count if file else 0)
    # Ranks that differ only along these axes have the same predictions, so only the one at
    # coordinate 0 sends them.
    is_duplicate_rank = any(mesh.coordinates[axis] for axis in ("pipeline", "context", "tensor"))
    of_total = f" of {loader.source.size:,}" if loader.source.size else ""
    if first_sample:
        log.info("Resuming after %s%s samples", f"{first_sample:,}", of_total)
    last_log_time = time.monotonic()
    sample_limit = trainer.settings.evaluate.samples
    with trainer.eval_mode():
        batches = loader.epoch_batches_from(first_sample, sample_limit)
        for number, micro_batches in enumerate(batches, first_sample // loader.batch_split.size):
            predictions = trainer.layout_checks[""].predict(number, micro_batches, predictor)
            results = [
                (micro.start, micro.size, columns)
                for micro, columns in zip(micro_batches, predictions, strict=True)
            ]
            results_by_rank = mesh.gather_object([] if is_duplicate_rank else results)
            if file is None:
                continue
            for rank_results in results_by_rank:
                for start, size, columns in rank_results:
                    file.add(start, size, columns)
            if time.monotonic() > last_log_time + _PROGRESS_INTERVAL_SECONDS:
                last_log_time = time.monotonic()
                log.info("%s%s samples", f"{file.row_count:,}", of_total)


def _log_summary(trainer: Trainer, file: PredictionFile) -> None:
    kind = trainer.evaluated_weights
    weights = f", with its '{kind}' weights" if kind else ""
    count = f"{file.row_count:,}"
    step = trainer.finished_steps
    log.info("Wrote %s predictions of step %d%s to %s", count, step, weights, file.path)


class Predictor:
    """Turns a micro-batch into columns of predictions, with a row for each sample.

    The task decides what a prediction is:

    - With `predict(output, batch)`, it gets the model's output and returns the columns.
    - With `predict(model, batch)`, it calls the model itself, as often as it likes.
    - Without a `predict` method, the columns are the tensors in the model's output.

    The model is called as it is in the body of a training loop: context parallelism leaves the
    sequences whole, and every stage of a pipeline gets the output. All ranks create and call a
    predictor together.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._task_predict = getattr(trainer.task.user_task, "predict", None)
        parameters = list(Signature(self._task_predict).parameters) if self._task_predict else []
        self._task_calls_model = parameters[:1] == ["model"]
        self._task_takes_context = "context" in parameters
        self._dropped_outputs: list[str] = []
        self._needs_every_rank = any(
            trainer.mesh.all_gather_object(trainer.model.gradients.needs_every_rank)
        )

    def __call__(self, micro: MicroBatch) -> Columns:
        """Returns the predictions for a micro-batch, on the host."""
        trainer = self._trainer
        passes = trainer.forward_backward
        model = trainer.model
        batch = to_device(micro.batch, model.device, model.dtype)
        context = passes.make_context(trainer.finished_steps, "predict", micro.positions)
        with passes.keyed_randomness("predict", micro.positions, is_whole=True), passes.autocast():
            if self._task_calls_model:
                with self._equalize_model_calls(batch, context):
                    result = self._call_task(model.module, batch, context)
            else:
                args, kwargs = passes.inputs.from_batch(batch, context)
                with model.gradients.forward_pass("predict"):
                    result = model.module(*args, **kwargs)
                if self._task_predict:
                    result = self._call_task(result, batch, context)
        result = map_tensors(whole, result)
        sample_count = len(micro.positions)
        if self._task_predict:
            columns = _name_task_result(result)
        else:
            columns = self._per_sample_outputs(result, sample_count)
        _check_columns(columns, sample_count)
        return {str(name): _to_host(column) for name, column in columns.items()}

    def _call_task(self, model_or_output: Any, batch: Any, context: Context) -> Any:
        assert self._task_predict is not None
        if self._task_takes_context:
            return self._task_predict(model_or_output, batch, context=context)
        return self._task_predict(model_or_output, batch)

    @contextlib.contextmanager
    def _equalize_model_calls(self, batch: Any, context: Context) -> Iterator[None]:
        """Makes all ranks call the model equally often, if its forward pass needs every rank.

        A task may call the model more often for one batch than for another, as decoding does. So
        the ranks tell each other of each call. A rank whose task has returned keeps repeating its
        first call, and discards the output, until the task has returned on all ranks.
        """
        if not self._needs_every_rank:
            yield
            return
        trainer = self._trainer
        module = trainer.model.module
        first_call = None

        def copy_call(call: Any) -> Any:
            # The arguments may hold a cache, which a call changes. The context stays shared.
            return copy.deepcopy(call, {id(context): context})

        def announce_call(_: nn.Module, args: Any, kwargs: Any) -> None:
            nonlocal first_call
            trainer.mesh.all_gather_object(True)
            if first_call is None:
                first_call = copy_call((args, kwargs))

        with module.register_forward_pre_hook(announce_call, prepend=True, with_kwargs=True):
            yield
        while any(trainer.mesh.all_gather_object(False)):
            call = first_call or trainer.forward_backward.inputs.from_batch(batch, context)
            args, kwargs = copy_call(call)
            module(*args, **kwargs)

    def _per_sample_outputs(self, output: Any, sample_count: int) -> dict[str, Any]:
        """Returns the tensors in a model's output that have a row for each sample.

        Anything else, such as a loss or a cache, is dropped from this batch and all later ones.
        """
        leaves = dict(_flatten_output(output, ""))
        newly_dropped = []
        for name, leaf in leaves.items():
            has_rows = getattr(leaf, "shape", ())[:1] == (sample_count,)
            if not has_rows and name not in self._dropped_outputs:
                newly_dropped.append(name)
        if newly_dropped:
            log.info("Left out, for want of a row for each sample: %s", join_names(newly_dropped))
            self._dropped_outputs += newly_dropped
        return {name: leaf for name, leaf in leaves.items() if name not in self._dropped_outputs}


def _flatten_output(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Yields the leaves of a model's nested output, with names such as `hidden_states_0`."""
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _flatten_output(item, f"{name}_{key}" if name else str(key))
    elif isinstance(value, tuple | list):
        for index, item in enumerate(value):
            yield from _flatten_output(item, f"{name or 'output'}_{index}")
    else:
        yield name or "output", value


def _name_task_result(result: Any) -> Mapping[str, Any]:
    """Returns what the task's `predict` gave as named columns. A list is a single column."""
    if hasattr(result, "_asdict"):
        return result._asdict()
    if isinstance(result, tuple):
        return {f"output_{index}": column for index, column in enumerate(result)}
    return result if isinstance(result, Mapping) else {"output": result}


def _check_columns(columns: Mapping[str, Any], sample_count: int) -> None:
    """Refuses predictions that do not make a table with a row for each sample."""
    if not columns:
        raise InputError(
            "task: the model's output has no tensor with a row for each sample. "
            "Give the task a method predict(output, batch) that returns what to write."
        )
    for name, column in columns.items():
        if name == "index":
            raise InputError("task: predictions have an 'index' already. Choose another name.")
        has_rows = isinstance(column, list | tuple) or getattr(column, "ndim", 0) > 0
        if not has_rows or len(column) != sample_count:
            raise InputError(f"task: predict gave '{name}' without a row for each sample.")


def _to_host(column: Any) -> Any:
    """Returns a column as a NumPy array, or as a list of plain Python values."""
    if isinstance(column, Tensor):
        if column.dtype in (torch.bfloat16, torch.float16):
            column = column.float()
        return column.numpy(force=True)
    if isinstance(column, np.ndarray):
        return column
    return compat.tree_map(
        lambda leaf: leaf.tolist() if hasattr(leaf, "tolist") else leaf, list(column)
    )
