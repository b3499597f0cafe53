"""Gathers the text and the images that runs logged, at as many steps as the page has room for."""

import base64
import io
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NotRequired, TypedDict

from oarlock.extras import import_extra
from oarlock.report.formatting import truncate
from oarlock.report.runs import RecordedRun

_FilesByStep = dict[int, list[tuple[int, Path]]]
"""The files of one output: at each step, the index of every run that logged it, and its file."""

_TOTAL_BYTES = 2_500_000
_MARKUP_BYTES = 400  # About what the HTML around one output takes.
_MAX_STEPS = 40
_MAX_CHARACTERS = 20_000
_MAX_IMAGE_SIDE = 768
_MAX_PNG_BYTES = 150_000


class OutputItem(TypedDict):
    """What one run logged at one step: either `text`, or an `image` as a data URL."""

    step: int
    text: NotRequired[str]
    image: NotRequired[str]


class LoggedOutput(TypedDict):
    """All that the page shows of the outputs with one name.

    Attributes:
        steps: The steps that are shown.
        logged: The number of steps that were logged, shown or not.
        runs: The items of each run, by the run's index.
    """

    name: str
    steps: list[int]
    logged: int
    runs: dict[int, list[OutputItem]]


def gather_outputs(runs: Sequence[RecordedRun], notes: list[str]) -> list[LoggedOutput]:
    """Reads the texts and images that the runs logged, until they fill `_TOTAL_BYTES`.

    They are read in the order of `_step_priorities`. If an output is left out altogether for lack
    of room, a sentence that says so is appended to `notes`.
    """
    files: dict[str, _FilesByStep] = defaultdict(lambda: defaultdict(list))
    for run_index, run in enumerate(runs):
        for name, step, path in run.folder.logged_outputs():
            files[name][step].append((run_index, path))
    queue = sorted(
        (priority, name, step, run_index, path)
        for name, by_step in files.items()
        for step, priority in _step_priorities(by_step).items()
        for run_index, path in by_step[step]
    )

    items: dict[str, dict[int, list[OutputItem]]] = {name: defaultdict(list) for name in files}
    room = _TOTAL_BYTES
    for _, name, step, run_index, path in queue:
        if room <= 0:
            break
        item = _read_item(path, step, runs[run_index].notes)
        if item is not None:
            items[name][run_index].append(item)
            room -= _bytes_on_page(item)
    left_out = [name for name in files if not items[name]]
    if room <= 0 and left_out:
        notes.append(f"There was no room for {len(left_out):,} of the {len(files):,} outputs.")

    outputs = []
    for name, by_run in items.items():
        if not by_run:
            continue
        steps = sorted({item["step"] for run_items in by_run.values() for item in run_items})
        in_order = {n: sorted(by_run[n], key=lambda item: item["step"]) for n in sorted(by_run)}
        outputs.append(LoggedOutput(name=name, steps=steps, logged=len(files[name]), runs=in_order))
    return outputs


def _step_priorities(by_step: _FilesByStep) -> dict[int, int]:
    """Chooses the steps to show, and returns the priority of each, where 0 is the highest.

    Each run's last step has the highest priority. Then come the earliest step, the step halfway
    through, those at a quarter and three quarters, and so on, up to `_MAX_STEPS` steps.
    """
    steps = sorted(by_step)
    last_steps = {run_index: step for step in steps for run_index, _ in by_step[step]}
    priorities = dict.fromkeys(last_steps.values(), 0)
    for level in range(7):
        for part in range(2**level):
            if len(priorities) < _MAX_STEPS:
                priorities.setdefault(steps[part * len(steps) // 2**level], level + 1)
    return priorities


def _bytes_on_page(item: OutputItem) -> int:
    """Estimates an item's size, with its markup and the characters that escaping makes longer."""
    content = item["text"] if "text" in item else item["image"]
    escaped_characters = sum(map(content.count, "<>&'\""))
    return _MARKUP_BYTES + len(content.encode()) + 4 * escaped_characters


def _read_item(path: Path, step: int, notes: list[str]) -> OutputItem | None:
    """Reads a text or an image. If that fails, it adds a note and returns None."""
    try:
        if path.suffix == ".txt":
            with path.open(encoding="utf-8", errors="replace") as file:
                text = file.read(50 * _MAX_CHARACTERS)
            return {"step": step, "text": truncate(text, _MAX_CHARACTERS)}
        return {"step": step, "image": _image_data_url(path)}
    except (OSError, ValueError, SyntaxError):  # Pillow may raise any of these for a partial file.
        notes.append(f"outputs/{path.name} cannot be read, or is not whole yet.")
        return None


def _image_data_url(path: Path) -> str:
    """Returns an image, scaled down to fit, as a PNG, or as a JPEG if the PNG would be large."""
    pillow = import_extra("PIL.Image", "report", "A report")
    try:
        with pillow.open(path) as image:
            image.thumbnail((_MAX_IMAGE_SIDE, _MAX_IMAGE_SIDE))
            image_format = "png"
            encoded = io.BytesIO()
            image.save(encoded, image_format)
            if encoded.tell() > _MAX_PNG_BYTES:
                image_format = "jpeg"
                encoded = io.BytesIO()
                image.convert("RGB").save(encoded, image_format, quality=85)
    except pillow.DecompressionBombError as error:
        raise ValueError from error
    return f"data:image/{image_format};base64,{base64.b64encode(encoded.getvalue()).decode()}"
