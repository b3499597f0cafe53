"""The state of a translation from DeepSpeed while it runs, and the report that it leaves."""

import json
import logging
import textwrap
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from oarlock.errors import InputError, describe_validation_error
from oarlock.settings.ds_config import keys
from oarlock.settings.reading.formats import parse_scalar
from oarlock.settings.reading.interpolation import escape_references
from oarlock.settings.reading.layers import LayerStack
from oarlock.settings.schema import Settings
from oarlock.settings.trees import ABSENT, Assignment, flatten, keys_overlap, value_at

log = logging.getLogger(__name__)

# In a DeepSpeed configuration, this value leaves the choice to the other settings.
AUTO = "auto"


@dataclass
class Translation:
    """The report of a translation, which ends up in `settings.ds_config`. `str` formats it.

    Attributes:
        source: The name of the DeepSpeed file, or "ds_config" for an inline block.
        rows: For each setting, its value and the reason for that value.
        remarks: Further lines, which list the keys that were "auto" or unused.
        samples_per_rank: The batch size of each rank, if no global batch size was given.
        accumulation_steps: `gradient_accumulation_steps`, if `batch.micro` has to be worked out
            from it once the number of ranks is known.
    """

    source: str
    rows: dict[str, tuple[object, str]] = field(default_factory=dict)
    remarks: list[str] = field(default_factory=list)
    samples_per_rank: int | None = None
    accumulation_steps: int | None = None

    def __str__(self) -> str:
        lines = [f"{self.source} is translated:"]
        for key, (value, reason) in self.rows.items():
            setting = f"{key}={_format_value(value)}"
            lines.append(f"  {setting:41} {reason}")
        for remark in self.remarks:
            lines += textwrap.wrap(remark, 100, initial_indent="  ", subsequent_indent="    ")
        return "\n".join(lines)


