"""Every public name, setting and flag is a promise, and `surface.txt` lists them.

After a change that is meant, run `python tests/test_surface.py`, and commit the difference.
"""

import argparse
import ast
import importlib
import inspect
import json
import pkgutil
import re
import textwrap
import tomllib
import types
import typing
from pathlib import Path

from pydantic import BaseModel

import oarlock
import oarlock.recipes
from oarlock.cli import COMMANDS, build_parser
from oarlock.distributed import launchers
from oarlock.settings import Settings, TypeBlock, registry
from oarlock.settings.reading.sources import recipe_names
from oarlock.settings.schema.errors import nested_section

SNAPSHOT = Path(__file__).with_name("surface.txt")
PACKAGES = ["nn", "text", "text.blocks", "text.tokenizers", "graph"]
# Oarlock makes these, so their constructors are no promise.
GIVEN = {"Run", "Step", "Context", "TrackedRun", "Page"}
# Only the engine calls these.
HOOKS = {"Mixture.order", "Mixture.consecutive_parts", "Schedule.as_settings"}
# Outside the top level, a class promises its constructor and these methods, or here all of them.
METHODS = {"forward", "generate", "compile_kernels", "default_path"}
WHOLE = {"Tokenizer", "Sampler", "TextTask", "Cache"}


def is_plain(value):
    if isinstance(value, tuple | list):
        return all(map(is_plain, value))
    return isinstance(value, bool | int | float | str | None)


def call(name, target):
    """Without annotations, whose spelling differs between versions of Python and libraries."""
    signature = inspect.signature(target)
    shown = []
    for each in signature.parameters.values():
        default = each.default if each.default is each.empty or is_plain(each.default) else ...
        shown += [each.replace(annotation=each.empty, default=default)] * (each.name != "self")
    return name + str(inspect.Signature(shown)).replace("=Ellipsis", "=...")


def attributes(kind):
    tree = ast.parse(textwrap.dedent(inspect.getsource(kind)))
    stored = (n for n in ast.walk(tree) if isinstance(getattr(n, "ctx", None), ast.Store))
    on_self = (
        n.attr for n in stored if isinstance(n, ast.Attribute) and ast.unparse(n.value) == "self"
    )
    declared = (n.target.id for n in tree.body[0].body if isinstance(n, ast.AnnAssign))
    return {*on_self, *declared}


def class_lines(name, kind, is_whole):
    own = [base for base in kind.__mro__ if base.__module__.startswith("oarlock")]
    is_built = any({"__init__", "__new__"} & vars(base).keys() for base in own)
    bases = [base.__name__ for base in kind.__bases__ if issubclass(kind, BaseException)]
    head = call(name, kind) if is_built and kind.__name__ not in GIVEN else name
    yield head + "".join(f", a kind of {base}" for base in bases)
    members = {
        member
        for base in own
        for member, value in vars(base).items()
        if inspect.isroutine(value) or isinstance(value, property)
    }
    members = members.union(*map(attributes, own)) if is_whole else members & METHODS
    for member in sorted(members):
        if not member.startswith("_") and f"{kind.__name__}.{member}" not in HOOKS:
            value = getattr(kind, member, None)
            is_method = inspect.isfunction(value) or inspect.ismethod(value)
            yield f"    .{call(member, value) if is_method else member}"


def python_names():
    recipes = [f"recipes.{found.name}" for found in pkgutil.iter_modules(oarlock.recipes.__path__)]
    for path in ["oarlock", *(f"oarlock.{name}" for name in PACKAGES + sorted(recipes))]:
        module = importlib.import_module(path)
        for name in sorted(getattr(module, "__all__", ())):
            value = getattr(module, name)
            full = f"{path}.{name}"
            if inspect.isclass(value):
                yield from class_lines(full, value, module is oarlock or name in WHOLE)
            elif callable(value):
                yield call(full, value)
            else:
                yield f"{full} = {value!r}" if is_plain(value) else full
    page = typing.get_type_hints(oarlock.plot_runs)["return"]
    yield from class_lines("What plot_runs and plot_schedule return", page, is_whole=True)


def type_name(annotation):
    origin = typing.get_origin(annotation)
    inner = typing.get_args(annotation)
    if origin is typing.Annotated:
        return type_name(inner[0])
    if origin is typing.Literal:
        return " | ".join(map(json.dumps, inner))
    if origin in (typing.Union, types.UnionType):
        return " | ".join(map(type_name, inner))
    if origin:
        return f"{origin.__name__}[{', '.join(map(type_name, inner))}]"
    names = {type(None): "null", typing.Any: "any", TypeBlock: "block"}
    return "section" if nested_section(annotation) else names.get(annotation) or annotation.__name__


def settings(section=Settings, prefix=""):
    for name, field in sorted(section.model_fields.items()):
        has_default = not field.is_required() and not isinstance(field.default, BaseModel)
        default = f" = {json.dumps(field.default)}" if has_default else ""
        yield f"{prefix}{name}: {type_name(field.annotation)}{default}"
        if inner := nested_section(field.annotation):
            entry = {list: "N.", dict: "NAME."}.get(typing.get_origin(field.annotation), "")
            yield from settings(inner, f"{prefix}{name}.{entry}")


def commands():
    for name in COMMANDS:
        yield f"oarlock {name}"
        for action in build_parser(name)._actions:
            value = "|".join(action.choices or ()) or action.metavar or ""
            words = [", ".join(action.option_strings), value if action.nargs != 0 else ""]
            words += ["..."] * (action.nargs in ("*", "+"))
            words += ["(required)"] * bool(action.required and action.option_strings)
            if action.default not in (None, False, [], argparse.SUPPRESS):
                words.append(f"= {action.default!r}")
            if action.dest != "help":
                yield "    " + " ".join(filter(None, words))


def built_in_types():
    for kind, names in registry.BUILT_IN.items():
        for name, source in names.items():
            is_ours = source.startswith("oarlock")
            shown = (
                call(name, registry.resolve_type(source, kind))
                if is_ours
                else f"{name}, as {source}"
            )
            yield f"{kind}: {shown}"


def variables():
    """But for those that a launcher passes to its own ranks."""
    files = set(Path(oarlock.__file__).parent.rglob("*.py")) - {Path(launchers.__file__)}
    return sorted(
        {n for file in files for n in re.findall(r"OARLOCK_\w+", file.read_text("utf-8"))}
    )


def extras():
    project = tomllib.loads((SNAPSHOT.parent.parent / "pyproject.toml").read_text("utf-8"))
    return sorted(project["project"]["optional-dependencies"])


def surface():
    parts = {
        "Python": python_names(),
        "Settings": settings(),
        "Built-in types": built_in_types(),
        "Recipes": recipe_names(),
        "Commands": commands(),
        "Environment variables": variables(),
        "Extras": extras(),
    }
    return "\n".join("\n".join([f"# {title}", "", *lines, ""]) for title, lines in parts.items())


def test_the_surface_is_as_promised():
    advice = "If the change is meant, run: python tests/test_surface.py"
    assert surface().splitlines() == SNAPSHOT.read_text("utf-8").splitlines(), advice


def test_the_lazy_names_are_those_that_are_listed():
    assert all(getattr(oarlock, name) for name in oarlock.__all__)
    assert set(oarlock._HOMES) <= set(oarlock.__all__)
    assert re.match(r"\d+\.\d+", oarlock.__version__)


if __name__ == "__main__":
    SNAPSHOT.write_text(surface(), "utf-8")
