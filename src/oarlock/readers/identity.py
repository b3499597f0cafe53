"""Checks that a trainer and a reader have the same settings and code for loading the data.

The settings, the code and the data files together decide every sample. The files are compared
elsewhere, by `data.fingerprint`.
"""

import ast
import functools
import importlib.util
import inspect
import json
import os
import sys
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from types import ModuleType

from pydantic import BaseModel

from oarlock.errors import InputError
from oarlock.io.user_code import PACKAGE_ROOT, hash_source_files, is_user_file, module_file
from oarlock.secrets import redact
from oarlock.settings import Settings, TypeBlock, registry, to_data
from oarlock.wire.classes import module_name

_UNSET = "not set"


class DataIdentity(BaseModel):
    """The settings and the code that decide a job's samples."""

    settings: dict[str, list[str]]
    """For each dotted key, its value as JSON. A path is also listed in relative forms, so that it
    still matches on a machine where the project lies in another folder."""
    code: dict[str, str]
    """The versions of Oarlock and PyTorch, and a hash of each module that the datasets use."""

    @classmethod
    def from_settings(cls, settings: Settings) -> "DataIdentity":
        """Returns this process's identity, importing the code that the `data` settings name."""
        data = settings.data
        values: dict[str, object] = {
            "seed": settings.seed,
            "data.shuffle": data.shuffle,
            "data.path": data.path,
        }
        for name in ("train", "validation", "collate", "weights"):
            if getattr(data, name) is not None:
                values[f"data.{name}"] = getattr(data, name)
        modules: list[ModuleType] = []
        leaves = [leaf for key, value in values.items() for leaf in _flatten(key, value, modules)]
        bases = _base_folders(settings)
        own_hash = hash_source_files(sorted(PACKAGE_ROOT.rglob("*.py")))
        code = {
            "Oarlock": f"{version('oarlock')}, {own_hash}",
            "PyTorch": version("torch").partition("+")[0],  # A reader needs no GPU build.
        }
        for module in _with_user_imports(modules):
            file = Path(str(module.__file__))
            code[f"The module {module_name(module)}"] = hash_source_files([file])
        forms = {key: _equivalent_forms(value, bases) for key, value in leaves}
        return cls(settings=forms, code=code)

    def differences(self, reader: "DataIdentity") -> list[str]:
        """Returns a phrase for each way in which a reader differs from this trainer.

        A reader may have validation data that the trainer does not use.
        """
        differences = []
        has_validation = any(key.startswith("data.validation") for key in self.settings)
        for key in {**self.settings, **reader.settings}:
            if key.startswith("data.validation") and not has_validation:
                continue
            ours = self.settings.get(key, [_UNSET])
            theirs = reader.settings.get(key, [_UNSET])
            if not set(ours) & set(theirs):
                differences.append(f"{key} is {theirs[0]} there, and {ours[0]} here")
        for name, our_version in self.code.items():
            their_version = reader.code.get(name, our_version)
            if their_version != our_version:
                differences.append(
                    f"{name} is another version: {their_version} there, and {our_version} here"
                )
        return differences


def _flatten(key: str, value: object, modules: list[ModuleType]) -> Iterator[tuple[str, object]]:
    """Yields each leaf of a nested setting with its dotted key, such as `data.train.path`.

    For each `type` block on the way, the module that defines the type is appended to `modules`.
    """
    if isinstance(value, TypeBlock):
        module, type_name, arguments = _describe_block(key, value)
        if module:
            modules.append(module)
        yield f"{key}.type", f"{module_name(module) if module else ''}:{type_name}"
        value = {name: item for name, item in arguments.items() if name not in value.implied}
    elif not value or not isinstance(value, dict | list | tuple):
        yield key, to_data(value)
        return
    children = value.items() if isinstance(value, dict) else enumerate(value)
    for name, child in children:
        yield from _flatten(f"{key}.{name}", child, modules)


def _describe_block(key: str, block: TypeBlock) -> tuple[ModuleType | None, str, dict[str, object]]:
    """Returns the module, name and arguments of the class or function that a `type` block names."""
    target = block.target()
    arguments = block.arguments
    if isinstance(target, functools.partial):
        positional = {"args": target.args} if target.args else {}
        arguments = positional | target.keywords | arguments
        target = target.func
    if hasattr(target, "__qualname__"):
        return inspect.getmodule(target), target.__qualname__, arguments
    if isinstance(block.type, str) and ":" in block.type:  # `module:name` names an object.
        source, _, name = block.type.rpartition(":")
        return registry.import_source(source, key), name, arguments
    raise InputError(
        f"{key}: it is a Python object, and data.readers cannot tell whether the readers "
        "have the same. Give its class and arguments, as the readers' settings do."
    )


def _base_folders(settings: Settings) -> set[Path]:
    """Returns the folders against which a relative path in the settings may have been resolved."""
    folders = {Path.cwd()}
    for _, block in settings.type_blocks():
        folders.update(block.bases.values())
        if isinstance(block.type, str):
            source = block.type.rpartition(":")[0]
            if source.endswith(".py"):
                folders.add(Path(source).parent)
    return folders


def _equivalent_forms(value: object, bases: set[Path]) -> list[str]:
    """Returns a value as JSON, followed for a path by the other ways to write that path."""
    forms = [value]
    if isinstance(value, str) and value.startswith("/") and "\0" not in value:
        forms += sorted(os.path.relpath(value, base) for base in bases)
    # The settings leave a path relative if it does not exist on this machine.
    elif isinstance(value, str) and "/" in value:
        forms.append(os.path.normpath(value))
    return [json.dumps(form, ensure_ascii=False) for form in redact(forms)]


def _with_user_imports(named: list[ModuleType]) -> list[ModuleType]:
    """Returns the `named` modules, and the user's modules that they import, directly or not.

    Imports of installed libraries are not followed.
    """
    modules = []
    for module in dict.fromkeys(named):
        file = module_file(module)
        if file and Path(file).is_file():
            modules.append(module)
    for module in modules:  # The list grows during the loop.
        if not is_user_file(module_file(module)):
            continue
        for member in [*vars(module).values(), *_from_imports(module)]:
            is_code = inspect.isclass(member) or inspect.isfunction(member)
            used = sys.modules.get(member.__module__) if is_code else member
            if not isinstance(used, ModuleType) or used in modules:
                continue
            if is_user_file(module_file(used)):
                modules.append(used)
    return modules


def _from_imports(module: ModuleType) -> Iterator[ModuleType | None]:
    """Yields the module of each top-level `from X import ...` in a module's source.

    An imported constant does not say which module it came from, so only the source can.
    """
    for node in ast.parse(Path(str(module.__file__)).read_bytes()).body:
        if isinstance(node, ast.ImportFrom):
            name = "." * node.level + (node.module or "")
            yield sys.modules.get(importlib.util.resolve_name(name, module.__package__))
