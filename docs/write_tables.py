"""Rewrites the tables that the docs take from the code. A test fails if they are out of date."""

import json
import re
from pathlib import Path

from oarlock.settings.problems import section_in
from oarlock.settings.schema import Settings

DOCS = Path(__file__).parent


def _setting_rows(section, prefix=""):
    for name, field in section.model_fields.items():
        inner = section_in(field.annotation)
        if field.description:
            default = "" if field.is_required() else field.default
            shown = (
                f"`{json.dumps(default)}`".replace('"', "")
                if default not in ("", None, [], {})
                else ""
            )
            yield f"| `{prefix}{name}` | {' '.join(field.description.split())} | {shown} |"
        if inner:
            yield from _setting_rows(
                inner, f"{prefix}{name}." + ("N." if field.default == [] else "")
            )


def settings_table():
    return ["| Key | Meaning | Default |", "|---|---|---|", *_setting_rows(Settings)]


TABLES = {"settings.md": settings_table}


def rewritten(page):
    table = "\n".join(TABLES[page]())
    text = (DOCS / page).read_text()
    return re.sub(r"(?s)(?<=<!-- generated -->\n).*?(?=<!-- end -->)", lambda _: table + "\n", text)


if __name__ == "__main__":
    for page in TABLES:
        (DOCS / page).write_text(rewritten(page))
