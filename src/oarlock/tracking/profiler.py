"""Runs `torch.profiler` over chosen steps, saves the trace, and logs the slowest operators."""

import contextlib
import logging
from pathlib import Path

import torch
from torch import profiler
from torch.autograd import DeviceType

from oarlock.settings.registry import format_error
from oarlock.settings.schema.monitoring import ProfileConfig
from oarlock.tracking.run_folder import RunFolder

log = logging.getLogger(__name__)

_OPERATORS_SHOWN = 10


class StepProfiler:
    """Traces the steps that the `profile` settings choose, on the ranks that they choose.

    Before each step the loop calls `start` if `should_start`, and then `label_step`. After each
    step it calls `finish` if `should_finish`.
    """

    def __init__(self, settings: ProfileConfig, folder: RunFolder, rank: int) -> None:
        self._settings = settings
        self._folder = folder
        self._rank = rank
        self._is_rank_chosen = settings.ranks is None or rank in settings.ranks
        self._trace: profiler.profile | None = None
        self._step_label = contextlib.ExitStack()
        self._first_step = 0
        self._last_step = 0
        self._current_step = 0

    def should_start(self, step: int) -> bool:
        """Returns whether a trace should begin with this step."""
        every = self._settings.every
        is_chosen = step in self._settings.steps or (every is not None and step % every == 0)
        return is_chosen and self._is_rank_chosen and self._trace is None

    def start(self, step: int, device: torch.device) -> None:
        """Begins a trace of the CPU and the device, which lasts for `profile.length` steps."""
        settings = self._settings
        kinds = ("CPU", device.type.upper())
        self._trace = profiler.profile(
            activities=[kind for kind in profiler.supported_activities() if kind.name in kinds],
            profile_memory=settings.memory,
            record_shapes=settings.shapes,
            with_stack=settings.stacks,
            acc_events=True,  # Otherwise PyTorch warns that it keeps one cycle. There is only one.
        )
        self._trace.start()
        self._first_step = step
        self._last_step = step + settings.length - 1
        self._device = device

    def label_step(self, step: int) -> None:
        """Labels what follows in the trace as "step N", if a trace is being recorded."""
        if self._trace is not None:
            self._step_label.close()
            self._step_label.enter_context(profiler.record_function(f"step {step}"))
            self._current_step = step

    def should_finish(self, step: int) -> bool:
        """Returns whether this is the trace's last step, or a rollback has left the trace."""
        return self._trace is not None and not self._first_step <= step < self._last_step

    def finish(self) -> None:
        """Ends the trace, if there is one, and saves it. A failure to save is only a warning."""
        trace = self._trace
        if trace is None:
            return
        self._trace = None
        self._step_label.close()
        path = self._folder.profiles / f"step-{self._first_step:08d}-rank-{self._rank:05d}.json.gz"
        try:
            trace.stop()
            path.parent.mkdir(parents=True, exist_ok=True)
            self._folder.written_files.add(path)
            trace.export_chrome_trace(str(path))
            if self._rank == min(self._settings.ranks or [0]):
                self._log_slowest_operators(trace, path)
        except (OSError, RuntimeError) as error:
            log.warning("Cannot write the trace %s. %s", path, format_error(error))

    def _log_slowest_operators(self, trace: profiler.profile, path: Path) -> None:
        clock = "self_cpu_time_total" if self._device.type == "cpu" else "self_device_time_total"
        # Kernels are left out, because their time is already counted in their operators. The "step
        # N" labels are left out too.
        timings = [
            (getattr(event, clock), event.count, event.key)
            for event in trace.key_averages()
            if event.device_type == DeviceType.CPU and not event.key.startswith("step ")
        ]
        timings.sort(reverse=True)
        total = sum(micros for micros, _, _ in timings) or 1
        rows = [
            f"{micros / total:6.1%} {micros / 1000:10.2f} {calls:7,}  {name[:70]}"
            for micros, calls, name in timings[:_OPERATORS_SHOWN]
        ]
        if self._current_step == self._first_step:
            steps = f"step {self._first_step}"
        else:
            steps = f"steps {self._first_step} to {self._current_step}"
        log.info(
            "The trace of %s is %s\n share         ms   calls  operator\n%s",
            steps,
            path,
            "\n".join(rows),
            extra={"is_rank_specific": True},
        )
