"""Makes the run's records, and says at the start what will run."""

import contextlib
import logging
import numbers
import time
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from oarlock.engine.building import layout_dependence
from oarlock.engine.building.flops import FlopCountError, count_flops, device_peak_flops
from oarlock.engine.building.task import PHASES, RECORD_KEYS, as_metric
from oarlock.engine.statistics import Moments, TensorStatistics
from oarlock.engine.trainer import Trainer
from oarlock.errors import InputError
from oarlock.metrics.accumulators import RankTotals
from oarlock.metrics.metric_objects import is_metric_object
from oarlock.metrics.values import Mean, Sum
from oarlock.optim.groups import describe_muon_split
from oarlock.optim.optimizer import UpdateResult
from oarlock.tracking.run_logger import LogMessage, RunLogger
from oarlock.watchdog.heartbeat import Heartbeat, Phase
from oarlock.watchdog.memory import peak_memory

log = logging.getLogger(__name__)


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) or getattr(value, "shape", None) in ((), (1,))


class _Report(NamedTuple):
    """What one rank brings to a training record."""

    totals: RankTotals
    spent: dict[str, float]
    memory: int | None
    moments: Moments
    flops_per_sample: float | None
    messages: list[LogMessage]


class MetricsLogger:
    def __init__(self, trainer: Trainer, recorder: RunLogger, pulse: Heartbeat) -> None:
        self._trainer = trainer
        self._recorder = recorder
        self._pulse = pulse
        self.latest: dict[str, dict[str, Any]] = {}
        """The last record of each split."""
        self.numbers: dict[str, Any] = {}
        """What has been logged by hand since the last training record."""
        self._since = time.perf_counter()
        self._since_position = 0
        self._seconds_before_resume = 0.0
        self._spent_before = self._spent_ever()
        self._spent_before_resume = dict[str, float]()
        wanted = trainer.settings.log.statistics
        mesh = trainer.mesh
        self._statistics = TensorStatistics(wanted, trainer.model, mesh) if wanted else None
        self._peak = device_peak_flops(trainer.resolved_settings, mesh.device)
        self._flops_per_sample: float | None = None
        self._why_uncounted = "it cannot be copied"
        if recorder.profiler:
            self._check_profile()

    def _check_profile(self) -> None:
        profile = self._trainer.settings.profile
        trainer = self._trainer
        if max(profile.ranks or [0]) >= trainer.mesh.size:
            raise InputError(f"profile.ranks: the run's last rank is {trainer.mesh.size - 1}.")
        if late := [step for step in (*profile.steps, profile.every or 0) if step > trainer.steps]:
            log.warning("profile: the run ends before step %d, and so it has no trace.", late[0])

    def start_clock(self) -> None:
        self._since = time.perf_counter() - self._seconds_before_resume
        self._spent_before = {
            phase: seconds - self._spent_before_resume.get(phase, 0)
            for phase, seconds in self._spent_ever().items()
        }

    def _spent_ever(self) -> dict[str, float]:
        pulse = self._pulse
        running = time.monotonic() - pulse.phase_start
        return {
            p: s + running * (p == pulse.phase)
            for p, s in pulse.phase_seconds.items()
            if p in PHASES
        }

    def _spent(self) -> dict[str, float]:
        """Since the last training record."""
        ever = self._spent_ever()
        return {phase: max(0.0, ever[phase] - self._spent_before[phase]) for phase in PHASES}

    def begin_step(self, number: int) -> None:
        """Before its batch is fetched."""
        self._recorder.begin_step()
        trainer = self._trainer
        is_logged = number % trainer.settings.log.every == 0 or number == trainer.steps
        if self._statistics:
            trainer.optimizer.before_step = self._statistics.note_gradients if is_logged else None
        if profiler := self._recorder.profiler:
            if profiler.should_start(number):
                with self.clock_stopped("body"):
                    profiler.start(number, self._trainer.mesh.device)
            profiler.label_step(number)

    def end_step(self, number: int) -> None:
        """After its body, records, evaluation and saving."""
        if (profiler := self._recorder.profiler) and profiler.should_finish(number):
            with self.clock_stopped("body"):
                profiler.finish()

    def close(self) -> None:
        """However the run ends."""
        if self._recorder.profiler:
            self._recorder.profiler.finish()

    def state(self) -> dict[str, Any]:
        self.numbers = self.take_numbers()
        times = {"seconds": time.perf_counter() - self._since, "spent": self._spent()}
        return {"numbers": self.numbers, **times, "position": self._since_position}

    def load(self, state: Mapping[str, Any]) -> None:
        self.numbers = state["numbers"]
        self._since_position = state["position"]
        self._seconds_before_resume = state["seconds"]
        self._spent_before_resume = state["spent"]
        self.start_clock()

    def introduce(self, first_batch: Any) -> None:
        trainer = self._trainer
        settings = self._trainer.resolved_settings
        if first_batch is None:  # A stage that reads no data.
            return
        inputs = trainer.forward_backward.inputs.describe(first_batch)
        sizes = trainer.model.parameter_sizes.values()
        model = f"{settings.model.name}, {sum(size for size, _ in sizes):,} parameters"
        if frozen := sum(size for size, is_trained in sizes if not is_trained):
            model += f" ({frozen:,} frozen)"
        layout = [f"{trainer.mesh.layout} on {trainer.mesh.device.type}", settings.precision]
        layout += [name for name in ("compile", "recompute") if getattr(settings, name)]
        length = f"{trainer.steps:,} steps"
        if size := trainer.data.train_loader.source.size:
            length += (
                f" = {trainer.steps * settings.batch.size / size:.3g} epochs of {size:,} samples"
            )
        batch = f"{trainer.data.batch_split}; {inputs}"
        lines = {"Model": model, "Layout": ", ".join(layout), "Batch": batch, "Length": length}
        if trainer.model.stages:
            lines["Stages"] = f"{trainer.model.stages}, under {settings.pipeline.schedule}"
        for title, line in (lines | describe_muon_split(trainer.model.parameter_groups)).items():
            log.info("%-7s %s", title, line)
        for name, companion in trainer.companions.models.items():
            size = sum(size for size, _ in companion.parameter_sizes.values())
            log.info(
                "Frozen  %s: %s, %s parameters",
                name,
                type(companion.module).__name__.removeprefix("FSDP"),
                f"{size:,}",
            )
        self._count_flops(first_batch)
        layout_dependence.warn_of_batch_norm(
            trainer.model.batch_norms, trainer.data.batch_split.passes
        )
        stages = trainer.model.stages
        with stages.with_all_stages() if stages else contextlib.nullcontext():
            layout_dependence.warn_of_layers(trainer.model.module)
        trainer.task.check_no_own_parameters(trainer.model.module)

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
                self._recorder.log_output(name, self._trainer.finished_steps, value)

    def take_numbers(self) -> dict[str, float]:
        taken = self.numbers
        self.numbers = {}
        return {n: value.item() if hasattr(value, "item") else value for n, value in taken.items()}

    def record_training(self, update: UpdateResult) -> None:
        trainer = self._trainer
        mesh = self._trainer.mesh
        grad_norm = float(update.grad_norm)  # Waits for the device, so the clock comes after.
        moments = self._statistics.measure() if self._statistics else {}
        seconds = time.perf_counter() - self._since
        spent = self._spent()
        self._spent_before = self._spent_ever()
        mine = _Report(
            *(trainer.totals.rank_totals(), spent, peak_memory(mesh.device), moments),
            *(self._flops_per_sample, self._recorder.take_messages()),
        )
        reports = mesh.all_gather_object(mine)  # The only collective that a record needs.
        self._recorder.relay_messages([report.messages for report in reports])
        values = trainer.totals.compute_and_reset(
            mesh, seconds, [report.totals for report in reports]
        )
        record = {"step": trainer.finished_steps, "split": "train", "loss": values["loss"]}
        record |= {
            "grad_norm": grad_norm,
            **trainer.optimizer.learning_rates_at(trainer.finished_steps),
            **values,
        }
        record |= trainer.optimizer.loss_scaler.logged_values() | self.take_numbers()
        samples = trainer.position - self._since_position
        counted = reports[0].flops_per_sample
        record["samples_per_second"] = samples / seconds
        record |= self._speed(values.get("flops", counted and counted * samples), seconds)
        record["peak_memory"] = max(report.memory or 0 for report in reports) or None
        # The others' compute includes their wait for the rank that has had most else to do.
        slowest = min((report.spent for report in reports), key=lambda spent: spent["compute"])
        record |= {f"seconds/{phase}": slowest[phase] for phase in PHASES}
        if self._statistics:
            clip = trainer.settings.clip
            clipped_by = max((grad_norm + 1e-6) / clip, 1) if clip else 1
            record |= self._statistics.figures([report.moments for report in reports], clipped_by)
        self._write(record)

    def _count_flops(self, first_batch: Any) -> None:
        model = self._trainer.model
        shares = self._trainer.data.batch_split
        twin = model.meta_copy
        model.meta_copy = None
        if twin is not None:
            samples = len(shares.micro_batches(range(shares.size), 0)[0])
            try:
                count = count_flops(twin, first_batch, samples, model.dtype)
                self._flops_per_sample = count / samples
            except (FlopCountError, OSError) as error:
                self._why_uncounted = str(error)

    def _speed(self, flops: float | None, seconds: float) -> dict[str, float]:
        if self._peak is None:
            return {}
        if flops is None:
            log.info(
                "Records have no share of the peak FLOP/s, because the model does not run on the "
                "meta device: %s\nThe task can return its own count, as flops=oarlock.Sum(n).",
                self._why_uncounted,
            )
            self._peak = None
            return {}
        share = flops / seconds / (self._peak * self._trainer.mesh.size)
        return {"flops_per_second": flops / seconds, "peak_flops_share": share}

    def record_evaluation(self, record: dict[str, Any] | None) -> None:
        """Adds what the task samples. Numbers among that join the validation record."""
        pending = self.numbers
        self.numbers = {}
        self.log(self._trainer.call_task_hook("sample"))
        sampled = self.take_numbers()
        self.numbers = pending
        if record is not None or sampled:
            self._write(self._trainer.validation_head() | (record or {}) | sampled)

    @contextlib.contextmanager
    def clock_stopped(self, phase: Phase = "evaluate") -> Iterator[None]:
        """Speeds are those of training, without evaluation."""
        started = time.perf_counter()
        with self._pulse.in_phase(phase):
            yield
        self._since += time.perf_counter() - started

    def _write(self, record: dict[str, Any]) -> None:
        self.latest[record["split"]] = record
        self._recorder.log_metrics(record)
        if record["split"] == "train":
            self._since = time.perf_counter()
            self._since_position = self._trainer.position
