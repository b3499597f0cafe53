"""Writes weights as safetensors, in the layout that Hugging Face's libraries read."""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save, save_file

from oarlock.checkpoint.staging import CHUNK_BYTES
from oarlock.checkpoint.storage import refuse_inside_checkpoint
from oarlock.checkpoint.weights.sources import INDEX, SINGLE_FILE, WeightSource
from oarlock.errors import InputError
from oarlock.io.atomic import sync_file, sync_folder, write_and_sync
from oarlock.io.files import explain_os_errors, reject_url

SHARD_BYTES = 5 * 10**9
_SHARD = re.compile(r"(adapter_)?model(-\d+-of-\d+)?\.safetensors")
_STEP = "oarlock_step"
_BESIDE = "oarlock_files"

WriteFiles = Callable[[Path], None]


def write_export(
    weights: WeightSource,
    to: Path,
    step: int,
    dtype: torch.dtype | None = None,
    shard_bytes: int = SHARD_BYTES,
    write_files: WriteFiles | None = None,
    single_file: str = SINGLE_FILE,
) -> None:
    """It holds one shard at a time. The export appears whole or not at all.

    `write_files` puts what goes with the weights into the folder that it is given.
    """
    reject_url(to, "an export")
    to = Path(os.path.realpath(to.expanduser()))
    with explain_os_errors(f"Cannot write the export {to}"):
        refuse_inside_checkpoint(to)
        earlier = _earlier_export(to)
        home = to if to.exists() else to.parent
        home.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(prefix=".export-", dir=home))
        try:
            # A folder within, because a temporary one is private to its owner.
            (new := scratch / "new").mkdir()
            if write_files is not None:
                write_files(new)
            beside = _files_beside(new, to, earlier)
            notes = {"format": "pt", _STEP: str(step), _BESIDE: json.dumps(beside)}
            names = _write_files(weights, new, notes, dtype, shard_bytes, single_file)
            _publish(new, beside + names, to, earlier)
        except SafetensorError as error:
            raise OSError(error) from None
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def _files_beside(new: Path, to: Path, earlier: list[str]) -> list[str]:
    files = sorted(file for file in new.rglob("*") if file.is_file())
    names = [file.relative_to(new).as_posix() for file in files]
    for name in names:
        if name not in earlier and (to / name).exists():
            raise _foreign(to / name)
        sync_file(new / name)
    return names


def _earlier_export(folder: Path) -> list[str]:
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. An export is a folder.")
    files = [file for file in folder.glob("*.safetensors") if _SHARD.fullmatch(file.name)]
    if (folder / INDEX).exists() and not files:
        raise _foreign(folder / INDEX)
    listed: set[str] = set()
    for file in files:
        try:
            with safe_open(file, "pt") as content:
                listed |= {file.name, *json.loads((content.metadata() or {})[_BESIDE])}
        except (SafetensorError, KeyError, ValueError, TypeError):
            raise _foreign(file) from None
    return [name for name in listed if (folder / name).resolve().is_relative_to(folder)]


def _foreign(file: Path) -> InputError:
    return InputError(f"{file} is not from an Oarlock export. Choose another folder.")


def _shards(sizes: dict[str, int], limit: int) -> list[list[str]]:
    shards: list[list[str]] = [[]]
    filled = 0
    for name, size in sizes.items():
        if shards[-1] and filled + size > limit:
            shards.append([])
            filled = 0
        shards[-1].append(name)
        filled += size
    return shards


def _write_files(
    weights: WeightSource,
    folder: Path,
    notes: dict[str, str],
    dtype: torch.dtype | None,
    shard_bytes: int,
    single_file: str,
) -> list[str]:
    """The names of the files. Readers start from the last."""
    dtypes = {
        n: dtype if dtype and f.is_floating_point() else f.dtype
        for n, f in weights.meta_tensors.items()
    }
    sizes = {
        name: form.numel() * dtypes[name].itemsize for name, form in weights.meta_tensors.items()
    }
    shards = _shards(sizes, shard_bytes)
    numbered = [
        f"model-{n:05d}-of-{len(shards):05d}.safetensors" for n in range(1, len(shards) + 1)
    ]
    files = dict(zip(numbered if len(shards) > 1 else [single_file], shards, strict=True))
    for file, names in files.items():
        if any(sizes[name] > CHUNK_BYTES for name in names):
            _save_by_blocks(weights, {name: dtypes[name] for name in names}, folder / file, notes)
        else:
            tensors = {name: _cast(name, weights.read(name), dtypes[name]) for name in names}
            save_file(tensors, folder / file, notes)
            del tensors
        (folder / file).chmod(folder.stat().st_mode & 0o666)  # The library makes it private.
        sync_file(folder / file)
    if len(shards) == 1:
        return [single_file]
    places = {name: file for file, names in files.items() for name in names}
    index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": places}
    write_and_sync(folder / INDEX, [json.dumps(index, indent=2).encode()])
    return [*files, INDEX]


def _save_by_blocks(
    weights: WeightSource, dtypes: dict[str, torch.dtype], file: Path, notes: dict[str, str]
) -> None:
    """The library wants whole tensors, and a table may not fit. It still makes the header."""
    empty = save(
        {name: torch.empty(0, dtype=dtype, device="cpu") for name, dtype in dtypes.items()}, notes
    )
    header = json.loads(empty[8:])
    end = 0
    names = sorted(dtypes, key=lambda name: -dtypes[name].itemsize)
    for name in names:
        form = weights.meta_tensors[name]
        start = end
        end += form.numel() * dtypes[name].itemsize
        header[name] |= {"shape": list(form.shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with file.open("wb") as opened:
        opened.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            for _, rows in weights.blocks(name):
                opened.write(
                    _cast(name, rows, dtypes[name]).view(-1).view(torch.uint8).numpy().data
                )


def _cast(name: str, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    cast = tensor.to(dtype).contiguous()
    if dtype == torch.float16 != tensor.dtype and (cast.isinf() & tensor.isfinite()).any():
        raise InputError(f"{name} has values too large for fp16. Export it as bf16 or fp32.")
    return cast


def _publish(new: Path, names: list[str], to: Path, earlier: list[str]) -> None:
    sync_folder(new)
    if not to.exists():
        new.rename(to)
        sync_folder(to.parent)
        return
    # Among the user's other files. Without its index, no reader mixes old shards with new.
    (to / INDEX).unlink(missing_ok=True)
    for name in names:
        (to / name).parent.mkdir(parents=True, exist_ok=True)
        (new / name).replace(to / name)
    for name in set(earlier) - set(names):
        (to / name).unlink(missing_ok=True)
    sync_folder(to)
