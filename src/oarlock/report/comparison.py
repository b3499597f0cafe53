"""The settings of runs, side by side."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from oarlock.report.words import shortened, without_secrets
from oarlock.settings import Settings, to_data
from oarlock.settings.schema.section import Section

Row = tuple[str, list[str | None]]


def compare(settings: Sequence[Mapping[str, Any]]) -> dict[str, list[Row]]:
    """Keys that `differ`, with each run's value. The rest, as `chosen` or left at a `default`."""
    defaults = dict(_flat(_defaults(Settings)))
    flats = [dict(_flat(one)) for one in settings]
    # The keys of a section stay together, whichever run has them.
    keys = list(dict.fromkeys(key for flat in flats for key in flat))
    sections = list(dict.fromkeys(key.partition(".")[0] for key in keys))
    table: dict[str, list[Row]] = {"differ": [], "chosen": [], "default": []}
    for key in sorted(keys, key=lambda key: sections.index(key.partition(".")[0])):
        # A run whose settings are lost differs in nothing.
        known = [flat.get(key) for flat in flats if flat]
        if any(repr(value) != repr(known[0]) and value != known[0] for value in known):
            table["differ"].append((key, [_spelt(key, flat.get(key)) for flat in flats]))
        else:
            kind = "default" if defaults.get(key) == known[0] else "chosen"
            table[kind].append((key, [_spelt(key, known[0])]))
    return table


def _defaults(section: type[Section]) -> dict[str, Any]:
    found = {}
    for name, field in section.model_fields.items():
        if not field.is_required():
            found[name] = to_data(field.default)
        elif isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            found[name] = _defaults(field.annotation)
    return found


def _flat(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """What is null or empty is not set."""
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        value = dict(enumerate(value))
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _flat(item, f"{key}.{name}" if key else str(name))
    elif value is not None and value != []:
        yield key, value


def _spelt(key: str, value: Any) -> str | None:
    if value is None:
        return None
    if isinstance(value, str):
        return shortened(without_secrets(value, key), 500) or '""'
    return shortened(without_secrets(json.dumps(value, ensure_ascii=False, default=str)), 500)
