"""Compiles the C++ half against the installed PyTorch, once for each version of either."""

import hashlib
import importlib.metadata
import shutil
import subprocess
import sys
from pathlib import Path

_SOURCES = Path(__file__).with_name("native")
_BUILDS = Path(__file__).parents[2] / "build" / "pretend_gpu"


class Unavailable(Exception):
    """This machine cannot have the pretend GPU. The message says why."""


def built_library():
    import filelock  # Late, because every process that a test starts imports this file.

    distribution = importlib.metadata.distribution("torch")
    torch = Path(distribution.locate_file("torch"))
    if sys.platform != "linux":
        raise Unavailable("it needs Linux")
    if any(torch.glob("lib/libtorch_cuda*")) or any(torch.glob("lib/libtorch_hip*")):
        raise Unavailable(f"it needs a CPU build of PyTorch, and {distribution.version} is not one")
    digest = hashlib.sha256(f"{torch} {distribution.version}".encode())
    for source in sorted(_SOURCES.iterdir()):
        digest.update(source.read_bytes())
    library = _BUILDS / f"{digest.hexdigest()[:16]}.so"
    _BUILDS.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(_BUILDS / "lock"):
        if not library.exists():
            _compile(torch, library.with_suffix(".part")).rename(library)
    return library


def _compile(torch, output):
    compiler = shutil.which("g++")
    if compiler is None:
        raise Unavailable("it needs g++")
    includes = [f"-isystem{torch}/include", f"-isystem{torch}/include/torch/csrc/api/include"]
    libraries = [f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-lc10", "-ltorch_cpu"]
    options = ["-std=c++20", "-shared", "-fPIC", "-o", output]
    command = [compiler, *options, *includes, _SOURCES / "library.cpp", *libraries]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        errors = [line for line in done.stderr.splitlines() if "error" in line]
        raise Unavailable(f"it does not compile against this PyTorch: {' '.join(errors[:3])}")
    return output
