"""The schema of a `weight_map`, whose rules convert a file's weights to a model's and back."""

import re

from pydantic import ValidationError, model_validator

from oarlock.settings.schema.base import PositiveInt, Section, StringList
from oarlock.settings.schema.errors import as_input_error

PLACEHOLDER = re.compile(r"\{([A-Za-z_]\w*)(\.\.\.)?\}")


def placeholders(pattern: str) -> set[str]:
    """Returns the names of the placeholders in a pattern, such as `n` in `blocks.{n}.weight`."""
    return {match[1] for match in PLACEHOLDER.finditer(pattern)}


class WeightRule(Section):
    """One rule that renames, concatenates, splits, stacks or transposes weights.

    In a name, `{n}` matches one part of a dotted path, and `{rest...}` matches any number of parts.

    Attributes:
        file: The names of the weights in the file.
        model: Their names in the model. If one side has several names, their tensors are the parts
            of the other side's single tensor.
        dim: The dimension of the model's tensors along which those parts are concatenated.
        sizes: The proportions of the parts along that dimension. They are equal by default.
        stack: A placeholder that only one of `file` and `model` has, such as `e` in
            `experts.{e}.up`. That side has a tensor for each value of the placeholder, and the
            other side has those tensors stacked into one.
        transpose: Whether the file holds the model's matrices transposed.
    """

    file: StringList
    model: StringList
    dim: int = 0
    sizes: list[PositiveInt] | None = None
    stack: str | None = None
    transpose: bool = False

    @model_validator(mode="after")
    def _check_reversible(self) -> "WeightRule":
        """Rejects a rule that an export could not apply backwards."""
        fewer, more = sorted([len(self.file), len(self.model)])
        if fewer != 1:
            raise ValueError("one of 'file' and 'model' should be a single name")
        if self.sizes is not None and len(self.sizes) != more:
            raise ValueError(f"'sizes' should have {more} entries, one for each name")
        for name in self.file + self.model:
            if len(PLACEHOLDER.findall(name)) > len(placeholders(name)):
                raise ValueError("a placeholder may stand once in a name")
        in_file = [placeholders(name) for name in self.file]
        in_model = [placeholders(name) for name in self.model]
        each_side_agrees = all(names == side[0] for side in (in_file, in_model) for names in side)
        on_one_side_only = in_file[0] ^ in_model[0]
        stacked = {self.stack} if self.stack else set()
        if not each_side_agrees or on_one_side_only != stacked:
            raise ValueError("all names need the same placeholders, and one side that of 'stack'")
        return self


class _WeightMapConfig(Section):
    """Holds a weight map under its usual key, so that errors name that key."""

    weight_map: list[WeightRule]


def parse_weight_rules(rules: object, owner: str = "") -> list[WeightRule]:
    """Validates a weight map that is not part of the settings. Errors name `owner.weight_map`."""
    try:
        return _WeightMapConfig.model_validate({"weight_map": rules}).weight_map
    except ValidationError as error:
        raise as_input_error(error, _WeightMapConfig, owner) from None
