"""A configuration's keys, which are taken one by one, and the settings that they become."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, TypeAdapter, ValidationError

from oarlock.errors import InputError, describe_validation_error
from oarlock.settings.ds_config import keys
from oarlock.settings.ds_config.translation import Translation, shown
from oarlock.settings.reading.formats import parse_word
from oarlock.settings.reading.interpolation import escaped
from oarlock.settings.reading.layers import Layers
from oarlock.settings.schema.base import Number
from oarlock.settings.trees import ABSENT, Assignment, flatten, overlaps, within

AUTO = "auto"
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False), Number]


class Sheet:
    def __init__(self, config: dict[str, Any], layers: Layers, result: Translation) -> None:
        self.config = config
        self.layers = layers
        self.result = result
        self.left = {key: v for key, v in flatten(config).items() if v is not None and v != {}}
        self.known: list[str] = []
        self.auto: list[str] = []
        self.unused: list[str] = []
        self._written: set[str] = set()
        self._levels = dict(layers.levels)
        named = [level for key, level in self._levels.items() if key.startswith("ds_config")]
        self._named_at = self._levels.get("ds_config.file", min(named, default=1))

    def take(self, key: str, kind: Any) -> Any:
        """Its value, `auto`, or None if it is not there."""
        self.known.append(key)
        value = self.left.pop(key, None)
        value = value.strip() if isinstance(value, str) else value
        if isinstance(value, str) and value.lower() == AUTO:
            self.auto.append(key)
            return AUTO
        try:
            return None if value is None else TypeAdapter(kind).validate_python(value)
        except ValidationError as error:
            raise InputError(
                describe_validation_error(f"ds_config.{key}", value, error.errors()[0])
            ) from None

    def given(self, key: str, kind: Any) -> Any:
        value = self.take(key, kind)
        return None if value == AUTO else value

    def parameters(self, section: str) -> dict[str, Any]:
        prefix = f"{section}.params."
        names = [key for key in self.left if key.startswith(prefix) and not keys.is_tuning(key)]
        if f"{prefix}type" in names:
            raise InputError(f"ds_config.{prefix}type is no parameter. Give it as {section}.type.")
        found = {key.removeprefix(prefix): self.take(key, Any) for key in names}
        return {name: _unquoted(value) for name, value in found.items()}

    def now(self, key: str) -> Any:
        value = within(self.layers.tree, tuple(key.split(".")))
        return None if value is ABSENT else value

    def level(self, key: str) -> int:
        """Of the last layer that set the key, or something above or below it."""
        levels = self._levels.items()
        related = (n for k, n in levels if overlaps(key.split("."), k.split(".")))
        return max(related, default=0)

    def gives_way(self, key: str, source: str) -> bool:
        return self.level(key) >= max(self._named_at, self.level(f"ds_config.{source}"))

    def set(self, key: str, value: Any, source: str, why: str | None = None) -> bool:
        if self.gives_way(key, source):
            if self.now(key) != value:
                why = f"as the settings have it, not {shown(value)} from {source}"
                self.result.rows[key] = (self.now(key), why)
            return False
        self.layers.add(Assignment(tuple(key.split(".")), escaped(value), Path()), self._written)
        self.result.rows[key] = (value, why or source)
        return True


def _unquoted(value: Any) -> Any:
    """Templates often leave numbers and booleans in quotes."""
    if isinstance(value, list):
        return [_unquoted(item) for item in value]
    return parse_word(value) if isinstance(value, str) else value


def refusal(key: str, reason: str) -> InputError:
    return InputError(
        f"ds_config.{key} changes the mathematics, and has no equivalent: {reason}. "
        f"To train without it, add ds_config.{key}=null."
    )
