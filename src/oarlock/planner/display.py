"""A plan as text for the terminal."""

import itertools
import shlex
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import yaml
from pydantic import BaseModel

from oarlock.errors import join_names
from oarlock.planner import hardware as assumed
from oarlock.planner.hardware import amount
from oarlock.settings import Settings, to_data

_WIDTH = 100
_INDENT = 12
_CURVE_COLUMNS = 64
_CURVE_ROWS = 6
_MOST_CURVES = 4
_EIGHTHS = " ▁▂▃▄▅▆▇█"
_PARTS = ("weights", "gradients", "optimizer", "gathered", "activations", "peak", "on_host")


def format_plan(plan: Mapping[str, Any], settings: Settings, words: Sequence[str]) -> Iterator[str]:
    """`words` are the target and the overrides that it was made for."""
    yield "Settings, but for those at their defaults"
    text = yaml.safe_dump(
        _changed(settings),
        default_flow_style=None,
        sort_keys=False,
        allow_unicode=True,
        width=_WIDTH - 20,
    )
    yield textwrap.indent(text.rstrip(), "  ")
    yield ""
    yield from _model_and_data(plan)
    yield ""
    yield from _curves(plan["rates"])
    yield from _layout("As set", plan["as_set"], plan)
    if plan["ranking"] is not None:
        yield from _ranking(plan, words)
    for note in plan["notes"]:
        yield _line("Note", note)
    yield _line("Estimates", " ".join(_assumptions(plan["hardware"])))


def _line(title: str, text: str) -> str:
    whole_words: dict[str, Any] = {"break_on_hyphens": False, "break_long_words": False}
    first = title.ljust(_INDENT)
    later = " " * _INDENT
    return textwrap.fill(text, _WIDTH, initial_indent=first, subsequent_indent=later, **whole_words)


