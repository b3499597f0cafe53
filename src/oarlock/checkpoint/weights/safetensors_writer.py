"""Writes an export folder: safetensors files, in the layout that Hugging Face's libraries read.

Everything is written to a scratch folder first, and moved into place at the end. The header of each
safetensors file lists the export's other files. That is how a later export to the same folder knows
which files it may replace, and which belong to the user.
"""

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
from oarlock.checkpoint.weights.sources import INDEX_FILE, SINGLE_FILE, WeightSource
from oarlock.errors import InputError
from oarlock.io.atomic import publish, sync_file, sync_folder, write_and_sync
from oarlock.io.files import explain_os_errors, reject_url

SHARD_BYTES = 5 * 10**9
_WEIGHTS_FILE_PATTERN = re.compile(r"(adapter_)?model(-\d+-of-\d+)?\.safetensors")
# These are the keys of Oarlock's own entries in the metadata of a safetensors header.
_STEP_KEY = "oarlock_step"
_EXTRA_FILES_KEY = "oarlock_files"


def write_export(
    weights: WeightSource,
    to: Path,
    step: int,
    dtype: torch.dtype | None = None,
    shard_bytes: int = SHARD_BYTES,
    write_extra_files: Callable[[Path], None] | None = None,
    single_file: str = SINGLE_FILE,
) -> None:
    """Writes an export, with at most one file's weights in memory at a time.

    A new folder appears whole or not at all. In an existing folder, an earlier export is replaced
    once the new one is complete, and other files stay.

    Args:
        weights: The tensors to write.
        to: The folder of the export.
        step: The training step that the weights are from, which each file's header records.
        dtype: The dtype for floating-point tensors. By default each keeps its own.
        shard_bytes: The most bytes of tensors in one file. A larger tensor gets a file to itself.
        write_extra_files: Writes the files that go beside the weights, into the folder it is given.
        single_file: The name of the weights' file if they fit in one.
    """
    reject_url(to, "an export")
    to = Path(os.path.realpath(to.expanduser()))
    with explain_os_errors(f"Cannot write the export {to}"):
        refuse_inside_checkpoint(to)
        old_files = _files_of_earlier_export(to)
        scratch_parent = to if to.exists() else to.parent
        scratch_parent.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(prefix=".export-", dir=scratch_parent))
        try:
            # The export is written to a folder inside `scratch`, because `mkdtemp` gives `scratch`
            # itself permissions for its owner alone.
            staged = scratch / "new"
            staged.mkdir()
            if write_extra_files is not None:
                write_extra_files(staged)
            extra_files = _check_and_sync_extra_files(staged, to, old_files)
            metadata = {
                "format": "pt",
                _STEP_KEY: str(step),
                _EXTRA_FILES_KEY: json.dumps(extra_files),
            }
            weight_files = _write_shards(weights, staged, metadata, dtype, shard_bytes, single_file)
            _move_into_place(staged, extra_files + weight_files, to, old_files)
        except SafetensorError as error:
            raise OSError(error) from None
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def _files_of_earlier_export(folder: Path) -> list[str]:
    """Returns the files of an export that is already in the folder, apart from its index.

    It raises an `InputError` if the folder has weights that another program has written.
    """
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. An export is a folder.")
    weight_files = [
        file for file in folder.glob("*.safetensors") if _WEIGHTS_FILE_PATTERN.fullmatch(file.name)
    ]
    if (folder / INDEX_FILE).exists() and not weight_files:
        raise _foreign_file_error(folder / INDEX_FILE)
    names: set[str] = set()
    for file in weight_files:
        try:
            with safe_open(file, "pt") as content:
                metadata = content.metadata() or {}
                names |= {file.name, *json.loads(metadata[_EXTRA_FILES_KEY])}
        except (SafetensorError, KeyError, ValueError, TypeError):
            raise _foreign_file_error(file) from None
    # These files may be deleted, so a name that leads out of the folder is ignored.
    return [name for name in names if (folder / name).resolve().is_relative_to(folder)]


def _check_and_sync_extra_files(staged: Path, to: Path, old_files: list[str]) -> list[str]:
    """Syncs the staged files and returns their names, unless one would replace a user's file."""
    files = sorted(file for file in staged.rglob("*") if file.is_file())
    names = [file.relative_to(staged).as_posix() for file in files]
    for name in names:
        if name not in old_files and (to / name).exists():
            raise _foreign_file_error(to / name)
        sync_file(staged / name)
    return names


def _foreign_file_error(file: Path) -> InputError:
    return InputError(f"{file} is not from an Oarlock export. Choose another folder.")


