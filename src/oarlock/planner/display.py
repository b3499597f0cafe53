"""Formats a plan as text for the terminal."""

import math
import shlex
import textwrap
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import yaml
from pydantic import BaseModel

from oarlock.errors import join_names
from oarlock.planner.hardware import MAX_OVERLAP, USABLE_SHARE, format_bytes
from oarlock.planner.result import (
    HardwareSummary,
    LayoutEstimate,
    PlanResult,
    RankedEstimate,
    RankingResult,
    RateCurve,
)
from oarlock.settings import Settings, to_data

_WIDTH = 100
_TITLE_WIDTH = 12
_CHART_COLUMNS = 64
_CHART_ROWS = 6
_MAX_CHARTS = 4
_MAX_REFUSALS = 3
# The character at index n is a bar that is n eighths of a line high.
_BARS = " ▁▂▃▄▅▆▇█"
_MEMORY_PARTS = ("weights", "gradients", "optimizer", "gathered", "activations", "peak", "on_host")
_PARTS_SHOWN_IF_USED = ("gathered", "on_host")


def format_plan(plan: PlanResult, settings: Settings, words: Sequence[str]) -> Iterator[str]:
    """Yields the lines of a plan. `words` are the target and the overrides that it was made for."""
    yield "Settings, but for those at their defaults"
    text = yaml.safe_dump(
        _non_default_settings(settings),
        default_flow_style=None,
        sort_keys=False,
        allow_unicode=True,
        width=_WIDTH - 20,
    )
    yield textwrap.indent(text.rstrip(), "  ")
    yield ""
    yield from _format_model_and_data(plan)
    yield ""
    yield from _format_rates(plan["rates"])
    as_set = plan["as_set"]
    if "layout" in as_set:
        yield from _format_layout("As set", as_set, plan)
    else:
        yield _titled("As set", f"Refused: {as_set['refused']}")
        yield ""
    if plan["ranking"] is not None:
        yield from _format_ranking(plan["ranking"], plan, words)
    for note in plan["notes"]:
        yield _titled("Note", note)
    yield _titled("Estimates", " ".join(_assumptions(plan["hardware"])))


def _non_default_settings(section: BaseModel) -> dict[str, object]:
    """Returns a section of the settings as plain data, without the values that are defaults."""
    data: dict[str, object] = {}
    for name, value in section:
        field = type(section).model_fields.get(name)
        if field is not None and value == field.default:
            continue
        if isinstance(value, BaseModel):
            data[name] = _non_default_settings(value)
        elif isinstance(value, list) and all(isinstance(item, BaseModel) for item in value):
            data[name] = [_non_default_settings(item) for item in value]
        else:
            data[name] = to_data(value)
    return data


def _format_model_and_data(plan: PlanResult) -> Iterator[str]:
    counts = plan["parameters"]
    model = f"{counts['model']}, {counts['total']:,} parameters"
    frozen = counts["total"] - counts["trained"]
    if frozen:
        model += f" ({counts['trained']:,} trained, {frozen:,} frozen)"
    yield _titled("Model", model)
    modules = (f"{name} {count:,}" for name, count in counts["modules"].items())
    yield _titled("", join_names(modules, 8))
    for name, count in counts["companions"].items():
        yield _titled("Companion", f"{name}, {count:,} frozen parameters")

    steps = plan["steps"]
    samples = plan["samples_per_update"]
    tokens = plan["tokens_per_update"]
    if tokens:
        yield _titled("Update", f"{samples:,} samples x {tokens // samples:,} = {tokens:,} tokens")
        total = f"{_format_count(steps * tokens)} tokens"
    else:
        yield _titled("Update", f"{samples:,} samples")
        total = f"{_format_count(steps * samples)} samples"
    lengths = [f"{steps:,} steps", total]
    if plan["epochs"]:
        epochs = _format_number(plan["epochs"])
        lengths.append(f"{epochs} epochs of {plan['samples_in_dataset']:,} samples")
    yield _titled("Length", " = ".join(lengths))


