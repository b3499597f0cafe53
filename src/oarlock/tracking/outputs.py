"""Text and images that a run logs, as files."""

import re
from pathlib import Path
from typing import Any

import torch

from oarlock.errors import InputError
from oarlock.extras import import_extra


def output_name(name: str) -> str:
    return re.sub(r"[^\w-]", "_", name)


def write_output(folder: Path, name: str, step: int, value: Any) -> Path:
    is_text = isinstance(value, str)
    image = None if is_text else _as_image(name, value)
    path = folder / f"{output_name(name)}-{step:08d}.{'txt' if is_text else 'png'}"
    folder.mkdir(exist_ok=True)
    if image is None:
        path.write_text(value, encoding="utf-8", errors="replace")
    else:
        image.save(path)
    return path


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