def _write_shards(
    weights: WeightSource,
    folder: Path,
    metadata: dict[str, str],
    dtype: torch.dtype | None,
    shard_bytes: int,
    single_file: str,
) -> list[str]:
    """Writes the weights' files and returns their names, with the index last if there is one."""
    dtypes = {}
    sizes = {}
    for name, meta in weights.meta_tensors.items():
        dtypes[name] = dtype if dtype and meta.is_floating_point() else meta.dtype
        sizes[name] = meta.numel() * dtypes[name].itemsize
    shards = _group_into_shards(sizes, shard_bytes)
    if len(shards) == 1:
        names_by_file = {single_file: shards[0]}
    else:
        names_by_file = {
            f"model-{number:05d}-of-{len(shards):05d}.safetensors": names
            for number, names in enumerate(shards, start=1)
        }

    for file, names in names_by_file.items():
        path = folder / file
        if any(sizes[name] > CHUNK_BYTES for name in names):
            _save_by_blocks(weights, {name: dtypes[name] for name in names}, path, metadata)
        else:
            tensors = {name: _cast(name, weights.read(name), dtypes[name]) for name in names}
            save_file(tensors, path, metadata)
            del tensors  # This frees one shard before the next is read.
        path.chmod(folder.stat().st_mode & 0o666)  # `save_file` makes the file private.
        sync_file(path)

    if len(shards) == 1:
        return [single_file]
    file_by_name = {name: file for file, names in names_by_file.items() for name in names}
    index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": file_by_name}
    write_and_sync(folder / INDEX_FILE, [json.dumps(index, indent=2).encode()])
    return [*names_by_file, INDEX_FILE]


def _group_into_shards(sizes: dict[str, int], shard_bytes: int) -> list[list[str]]:
    """Splits the tensors' names, in order, into groups of at most `shard_bytes` where possible."""
    shards: list[list[str]] = [[]]
    filled_bytes = 0
    for name, size in sizes.items():
        if shards[-1] and filled_bytes + size > shard_bytes:
            shards.append([])
            filled_bytes = 0
        shards[-1].append(name)
        filled_bytes += size
    return shards


def _save_by_blocks(
    weights: WeightSource, dtypes: dict[str, torch.dtype], path: Path, metadata: dict[str, str]
) -> None:
    """Writes a safetensors file a block of rows at a time.

    The `safetensors` library writes only whole tensors, and an embedding table may not fit in
    memory. So this has the library make a header for empty tensors, fills in the real shapes and
    offsets, and writes the values itself.
    """
    empties = {name: torch.empty(0, dtype=dtype, device="cpu") for name, dtype in dtypes.items()}
    header = json.loads(save(empties, metadata)[8:])  # The first 8 bytes are the header's length.
    # Putting the widest elements first keeps every tensor aligned.
    names = sorted(dtypes, key=lambda name: -dtypes[name].itemsize)
    end = 0
    for name in names:
        meta = weights.meta_tensors[name]
        start = end
        end += meta.numel() * dtypes[name].itemsize
        header[name] |= {"shape": list(meta.shape), "data_offsets": [start, end]}
    encoded_header = json.dumps(header).encode()
    encoded_header += b" " * (-len(encoded_header) % 8)
    with path.open("wb") as file:
        file.write(len(encoded_header).to_bytes(8, "little") + encoded_header)
        for name in names:
            for _, rows in weights.blocks(name):
                file.write(_cast(name, rows, dtypes[name]).view(-1).view(torch.uint8).numpy().data)


def _cast(name: str, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Returns a contiguous tensor of `dtype`, and refuses values that overflow in fp16."""
    result = tensor.to(dtype).contiguous()
    may_overflow = dtype == torch.float16 and tensor.dtype != torch.float16
    if may_overflow and (result.isinf() & tensor.isfinite()).any():
        raise InputError(f"{name} has values too large for fp16. Export it as bf16 or fp32.")
    return result


def _move_into_place(staged: Path, files: list[str], to: Path, old_files: list[str]) -> None:
    """Renames the staged folder to `to`, or moves its files there in order if `to` exists."""
    if not to.exists():
        publish(staged, to, durable=True)
        return
    sync_folder(staged)
    # The old index is deleted first and the new index is moved in last, so that no reader mixes old
    # and new shards.
    (to / INDEX_FILE).unlink(missing_ok=True)
    for name in files:
        (to / name).parent.mkdir(parents=True, exist_ok=True)
        publish(staged / name, to / name)
    for name in set(old_files) - set(files):
        (to / name).unlink(missing_ok=True)
    sync_folder(to)
