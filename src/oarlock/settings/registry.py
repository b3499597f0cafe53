"""Finds what a `type` names: a built-in or registered name, `module:Name` or `file.py:Name`."""

import hashlib
import importlib
import importlib.util
import re
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from oarlock.errors import InputError, is_users_code, suggest

Named = TypeVar("Named", bound=Callable[..., Any])

BUILT_IN = {
    "optimizer": {
        "adamw": "torch.optim:AdamW",
        "adam": "torch.optim:Adam",
        "sgd": "torch.optim:SGD",
        "adagrad": "torch.optim:Adagrad",
        "muon": "oarlock.optim.muon.optimizer:Muon",
    },
    "task": {"own_loss": "oarlock.metrics.own_loss:OwnLoss"},
    "trackers": {
        "csv": "oarlock.tracking.trackers.csv_file:Csv",
        "tensorboard": "oarlock.tracking.trackers.tensorboard:TensorBoard",
        "wandb": "oarlock.tracking.trackers.weights_and_biases:WeightsAndBiases",
    },
    "schedule": {
        "constant": "oarlock:Schedule.constant",
        "phases": "oarlock:Schedule.from_phases",
        "warmup_cosine": "oarlock:Schedule.warmup_cosine",
        "warmup_stable_decay": "oarlock:Schedule.warmup_stable_decay",
        "step_drops": "oarlock:Schedule.step_drops",
        "deepspeed_warmup": "oarlock.optim.deepspeed_schedulers:WarmupLR",
        "deepspeed_warmup_decay": "oarlock.optim.deepspeed_schedulers:WarmupDecayLR",
        "deepspeed_warmup_cosine": "oarlock.optim.deepspeed_schedulers:WarmupCosineLR",
        "deepspeed_one_cycle": "oarlock.optim.deepspeed_schedulers:OneCycle",
        "deepspeed_range_test": "oarlock.optim.deepspeed_schedulers:LRRangeTest",
    },
}
_TRACKER = re.compile(r"log\.trackers\.\d+")
_registered: dict[str, Callable[..., Any]] = {}


def register(name: str) -> Callable[[Named], Named]:
    """A decorator that lets settings say `type: name` for a class or function."""
    if not isinstance(name, str) or ":" in name:
        raise InputError('register takes a name without a colon, as in @oarlock.register("net").')

    def record(target: Named) -> Named:
        # The same definition may run again, as in a notebook.
        taken = name in _registered and qualified_name(_registered[name]) != qualified_name(target)
        if taken or any(name in names for kind, names in BUILT_IN.items() if kind != "trackers"):
            raise InputError(f"The type name '{name}' is taken. Register another.")
        _registered[name] = target
        return target

    return record


def qualified_name(target: Any) -> str:
    """The `module:Name` of a class or function, or of an object's class."""
    named = target if hasattr(target, "__qualname__") else type(target)
    return f"{_home(named.__module__, named.__qualname__)}:{named.__qualname__}"


def _home(module: str, name: str) -> str:
    """For a name of Oarlock's, the package that makes it public. Its file may move."""
    parts = module.split(".") if str(module).startswith("oarlock.") else []
    for package in (".".join(parts[:length]) for length in range(1, len(parts))):
        found = sys.modules[package]
        first = name.partition(".")[0]
        if first in getattr(found, "__all__", ()) and getattr(found, first).__module__ == module:
            return package
    return module


def names_code(name: object) -> bool:
    """Whether a `type` inside an argument is ours to build, and not the argument's own data."""
    return callable(name) or (isinstance(name, str) and (":" in name or name in _registered))


def resolve_type(name: str, key: str) -> Any:
    """What `name` stands for in the block at `key`."""
    built_in = BUILT_IN.get("trackers" if _TRACKER.fullmatch(key) else key.rpartition(".")[2], {})
    if name in _registered and name not in built_in:  # A dataset may be called csv too.
        return _registered[name]
    source, colon, attributes = built_in.get(name.lower(), name).rpartition(":")
    if not colon and name.endswith(".py"):
        raise InputError(f"{key}.type: say what to take from the file, as in {name}:Name.")
    if not colon:
        known = [*built_in, *_registered]
        raise InputError(
            f"{key}.type: '{name}' is not a known name. {suggest(name, known) if known else ''}\n"
            "A type can also be 'file.py:Name', 'package.module:Name', or a name registered "
            "by a file listed under 'imports'."
        )
    target: Any = import_source(source, f"{key}.type")
    for attribute in attributes.split("."):
        if not hasattr(target, attribute):
            public = [n for n, v in vars(target).items() if callable(v) and not n.startswith("_")]
            raise InputError(
                f"{key}.type: {source} has no '{attribute}'. {suggest(attribute, public)}"
            )
        target = getattr(target, attribute)
    return target


def import_source(source: str, key: str) -> ModuleType:
    """Imports a module by its name, or by the path of its file."""
    try:
        if source.endswith(".py"):
            return _import_file(Path(source), key)
        # As under `python -m`, but behind installed packages.
        if str(Path.cwd()) not in sys.path:
            sys.path.append(str(Path.cwd()))
        return importlib.import_module(source)
    except InputError:
        raise
    except SystemExit as error:
        if isinstance(error.code, int) and error.code > 128:  # A signal's handler.
            raise
        raise InputError(
            f"{key}: {source} exits as it is imported. Put what it does as a script under "
            'if __name__ == "__main__".'
        ) from error
    except Exception as error:
        raise InputError(f"{key}: cannot import {source}: {format_error(error)}") from error


def format_error(error: BaseException) -> str:
    """An error on one line, with its last place in the user's code, or else in any."""
    frames = [f for f in traceback.extract_tb(error.__traceback__) if "importlib" not in f.filename]
    frames = [frame for frame in frames if is_users_code(frame.filename)] or frames[2:]
    place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {error}{place}"


def _import_file(path: Path, key: str) -> ModuleType:
    if not path.is_file():
        nearby = [file.name for file in path.parent.glob("*.py") if file.is_file()]
        hint = suggest(path.name, nearby) if nearby else ""
        raise InputError(f"{key}: there is no file {path}. {hint}")
    path = path.resolve()
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # The file may import its neighbours.
    # Under its own name where that is free, so that a neighbour's import gives the same module.
    name = path.stem
    if not name.isidentifier() or _file_of(name) != path:
        name = f"oarlock_file_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
    if name not in sys.modules:
        importlib.invalidate_caches()
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None and spec.loader is not None
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _file_of(module: str) -> Path | None:
    if module in sys.modules:
        file = getattr(sys.modules[module], "__file__", None)
    else:
        spec = importlib.util.find_spec(module)
        file = spec and spec.origin
    return Path(file).resolve() if file else None