def _table(rows: list[list[str]], left: int = 0) -> Iterator[str]:
    """The column with the number `left` is aligned left."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (
            c.ljust(w) if n == left else c.rjust(w)
            for n, (c, w) in enumerate(zip(row, widths, strict=True))
        )
        yield f"  {'  '.join(cells)}".rstrip()


def _changed(section: BaseModel) -> dict[str, Any]:
    found = {}
    for name, value in section:
        field = type(section).model_fields.get(name)
        if field is None or value != field.default:
            found[name] = _changed(value) if isinstance(value, BaseModel) else to_data(value)
            if isinstance(value, list) and all(isinstance(item, BaseModel) for item in value):
                found[name] = list(map(_changed, value))
    return found


def _count(number: float) -> str:
    for size, word in ((1e12, "trillion"), (1e9, "billion"), (1e6, "million")):
        if number >= size:
            return f"{number / size:.3g} {word}"
    return f"{number:,.0f}"


def _duration(seconds: float) -> str:
    units = {"days": 86400, "h": 3600, "min": 60, "s": 0.5}
    unit = next((unit for unit, size in units.items() if seconds >= 2 * size), "ms")
    return f"{_rounded(seconds / (units | {'s': 1, 'ms': 1e-3})[unit])} {unit}" if seconds else "0"


def _rounded(number: float) -> str:
    return f"{number:.3g}" if number < 999 else f"{number:,.0f}"


def _model_and_data(plan: Mapping[str, Any]) -> Iterator[str]:
    counts = plan["parameters"]
    steps = plan["steps"]
    tokens = plan["tokens_per_update"]
    frozen = counts["total"] - counts["trained"]
    split = f" ({counts['trained']:,} trained, {frozen:,} frozen)" if frozen else ""
    yield _line("Model", f"{counts['model']}, {counts['total']:,} parameters{split}")
    yield _line("", join_names((f"{name} {size:,}" for name, size in counts["modules"].items()), 8))
    for name, size in counts["companions"].items():
        yield _line("Companion", f"{name}, {size:,} frozen parameters")
    size = plan["samples_per_update"]
    yield _line(
        "Update",
        f"{size:,} samples" + (f" x {tokens // size:,} = {tokens:,} tokens" if tokens else ""),
    )
    length = [
        f"{steps:,} steps",
        f"{_count(steps * tokens)} tokens" if tokens else f"{_count(steps * size)} samples",
    ]
    if plan["epochs"]:
        epochs = _rounded(plan["epochs"])
        length.append(f"{epochs} epochs of {plan['samples_in_dataset']:,} samples")
    yield _line("Length", " = ".join(length))


def _curves(rates: Mapping[str, Any]) -> Iterator[str]:
    """Groups whose rates are the same share a drawing."""
    alike: dict[Any, list[str]] = {}
    for name, points in rates.items():
        alike.setdefault(tuple(map(tuple, points)), []).append(name)
    for number, (points, names) in enumerate(alike.items()):
        steps, values = zip(*points, strict=True)
        top = max(values)
        course = f"{values[0]:.3g} at first, {top:.3g} at most, {values[-1]:.3g} at last"
        is_flat = min(values) == top
        yield _line(
            "Rate", f"{join_names(names)}: {f'{top:.3g} throughout' if is_flat else course}"
        )
        if number < _MOST_CURVES and top > 0:
            yield from _drawing(steps, values, 1 if is_flat else _CURVE_ROWS)
    yield from [""] if alike else []


def _drawing(steps: Sequence[int], values: Sequence[float], rows: int) -> Iterator[str]:
    columns = np.interp(np.linspace(1, steps[-1], _CURVE_COLUMNS), steps, values)
    heights = np.round(columns / max(values) * rows * 8).astype(int)
    for row in reversed(range(rows)):
        label = f"{max(values):.3g}" if row == rows - 1 else ""
        bars = "".join(_EIGHTHS[level] for level in np.clip(heights - 8 * row, 0, 8))
        yield f"{label:>{_INDENT - 2}} │{bars}".rstrip()
    yield f"{0:>{_INDENT - 2}} └{'─' * _CURVE_COLUMNS}"
    yield f"{'':{_INDENT}}1{steps[-1]:>{_CURVE_COLUMNS - 1},}"


def _layout(title: str, layout: Mapping[str, Any], plan: Mapping[str, Any]) -> Iterator[str]:
    if "refused" in layout:
        yield from (_line(title, f"Refused: {layout['refused']}"), "")
        return
    yield _line(title, layout["layout"] + ", recompute" * layout["recompute"])
    yield _line("Batch", layout["batch"])
    if layout["stages"]:
        yield _line("Stages", layout["stages"])
    if seconds := dict(layout["seconds"] or {}):
        step = seconds.pop("step")
        parts = ", ".join(f"{n.replace('_', ' ')} {_duration(s)}" for n, s in seconds.items() if s)
        whole = _duration(step * plan["steps"])
        yield _line("Time", f"about {whole}, at {_duration(step)} a step ({parts})")
    yield from _memory(layout, plan["hardware"])
    yield ""


def _memory(layout: Mapping[str, Any], hardware: Mapping[str, Any]) -> Iterator[str]:
    places = layout["memory"]
    room = ""
    if layout["fits"] is not None:
        verdict = "fits" if layout["fits"] else "does not fit"
        room = f": it {verdict} in {amount(hardware['memory'])}, of which "
        room += f"{amount(hardware['usable'])} is usable"
    how = "at least" if places[0]["activations"] is None else "about"
    yield _line("Memory", f"{how} {amount(layout['peak'])} on a rank{room}")
    shown = [p for p in _PARTS if p not in ("gathered", "on_host") or any(m[p] for m in places)]
    rows = [["ranks", *(p.replace("_", " ") for p in shown)]]
    each = hardware["devices"] // len(places)
    for first, sizes in zip(itertools.count(0, each), places):
        ranks = f"{first}-{first + each - 1}" if each > 1 else str(first)
        rows.append([ranks, *("?" if sizes[p] is None else amount(sizes[p]) for p in shown)])
    yield from (" " * (_INDENT - 2) + row for row in _table(rows))


def _ranking(plan: Mapping[str, Any], words: Sequence[str]) -> Iterator[str]:
    ranking = plan["ranking"]
    hardware = plan["hardware"]
    where = f"{hardware['devices']:,} x {hardware['name']}"
    where += f" with {amount(hardware['memory'])}" if hardware["memory"] else ""
    if layouts := ranking["layouts"]:
        yield _line("Layouts", f"The fastest that fit on {where}")
        rows = [["step", "compute", "in hosts", "between", "bubble", "memory", "overrides"]]
        for layout in layouts:
            *parts, step = map(_duration, layout["seconds"].values())
            memory = "~" * (layout["memory"] is None) + amount(layout["peak"])
            rows.append([step, *parts, memory, " ".join(layout["overrides"])])
        yield from _table(rows, left=6)
        if any(layout["memory"] is None for layout in layouts):
            yield "  ~ is from formulas. For a closer figure, plan with that line's overrides."
    else:
        yield _line("Layouts", f"None for {where}: {ranking['why_none']}")
    for overrides, cause in list(ranking["refused"].items())[:3]:
        yield _line("Left out", f"{overrides}: {cause.splitlines()[0]}")
    yield ""
    if layouts:
        yield from _layout("Best", layouts[0], plan)
        if (hosts := -(-hardware["devices"] // hardware["devices_per_host"])) > 1:
            yield f"To train so on {hosts} hosts, add --hosts FILE or --slurm to this:"
        else:
            yield "To train so:"
        yield f"  oarlock train {shlex.join([*words, *layouts[0]['overrides']])}"
        yield ""


def _assumptions(hardware: Mapping[str, Any]) -> Iterator[str]:
    yield "Nothing was measured. Memory is that of tensors in a training step, by the CPU's"
    yield "kernels and without evaluation or saving."
    if hardware["memory"]:
        yield f"{1 - assumed.USABLE_SHARE:.0%} of a device is left for all else."
    yield f"Time is for {hardware['name']} at {hardware['efficiency']:.0%} of"
    yield f"{hardware['flops'] / 1e12:.4g} TFLOP/s, with data that is ready in time."
    if hardware["devices"] > 1:
        yield f"A host has {hardware['devices_per_host']} devices. Each sends"
        yield f"{hardware['within_host'] / 1e9:.4g} GB/s within it and"
        yield f"{hardware['between_hosts'] / 1e9:.4g} GB/s to other hosts. Computation hides up to"
        yield f"{assumed.HIDDEN_SHARE:.0%} of the traffic of weights and gradients."
    yield "For other hardware, see oarlock plan --help."
