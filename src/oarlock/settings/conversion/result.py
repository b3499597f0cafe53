"""The result of a conversion: the settings, and what has not carried over into them."""

import textwrap
from dataclasses import dataclass, field
from typing import Any

from oarlock.settings.reading.formats import dump_yaml
from oarlock.settings.reading.interpolation import escape_references
from oarlock.settings.schema import Settings
from oarlock.settings.trees import map_leaves, merge_trees, nest

_WIDTH = 98


@dataclass
class Conversion:
    """The settings that another trainer's config means.

    Attributes:
        file_name: The name of that config's file.
        trainer: The name of the trainer.
        settings: The content of the settings file.
        differences: A sentence for each way in which the mathematics differs.
        unknown_keys: The keys that the translation does not know, some with a suggestion.
        unused_keys: The keys that have no counterpart, and do not change the mathematics.
        missing_paths: The files that the settings name, and that do not exist here.
    """

    file_name: str
    trainer: str
    settings: dict[str, Any] = field(default_factory=dict)
    differences: list[str] = field(default_factory=list)
    unknown_keys: list[str] = field(default_factory=list)
    unused_keys: list[str] = field(default_factory=list)
    missing_paths: list[str] = field(default_factory=list)

    def set(self, key: str, value: object) -> None:
        """Writes the setting at a dotted key."""
        escaped = map_leaves(value, escape_references)
        self.settings = merge_trees(self.settings, nest(tuple(key.split(".")), escaped))

    def as_yaml(self) -> str:
        """Returns the settings file. Its comments keep all that may change the mathematics."""
        title = f"Converted from {self.file_name!r}, a config of {self.trainer}."
        comments = [f"# {line}" for line in [title, *self._caveats()]]
        keys = [key for key in ("extends", *Settings.model_fields) if key in self.settings]
        ordered = {key: self.settings[key] for key in keys}
        return "\n".join(comments) + "\n" + dump_yaml(ordered, compact=True)

    def report(self) -> str:
        """Returns the text that names every key without a counterpart, and every difference."""
        lines = self._caveats()
        lines += _section("No counterpart, and no effect on the mathematics:", self.unused_keys)
        lines += _section("Not found from the working directory:", self.missing_paths)
        return "\n".join(lines)

    def _caveats(self) -> list[str]:
        lines = ["What differs in the mathematics:"]
        for difference in self.differences:
            lines += _wrap(difference, "- ")
        return lines + _section("Unknown, and left out. Check what they do:", self.unknown_keys)


def _section(title: str, names: list[str]) -> list[str]:
    return [title, *_wrap(", ".join(dict.fromkeys(names)), "  ")] if names else []


def _wrap(text: str, first_indent: str) -> list[str]:
    return textwrap.wrap(
        " ".join(text.split()),
        _WIDTH,
        initial_indent=first_indent,
        subsequent_indent="  ",
        break_long_words=False,
        break_on_hyphens=False,
    )
