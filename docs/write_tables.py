"""Rewrites the tables that the docs take from the code. A test fails if they are out of date."""

import ast
import inspect
import itertools
import json
import re
import sys
from pathlib import Path

from oarlock.settings.problems import section_in
from oarlock.settings.schema import Settings
from oarlock.settings.section import Section

DOCS = Path(__file__).parent


def _meanings(section):
    """The docstring under each field. pydantic could read them, but would at every start."""
    found = {}
    for kind in reversed(section.__mro__[: section.__mro__.index(Section)]):
        (definition,) = ast.parse(inspect.getsource(kind)).body
        for field, after in itertools.pairwise(definition.body):
            if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr):
                found[field.target.id] = " ".join(after.value.value.split())
    return found


def _setting_rows(section, prefix=""):
    meanings = _meanings(section)
    for name, field in section.model_fields.items():
        inner = section_in(field.annotation)
        if name in meanings:
            default = "" if field.is_required() else field.default
            shown = (
                f"`{json.dumps(default)}`".replace('"', "")
                if default not in ("", None, [], {})
                else ""
            )
            yield f"| `{prefix}{name}` | {meanings[name]} | {shown} |"
        if inner:
            entry = "N." if field.default == [] else "NAME." if field.default == {} else ""
            yield from _setting_rows(inner, f"{prefix}{name}.{entry}")


def settings_table():
    return ["| Key | Meaning | Default |", "|---|---|---|", *_setting_rows(Settings)]


def support_table():
    sys.path.append(str(DOCS.parent / "tests"))
    from support.matrix import CASES, SUBJECTS

    def cell(cases):
        names = {"": "yes", "true": "sequence parallel"}
        values = [case.extra.rpartition("=")[2] for case in cases]
        return [names.get(value, value) for value in values]

    rows = {}
    for case in CASES:
        if case.precision == "fp64":
            rows.setdefault(frozenset(case.axes), []).append(case)
    lines = [
        f"| Axes | {' | '.join(f'`{name}`' for name in SUBJECTS)} |",
        "|---" * (len(SUBJECTS) + 1) + "|",
    ]
    for cases in sorted(rows.values(), key=lambda cases: len(cases[0].axes)):
        cells = [cell([case for case in cases if case.subject == name]) for name in SUBJECTS]
        lines.append(f"| {' + '.join(cases[0].axes)} | {' | '.join(map(_shortened, cells))} |")
    return lines


def _shortened(cell):
    from support.matrix import SCHEDULES

    if set(SCHEDULES) - set(cell) == {Settings.model_fields["pipeline"].default.schedule}:
        cell = [entry for entry in cell if entry not in SCHEDULES] + ["every schedule"]
    return ", ".join(cell)


TABLES = {"settings.md": settings_table, "axes.md": support_table}


def rewritten(page):
    table = "\n".join(TABLES[page]())
    text = (DOCS / page).read_text()
    return re.sub(r"(?s)(?<=<!-- generated -->\n).*?(?=<!-- end -->)", lambda _: table + "\n", text)


if __name__ == "__main__":
    for page in TABLES:
        (DOCS / page).write_text(rewritten(page))
