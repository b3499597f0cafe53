"""The rules of a weight map."""

import re
from typing import Any

from pydantic import ValidationError, model_validator

from oarlock.settings.schema.base import Count, Names, Section
from oarlock.settings.schema.errors import as_input_error

PLACEHOLDER = re.compile(r"\{([A-Za-z_]\w*)(\.\.\.)?\}")


def placeholders(pattern: str) -> set[str]:
    return {match[1] for match in PLACEHOLDER.finditer(pattern)}


class WeightRule(Section):
    """In names, `{n}` stands for one part of a path and `{rest...}` for any number."""

    file: Names
    model: Names
    dim: int = 0
    sizes: list[Count] | None = None
    stack: str | None = None
    transpose: bool = False

    @model_validator(mode="after")
    def _is_reversible(self) -> "WeightRule":
        counts = sorted(map(len, (self.file, self.model)))
        if counts[0] != 1:
            raise ValueError("one of 'file' and 'model' should be a single name")
        if self.sizes is not None and len(self.sizes) != counts[1]:
            raise ValueError(f"'sizes' should have {counts[1]} entries, one for each name")
        if any(len(PLACEHOLDER.findall(n)) > len(placeholders(n)) for n in self.file + self.model):
            raise ValueError("a placeholder may stand once in a name")
        sides = [{frozenset(placeholders(n)) for n in side} for side in (self.file, self.model)]
        stacked = {self.stack} if self.stack else set()
        if max(map(len, sides)) > 1 or sides[0].pop() ^ sides[1].pop() != stacked:
            raise ValueError("all names need the same placeholders, and one side that of 'stack'")
        return self


class _Map(Section):
    weight_map: list[WeightRule]


def parse_weight_rules(rules: Any, owner: str = "") -> list[WeightRule]:
    try:
        return _Map.model_validate({"weight_map": rules}).weight_map
    except ValidationError as error:
        raise as_input_error(error, _Map, owner) from None
