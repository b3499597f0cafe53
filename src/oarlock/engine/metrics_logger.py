"""Computes the training and validation records, which `tracking.run_logger` then writes out.

A record is one line of `metrics.jsonl`: a dict of a step, a split and the metrics.
"""

import contextlib
import logging
import numbers
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from oarlock.checkpoint.reader import Checkpoint
from oarlock.engine.building.flops import FlopCountError, count_flops, device_peak_flops
from oarlock.engine.building.task import PHASES, RECORD_KEYS, as_metric
from oarlock.engine.statistics import ModuleMoments, TensorStatistics
from oarlock.engine.trainer import Record, Trainer
from oarlock.errors import InputError
from oarlock.metrics.accumulators import RankTotals
from oarlock.metrics.metric_objects import is_metric_object
from oarlock.metrics.values import Mean, Sum
from oarlock.optim.optimizer import UpdateResult
from oarlock.tracking.run_folder import RunFolder
from oarlock.tracking.run_logger import LogMessage, RunLogger
from oarlock.watchdog.heartbeat import Phase
from oarlock.watchdog.memory import peak_memory

log = logging.getLogger(__name__)


class _RankReport(NamedTuple):
    """What one rank contributes to a training record."""

    totals: RankTotals
    phase_seconds: dict[str, float]
    peak_memory: int | None
    moments: ModuleMoments
    flops_per_sample: float | None
    messages: list[LogMessage]


