"""Finds a model's files, in a local folder or on the Hugging Face Hub.

A run's first download of a model pins its commit in `io.pins`, so that later downloads and resumes
get the same files.
"""

import contextlib
import importlib
import os
from pathlib import Path

from oarlock.errors import InputError, first_line
from oarlock.extras import import_extra
from oarlock.io import pins
from oarlock.settings.paths import is_hub_name

_CONFIG_FILES = ["config.json", "generation_config.json"]
_USUAL_WEIGHT_FILES = [
    "model.safetensors",
    "model.safetensors.index.json",
    "model*-of-*.safetensors",
]
_ALL_WEIGHT_FILES = ["*.safetensors", "*.safetensors.index.json"]


def hub_revision(source: str | os.PathLike[str]) -> str | None:
    """Returns the commit of a model on the Hub that this run uses, or None for a local path.

    The commit is the newest one at the run's first start, and stays the same at every resume.
    """
    name = os.fspath(source)
    if not is_hub_name(name, Path.cwd()):
        return None
    return pins.values.get(name) or _download(name, _CONFIG_FILES).name


def model_folder(source: str | os.PathLike[str], weights: bool = False) -> Path:
    """Returns the local folder of a model, after downloading it if it is on the Hub.

    Args:
        source: A local folder, which is returned as it is, or a name of the form `owner/name`.
        weights: Whether to download the safetensors files as well as the configs.
    """
    name = os.fspath(source)
    if not is_hub_name(name, Path.cwd()):
        folder = Path(source).expanduser()
        if not folder.is_dir():
            raise InputError(f"there is no folder {source}. A hub name has the form owner/name.")
        return folder
    if not weights:
        return _download(name, _CONFIG_FILES)
    # The usual names come first, because a repository may hold a second copy under other names.
    for patterns in (_CONFIG_FILES + _USUAL_WEIGHT_FILES, _ALL_WEIGHT_FILES):
        folder = _download(name, patterns)
        if any(folder.glob("*.safetensors")):
            return folder
    raise InputError(_explain_missing_weights(name))


def _download(name: str, patterns: list[str]) -> Path:
    """Downloads a repository's matching top-level files, pins its commit, and returns the folder.

    The folder lies in the Hub library's cache, and its name is the commit.
    """
    hub = import_extra("huggingface_hub", "text", f"The hub name {name}")
    utils = importlib.import_module("huggingface_hub.utils")
    is_small = patterns == _CONFIG_FILES
    try:
        with utils.disable_progress_bars() if is_small else contextlib.nullcontext():
            location = hub.snapshot_download(
                name,
                allow_patterns=patterns,
                ignore_patterns=["*/*"],
                revision=pins.values.get(name),
            )
        folder = Path(location)
    except Exception as error:  # The library's errors share no base class with its HTTP client's.
        raise InputError(
            f"there is no file or folder {name}, and the hub does not give it: "
            f"{first_line(error)}.\n"
            "Check the name. For a gated or private model, accept its terms and run: hf auth login"
        ) from None
    pins.values[name] = folder.name
    return folder


def _explain_missing_weights(name: str) -> str:
    """Returns why a download brought no weights.

    When the Hub fails to list a model's files, its client silently returns what is cached. So this
    asks for the list again, to tell that case from a model that has no safetensors file.
    """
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
