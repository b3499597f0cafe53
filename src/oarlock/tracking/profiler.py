"""What records say of speed and memory, and traces of steps.

Records chosen steps as a trace, and shows the operators that took longest.
"""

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
    def __init__(self, settings: ProfileConfig, folder: RunFolder, rank: int) -> None:
        self._settings = settings
        self._folder = folder
        self._rank = rank
        self._is_mine = settings.ranks is None or rank in settings.ranks
        self._trace: profiler.profile | None = None
        self._labels = contextlib.ExitStack()
        self._first = self._last = self._latest = 0

    def should_start(self, step: int) -> bool:
        every = self._settings.every
        is_chosen = step in self._settings.steps or (every is not None and step % every == 0)
        return is_chosen and self._is_mine and self._trace is None

    def start(self, step: int, device: torch.device) -> None:
        settings = self._settings
        kinds = ("CPU", device.type.upper())
        self._trace = profiler.profile(
            activities=[kind for kind in profiler.supported_activities() if kind.name in kinds],
            profile_memory=settings.memory,
            record_shapes=settings.shapes,
            with_stack=settings.stacks,
            acc_events=True,  # Or it warns of cycles, of which there is only one.
        )
        self._trace.start()
        self._first = step
        self._last = step + settings.length - 1
        self._device = device

    def label_step(self, step: int) -> None:
        if self._trace is not None:
            self._labels.close()
            self._labels.enter_context(profiler.record_function(f"step {step}"))
            self._latest = step

    def should_finish(self, step: int) -> bool:
        # After a rollback the steps are not those that were chosen.
        return self._trace is not None and not self._first <= step < self._last

    def finish(self) -> None:
        trace = self._trace
        self._trace = None
        if trace is None:
            return
        self._labels.close()
        path = self._folder.profiles / f"step-{self._first:08d}-rank-{self._rank:05d}.json.gz"
        try:
            trace.stop()
            path.parent.mkdir(parents=True, exist_ok=True)
            self._folder.written_files.add(path)
            trace.export_chrome_trace(str(path))
            if self._rank == min(self._settings.ranks or [0]):
                self._show(trace, path)
        except (OSError, RuntimeError) as error:
            log.warning("Cannot write the trace %s. %s", path, format_error(error))

    def _show(self, trace: profiler.profile, path: Path) -> None:
        clock = "self_cpu_time_total" if self._device.type == "cpu" else "self_device_time_total"
        # A kernel has a row too, with the time that its operator already has.
        operators = (e for e in trace.key_averages() if e.device_type == DeviceType.CPU)
        found = [(getattr(e, clock), e.count, e.key) for e in operators]
        found = sorted((entry for entry in found if not entry[2].startswith("step ")), reverse=True)
        total = sum(micros for micros, _, _ in found) or 1
        rows = [
            f"{micros / total:6.1%} {micros / 1000:10.2f} {calls:7,}  {name[:70]}"
            for micros, calls, name in found[:_OPERATORS_SHOWN]
        ]
        steps = f"step {self._first}" if self._latest == self._first else "steps {} to {}"
        log.info(
            "The trace of %s is %s\n share         ms   calls  operator\n%s",
            *(steps.format(self._first, self._latest), path, "\n".join(rows)),
            extra={"is_own": True},
        )