class MetricsLogger:
    """Turns metric totals, timings and what the user logs into records.

    A training record covers the interval since the previous training record. This class times that
    interval. It also starts and stops the profiler, so that the time to do so is left out of the
    interval.

    Attributes:
        latest: The last record of each split.
    """

    def __init__(self, trainer: Trainer, run_logger: RunLogger) -> None:
        self.latest: dict[str, Record] = {}
        self._trainer = trainer
        self._run_logger = run_logger
        self._heartbeat = trainer.heartbeat
        # The validation records of the present step, if they have been computed.
        self._evaluation: list[Record] | None = None
        # What the user has logged since the last training record: numbers, tensors or arrays.
        self._logged_numbers: dict[str, Any] = {}

        self._interval_start_time = time.perf_counter()
        self._interval_start_position = 0
        self._interval_start_phase_seconds = self._total_phase_seconds()
        # The part of the interval that passed before the checkpoint that the run resumed from.
        self._resumed_seconds = 0.0
        self._resumed_phase_seconds: dict[str, float] = {}

        self._statistics = None
        if module_patterns := trainer.settings.log.statistics:
            self._statistics = TensorStatistics(module_patterns, trainer.model, trainer.mesh)
        self._peak_flops = device_peak_flops(trainer.resolved_settings, trainer.mesh.device)
        self._flops_per_sample: float | None = None
        self._why_no_flop_count = "it cannot be copied"
        if run_logger.profiler:
            self._check_profile_settings()

    def _check_profile_settings(self) -> None:
        trainer = self._trainer
        profile = trainer.settings.profile
        if max(profile.ranks or [0]) >= trainer.mesh.size:
            raise InputError(f"profile.ranks: the run's last rank is {trainer.mesh.size - 1}.")
        too_late = [step for step in (*profile.steps, profile.every or 0) if step > trainer.steps]
        if too_late:
            log.warning(
                "profile: the run ends before step %d, and so it has no trace.", too_late[0]
            )

    def count_flops(self, first_batch: object, samples: int) -> None:
        """Counts the FLOPs per sample on the model's meta-device copy, and releases that copy."""
        model = self._trainer.model
        meta_copy = model.meta_copy
        model.meta_copy = None
        if meta_copy is None:
            return
        try:
            flops = count_flops(meta_copy, first_batch, samples, model.dtype)
            self._flops_per_sample = flops / samples
        except (FlopCountError, OSError) as error:
            self._why_no_flop_count = str(error)

    def begin_step(self, number: int) -> None:
        """Prepares the statistics and the profiler for a step, before its batch is fetched."""
        self._run_logger.begin_step()
        self._evaluation = None
        trainer = self._trainer
        if self._statistics:
            is_logged = number % trainer.settings.log.every == 0 or number == trainer.steps
            measure = self._statistics.measure_gradients
            for optimizer in trainer.optimizers.values():
                optimizer.before_step = measure if is_logged else None
        if profiler := self._run_logger.profiler:
            if profiler.should_start(number):
                with self.pause_clock("body"):
                    profiler.start(number, trainer.mesh.device)
            profiler.label_step(number)

    def end_step(self, number: int) -> None:
        """Writes the profiler's trace if it is due, after the step's evaluation and saving."""
        profiler = self._run_logger.profiler
        if profiler and profiler.should_finish(number):
            with self.pause_clock("body"):
                profiler.finish()

    def close(self) -> None:
        """Writes a trace that is still being recorded, however the run ends."""
        if self._run_logger.profiler:
            self._run_logger.profiler.finish()

    def log(self, values: Mapping[str, Any]) -> None:
        """Keeps numbers and metrics for the next record, and writes text and images as files."""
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
            elif not _is_number(value):
                self._run_logger.log_output(name, self._trainer.finished_steps, value)
            elif hasattr(value, "detach"):
                # It is copied because it may be a parameter, and is read when the record is due.
                self._logged_numbers[name] = value.detach().clone()
            else:
                self._logged_numbers[name] = value

    def _take_logged_numbers(self) -> dict[str, float]:
        """Returns the logged numbers as Python numbers, and forgets them."""
        logged = self._logged_numbers
        self._logged_numbers = {}
        return {
            name: value.item() if hasattr(value, "item") else value
            for name, value in logged.items()
        }

    def log_training(self, updates: list[UpdateResult]) -> None:
        """Logs the training record for the steps since the last one. It takes one all-gather."""
        trainer = self._trainer
        mesh = trainer.mesh
        # Reading the norm waits for the device, so it comes before the clock is read.
        norms = {update.name: float(update.grad_norm) for update in updates}
        grad_norm = norms[trainer.settings.main_update]
        moments = self._statistics.measure() if self._statistics else {}
        seconds = time.perf_counter() - self._interval_start_time
        phase_seconds = self._interval_phase_seconds()
        self._interval_start_phase_seconds = self._total_phase_seconds()
        report = _RankReport(
            totals=trainer.totals.rank_totals(),
            phase_seconds=phase_seconds,
            peak_memory=peak_memory(mesh.device),
            moments=moments,
            flops_per_sample=self._flops_per_sample,
            messages=self._run_logger.take_messages(),
        )
        reports = mesh.all_gather_object(report)
        self._run_logger.relay_messages([report.messages for report in reports])

        rank_totals = [report.totals for report in reports]
        metrics = trainer.totals.compute_and_reset(mesh, seconds, rank_totals)
        record: Record = {
            "step": trainer.finished_steps,
            "split": "train",
            "loss": metrics["loss"],
            "grad_norm": grad_norm,
            **{f"grad_norm/{name}": norm for name, norm in norms.items() if name},
            **trainer.learning_rates_at(trainer.finished_steps),
            **metrics,
            **trainer.optimizers[trainer.settings.main_update].loss_scaler.logged_values(),
            **self._take_logged_numbers(),
        }
        samples = trainer.position - self._interval_start_position
        record["samples_per_second"] = samples / seconds
        flops_per_sample = reports[0].flops_per_sample
        counted_flops = None if flops_per_sample is None else flops_per_sample * samples
        record |= self._flop_rates(metrics.get("flops", counted_flops), seconds)
        record["peak_memory"] = max(report.peak_memory or 0 for report in reports) or None
        # The phases reported are those of the slowest rank. The time that other ranks spend waiting
        # for it in collectives counts as their compute, so the slowest rank is the one with the
        # least compute time.
        slowest = min(reports, key=lambda report: report.phase_seconds["compute"])
        record |= {f"seconds/{phase}": slowest.phase_seconds[phase] for phase in PHASES}
        if self._statistics:
            last = updates[-1].name  # The statistics are of that update's gradients.
            clip = trainer.settings.of_updates()[last].clip
            clipped_by = max((norms[last] + 1e-6) / clip, 1) if clip else 1
            record |= self._statistics.summarize([report.moments for report in reports], clipped_by)
        self._write(record)
        self._interval_start_time = time.perf_counter()
        self._interval_start_position = trainer.position

    def _flop_rates(self, flops: float | None, seconds: float) -> dict[str, float]:
        """Returns the FLOP/s and their share of the devices' peak (MFU), where both are known."""
        if self._peak_flops is None:
            return {}
        if flops is None:
            log.info(
                "Records have no share of the peak FLOP/s, because the model does not run on the "
                "meta device: %s\nThe task can return its own count, as flops=oarlock.Sum(n).",
                self._why_no_flop_count,
            )
            self._peak_flops = None
            return {}
        share = flops / seconds / (self._peak_flops * self._trainer.mesh.size)
        return {"flops_per_second": flops / seconds, "peak_flops_share": share}

    def evaluate(self, before_batch: Callable[[int], None] | None = None) -> list[Record]:
        """Returns the present step's validation records. It evaluates only once in a step."""
        if self._evaluation is None:
            with self.pause_clock():
                self._evaluation = self._trainer.evaluate(before_batch)
        return self._evaluation

    def log_validation(self, records: list[Record]) -> None:
        """Calls the task's `sample` method, and logs the record of each validation set.

        Any numbers that `sample` returns are added to the record of the split `validation`.
        """
        for_training_record = self._logged_numbers
        self._logged_numbers = {}
        with self.pause_clock():
            self.log(self._trainer.call_task_hook("sample"))
        sampled = self._take_logged_numbers()
        self._logged_numbers = for_training_record
        by_split = {record["split"]: record for record in records}
        if sampled:
            unnamed = by_split.get("validation", self._trainer.new_validation_record())
            by_split["validation"] = unnamed | sampled
        for record in by_split.values():
            self._write(record)

    def validation_records_at(self, step: int) -> list[Record]:
        """Returns the validation records that have been logged for a step, if it is the latest."""
        records = (record for split, record in self.latest.items() if split != "train")
        return [record for record in records if record["step"] == step]

    def _write(self, record: Record) -> None:
        self.latest[record["split"]] = record
        self._run_logger.log_metrics(record)

    def start_clock(self) -> None:
        """Starts timing the interval, counting any part of it that passed before a resume."""
        self._interval_start_time = time.perf_counter() - self._resumed_seconds
        self._interval_start_phase_seconds = {
            phase: seconds - self._resumed_phase_seconds.get(phase, 0)
            for phase, seconds in self._total_phase_seconds().items()
        }

    @contextlib.contextmanager
    def pause_clock(self, phase: Phase = "evaluate") -> Iterator[None]:
        """Keeps the time of an evaluation, or of other work, out of the training speed."""
        start_time = time.perf_counter()
        with self._heartbeat.in_phase(phase):
            yield
        self._interval_start_time += time.perf_counter() - start_time

    def _total_phase_seconds(self) -> dict[str, float]:
        """Returns the time that this process has spent in each phase, the running one included."""
        heartbeat = self._heartbeat
        running = time.monotonic() - heartbeat.phase_start
        return {
            phase: seconds + running if phase == heartbeat.phase else seconds
            for phase, seconds in heartbeat.phase_seconds.items()
            if phase in PHASES
        }

    def _interval_phase_seconds(self) -> dict[str, float]:
        """Returns the time spent in each phase since the last training record."""
        totals = self._total_phase_seconds()
        at_start = self._interval_start_phase_seconds
        return {phase: max(0.0, totals[phase] - at_start[phase]) for phase in PHASES}

    def state_dict(self) -> dict[str, Any]:
        """Returns the timings and the logged numbers since the last training record.

        With them, the first record after a resume covers the steps before the checkpoint too.
        """
        self._logged_numbers = self._take_logged_numbers()
        return {
            "numbers": self._logged_numbers,
            "seconds": time.perf_counter() - self._interval_start_time,
            "spent": self._interval_phase_seconds(),
            "position": self._interval_start_position,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continues the interval that `state_dict` returned."""
        self._logged_numbers = state["numbers"]
        self._interval_start_position = state["position"]
        self._resumed_seconds = state["seconds"]
        self._resumed_phase_seconds = state["spent"]
        self.start_clock()

    def last_recorded_steps(self) -> dict[str, int]:
        """Returns the step of each split's last record."""
        return {split: record["step"] for split, record in self.latest.items()}

    def reload_latest_records(self, folder: RunFolder, checkpoint: Checkpoint) -> None:
        """Sets `latest` to the records that the run had at a checkpoint. All ranks call this."""
        mesh = self._trainer.mesh
        recorded_steps = checkpoint.metadata["recorded"]
        # An earlier resume may have evaluated the checkpoint's own step after it was saved.
        steps = {*recorded_steps.values(), checkpoint.step}
        self.latest.clear()
        self.latest |= mesh.broadcast_object(folder.read_records_at(steps) if mesh.is_main else {})
        for split, step in recorded_steps.items():
            found_step = self.latest.get(split, {}).get("step", -1)
            if folder.metrics.exists() and found_step < step:
                log.warning("%s has lost the %s record of step %d.", folder.metrics, split, step)


def _is_number(value: object) -> bool:
    """Returns whether a value is a number, or a tensor or an array that holds just one."""
    return isinstance(value, numbers.Real) or getattr(value, "shape", None) in ((), (1,))
