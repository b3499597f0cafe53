"""Downloads data sets from the Hugging Face hub.

An address such as `hf://owner/name` is loaded by the `datasets` library, which knows the data set's
splits. An address may also name files, as in `hf://owner/name@revision/data/*.parquet`. Then only
those files are downloaded, and they are read like local files.
"""

import contextlib
import functools
import json
import logging
import re
import tempfile
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from oarlock.errors import InputError
from oarlock.extras import import_extra
from oarlock.io.atomic import atomic_write
from oarlock.io.cache import cached
from oarlock.io.records.listing import list_files

log = logging.getLogger(__name__)

PREFIX = "hf://"
_RETRY_SECONDS = (0.5, 1, 2, 4)
_DOWNLOADS_AT_ONCE = 8
_ADDRESS = re.compile(r"(?:datasets/)?([^/@]+(?:/[^/@]+)?)(?:@([^/]+))?(?:/(.*))?")


class HubAddress(NamedTuple):
    """The parts of `hf://name@revision/files`, where `files` is a path or a glob."""

    name: str
    revision: str | None
    files: str | None

    @classmethod
    def parse(cls, text: str) -> "HubAddress":
        """Parses an address. An absolute path after the prefix names a local data set's folder."""
        rest = text.removeprefix(PREFIX)
        if rest.startswith("/"):
            return cls(rest, None, None)
        match = _ADDRESS.fullmatch(rest)
        if not match:
            raise InputError(f"{text} names no data set. Write {PREFIX}owner/name.")
        return cls(match[1], match[2], match[3] or None)


def download_splits(address: HubAddress, subset: str | None) -> dict[str, list[Path]]:
    """Loads a data set with the `datasets` library, and returns each split's cached Arrow files."""
    datasets = import_extra("datasets", "text", f"The data set {address.name}")
    try:
        splits = datasets.load_dataset(address.name, subset, revision=address.revision)
    except Exception as error:
        raise _download_error(address, error) from error
    return {
        name: [Path(file["filename"]) for file in split.cache_files]
        for name, split in splits.items()
    }


def download_files(address: HubAddress) -> str:
    """Downloads the files that an address names, and returns their local path or glob."""
    hub = import_extra("huggingface_hub", "text", f"The data set {address.name}")
    errors = import_extra("huggingface_hub.errors", "text", f"The data set {address.name}")
    assert address.files is not None
    download = functools.partial(hub.hf_hub_download, address.name, repo_type="dataset")
    try:
        if Path(address.files).suffix and not re.search(r"[*?[]", address.files):
            # The name looks like that of one file, but it may also be a folder, such as v1.0.
            with contextlib.suppress(errors.RemoteEntryNotFoundError):
                return download(address.files, revision=address.revision)
        commit, names = _list_repository(hub, address)
        selected = _select_matching(names, address)
        with ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as pool:
            paths = list(pool.map(functools.partial(download, revision=commit), selected))
    except InputError:
        raise
    except Exception as error:  # The client's errors share no base with those of its HTTP library.
        raise _download_error(address, error) from error
    return paths[0].removesuffix(selected[0]) + address.files


def _download_error(address: HubAddress, error: Exception) -> InputError:
    return InputError(
        f"Cannot get the data set {address.name}. Point data.path at a copy of your own. "
        f"{type(error).__name__}: {error.__cause__ or error}"
    )


def _list_repository(hub: ModuleType, address: HubAddress) -> tuple[str, list[str]]:
    """Returns the commit that an address stands for, and the names of all its files.

    Each listing is saved, and the last one is used when the hub cannot be reached. In that case
    `huggingface_hub.snapshot_download` would return whichever files it happens to have cached, and
    so could silently give only a part of the data set.
    """
    folder = cached("Keeping the hub's listing", (address.name, address.revision), [], _no_build)
    saved = folder / "list.json"
    for pause in (*_RETRY_SECONDS, None):
        try:
            commit = hub.dataset_info(address.name, revision=address.revision).sha
            names = hub.list_repo_files(address.name, repo_type="dataset", revision=commit)
            break
        except Exception as error:
            if _is_permanent(error):
                raise
            if pause is not None and not hub.is_offline_mode():
                time.sleep(pause)
            elif saved.exists():
                log.info("The hub does not list %s now, so its last listing serves.", address.name)
                commit, names = json.loads(saved.read_bytes())
                return commit, names
            else:
                raise
    # Another job may be reading or writing the listing, and a shared cache may be read-only.
    with contextlib.suppress(OSError), atomic_write(saved, folder / uuid.uuid4().hex) as partial:
        partial.write_text(json.dumps([commit, names]))
    return commit, names


def _no_build(*arguments: object) -> None:
    """Leaves a new folder of the cache empty."""


def _is_permanent(error: Exception) -> bool:
    """Returns whether the hub has refused the request, so that trying again would not help."""
    status = getattr(getattr(error, "response", None), "status_code", None)
    return status is not None and status < 500 and status != 429


def _select_matching(names: list[str], address: HubAddress) -> list[str]:
    """Returns those of a repository's files that the address names.

    The glob is tried on a tree of empty files, so that it means exactly what a local glob means.
    """
    with tempfile.TemporaryDirectory() as root:
        for name in names:
            Path(root, name).parent.mkdir(parents=True, exist_ok=True)
            Path(root, name).touch()
        try:
            return [str(path.relative_to(root)) for path in list_files(f"{root}/{address.files}")]
        except InputError:
            raise InputError(f"{address.name} has no file {address.files}.") from None
