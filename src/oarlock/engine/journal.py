"""Makes the run's records, and says at the start what will run."""

import contextlib
import logging
import math
import numbers
import time
from collections.abc import Iterator, Mapping
from typing import Any

from oarlock.engine import caveats
from oarlock.engine.pulse import Pulse
from oarlock.engine.task import RECORD_KEYS, as_metric
from oarlock.engine.trainer import Trainer
from oarlock.errors import InputError
from oarlock.metrics.objects import is_metric_object
from oarlock.metrics.values import Mean, Sum
from oarlock.optim.optimizer import Update
from oarlock.tracking.recorder import Recorder

log = logging.getLogger(__name__)


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) or getattr(value, "shape", None) in ((), (1,))


class Journal:
    def __init__(self, trainer: Trainer, recorder: Recorder, pulse: Pulse) -> None:
        self._trainer, self._recorder, self._pulse = trainer, recorder, pulse
        self.latest: dict[str, dict[str, Any]] = {}
        """The last record of each split."""
        self.numbers: dict[str, Any] = {}
        """What has been logged by hand since the last training record."""
        self._since, self._since_position = time.perf_counter(), 0
        self._seconds_before_resume = 0.0

    def start_clock(self) -> None:
        self._since = time.perf_counter() - self._seconds_before_resume

    def begin_step(self, number: int) -> None:
        """Before its batch is fetched."""

    def end_step(self, number: int) -> None:
        """After its body, records, evaluation and saving."""

    def close(self) -> None:
        """However the run ends."""

    def state(self) -> dict[str, Any]:
        self.numbers = self.take_numbers()
        seconds = time.perf_counter() - self._since
        return {"numbers": self.numbers, "seconds": seconds, "position": self._since_position}

    def load(self, state: Mapping[str, Any]) -> None:
        self.numbers, self._since_position = state["numbers"], state["position"]
        self._seconds_before_resume = state["seconds"]

    def introduce(self, first_batch: Any) -> None:
        trainer, settings = self._trainer, self._trainer.settings
        if first_batch is None:  # A stage that reads no data.
            return
        inputs, sizes = trainer.passes.inputs.describe(first_batch), trainer.model.sizes.values()
        model = f"{settings.model.name}, {sum(size for size, _ in sizes):,} parameters"
        if frozen := sum(size for size, is_trained in sizes if not is_trained):
            model += f" ({frozen:,} frozen)"
        layout = [f"{trainer.mesh.layout} on {trainer.mesh.device.type}", settings.precision]
        layout += [name for name in ("compile", "recompute") if getattr(settings, name)]
        length = f"{trainer.steps:,} steps"
        if size := trainer.data.train.source.size:
            length += (
                f" = {trainer.steps * settings.batch.size / size:.3g} epochs of {size:,} samples"
            )
        batch = f"{trainer.data.shares}; {inputs}"
        lines = {"Model": model, "Layout": ", ".join(layout), "Batch": batch, "Length": length}
        if trainer.model.stages:
            lines["Stages"] = f"{trainer.model.stages}, under {settings.pipeline.schedule}"
        for title, line in lines.items():
            log.info("%-7s %s", title, line)
        for name, companion in trainer.companions.models.items():
            size = sum(size for size, _ in companion.sizes.values())
            log.info(
                "Frozen  %s: %s, %s parameters",
                name,
                type(companion.module).__name__.removeprefix("FSDP"),
                f"{size:,}",
            )
        caveats.warn_of_batch_norm(trainer.model.batch_norms, trainer.data.shares.passes)
        stages = trainer.model.stages
        with stages.whole_for_a_moment() if stages else contextlib.nullcontext():
            caveats.warn_of_layers(trainer.model.module)
        caveats.warn_of_task_parameters(trainer.task.untrained_parameters(trainer.model.module))

    def log(self, values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            if name in (*RECORD_KEYS, "loss"):
                raise InputError(f"Cannot log '{name}': records use that name themselves.")
            if hasattr(value, "full_tensor"):
                raise InputError(
                    f"Cannot log '{name}': it is split between ranks. "
                    "Log its .full_tensor(), which all ranks must call."
                )
            if isinstance(value, Mean | Sum) or is_metric_object(value):
                self._trainer.totals.add({name: as_metric(name, value, 1)})
            elif _is_number(value):
                # A copy, because it may be a parameter. It is read when the record is due.
                self.numbers[name] = value.detach().clone() if hasattr(value, "detach") else value
            else:
                self._recorder.output(name, self._trainer.finished_steps, value)

    def take_numbers(self) -> dict[str, float]:
        taken, self.numbers = self.numbers, {}
        return {n: value.item() if hasattr(value, "item") else value for n, value in taken.items()}

    def record_training(self, update: Update) -> None:
        trainer = self._trainer
        grad_norm = update.grad_norm.item()  # Waits for the device, so the clock comes after.
        seconds = time.perf_counter() - self._since
        values = trainer.totals.read(trainer.mesh, seconds)
        record = {"step": trainer.finished_steps, "split": "train", "loss": values["loss"]}
        record |= {
            "grad_norm": grad_norm,
            **trainer.optimizer.rates_at(trainer.finished_steps),
            **values,
        }
        record |= trainer.optimizer.scale.figures() | self.take_numbers()
        record["samples_per_second"] = (trainer.position - self._since_position) / seconds
        if not math.isfinite(grad_norm) and update.skipped is None:
            log.warning("The gradient norm at step %d is %s.", trainer.finished_steps, grad_norm)
        self._write(record)

    def record_evaluation(self, record: dict[str, Any] | None) -> None:
        """Adds what the task samples. Numbers among that join the validation record."""
        pending, self.numbers = self.numbers, {}
        self.log(self._trainer.ask_task("sample"))
        sampled, self.numbers = self.take_numbers(), pending
        if record is not None or sampled:
            self._write(self._trainer.validation_head() | (record or {}) | sampled)

    @contextlib.contextmanager
    def clock_stopped(self) -> Iterator[None]:
        """Speeds are those of training, without evaluation."""
        started = time.perf_counter()
        yield
        self._since += time.perf_counter() - started

    def _write(self, record: dict[str, Any]) -> None:
        self.latest[record["split"]] = record
        self._recorder.record(record)
        if record["split"] == "train":
            self._since, self._since_position = time.perf_counter(), self._trainer.position
