"""Text and images that a run logs, as files."""

import itertools
import os
from pathlib import Path
from typing import Any

import torch

from oarlock.errors import InputError
from oarlock.extras import import_extra
from oarlock.tracking.run_folder import RunFolder
from oarlock.tracking.written_files import safe_file_name


class OutputWriter:
    """Gives each output a file of its own, and never one that the run has not written."""

    def __init__(self, folder: RunFolder, done: int) -> None:
        self._folder = folder
        self._labels: dict[tuple[str, int], str] = {}
        self.rewind(done)

    def rewind(self, step: int) -> None:
        """Later steps will be made again, and may replace their files."""
        logged = self._folder.logged_outputs()
        self._replaceable = {path for _, at, path in logged if at > step}

    def write(self, name: str, step: int, value: Any) -> tuple[str, Path]:
        """Returns the name that it has in the folder, and its file."""
        image = None if isinstance(value, str) else _as_image(name, value)
        for turn in itertools.count():
            label = self._label(name, turn)
            path = self._folder.outputs / f"{label}-{step:08d}.{'png' if image else 'txt'}"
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

    def _label(self, name: str, turn: int) -> str:
        """Names may differ only in letter case or in signs, and may come twice in a step."""
        if (name, turn) not in self._labels:
            taken = {label.casefold() for label in self._labels.values()}
            plain = safe_file_name(name)
            labels = itertools.chain([plain], (f"{plain}_{n}" for n in itertools.count(2)))
            self._labels[name, turn] = next(x for x in labels if x.casefold() not in taken)
        return self._labels[name, turn]


def _as_image(name: str, value: Any) -> Any:
    """From bytes, or from floats between 0 and 1, with the channels first, last or absent."""
    pillow = import_extra("PIL.Image", "images", "Logging an image")
    if isinstance(value, pillow.Image):
        return value
    pixels = torch.as_tensor(value if hasattr(value, "shape") else [], device="cpu").detach()
    if pixels.ndim == 3 and pixels.shape[0] in (1, 3, 4):
        pixels = pixels.permute(1, 2, 0)
    if pixels.ndim != 2 and not (pixels.ndim == 3 and pixels.shape[2] in (1, 3, 4)):
        kind = f"shape {list(value.shape)}" if hasattr(value, "shape") else type(value).__name__
        raise InputError(f"Cannot log '{name}' ({kind}): it is not a number, text or one image.")
    if pixels.is_floating_point() or pixels.dtype == torch.bool:
        pixels = (pixels.float().nan_to_num().clamp(0, 1) * 255).round()
    pixels = pixels.squeeze(2) if pixels.ndim == 3 else pixels
    return pillow.fromarray(pixels.to(torch.uint8).contiguous().numpy())
