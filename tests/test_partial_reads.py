"""A rank reads its own part of a mapped weight, and no more."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from oarlock.checkpoint.weight_map import MappedWeights
from oarlock.checkpoint.weights import TensorWeights
from oarlock.mesh.parts import Part, Piece
from oarlock.settings.schema.weight_rules import WeightRule

SIZES = {"sizes": [2, 1]}
RULES = [
    {"file": "a", "model": "x", "transpose": True},
    {"file": ["a", "b"], "model": "x", **SIZES},
    {"file": "a", "model": ["x", "y"], "dim": -1, "transpose": True, **SIZES},
    {"file": ["a.{e}", "b.{e}"], "model": "x", "stack": "e", "dim": 1, "transpose": True, **SIZES},
    {"file": "a", "model": ["x.{e}", "y.{e}"], "stack": "e", **SIZES},
    {"file": ["a", "b"], "model": "x.{e}", "stack": "e", "transpose": True},
]


class Counting(TensorWeights):
    count = 0

    def read_into(self, name, part):
        self.count += sum(piece.tensor.numel() for piece in part.pieces)
        super().read_into(name, part)


@pytest.mark.parametrize("rule", RULES)
@given(data=st.data())
def test_any_box_of_a_mapped_weight_is_read_alone(rule, data):
    rule = WeightRule.model_validate(rule)
    sizes = rule.sizes if len(rule.model) > 1 else [3]
    whole = {}
    for pattern, size in zip(rule.model, sizes, strict=True):
        shape = [6, 6]
        shape[rule.dim] = 2 * size
        shape = [3, *shape] if rule.stack and "{e}" not in pattern else shape
        whole |= {pattern.format(e=e): torch.randn(shape) for e in range(3)}
    file = MappedWeights(TensorWeights(whole), [rule], to_model=False)
    source = Counting({name: file.read(name) for name in file.forms})
    name = data.draw(st.sampled_from(sorted(whole)))
    starts = [data.draw(st.integers(0, size - 1)) for size in whole[name].shape]
    left = [size - start for size, start in zip(whole[name].shape, starts, strict=True)]
    piece = Piece(tuple(starts), torch.zeros([data.draw(st.integers(1, most)) for most in left]))
    part = Part(whole[name].shape, piece.tensor, [piece])
    MappedWeights(source, [rule], to_model=True).read_into(name, part)
    assert torch.equal(piece.tensor, piece.within(whole[name]))
    assert source.count == piece.tensor.numel()
