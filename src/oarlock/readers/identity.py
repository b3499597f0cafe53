"""All that decides the samples, but for the files: what a trainer and a reader must agree on."""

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
from typing import Any

from pydantic import BaseModel

from oarlock.errors import InputError
from oarlock.io.user_code import PACKAGE_ROOT, hash_source_files, is_user_file, module_file
from oarlock.secrets import redact
from oarlock.settings import Settings, TypeBlock, registry, to_data
from oarlock.wire.classes import module_name

_UNSET = "not set"


class DataIdentity(BaseModel):
    settings: dict[str, list[str]]
    """Each key's value, and for a path its relative spellings as well."""
    code: dict[str, str]

    @classmethod
    def from_settings(cls, settings: Settings) -> "DataIdentity":
        data = settings.data
        given = {"seed": settings.seed, "data.shuffle": data.shuffle, "data.path": data.path}
        blocks = {
            f"data.{name}": getattr(data, name) for name in ("train", "validation", "collate")
        }
        modules: list[ModuleType] = []
        given |= {key: block for key, block in blocks.items() if block is not None}
        leaves = [leaf for pair in given.items() for leaf in _leaves(*pair, modules)]
        bases = _bases(settings)
        code = {
            "Oarlock": f"{version('oarlock')}, {hash_source_files(sorted(PACKAGE_ROOT.rglob('*.py')))}",
            "PyTorch": version("torch").partition("+")[0],  # A reader needs no GPU build.
        }
        for module in _with_their_imports(modules):
            code[f"The module {module_name(module)}"] = hash_source_files(
                [Path(str(module.__file__))]
            )
        return cls(settings={key: _spellings(value, bases) for key, value in leaves}, code=code)

    def differences(self, reader: "DataIdentity") -> list[str]:
        """A reader may have validation data that the trainer does not ask for."""
        found = []
        validates = "data.validation.type" in self.settings
        for key in {**self.settings, **reader.settings}:
            ours, theirs = (side.settings.get(key, [_UNSET]) for side in (self, reader))
            is_spare = key.startswith("data.validation") and not validates
            if not is_spare and not set(ours) & set(theirs):
                found.append(f"{key} is {theirs[0]} there, and {ours[0]} here")
        return found + [
            f"{name} is another version: {reader.code[name]} there, and {ours} here"
            for name, ours in self.code.items()
            if reader.code.get(name, ours) != ours
        ]


def _leaves(key: str, value: Any, modules: list[ModuleType]) -> Iterator[tuple[str, Any]]:
    """Also notes the modules that the blocks name."""
    if isinstance(value, TypeBlock):
        target = value.target()
        arguments = value.arguments
        if isinstance(target, functools.partial):
            given = {"args": target.args} if target.args else {}
            arguments = given | target.keywords | arguments
            target = target.func
        if hasattr(target, "__qualname__"):
            module = inspect.getmodule(target)
            name = target.__qualname__
        elif isinstance(value.type, str) and ":" in value.type:
            source, _, name = value.type.rpartition(":")
            module = registry.import_source(source, key)
        else:
            raise InputError(
                f"{key}: it is a Python object, and data.readers cannot tell whether the readers "
                "have the same. Give its class and arguments, as the readers' settings do."
            )
        modules += [module] if module else []
        yield f"{key}.type", f"{module_name(module) if module else ''}:{name}"
        value = {name: item for name, item in arguments.items() if name not in value.implied}
    elif not value or not isinstance(value, dict | list | tuple):
        yield key, to_data(value)
        return
    for name, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield from _leaves(f"{key}.{name}", item, modules)


def _bases(settings: Settings) -> set[Path]:
    """The folders from which a relative path may have started."""
    blocks = [block for _, block in settings.type_blocks()]
    sources = [block.type.rpartition(":")[0] for block in blocks if isinstance(block.type, str)]
    of_code = [Path(source).parent for source in sources if source.endswith(".py")]
    return {Path.cwd(), *of_code, *(base for block in blocks for base in block.bases.values())}


def _spellings(value: Any, bases: set[Path]) -> list[str]:
    found = [value]
    if isinstance(value, str) and value.startswith("/") and "\0" not in value:
        found += sorted(os.path.relpath(value, base) for base in bases)
    elif isinstance(value, str) and "/" in value:  # A path stays as written where it is not found.
        found += [os.path.normpath(value)]
    return [json.dumps(each, ensure_ascii=False) for each in redact(found)]


def _with_their_imports(named: list[ModuleType]) -> list[ModuleType]:
    """Follows imports through the user's own code, and not into installed libraries."""
    found = [m for m in dict.fromkeys(named) if (file := module_file(m)) and Path(file).is_file()]
    for module in found:  # It grows meanwhile.
        is_own = is_user_file(module_file(module))
        for item in [*vars(module).values(), *_imported_from(module)] if is_own else []:
            is_code = inspect.isclass(item) or inspect.isfunction(item)
            used = sys.modules.get(item.__module__) if is_code else item
            if (
                isinstance(used, ModuleType)
                and used not in found
                and is_user_file(module_file(used))
            ):
                found.append(used)
    return found


def _imported_from(module: ModuleType) -> Iterator[ModuleType | None]:
    """A constant does not say which module it came from, but the source does."""
    for node in ast.parse(Path(str(module.__file__)).read_bytes()).body:
        if isinstance(node, ast.ImportFrom):
            name = "." * node.level + (node.module or "")
            yield sys.modules.get(importlib.util.resolve_name(name, module.__package__))
