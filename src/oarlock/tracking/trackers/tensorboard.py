"""Provides the `tensorboard` tracker.

It writes event files itself, without `SummaryWriter`, so that it can truncate them when a run goes
back to an earlier step. TensorBoard has an event that marks later steps as void, but not every
reader of these files obeys it.
"""

import os
import struct
import textwrap
import time
from pathlib import Path
from typing import Any

from oarlock.extras import import_extra
from oarlock.tracking.trackers.interface import TrackedRun, Tracker, Values

# In an event file, each event comes after its length and a checksum, and before another checksum.
_EVENT_HEADER = struct.Struct("<Q4x")
_EVENT_FOOTER_BYTES = 4
_PNG_SIZE = struct.Struct(">16xII")


class TensorBoard(Tracker):
    """Writes TensorBoard's event files in `trackers/tensorboard`."""

    def __init__(self) -> None:
        self._events = import_extra(
            "tensorboard.compat.proto.event_pb2", "tensorboard", "This tracker"
        )
        self._record_writer = import_extra(
            "tensorboard.summary.writer.record_writer", "tensorboard", "This tracker"
        )
        self._writer: Any = None  # The library is optional, and has no type annotations.

    def start(self, run: TrackedRun) -> int:
        """Removes the events after the run's step, and returns the last step that is left."""
        self._folder = run.folder / "tensorboard"
        self._folder.mkdir(exist_ok=True)
        self._truncate_after(run.step)
        return self._last_step

    def log(self, step: int, values: Values) -> None:
        """Writes one event with all of a step's numbers, texts and images."""
        if self._writer is None:
            self._begin_file()
        event = self._events.Event(step=step)
        for name, value in values.items():
            entry = event.summary.value.add(tag=name)
            if isinstance(value, Path):
                png = value.read_bytes()
                entry.image.encoded_image_string = png
                entry.image.width, entry.image.height = _PNG_SIZE.unpack_from(png)
            elif isinstance(value, str):
                # TensorBoard reads text as Markdown, so it is indented to make it a code block.
                block = textwrap.indent(value, "    ", lambda line: True)
                entry.metadata.plugin_data.plugin_name = "text"
                entry.tensor.dtype = "DT_STRING"
                entry.tensor.string_val.append(block.encode(errors="replace"))
            else:
                entry.simple_value = value
        self._write(event)

    def rewind(self, step: int) -> bool:
        """Removes the events of later steps."""
        self._truncate_after(step)
        return True

    def close(self, failed: bool) -> None:
        """Closes the present event file."""
        if self._writer is not None:
            self._writer.close()
            self._writer = None

    def _files(self) -> list[Path]:
        return sorted(self._folder.glob("events.out.tfevents.*.oarlock"))

    def _truncate_after(self, step: int) -> None:
        """Removes the events after `step`, working back from the newest event file."""
        self.close(failed=False)
        self._last_step = 0
        for path in reversed(self._files()):
            self._last_step = self._truncate_file(path, step)
            if self._last_step:
                break

    def _truncate_file(self, path: Path, step: int) -> int:
        """Cuts off later steps and any unfinished event, and returns the last step left, or 0."""
        last_step = 0
        end = 0
        size = path.stat().st_size
        with path.open("rb") as file:
            while len(header := file.read(_EVENT_HEADER.size)) == _EVENT_HEADER.size:
                (length,) = _EVENT_HEADER.unpack(header)
                if not length or file.tell() + length + _EVENT_FOOTER_BYTES > size:
                    break
                event = self._events.Event.FromString(file.read(length))
                if event.step > step:
                    break
                end = file.seek(_EVENT_FOOTER_BYTES, os.SEEK_CUR)
                if event.HasField("summary"):
                    last_step = event.step
        os.truncate(path, end)
        return last_step

    def _begin_file(self) -> None:
        """Opens a new event file, whose name sorts after the others.

        A TensorBoard that is already running moves on to that file, where the `START` event makes
        it drop the steps that it has read and that have since been cut off.
        """
        events = self._events
        number = len(self._files()) + 1
        path = self._folder / f"events.out.tfevents.{number:06d}.{time.time():.0f}.oarlock"
        self._writer = self._record_writer.RecordWriter(path.open("wb", buffering=0))
        self._write(events.Event(file_version="brain.Event:2"))
        start = events.SessionLog(status=events.SessionLog.START)
        self._write(events.Event(step=self._last_step + 1, session_log=start))

    def _write(self, event: Any) -> None:
        event.wall_time = time.time()
        self._writer.write(event.SerializeToString())
