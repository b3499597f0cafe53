"""The one file: markup, style, script, chart library and curves."""

import base64
import gzip
import hashlib
import html
import json
import os
from collections.abc import Mapping, Sequence
from importlib import resources
from importlib.metadata import version
from pathlib import Path
from typing import Any

from oarlock.errors import InputError
from oarlock.extras import import_extra
from oarlock.io.atomic import write_atomically
from oarlock.io.files import explain_os_errors, reject_url
from oarlock.report import formatting

_HEAD = b"<!doctype html>\n<!-- An Oarlock report. -->\n"
_COLOURS = ("#2f6fde", "#e8710a", "#12a074", "#a24bd6", "#d8418c", "#0aa2c4", "#9a8a10", "#8a5a44")


class Page:
    """Shows itself in a notebook. `save` writes it as a file that needs nothing else."""

    def __init__(self, html: str, height: int, notes: Sequence[str] = ()) -> None:
        self.html = html
        self._height = height
        self.notes = list(notes)
        """What it had to leave out, and why."""

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Replaces an earlier report, and no other file."""
        file = destination(path)
        with explain_os_errors(f"Cannot write the report {file}"):
            file.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(file, self.html.encode())
        return file

    def _repr_html_(self) -> str:
        # In ASCII, so that the scripts keep their hashes in a host page of any encoding.
        source = html.escape(self.html).encode("ascii", "xmlcharrefreplace").decode()
        return (
            f'<iframe srcdoc="{source}" sandbox="allow-scripts allow-downloads" '
            f'style="width: 100%; height: {self._height}px; border: 0"></iframe>'
        )

    def __repr__(self) -> str:
        return f"<Page of {len(self.html) / 1e6:.1f} MB: show it in a notebook, or .save(path) it>"


def is_page(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_HEAD)) == _HEAD


def destination(path: str | os.PathLike[str]) -> Path:
    file = Path(path).expanduser().absolute()
    reject_url(file, "a report")
    with explain_os_errors(f"Cannot write the report {file}"):
        if file.is_dir() or os.fspath(path).endswith(("/", os.sep)):
            file /= "report.html"
        if file.exists() and not (file.is_file() and (is_page(file) or not file.stat().st_size)):
            raise InputError(f"{file} exists, and is not a report. Remove it, or name another.")
    return file


def colour(number: int) -> str:
    return _COLOURS[number] if number < len(_COLOURS) else f"hsl({number * 137 % 360}, 55%, 48%)"


def render(template: str, drawn: Mapping[str, Any], **shown: Any) -> str:
    """`drawn` is for the script and the template, and `shown` for the template alone."""
    jinja = import_extra("jinja2", "report", "A report")
    library = import_extra("plotly.offline", "report", "A report").get_plotlyjs()
    style, script = (_asset(name) for name in ("page.css", "page.js"))
    environment = jinja.Environment(
        loader=jinja.FunctionLoader(_asset),
        autoescape=True,
        undefined=jinja.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        number=formatting.number, duration=formatting.format_duration, moment=formatting.moment
    )
    text = environment.get_template(template).render(
        **drawn,
        **shown,
        style=style,
        script=script,
        hashes=[_base64(hashlib.sha256(code.encode()).digest()) for code in (script, library)],
        packed={"library": _packed(library), "drawn": _packed(_json(drawn))},
        version=version("oarlock"),
    )
    # File names and JSON can hold halves of characters, which no encoding takes.
    return _HEAD.decode() + text.encode(errors="replace").decode()


def _asset(name: str) -> str:
    return (resources.files(__package__) / "assets" / name).read_text(encoding="utf-8")


def _json(data: Any) -> str:
    return json.dumps(data, separators=(",", ":"), allow_nan=False)


def _packed(text: str) -> str:
    return _base64(gzip.compress(text.encode(), 6, mtime=0))


def _base64(content: bytes) -> str:
    return base64.b64encode(content).decode()
