"""Saves the text and the images that a run logs, as `outputs/<name>-<step>.txt` or `.png`."""

import itertools
import os
from pathlib import Path
from typing import Any

import torch

from oarlock.errors import InputError
from oarlock.extras import import_extra
from oarlock.tracking.run_folder import RunFolder
from oarlock.tracking.written_files import safe_file_name

_CHANNEL_COUNTS = (1, 3, 4)


class OutputWriter:
    """Writes each logged output to a file of its own.

    The only files that it overwrites are this run's outputs from steps that are being repeated. If
    any other file is in the way, a number is added to the name, as in `sample_2-00000100.txt`.
    """

    def __init__(self, folder: RunFolder, done: int) -> None:
        self._folder = folder
        self._labels: dict[tuple[str, int], str] = {}
        self.rewind(done)

    def rewind(self, step: int) -> None:
        """Lets the outputs of the steps after `step` be overwritten, because those are repeated."""
        logged = self._folder.logged_outputs()
        self._replaceable = {path for _, logged_step, path in logged if logged_step > step}

    def write(self, name: str, step: int, value: Any) -> tuple[str, Path]:
        """Saves a text or an image, and returns its file's label, such as `sample`, and path."""
        image = None if isinstance(value, str) else _to_pil_image(name, value)
        suffix = "txt" if image is None else "png"
        for attempt in itertools.count():
            label = self._label(name, attempt)
            path = self._folder.outputs / f"{label}-{step:08d}.{suffix}"
            if path in self._replaceable or not os.path.lexists(path):
                break
        self._replaceable.discard(path)
        self._folder.written_files.add(path)
        path.parent.mkdir(exist_ok=True)
        if image is None:
            path.write_text(value, encoding="utf-8", errors="replace")
        else:
            image.save(path)
        return label, path

    def _label(self, name: str, attempt: int) -> str:
        """Returns a label such as `sample` or `sample_2`, which no other name or attempt has.

        The numbers are needed because two names may differ only in case or punctuation, and because
        one name may be logged twice in a step.
        """
        if (name, attempt) not in self._labels:
            taken = {label.casefold() for label in self._labels.values()}
            plain = safe_file_name(name)
            numbered = (f"{plain}_{number}" for number in itertools.count(2))
            candidates = itertools.chain([plain], numbered)
            free = next(label for label in candidates if label.casefold() not in taken)
            self._labels[name, attempt] = free
        return self._labels[name, attempt]


def _to_pil_image(name: str, value: Any) -> Any:
    """Converts an array of bytes, or of floats from 0 to 1, with channels first, last or absent."""
    pillow = import_extra("PIL.Image", "images", "Logging an image")
    if isinstance(value, pillow.Image):
        return value
    is_array = hasattr(value, "shape")
    pixels = torch.as_tensor(value if is_array else [], device="cpu").detach()
    if pixels.ndim == 3 and pixels.shape[0] in _CHANNEL_COUNTS:
        pixels = pixels.permute(1, 2, 0)
    if pixels.ndim != 2 and not (pixels.ndim == 3 and pixels.shape[2] in _CHANNEL_COUNTS):
        kind = f"shape {list(value.shape)}" if is_array else type(value).__name__
        raise InputError(f"Cannot log '{name}' ({kind}): it is not a number, text or one image.")
    if pixels.is_floating_point() or pixels.dtype == torch.bool:
        pixels = (pixels.float().nan_to_num().clamp(0, 1) * 255).round()
    if pixels.ndim == 3:
        pixels = pixels.squeeze(2)
    return pillow.fromarray(pixels.to(torch.uint8).contiguous().numpy())