def _format_rates(rates: Mapping[str, RateCurve]) -> Iterator[str]:
    """Describes and draws the learning rates. Parameter groups with equal rates share a chart."""
    names_by_curve: dict[tuple[tuple[int, float], ...], list[str]] = {}
    for name, curve in rates.items():
        names_by_curve.setdefault(tuple(curve), []).append(name)
    for number, (points, names) in enumerate(names_by_curve.items()):
        steps, values = zip(*points, strict=True)
        highest = max(values)
        is_constant = min(values) == highest
        if is_constant:
            course = f"{highest:.3g} throughout"
        else:
            course = f"{values[0]:.3g} at first, {highest:.3g} at most, {values[-1]:.3g} at last"
        yield _titled("Rate", f"{join_names(names)}: {course}")
        if number < _MAX_CHARTS and highest > 0:
            yield from _draw_chart(steps, values, 1 if is_constant else _CHART_ROWS)
    if rates:
        yield ""


def _draw_chart(steps: Sequence[int], values: Sequence[float], rows: int) -> Iterator[str]:
    """Draws the values against the steps as a bar chart that is `rows` lines high."""
    label_width = _TITLE_WIDTH - 2
    columns = np.interp(np.linspace(1, steps[-1], _CHART_COLUMNS), steps, values)
    eighths = np.round(columns / max(values) * rows * 8).astype(int)
    for row in reversed(range(rows)):
        label = f"{max(values):.3g}" if row == rows - 1 else ""
        bars = "".join(_BARS[height] for height in np.clip(eighths - 8 * row, 0, 8))
        yield f"{label:>{label_width}} │{bars}".rstrip()
    yield f"{0:>{label_width}} └{'─' * _CHART_COLUMNS}"
    yield f"{'':{_TITLE_WIDTH}}1{steps[-1]:>{_CHART_COLUMNS - 1},}"


def _format_layout(title: str, layout: LayoutEstimate, plan: PlanResult) -> Iterator[str]:
    recompute = layout["recompute"]
    suffix = f", recompute {recompute}" if isinstance(recompute, str) else ", recompute" * recompute
    yield _titled(title, layout["layout"] + suffix)
    yield _titled("Batch", layout["batch"])
    if layout["stages"]:
        yield _titled("Stages", layout["stages"])
    seconds = layout["seconds"]
    if seconds:
        step = _format_duration(seconds["step"])
        whole_run = _format_duration(seconds["step"] * plan["steps"])
        parts = ", ".join(
            f"{name.replace('_', ' ')} {_format_duration(time)}"
            for name, time in seconds.items()
            if time and name != "step"
        )
        yield _titled("Time", f"about {whole_run}, at {step} a step ({parts})")
    yield from _format_memory(layout, plan["hardware"])
    yield ""


def _format_memory(layout: LayoutEstimate, hardware: HardwareSummary) -> Iterator[str]:
    """Yields a layout's peak memory, and a table of memory by kind for each pipeline rank."""
    usages = layout["memory"]
    assert usages is not None  # The layouts that are shown in full have had a dry run.
    qualifier = "at least" if usages[0]["activations"] is None else "about"
    summary = f"{qualifier} {format_bytes(layout['peak'])} on a rank"
    if layout["fits"] is not None:
        assert hardware["memory"] and hardware["usable"]
        verdict = "fits" if layout["fits"] else "does not fit"
        summary += f": it {verdict} in {format_bytes(hardware['memory'])}, of which "
        summary += f"{format_bytes(hardware['usable'])} is usable"
    yield _titled("Memory", summary)

    parts = [
        part
        for part in _MEMORY_PARTS
        if part not in _PARTS_SHOWN_IF_USED or any(usage[part] for usage in usages)
    ]
    rows = [["ranks", *(part.replace("_", " ") for part in parts)]]
    ranks_per_row = hardware["devices"] // len(usages)
    for number, usage in enumerate(usages):
        first = number * ranks_per_row
        ranks = f"{first}-{first + ranks_per_row - 1}" if ranks_per_row > 1 else str(first)
        sizes = (usage[part] for part in parts)
        rows.append([ranks, *("?" if size is None else format_bytes(size) for size in sizes)])
    for line in _format_table(rows, left_aligned=0):
        yield " " * (_TITLE_WIDTH - 2) + line


