"""Where the cache is, and the right to write there."""

import contextlib
import errno
import hashlib
import json
import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from oarlock.errors import InputError

log = logging.getLogger(__name__)


def cache_folder() -> Path:
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("OARLOCK_CACHE") or caches / "oarlock").expanduser()


def name_for(data: object) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()[:32]


@contextlib.contextmanager
def locked(path: Path, title: str) -> Iterator[None]:
    """For the one process that may write `path`. The cache's own faults are named."""
    lock = FileLock(path.with_name(f"{path.name}.lock"))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(Timeout):
            lock.acquire(timeout=1)
        if not lock.is_locked:
            log.info("%s: waiting for another process that is doing it.", title)
            lock.acquire()
        yield
    except OSError as error:
        is_inside = path.parent in Path(str(error.filename)).parents
        if lock.is_locked and not is_inside and not is_out_of_room(error):
            raise
        advice = "Make room there, or set" if is_out_of_room(error) else "Set"
        raise InputError(
            f"Cannot write in {path.parent}: {error.strerror or 'it is full'}. "
            f"{advice} OARLOCK_CACHE to another folder."
        ) from error
    finally:
        lock.release()


def is_out_of_room(error: OSError) -> bool:
    """NumPy gives no error number."""
    is_short = re.fullmatch(r"\d+ requested and \d+ written", str(error))
    return bool(is_short) or error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