def fit_batch_to_ranks(settings: Settings, data_ranks: int, saved_size: int | None = None) -> None:
    """Finishes the translation of the batch size, once the number of ranks is known.

    DeepSpeed can give the batch for each rank, and `batch.size` is global. This does nothing for
    settings without a `ds_config`.

    Args:
        settings: The settings, whose `batch` is changed in place.
        data_ranks: The number of data-parallel ranks.
        saved_size: The batch size of the run that is being resumed, which is then kept.
    """
    translation = settings.ds_config
    if not isinstance(translation, Translation):
        return
    batch = settings.batch
    per_rank = translation.samples_per_rank
    if per_rank is not None:
        batch.size = per_rank * data_ranks
        translation.rows["batch.size"] = (batch.size, f"{per_rank} samples for each rank")
        if saved_size is not None and saved_size != batch.size:
            log.info(
                "batch.size stays %d, as in the saved run. Override it to make it %d.",
                saved_size,
                batch.size,
            )
            batch.size = saved_size
            translation.samples_per_rank = None
    if translation.accumulation_steps is not None:
        micro_batches = data_ranks * translation.accumulation_steps
        batch.micro = -(-batch.size // micro_batches)  # Rounds up.
        translation.rows["batch.micro"] = (batch.micro, "gradient_accumulation_steps")


class Translator:
    """Hands out the keys of a DeepSpeed configuration, and writes the settings that they become.

    Attributes:
        config: The whole configuration.
        layers: The settings, into which the translation is written.
        result: The report so far.
        remaining: The configuration's values that have not been read yet, by their dotted keys.
        known_keys: The keys that have been asked for, whether or not the configuration has them.
        auto_keys: The keys whose value was "auto".
        unused_keys: The keys that have no effect, some with a note in brackets.
    """

    def __init__(self, config: dict[str, Any], layers: LayerStack, result: Translation) -> None:
        self.config = config
        self.layers = layers
        self.result = result
        self.remaining = {
            key: value
            for key, value in flatten(config).items()
            if value is not None and value != {}
        }
        self.known_keys: list[str] = []
        self.auto_keys: list[str] = []
        self.unused_keys: list[str] = []
        self._written: set[str] = set()
        # A copy, so that the translation's own writes do not count as the user's.
        self._layer_numbers = dict(layers.layer_numbers)
        own = [number for key, number in self._layer_numbers.items() if key.startswith("ds_config")]
        self._config_layer = self._layer_numbers.get("ds_config.file", min(own, default=1))

    def read_or_auto(self, key: str, annotation: Any) -> Any:
        """Consumes a key, and returns its value as `annotation`, or `AUTO`, or None if absent."""
        self.known_keys.append(key)
        value = self.remaining.pop(key, None)
        if value is None:
            return None
        if isinstance(value, str):
            value = value.strip()
            if value.lower() == AUTO:
                self.auto_keys.append(key)
                return AUTO
        try:
            return TypeAdapter(annotation).validate_python(value)
        except ValidationError as error:
            message = describe_validation_error(f"ds_config.{key}", value, error.errors()[0])
            raise InputError(message) from None

    def read(self, key: str, annotation: Any) -> Any:
        """Consumes a key, and returns its value as `annotation`, or None if absent or "auto"."""
        value = self.read_or_auto(key, annotation)
        return None if value == AUTO else value

    def read_params(self, section: str) -> dict[str, Any]:
        """Consumes and returns the `params` of the optimizer or the scheduler."""
        prefix = f"{section}.params."
        found = [
            key for key in self.remaining if key.startswith(prefix) and not keys.is_tuning(key)
        ]
        if f"{prefix}type" in found:
            raise InputError(f"ds_config.{prefix}type is no parameter. Give it as {section}.type.")
        return {key.removeprefix(prefix): _unquote(self.read_or_auto(key, Any)) for key in found}

    def current(self, key: str) -> Any:
        """Returns the value that the setting `key` has now, or None if it has none."""
        value = value_at(self.layers.tree, tuple(key.split(".")))
        return None if value is ABSENT else value

    def last_layer(self, key: str) -> int:
        """Returns the number of the last layer that set `key`, or 0 if none did.

        Setting a section that contains `key`, or a key inside it, counts too.
        """
        numbers = (
            number
            for other, number in self._layer_numbers.items()
            if keys_overlap(key.split("."), other.split("."))
        )
        return max(numbers, default=0)

    def is_overridden(self, key: str, source: str) -> bool:
        """Returns whether the user's own value of `key` wins over DeepSpeed's key `source`.

        It wins if it was set in the same layer as `source`, or in a later one.
        """
        source_layer = max(self._config_layer, self.last_layer(f"ds_config.{source}"))
        return self.last_layer(key) >= source_layer

    def write(self, key: str, value: object, source: str, reason: str | None = None) -> bool:
        """Sets the setting `key` unless the user's own value wins, and returns whether it did.

        Args:
            key: The setting.
            value: Its value.
            source: The DeepSpeed key that the value comes from.
            reason: The text for the report, which is `source` by default.
        """
        if self.is_overridden(key, source):
            if self.current(key) != value:
                reason = f"as the settings have it, not {_format_value(value)} from {source}"
                self.result.rows[key] = (self.current(key), reason)
            return False
        assignment = Assignment(tuple(key.split(".")), escape_references(value), Path())
        self.layers.assign(assignment, self._written)
        self.result.rows[key] = (value, reason or source)
        return True


def unsupported_error(key: str, reason: str) -> InputError:
    """Returns the error for a DeepSpeed key that changes the result and cannot be translated."""
    return InputError(
        f"ds_config.{key} changes the mathematics, and has no equivalent: {reason}. "
        f"To train without it, add ds_config.{key}=null."
    )


def _unquote(value: object) -> object:
    """Parses the numbers and booleans that templates often leave in quotes."""
    if isinstance(value, list):
        return [_unquote(item) for item in value]
    return parse_scalar(value) if isinstance(value, str) else value


def _format_value(value: object) -> str:
    """Returns a value as it would be written in an override."""
    if isinstance(value, str):
        return value
    return json.dumps(value, separators=(",", ":"), default=str)
