"""TensorBoard's event files."""

import os
import struct
import textwrap
import time
from pathlib import Path
from typing import Any

from oarlock.extras import import_extra
from oarlock.tracking.trackers.interface import TrackedRun, Tracker, Values

# A record is its length, a checksum of that, the event and a checksum of the event.
_HEAD = struct.Struct("<Q4x")
_TAIL = 4
_PNG_SIZE = struct.Struct(">16xII")


class TensorBoard(Tracker):
    def __init__(self) -> None:
        self._events, self._records = (
            import_extra(f"tensorboard.{module}", "tensorboard", "This tracker")
            for module in ("compat.proto.event_pb2", "summary.writer.record_writer")
        )
        self._writer: Any = None

    def start(self, run: TrackedRun) -> int:
        self._folder = run.folder / "tensorboard"
        self._folder.mkdir(exist_ok=True)
        return self._cut_after(run.step)

    def _files(self) -> list[Path]:
        return sorted(self._folder.glob("events.out.tfevents.*.oarlock"))

    def _cut_after(self, step: int) -> int:
        """Returns the last step that is left. Not every reader heeds a mark that purges."""
        self.close(failed=False)
        self._last = 0
        for path in reversed(self._files()):
            end = 0
            size = path.stat().st_size
            with path.open("rb") as file:
                while len(head := file.read(_HEAD.size)) == _HEAD.size:
                    (length,) = _HEAD.unpack(head)
                    if not length or file.tell() + length + _TAIL > size:
                        break
                    event = self._events.Event.FromString(file.read(length))
                    if event.step > step:
                        break
                    end = file.seek(_TAIL, os.SEEK_CUR)
                    self._last = event.step if event.HasField("summary") else self._last
            os.truncate(path, end)
            if self._last:
                break
        return self._last

    def _write(self, event: Any) -> None:
        event.wall_time = time.time()
        self._writer.write(event.SerializeToString())

    def _begin_file(self) -> None:
        """A TensorBoard that is running goes on to the next name, and drops what was cut."""
        number = len(self._files()) + 1
        events = self._events
        path = self._folder / f"events.out.tfevents.{number:06d}.{time.time():.0f}.oarlock"
        self._writer = self._records.RecordWriter(path.open("wb", buffering=0))
        self._write(events.Event(file_version="brain.Event:2"))
        start = events.SessionLog(status=events.SessionLog.START)
        self._write(events.Event(step=self._last + 1, session_log=start))

    def log(self, step: int, values: Values) -> None:
        if self._writer is None:
            self._begin_file()
        event = self._events.Event(step=step)
        for name, value in values.items():
            entry = event.summary.value.add(tag=name)
            if isinstance(value, Path):
                entry.image.encoded_image_string = png = value.read_bytes()
                entry.image.width, entry.image.height = _PNG_SIZE.unpack_from(png)
            elif isinstance(value, str):
                # Indented, because TensorBoard reads text as Markdown.
                block = textwrap.indent(value, "    ", lambda line: True)
                entry.metadata.plugin_data.plugin_name = "text"
                entry.tensor.dtype = "DT_STRING"
                entry.tensor.string_val.append(block.encode(errors="replace"))
            else:
                entry.simple_value = value
        self._write(event)

    def rewind(self, step: int) -> bool:
        self._cut_after(step)
        return True

    def close(self, failed: bool) -> None:
        if self._writer is not None:
            self._writer.close()
            self._writer = None
