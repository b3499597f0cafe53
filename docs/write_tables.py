"""Rewrites the parts of the docs that come from the code. A test fails if they are out of date."""

import argparse
import ast
import functools
import inspect
import itertools
import json
import math
import re
import sys
import tomllib
from pathlib import Path

import oarlock
import oarlock.graph
import oarlock.text
from oarlock.cli import COMMANDS, build_parser
from oarlock.settings.schema import Settings
from oarlock.settings.schema.base import Section
from oarlock.settings.schema.errors import nested_section

DOCS = Path(__file__).parent
ROOT = DOCS.parent
# Sections that a companion has as the run itself does.
AS_FOR_THE_MODEL = ("companions.NAME.init_from", "companions.NAME.plan")


def table(header, rows):
    cells = [[cell.replace("|", r"\|") for cell in row] for row in (header, *rows)]
    first, *rest = (f"| {' | '.join(row)} |" for row in cells)
    return [first, "|---" * len(header) + "|", *rest]


def _summary(text):
    return " ".join(inspect.cleandoc(text or "").partition("\n\n")[0].split())


def _attribute_docs(kind):
    """Returns the docstring under each field. Python drops those, so they are read from source."""
    found = {}
    for node in ast.walk(ast.parse(inspect.getsource(kind))):
        body = node.body if isinstance(node, ast.ClassDef | ast.FunctionDef) else []
        for field, after in itertools.pairwise(body):
            is_text = isinstance(after, ast.Expr) and isinstance(after.value, ast.Constant)
            if is_text and isinstance(field, ast.AnnAssign | ast.Assign):
                target = field.target if isinstance(field, ast.AnnAssign) else field.targets[0]
                found[ast.unparse(target).removeprefix("self.")] = _summary(after.value.value)
    return found


def _setting_rows(section, prefix=""):
    meanings = {}
    for kind in reversed(section.__mro__[: section.__mro__.index(Section)]):
        meanings |= _attribute_docs(kind)
    for name, field in section.model_fields.items():
        key = prefix + name
        if key in AS_FOR_THE_MODEL:
            yield f"`{key}`", f"The same as `{name}`, for this companion.", ""
            continue
        if name in meanings:
            is_empty = field.is_required() or field.default in ("", None, [], {})
            default = "" if is_empty else f"`{json.dumps(field.default)}`".replace('"', "")
            yield f"`{key}`", meanings[name], default
        if inner := nested_section(field.annotation):
            entry = "N." if field.default == [] else "NAME." if field.default == {} else ""
            yield from _setting_rows(inner, f"{key}.{entry}")


def settings():
    return table(["Key", "Meaning", "Default"], _setting_rows(Settings))


def _argument_row(action):
    value = "|".join(action.choices) if action.choices else action.metavar or ""
    meaning = (action.help % vars(action)).replace("<", r"\<")
    return f"`{' '.join(filter(None, [', '.join(action.option_strings), value]))}`", meaning


def commands():
    """Returns a table of the arguments that commands share, then a section for each command."""
    hidden = (argparse.SUPPRESS, "show this help message and exit")
    taken = {
        name: [_argument_row(a) for a in build_parser(name)._actions if a.help not in hidden]
        for name in COMMANDS
    }
    takers = {}
    for name, rows in taken.items():
        for row in rows:
            takers.setdefault(row, []).append(name)
    shared = {row: names for row, names in takers.items() if len(names) > 2}
    header = ["Argument", "Meaning"]
    lines = table([*header, "Commands"], [(*row, ", ".join(n)) for row, n in shared.items()])
    for name, rows in taken.items():
        parser = build_parser(name)
        subject = [a.metavar for a in parser._actions if not a.option_strings]
        usage = f"`{' '.join([parser.prog, *subject])}`".replace("key=value", "[key=value ...]")
        lines += ["", f"### `{parser.prog}`", "", f"{usage}: {_summary(parser.description)}"]
        if own := [row for row in rows if row not in shared]:
            lines += ["", *table(header, own)]
    return lines


