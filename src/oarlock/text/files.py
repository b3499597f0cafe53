"""Reads a text file, or a folder of them, as one text."""

import logging
import sysconfig
from collections.abc import Iterable
from pathlib import Path

import oarlock

log = logging.getLogger(__name__)

# Tests, and tables that programs wrote.
_NOT_TYPICAL = {
    "site-packages",
    "dist-packages",
    "test",
    "tests",
    "idle_test",
    "encodings",
    "pydoc_data",
}


def read_text(path: Path) -> str:
    if not path.exists():
        raise oarlock.InputError(f"There is no file or folder {path}.")
    if not path.is_dir():
        return _read_file(path)
    files = [f for f in sorted(path.rglob("*")) if f.is_file() and not _is_hidden(f, path)]
    texts, skipped = [], []
    for file in files:
        try:
            texts.append(_read_file(file))
        except oarlock.InputError:
            skipped.append(file.relative_to(path))
    if not texts:
        raise oarlock.InputError(f"The folder {path} holds no text files.")
    if skipped:
        log.warning("Left out %d files that are not text, such as %s.", len(skipped), skipped[0])
    return _joined(texts)


def standard_library() -> str:
    """The source of this Python's standard library."""
    root = Path(sysconfig.get_path("stdlib"))
    tops = [top for top in sorted(root.iterdir()) if top.name not in _NOT_TYPICAL]
    files = [f for top in tops for f in (sorted(top.rglob("*.py")) if top.is_dir() else [top])]
    files = [
        f for f in files if f.suffix == ".py" and not _NOT_TYPICAL & set(f.relative_to(root).parts)
    ]
    if not files:
        raise oarlock.InputError("This Python has no source files. Give data.path some text.")
    return _joined(file.read_text("utf-8", errors="replace") for file in files)


def _is_hidden(file: Path, folder: Path) -> bool:
    return any(part.startswith((".", "__MACOSX")) for part in file.relative_to(folder).parts)


def _joined(texts: Iterable[str]) -> str:
    return "".join(text if text.endswith("\n") else text + "\n" for text in texts if text)


def _read_file(path: Path) -> str:
    content = path.read_bytes()
    try:
        return oarlock.decode_text(content, path)
    except oarlock.InputError as error:
        # Western text from an older editor has a few accents among plain letters.
        unusual = len(content.translate(None, bytes(range(32, 127)) + b"\t\n\r"))
        if b"\0" in content or unusual > len(content) // 5:
            raise
        try:
            text = content.decode("cp1252")
        except UnicodeDecodeError:
            raise error from None
    log.warning("%s is not UTF-8, and was read as Windows-1252.", path)
    return oarlock.decode_text(text.encode(), path)
