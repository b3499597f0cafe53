"""Finds a model's files, in a folder or on the Hugging Face Hub."""

import contextlib
import importlib
import os
from pathlib import Path

from oarlock.errors import InputError, first_line
from oarlock.extras import import_extra
from oarlock.io import pins
from oarlock.settings.paths import is_hub_name

_CONFIGS = ["config.json", "generation_config.json"]
_WEIGHTS = ["model.safetensors", "model.safetensors.index.json", "model*-of-*.safetensors"]


def hub_revision(source: str | os.PathLike[str]) -> str | None:
    """The commit of a model on the hub that this run uses, or None for a local path.

    It is the newest at the run's first start, and stays the same at every resume.
    """
    name = os.fspath(source)
    if not is_hub_name(name, Path.cwd()):
        return None
    return pins.values.get(name) or _snapshot(name, _CONFIGS).name


def model_folder(source: str | os.PathLike[str], weights: bool = False) -> Path:
    """The local folder of a model on the hub, which is downloaded if need be.

    The folder itself, or the cached copy of `owner/name`: its configs, and weights if asked.
    """
    if not is_hub_name(os.fspath(source), Path.cwd()):
        if not Path(source).expanduser().is_dir():
            raise InputError(f"there is no folder {source}. A hub name has the form owner/name.")
        return Path(source).expanduser()
    folder = _snapshot(os.fspath(source), _CONFIGS + _WEIGHTS if weights else _CONFIGS)
    if weights and not any(folder.glob("*.safetensors")):
        folder = _snapshot(os.fspath(source), ["*.safetensors", "*.safetensors.index.json"])
    if weights and not any(folder.glob("*.safetensors")):
        raise InputError(_why_no_weights(os.fspath(source)))
    return folder


def _why_no_weights(name: str) -> str:
    """When the hub fails to list a model's files, its client returns what is cached, in silence."""
    hub = import_extra("huggingface_hub", "text", f"The hub name {name}")
    try:
        files = hub.list_repo_files(name, revision=pins.values.get(name))
    except Exception as error:
        cause = first_line(error)
    else:
        if not any(file.endswith(".safetensors") and "/" not in file for file in files):
            return f"{name} has no safetensors file, and Oarlock never loads pickles."
        cause = "it lists them, but the download did not start. Try again"
    return f"the cached copy of {name} has no weights, and the hub does not give them: {cause}."


def _snapshot(name: str, files: list[str]) -> Path:
    hub = import_extra("huggingface_hub", "text", f"The hub name {name}")
    utils = importlib.import_module("huggingface_hub.utils")
    try:
        with utils.disable_progress_bars() if files == _CONFIGS else contextlib.nullcontext():
            how = {
                "allow_patterns": files,
                "ignore_patterns": ["*/*"],
                "revision": pins.values.get(name),
            }
            folder = Path(hub.snapshot_download(name, **how))
        pins.values[name] = folder.name
        return folder
    except Exception as error:  # Its HTTP client's errors share no base with its own.
        raise InputError(
            f"there is no file or folder {name}, and the hub does not give it: "
            f"{first_line(error)}.\n"
            "Check the name. For a gated or private model, accept its terms and run: hf auth login"
        ) from None
