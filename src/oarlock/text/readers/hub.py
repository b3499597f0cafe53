"""Data sets on the Hugging Face hub: `hf://owner/name`, then `@revision` and `/files` if needed."""

import re
from pathlib import Path
from typing import NamedTuple

import oarlock
from oarlock.extras import import_extra

PREFIX = "hf://"
_ADDRESS = re.compile(r"(?:datasets/)?([^/@]+(?:/[^/@]+)?)(?:@([^/]+))?(?:/(.*))?")


class Address(NamedTuple):
    name: str
    revision: str | None
    files: str | None

    @classmethod
    def parse(cls, text: str) -> "Address":
        """An absolute path after the prefix is a data set's folder on this machine."""
        rest = text.removeprefix(PREFIX)
        if rest.startswith("/"):
            return cls(rest, None, None)
        if not (match := _ADDRESS.fullmatch(rest)):
            raise oarlock.InputError(f"{text} names no data set. Write {PREFIX}owner/name.")
        return cls(match[1], match[2], match[3] or None)


def _failure(address: Address, error: Exception) -> oarlock.InputError:
    return oarlock.InputError(
        f"Cannot get the data set {address.name}. Point data.path at a copy of your own. "
        f"{type(error).__name__}: {error.__cause__ or error}"
    )


def download_files(address: Address) -> str:
    """The path or pattern that the files have in the hub's cache."""
    hub = import_extra("huggingface_hub", "text", f"The data set {address.name}")
    assert address.files is not None
    place = {"repo_type": "dataset", "revision": address.revision}
    try:
        if Path(address.files).suffix and not re.search(r"[*?[]", address.files):
            return hub.hf_hub_download(address.name, address.files, **place)
        patterns = [address.files, f"{address.files.rstrip('/')}/*"]
        folder = hub.snapshot_download(address.name, allow_patterns=patterns, **place)
    except Exception as error:  # Its HTTP library's errors have no common base with its own.
        raise _failure(address, error) from error
    return str(Path(folder, address.files))


def arrow_files(address: Address, subset: str | None) -> dict[str, list[Path]]:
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
