"""Finds the class or function that a `type` block names.

A `type` is a built-in name such as `adamw`, a name given to `oarlock.register`,
`package.module:Name`, or `file.py:Name`.
"""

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

# The built-in type names, by the kind of block in which they are valid. The kind is the last part
# of the block's key, such as `schedule` in `parameter_groups.0.schedule`. That of a list's items is
# in `_KINDS_OF_LISTS`.
BUILT_IN = {
    "optimizer": {
        "adamw": "torch.optim:AdamW",
        "adamw_bf16": "oarlock.optim.bf16_adamw:Bf16AdamW",
        "adam": "torch.optim:Adam",
        "sgd": "torch.optim:SGD",
        "adagrad": "torch.optim:Adagrad",
        "muon": "oarlock.optim.muon.optimizer:Muon",
    },
    "task": {"own_loss": "oarlock.metrics.own_loss:OwnLoss"},
    "trackers": {
        "aim": "oarlock.tracking.trackers.aim:Aim",
        "csv": "oarlock.tracking.trackers.csv_file:Csv",
        "tensorboard": "oarlock.tracking.trackers.tensorboard:TensorBoard",
        "wandb": "oarlock.tracking.trackers.weights_and_biases:WeightsAndBiases",
    },
    "schedule": {
        "constant": "oarlock:Schedule.constant",
        "phases": "oarlock:Schedule.from_phases",
        "warmup_cosine": "oarlock:Schedule.warmup_cosine",
        "warmup_stable_decay": "oarlock:Schedule.warmup_stable_decay",
        "warmup_decay": "oarlock.optim.warmup_decay:warmup_decay",
        "step_drops": "oarlock:Schedule.step_drops",
        "plateau": "oarlock.optim.lr_scheduler:Plateau",
        "deepspeed_warmup": "oarlock.optim.deepspeed_schedulers:WarmupLR",
        "deepspeed_warmup_decay": "oarlock.optim.deepspeed_schedulers:WarmupDecayLR",
        "deepspeed_warmup_cosine": "oarlock.optim.deepspeed_schedulers:WarmupCosineLR",
        "deepspeed_one_cycle": "oarlock.optim.deepspeed_schedulers:OneCycle",
        "deepspeed_range_test": "oarlock.optim.deepspeed_schedulers:LRRangeTest",
    },
}
_KINDS_OF_LISTS = {"log.trackers": "trackers", "parameter_groups": "optimizer"}
_registered: dict[str, Callable[..., Any]] = {}


def register(name: str) -> Callable[[Named], Named]:
    """A decorator that lets settings say `type: name` for a class or function.

    The file with the decorator must be imported before the name is used, so list that file under
    the setting `imports`.
    """
    if not isinstance(name, str) or ":" in name:
        raise InputError('register takes a name without a colon, as in @oarlock.register("net").')

    def decorator(target: Named) -> Named:
        # The same definition may run again, as in a notebook.
        is_taken = name in _registered and (
            qualified_name(_registered[name]) != qualified_name(target)
        )
        # The names of built-in trackers may be registered, since a dataset may be called `csv` too.
        is_built_in = any(name in names for kind, names in BUILT_IN.items() if kind != "trackers")
        if is_taken or is_built_in:
            raise InputError(f"The type name '{name}' is taken. Register another.")
        _registered[name] = target
        return target

    return decorator


def qualified_name(target: Any) -> str:
    """Returns the `module:Name` of a class or a function, or of an object's class."""
    named = target if hasattr(target, "__qualname__") else type(target)
    module = getattr(named, "__module__", type(named).__module__)  # A generator has none.
    return f"{_public_module(module, named.__qualname__)}:{named.__qualname__}"


def _public_module(module: str, name: str) -> str:
    """Returns the Oarlock package that exports a name, or else the module that defines it.

    The result is stored in run folders as part of `module:Name`, so it must stay valid when the
    definition moves to another of Oarlock's files.
    """
    if not str(module).startswith("oarlock."):
        return module
    parts = module.split(".")
    outer_name = name.partition(".")[0]
    for length in range(1, len(parts)):
        package_name = ".".join(parts[:length])
        package = sys.modules[package_name]
        is_exported = outer_name in getattr(package, "__all__", ())
        if is_exported and getattr(package, outer_name).__module__ == module:
            return package_name
    return module


