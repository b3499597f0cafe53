"""Eight pretend `cuda` devices for PyTorch's CPU build, with CUDA's and NCCL's rules.

Values are computed by the CPU's kernels. `docs/reference/gpu.md` says what that shows, and what it
cannot.
PyTorch asks only once whether CUDA is there, so this package imports it late.
"""

import ctypes
import importlib.abc
import importlib.util
import os
import sys
from pathlib import Path

from pretend_gpu.building import Unavailable, built_library

__all__ = ["Unavailable", "is_enabled", "load_with_torch", "plug_in"]

_LIBRARY = "OARLOCK_PRETEND_GPU_LIBRARY"
_FOLDER = Path(__file__).parent


def is_enabled():
    return _LIBRARY in os.environ


def plug_in():
    """Gives the devices to this process and to all that it starts, or raises `Unavailable`."""
    if is_enabled():
        return  # The process that started this one has done it.
    if "torch" in sys.modules:
        raise Unavailable("torch was imported before it")
    os.environ[_LIBRARY] = str(built_library())
    paths = [_FOLDER / "startup", _FOLDER.parent, os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(map(str, filter(None, paths)))
    load_with_torch()


def load_with_torch():
    """Loads the devices if and when the process imports PyTorch. A failure is that import's."""
    sys.meta_path.insert(0, _TorchFinder())


class _TorchFinder(importlib.abc.MetaPathFinder):
    def find_spec(self, name, path, target=None):
        if name != "torch":
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (finder.find_spec(name, path) for finder in others)))
        import_torch = spec.loader.exec_module

        def import_with_devices(module):
            native = ctypes.CDLL(os.environ[_LIBRARY])
            import_torch(module)
            native.install()
            for part in ("cuda", "kernels", "nccl"):
                importlib.import_module(f"pretend_gpu.{part}").install(native)

        spec.loader.exec_module = import_with_devices
        return spec
