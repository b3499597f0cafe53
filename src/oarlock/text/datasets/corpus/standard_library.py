"""Text that every machine with Python has."""

import sysconfig
from pathlib import Path

import oarlock
from oarlock.text.readers.formats import File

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


def standard_library() -> list[File]:
    root = Path(sysconfig.get_path("stdlib"))
    tops = [top for top in sorted(root.iterdir()) if top.name not in _NOT_TYPICAL]
    files = [f for top in tops for f in (sorted(top.rglob("*.py")) if top.is_dir() else [top])]
    files = [
        f for f in files if f.suffix == ".py" and not _NOT_TYPICAL & set(f.relative_to(root).parts)
    ]
    if not files:
        raise oarlock.InputError("This Python has no source files. Give data.path some text.")
    return [File(file, "text", is_loose=True) for file in files]
