"""Runs `python -m acceptance.gpu` on a host without a network, with what `make gpu-pack` packed.

It unpacks the wheels into a temporary folder, so it needs no pip, and changes no installed package.
Other arguments go to that command, which has a deadline of 450 s here unless they give another.
"""

import argparse
import importlib
import os
import platform
import sys
import tempfile
import time
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
# Ending the last checks and writing the archive then leave the whole under 8 minutes.
_LIMITS = ["--deadline", "450", "--time-limit", "420"]


def _use_wheels(wheels, folder):
    """Makes the wheels importable, in this process and in those that it starts."""
    # Under another name, Oarlock would record them with each run as the user's own source.
    packages = folder / "site-packages"
    for wheel in wheels:
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(packages)
    # The checkout's source comes before Oarlock's wheel, so a change to it needs no new pack.
    paths = [str(ROOT / "src"), str(ROOT), str(packages)]
    sys.path[:0] = paths
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*paths, os.environ.get("PYTHONPATH")]))
    # Bytecode goes there too. Where a host has none and is read-only, every process would
    # otherwise compile PyTorch's source again.
    sys.pycache_prefix = os.environ.setdefault("PYTHONPYCACHEPREFIX", str(folder / "bytecode"))
    sys.dont_write_bytecode = False
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


def main():
    started = time.monotonic()
    parser = argparse.ArgumentParser(
        "python3 -m acceptance.gpu.offline", description=__doc__, allow_abbrev=False
    )
    parser.add_argument("--pack", type=Path, default=ROOT / "build/gpu-pack", help="its folder")
    options, arguments = parser.parse_known_args()
    if not any(options.pack.glob("oarlock-*.whl")):
        parser.error(
            f"{options.pack} has no pack. Run `make gpu-pack` on a host with a network, and copy "
            "its build/gpu-pack here."
        )
    with tempfile.TemporaryDirectory(prefix="gpu-pack-") as folder:
        _use_wheels(options.pack.glob("*.whl"), Path(folder))
        try:
            importlib.import_module("pydantic_core")
        except ImportError:
            host = f"PACK_PYTHON={sys.version_info[0]}.{sys.version_info[1]}"
            host += f" PACK_MACHINE={platform.machine()}"
            parser.error(f"the pack is for another kind of host. Run: make gpu-pack {host}")
        try:
            command = importlib.import_module("acceptance.gpu.__main__")
        except ModuleNotFoundError as error:
            parser.error(f"{error}. {sys.executable} needs torch, pytest and transformers.")
        return command.main([*_LIMITS, *arguments], started)


if __name__ == "__main__":
    sys.exit(main())
