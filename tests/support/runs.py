"""What a run has left in its folder."""

from pathlib import Path


def saved_steps(folder="run"):
    return sorted(int(path.name[5:]) for path in Path(folder).glob("checkpoints/step-*"))


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock")
    return {path: path.read_bytes() for path in files}