def names_code(name: object) -> bool:
    """Returns whether the `type` key of a dict argument names code, which makes it a nested block.

    Otherwise the dict is the argument's own data, as `{type: linear, factor: 2}` is.
    """
    return callable(name) or (isinstance(name, str) and (":" in name or name in _registered))


def resolve_type(name: str, key: str) -> Any:
    """Imports and returns the class, function or object that `name` means in the block at `key`."""
    kind = _KINDS_OF_LISTS.get(re.sub(r"\.\d+$", "", key), key.rpartition(".")[2])
    built_in = BUILT_IN.get(kind, {})
    if name in _registered and name not in built_in:
        return _registered[name]
    source, colon, attributes = built_in.get(name.lower(), name).rpartition(":")
    if not colon and name.endswith(".py"):
        raise InputError(f"{key}.type: say what to take from the file, as in {name}:Name.")
    if not colon:
        known = [*built_in, *_registered]
        hint = suggest(name, known) if known else ""
        raise InputError(
            f"{key}.type: '{name}' is not a known name. {hint}\n"
            "A type can also be 'file.py:Name', 'package.module:Name', or a name registered "
            "by a file listed under 'imports'."
        )
    target: object = import_source(source, f"{key}.type")
    for attribute in attributes.split("."):
        if not hasattr(target, attribute):
            public = [
                member
                for member, value in vars(target).items()
                if callable(value) and not member.startswith("_")
            ]
            raise InputError(
                f"{key}.type: {source} has no '{attribute}'. {suggest(attribute, public)}"
            )
        target = getattr(target, attribute)
    return target


def import_source(source: str, key: str) -> ModuleType:
    """Imports a module by its name or by the path of its file. Errors name the setting `key`."""
    try:
        if source.endswith(".py"):
            return _import_file(Path(source), key)
        # The working directory is searched as under `python -m`, but after installed packages.
        if str(Path.cwd()) not in sys.path:
            sys.path.append(str(Path.cwd()))
        return importlib.import_module(source)
    except InputError:
        raise
    except SystemExit as error:
        if isinstance(error.code, int) and error.code > 128:  # A signal's handler raised it.
            raise
        raise InputError(
            f"{key}: {source} exits as it is imported. Put what it does as a script under "
            'if __name__ == "__main__".'
        ) from error
    except Exception as error:
        raise InputError(f"{key}: cannot import {source}: {format_error(error)}") from error


def format_error(error: BaseException) -> str:
    """Returns an exception's type and message, with the file and line to look at.

    That place is the innermost frame in the user's code. Failing that, it is the innermost frame in
    any code, if the traceback is more than two frames deep.
    """
    frames = traceback.extract_tb(error.__traceback__)
    candidates = [frame for frame in frames if "importlib" not in frame.filename]
    candidates = [frame for frame in candidates if is_users_code(frame.filename)] or candidates[2:]
    place = f" ({candidates[-1].filename}, line {candidates[-1].lineno})" if candidates else ""
    return f"{type(error).__name__}: {error}{place}"


def _import_file(path: Path, key: str) -> ModuleType:
    """Imports a Python file, once however many blocks name it."""
    if not path.is_file():
        nearby = [file.name for file in path.parent.glob("*.py") if file.is_file()]
        hint = suggest(path.name, nearby) if nearby else ""
        raise InputError(f"{key}: there is no file {path}. {hint}")
    path = path.resolve()
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # The file may import its neighbours.
    # The module takes the file's name if that is free, so that a neighbour which imports the file
    # gets the same module.
    name = path.stem
    if not name.isidentifier() or _file_of_module(name) != path:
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


def _file_of_module(module: str) -> Path | None:
    """Returns the file that `import module` would load, without importing it."""
    if module in sys.modules:
        file = getattr(sys.modules[module], "__file__", None)
    else:
        spec = importlib.util.find_spec(module)
        file = spec.origin if spec else None
    return Path(file).resolve() if file else None
