"""Renders a report as one HTML file, and saves it.

The file holds everything that it needs: the markup, the style, the script, the Plotly library and
the curves. The last two are gzipped, and `page.js` unpacks them in the browser. The page's content
security policy lets only `page.js` and Plotly run, by their hashes, and allows no network access.
"""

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

from oarlock.errors import InputError
from oarlock.extras import import_extra
from oarlock.io.atomic import write_atomically
from oarlock.io.files import explain_os_errors, reject_url
from oarlock.report.formatting import format_duration, format_number, format_timestamp

# Every report starts with these bytes, which is how an earlier report is recognised.
_SIGNATURE = b"<!doctype html>\n<!-- An Oarlock report. -->\n"
_COLOURS = ("#2f6fde", "#e8710a", "#12a074", "#a24bd6", "#d8418c", "#0aa2c4", "#9a8a10", "#8a5a44")


class Page:
    """A rendered report. A notebook displays it inline, and `save` writes it as one HTML file.

    Attributes:
        html: The whole page.
        notes: Sentences that say what the report had to leave out, and why.
    """

    def __init__(self, html: str, height: int, notes: Sequence[str] = ()) -> None:
        self.html = html
        self.notes = list(notes)
        self._height = height  # In pixels, of the frame in a notebook.

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Writes the page to a file, or to `report.html` in a folder, and returns the file.

        It overwrites an earlier report, but refuses to overwrite any other file.
        """
        file = resolve_destination(path)
        with explain_os_errors(f"Cannot write the report {file}"):
            file.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(file, self.html.encode())
        return file

    def _repr_html_(self) -> str:
        # Escape everything to ASCII. A notebook in another encoding would otherwise alter the
        # scripts, which would then no longer match their hashes in the content security policy.
        source = html.escape(self.html).encode("ascii", "xmlcharrefreplace").decode()
        return (
            f'<iframe srcdoc="{source}" sandbox="allow-scripts allow-downloads" '
            f'style="width: 100%; height: {self._height}px; border: 0"></iframe>'
        )

    def __repr__(self) -> str:
        return f"<Page of {len(self.html) / 1e6:.1f} MB: show it in a notebook, or .save(path) it>"


def is_report(path: Path) -> bool:
    """Returns whether a file is a report that Oarlock wrote."""
    with path.open("rb") as file:
        return file.read(len(_SIGNATURE)) == _SIGNATURE


def resolve_destination(path: str | os.PathLike[str]) -> Path:
    """Returns the file in which to save a report. If it exists, it must be a report or empty."""
    file = Path(path).expanduser().absolute()
    reject_url(file, "a report")
    with explain_os_errors(f"Cannot write the report {file}"):
        if file.is_dir() or os.fspath(path).endswith(("/", os.sep)):
            file /= "report.html"
        if file.exists():
            may_replace = file.is_file() and (is_report(file) or not file.stat().st_size)
            if not may_replace:
                raise InputError(f"{file} exists, and is not a report. Remove it, or name another.")
    return file


def run_colour(index: int) -> str:
    """Returns the CSS colour of the run with this index."""
    if index < len(_COLOURS):
        return _COLOURS[index]
    return f"hsl({index * 137 % 360}, 55%, 48%)"  # Steps of the golden angle keep the hues apart.


def render(template: str, chart_data: Mapping[str, object], **variables: object) -> str:
    """Renders a template from `assets/`, and returns the whole page.

    Args:
        chart_data: Variables for the template that are also embedded as JSON for the script.
        variables: Variables for the template alone.
    """
    jinja = import_extra("jinja2", "report", "A report")
    plotly_js = import_extra("plotly.offline", "report", "A report").get_plotlyjs()
    script = _read_asset("page.js")
    environment = jinja.Environment(
        loader=jinja.FunctionLoader(_read_asset),
        autoescape=True,
        undefined=jinja.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        number=format_number, duration=format_duration, moment=format_timestamp
    )
    chart_json = json.dumps(chart_data, separators=(",", ":"), allow_nan=False)
    text = environment.get_template(template).render(
        **chart_data,
        **variables,
        style=_read_asset("page.css"),
        script=script,
        hashes=[_base64(hashlib.sha256(code.encode()).digest()) for code in (script, plotly_js)],
        packed={"library": _gzip_base64(plotly_js), "drawn": _gzip_base64(chart_json)},
        version=version("oarlock"),
    )
    # File names and JSON can hold lone surrogates, which UTF-8 cannot encode.
    return _SIGNATURE.decode() + text.encode(errors="replace").decode()


def _read_asset(name: str) -> str:
    return (resources.files(__package__) / "assets" / name).read_text(encoding="utf-8")


def _gzip_base64(text: str) -> str:
    return _base64(gzip.compress(text.encode(), 6, mtime=0))


def _base64(content: bytes) -> str:
    return base64.b64encode(content).decode()