def _call(name, target):
    """Returns the name with its parameters and their plain defaults, without annotations."""
    if isinstance(target, type) and not {"__init__", "__new__"} & set(vars(target)):
        return f"`{name}`"
    shown = []
    for parameter in inspect.signature(target).parameters.values():
        default = parameter.default
        is_plain = default in (parameter.empty, None, ()) or isinstance(default, int | float | str)
        if parameter.name != "self":
            bare = parameter.replace(annotation=parameter.empty)
            shown.append(bare if is_plain else bare.replace(default=...))
    return f"`{name}{inspect.Signature(shown)}`".replace("Ellipsis", "...")


def _members(kind):
    yield from ((f"`{n}`", text) for n, text in _attribute_docs(kind).items() if n[0] != "_")
    for name, member in vars(kind).items():
        if name.startswith("_"):
            continue
        if isinstance(member, property):
            yield f"`{name}`", _summary(member.__doc__)
        elif inspect.isroutine(member):
            yield _call(name, getattr(kind, name)), _summary(getattr(kind, name).__doc__)


def api():
    # Oarlock makes these, and hands them to the user's code.
    given = ("Run", "Step", "Context", "DataRanks", "TrackedRun")
    names = [name for name in oarlock.__all__ if name != "nn"]
    targets = {f"oarlock.{name}": getattr(oarlock, name) for name in names}
    targets |= {f"oarlock.nn.{name}": getattr(oarlock.nn, name) for name in oarlock.nn.__all__}
    rows = [
        (f"`{name}`" if target.__name__ in given else _call(name, target), _summary(target.__doc__))
        for name, target in targets.items()
    ]
    lines = table(["Name", "Meaning"], rows)
    for name in (*given, "Schedule", "SavedWeights", "Ids"):
        members = _members(getattr(oarlock, name))
        lines += ["", f"### `{name}`", "", *table(["Member", "Meaning"], members)]
    for module in (oarlock.text, oarlock.graph):
        found = [(name, getattr(module, name)) for name in module.__all__]
        rows = [
            (_call(name, each), _summary(each.__doc__)) for name, each in found if callable(each)
        ]
        lines += ["", f"### `{module.__name__}`", "", *table(["Name", "Meaning"], rows)]
    return lines


def extras():
    found = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]

    def shown(requirement):
        if own := re.fullmatch(r"oarlock\[(.*)\]", requirement):
            return ", ".join(f"`{name}`" for name in own[1].split(","))
        return re.match(r"[\w-]+", requirement)[0]

    rows = [(f"`{name}`", ", ".join(map(shown, needs))) for name, needs in found.items()]
    return table(["Extra", "Installs"], rows)


def matrix():
    sys.path.append(str(ROOT / "tests"))
    from support.matrix import AXES, CASES, SUBJECTS

    rows = []
    for name in SUBJECTS:
        tested = {frozenset(case.axes) for case in CASES if case.subject == name}
        axes = [axis for axis in AXES if any(axis in each for each in tested)]
        sizes = [len(each) for each in tested]
        counts = [f"{sizes.count(n)} of {math.comb(len(axes), n)}" for n in (1, 2, 3)]
        rows.append([f"`{name}`", ", ".join(axes), *counts, str(sum(n > 3 for n in sizes))])
    return table(["Model", "Axes", "Alone", "Pairs", "Triples", "Larger mixes"], rows)


def example(name):
    language = {".py": "python", ".yaml": "yaml"}[Path(name).suffix]
    text = (ROOT / "examples/regression" / name).read_text()
    return [f"```{language}", f"# {name}", *text.splitlines(), "```"]


PARTS = {write.__name__: write for write in (settings, commands, api, extras, matrix)}
PARTS |= {name: functools.partial(example, name) for name in ("net.py", "run.yaml")}


def rewritten(page):
    def part(found):
        return "\n".join([f"<!-- generated: {found[1]} -->", *PARTS[found[1]](), "<!-- end -->"])

    return re.sub(r"(?s)<!-- generated: (\S+) -->.*?<!-- end -->", part, page.read_text())


if __name__ == "__main__":
    for page in DOCS.rglob("*.md"):
        page.write_text(rewritten(page))
