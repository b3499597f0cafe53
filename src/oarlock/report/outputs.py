"""The text and images that runs logged: as many steps of each as the page has room for."""

import base64
import io
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from oarlock.extras import import_extra
from oarlock.report.formatting import shortened
from oarlock.report.runs import RecordedRun

_BYTES_IN_ALL = 2_500_000
_MOST_STEPS = 40
_MOST_CHARACTERS = 20_000
_MOST_PIXELS_ACROSS = 768
_MOST_IMAGE_BYTES = 150_000


def gather(runs: Sequence[RecordedRun], notes: list[str]) -> list[dict[str, Any]]:
    """For each name: its steps, and each run's outputs at those."""
    files: dict[str, dict[int, list[tuple[int, Path]]]] = defaultdict(lambda: defaultdict(list))
    for number, run in enumerate(runs):
        for name, step, path in run.folder.logged_outputs():
            files[name][step].append((number, path))
    turns = sorted(
        (turn, name, step, number, path)
        for name, steps in files.items()
        for turn, step in _by_importance(steps)
        for number, path in steps[step]
    )
    shown: dict[str, dict[int, list[dict[str, Any]]]] = {name: defaultdict(list) for name in files}
    room = _BYTES_IN_ALL
    for _, name, step, number, path in turns:
        if room > 0 and (output := _read(path, runs[number].notes)):
            shown[name][number].append({"step": step, **output})
            # With its markup, and with the characters that escaping makes longer.
            text = next(iter(output.values()))
            room -= 400 + len(text.encode()) + 4 * sum(map(text.count, "<>&'\""))
    if room <= 0 and (left_out := [name for name in files if not shown[name]]):
        notes.append(f"There was no room for {len(left_out):,} of the {len(files):,} outputs.")
    return [
        {
            "name": name,
            "steps": sorted({item["step"] for items in by_run.values() for item in items}),
            "logged": len(files[name]),
            "runs": {n: sorted(by_run[n], key=lambda item: item["step"]) for n in sorted(by_run)},
        }
        for name, by_run in shown.items()
        if by_run
    ]


def _by_importance(files: dict[int, list[tuple[int, Path]]]) -> Iterator[tuple[int, int]]:
    """Each run's last step, then the first, then ever finer steps between."""
    steps = sorted(files)
    lasts = {number: step for step in steps for number, _ in files[step]}
    chosen = dict.fromkeys(lasts.values(), 0)
    for turn in range(7):
        for part in range(2**turn):
            if len(chosen) < _MOST_STEPS:
                chosen.setdefault(steps[part * len(steps) // 2**turn], turn + 1)
    return ((turn, step) for step, turn in chosen.items())


def _read(path: Path, notes: list[str]) -> dict[str, str] | None:
    try:
        if path.suffix == ".txt":
            with path.open(encoding="utf-8", errors="replace") as file:
                return {"text": shortened(file.read(50 * _MOST_CHARACTERS), _MOST_CHARACTERS)}
        return {"image": _image_address(path)}
    except (OSError, ValueError, SyntaxError):  # Pillow raises each of these for a cut file.
        notes.append(f"outputs/{path.name} cannot be read, or is not whole yet.")
        return None


def _image_address(path: Path) -> str:
    pillow = import_extra("PIL.Image", "report", "A report")
    try:
        with pillow.open(path) as image:
            image.thumbnail((_MOST_PIXELS_ACROSS, _MOST_PIXELS_ACROSS))
            kind = "png"
            packed = io.BytesIO()
            image.save(packed, kind)
            if packed.tell() > _MOST_IMAGE_BYTES:
                kind = "jpeg"
                packed = io.BytesIO()
                image.convert("RGB").save(packed, kind, quality=85)
    except pillow.DecompressionBombError as error:
        raise ValueError from error
    return f"data:image/{kind};base64,{base64.b64encode(packed.getvalue()).decode()}"
