"""Data sets on the Hugging Face hub: `hf://owner/name`, then `@revision` and `/files` if needed."""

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
from typing import Any, NamedTuple

import oarlock
from oarlock.extras import import_extra
from oarlock.io.records.listing import list_files

log = logging.getLogger(__name__)

PREFIX = "hf://"
_PAUSES = (0.5, 1, 2, 4)
_DOWNLOADS_AT_ONCE = 8
_ADDRESS = re.compile(r"(?:datasets/)?([^/@]+(?:/[^/@]+)?)(?:@([^/]+))?(?:/(.*))?")


class HubAddress(NamedTuple):
    name: str
    revision: str | None
    files: str | None

    @classmethod
    def parse(cls, text: str) -> "HubAddress":
        """An absolute path after the prefix is a data set's folder on this machine."""
        rest = text.removeprefix(PREFIX)
        if rest.startswith("/"):
            return cls(rest, None, None)
        if not (match := _ADDRESS.fullmatch(rest)):
            raise oarlock.InputError(f"{text} names no data set. Write {PREFIX}owner/name.")
        return cls(match[1], match[2], match[3] or None)


def _failure(address: HubAddress, error: Exception) -> oarlock.InputError:
    return oarlock.InputError(
        f"Cannot get the data set {address.name}. Point data.path at a copy of your own. "
        f"{type(error).__name__}: {error.__cause__ or error}"
    )


def download_files(address: HubAddress) -> str:
    """Returns the path or pattern that the files have in the hub's cache."""
    hub = import_extra("huggingface_hub", "text", f"The data set {address.name}")
    errors = import_extra("huggingface_hub.errors", "text", f"The data set {address.name}")
    assert address.files is not None
    download = functools.partial(hub.hf_hub_download, address.name, repo_type="dataset")
    try:
        if Path(address.files).suffix and not re.search(r"[*?[]", address.files):
            # It may also be a folder, such as v1.0.
            with contextlib.suppress(errors.RemoteEntryNotFoundError):
                return download(address.files, revision=address.revision)
        commit, names = _listing(hub, address)
        wanted = _matching(names, address)
        with ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as pool:
            paths = list(pool.map(functools.partial(download, revision=commit), wanted))
    except oarlock.InputError:
        raise
    except Exception as error:  # Its HTTP library's errors have no common base with its own.
        raise _failure(address, error) from error
    return paths[0].removesuffix(wanted[0]) + address.files


def _listing(hub: Any, address: HubAddress) -> tuple[str, list[str]]:
    """Returns a commit and all its files.

    The client's `snapshot_download` would give whatever it has cached when the listing fails.
    """
    kept = (
        oarlock.cached("Keeping the hub's listing", address[:2], [], lambda *_: None) / "list.json"
    )
    for pause in (*_PAUSES, None):
        try:
            commit = hub.dataset_info(address.name, revision=address.revision).sha
            names = hub.list_repo_files(address.name, repo_type="dataset", revision=commit)
            break
        except Exception as error:
            status = getattr(getattr(error, "response", None), "status_code", None)
            if status is not None and status < 500 and status != 429:
                raise
            if pause is not None and not hub.is_offline_mode():
                time.sleep(pause)
            elif kept.exists():
                log.info("The hub does not list %s now, so its last listing serves.", address.name)
                return tuple(json.loads(kept.read_bytes()))
            else:
                raise
    # Another job may be reading it, and a shared cache may be read-only.
    with contextlib.suppress(OSError):
        written = kept.with_name(uuid.uuid4().hex)
        written.write_text(json.dumps([commit, names]))
        written.replace(kept)
    return commit, names


def _matching(names: list[str], address: HubAddress) -> list[str]:
    """Tries the pattern on empty files, so that it means just what it does on this machine."""
    with tempfile.TemporaryDirectory() as root:
        for name in names:
            Path(root, name).parent.mkdir(parents=True, exist_ok=True)
            Path(root, name).touch()
        try:
            return [str(path.relative_to(root)) for path in list_files(f"{root}/{address.files}")]
        except oarlock.InputError:
            raise oarlock.InputError(f"{address.name} has no file {address.files}.") from None


def download_splits(address: HubAddress, subset: str | None) -> dict[str, list[Path]]:
    """Each split's files, as the `datasets` library keeps them."""
    datasets = import_extra("datasets", "text", f"The data set {address.name}")
    try:
        splits = datasets.load_dataset(address.name, subset, revision=address.revision)
    except Exception as error:
        raise _failure(address, error) from error
    return {
        name: [Path(file["filename"]) for file in split.cache_files]
        for name, split in splits.items()
    }