def _format_ranking(
    ranking: RankingResult, plan: PlanResult, words: Sequence[str]
) -> Iterator[str]:
    hardware = plan["hardware"]
    devices = f"{hardware['devices']:,} x {hardware['name']}"
    if hardware["memory"]:
        devices += f" with {format_bytes(hardware['memory'])}"
    layouts = ranking["layouts"]
    if layouts:
        yield _titled("Layouts", f"The fastest that fit on {devices}")
        yield from _format_ranking_table(layouts)
    else:
        yield _titled("Layouts", f"None for {devices}: {ranking['why_none']}")
    for overrides, cause in list(ranking["refused"].items())[:_MAX_REFUSALS]:
        yield _titled("Left out", f"{overrides}: {cause.splitlines()[0]}")
    yield ""
    if not layouts:
        return
    best = layouts[0]
    yield from _format_layout("Best", best, plan)
    hosts = math.ceil(hardware["devices"] / hardware["devices_per_host"])
    if hosts > 1:
        yield f"To train so on {hosts} hosts, add --hosts FILE or --slurm to this:"
    else:
        yield "To train so:"
    yield f"  oarlock train {shlex.join([*words, *best['overrides']])}"
    yield ""


def _format_ranking_table(layouts: list[RankedEstimate]) -> Iterator[str]:
    rows = [["step", "compute", "in hosts", "between", "bubble", "memory", "overrides"]]
    for layout in layouts:
        assert layout["seconds"] is not None  # There is no ranking without a cost model.
        *parts, step = map(_format_duration, layout["seconds"].values())
        mark = "~" if layout["memory"] is None else ""
        memory = mark + format_bytes(layout["peak"])
        rows.append([step, *parts, memory, " ".join(layout["overrides"])])
    yield from _format_table(rows, left_aligned=6)
    if any(layout["memory"] is None for layout in layouts):
        yield "  ~ is from formulas. For a closer figure, plan with that line's overrides."


def _assumptions(hardware: HardwareSummary) -> Iterator[str]:
    """Yields the pieces of a paragraph that says what the estimates assume."""
    yield "Nothing was measured. Memory is that of tensors in a training step, by the CPU's"
    yield "kernels and without evaluation or saving."
    if hardware["memory"]:
        yield f"{1 - USABLE_SHARE:.0%} of a device is left for all else."
    yield f"Time is for {hardware['name']} at {hardware['efficiency']:.0%} of"
    yield f"{hardware['flops'] / 1e12:.4g} TFLOP/s, with data that is ready in time."
    if hardware["devices"] > 1:
        yield f"A host has {hardware['devices_per_host']} devices. Each sends"
        yield f"{hardware['within_host'] / 1e9:.4g} GB/s within it and"
        yield f"{hardware['between_hosts'] / 1e9:.4g} GB/s to other hosts. Computation hides up to"
        yield f"{MAX_OVERLAP:.0%} of the traffic of weights and gradients."
    yield "For other hardware, see oarlock plan --help."


def _titled(title: str, text: str) -> str:
    """Returns the text wrapped to the terminal's width, with the title in its left margin."""
    return textwrap.fill(
        text,
        _WIDTH,
        initial_indent=title.ljust(_TITLE_WIDTH),
        subsequent_indent=" " * _TITLE_WIDTH,
        break_on_hyphens=False,
        break_long_words=False,
    )


def _format_table(rows: list[list[str]], left_aligned: int) -> Iterator[str]:
    """Aligns all columns to the right, except the one with the index `left_aligned`."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = [cell.rjust(width) for cell, width in zip(row, widths, strict=True)]
        cells[left_aligned] = row[left_aligned].ljust(widths[left_aligned])
        yield f"  {'  '.join(cells)}".rstrip()


def _format_count(count: float) -> str:
    """Returns a count such as "12,288" or "1.5 billion"."""
    for size, word in ((1e12, "trillion"), (1e9, "billion"), (1e6, "million")):
        if count >= size:
            return f"{count / size:.3g} {word}"
    return f"{count:,.0f}"


def _format_duration(seconds: float) -> str:
    """Returns a time such as "90 s" or "2.5 h". Minutes, hours and days are used from 2 up."""
    if not seconds:
        return "0"
    for unit, size in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{_format_number(seconds / size)} {unit}"
    if seconds >= 1:
        return f"{_format_number(seconds)} s"
    return f"{_format_number(seconds / 1e-3)} ms"


def _format_number(number: float) -> str:
    """Returns a number to three digits, or as a whole number if it is larger."""
    return f"{number:.3g}" if number < 999 else f"{number:,.0f}"
