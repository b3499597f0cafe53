"""A rank reads its own part of a mapped weight, and no more."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from oarlock.checkpoint.weights.lazy import LazyWeights, lazy_tensors
from oarlock.checkpoint.weights.sources import TensorWeights
from oarlock.checkpoint.weights.weight_map import MappedWeights
from oarlock.distributed.shards import LocalShard, ShardPiece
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
    source = Counting({name: file.read(name) for name in file.meta_tensors})
    name = data.draw(st.sampled_from(sorted(whole)))
    starts = [data.draw(st.integers(0, size - 1)) for size in whole[name].shape]
    left = [size - start for size, start in zip(whole[name].shape, starts, strict=True)]
    piece = ShardPiece(
        tuple(starts), torch.zeros([data.draw(st.integers(1, most)) for most in left])
    )
    part = LocalShard(whole[name].shape, piece.tensor, [piece])
    MappedWeights(source, [rule], to_model=True).read_into(name, part)
    assert torch.equal(piece.tensor, piece.view_in(whole[name]))
    assert source.count == piece.tensor.numel()


@pytest.mark.parametrize(
    "convert",
    [
        lambda a, b: torch.cat([a, b], 1),
        lambda a, b: torch.stack([a, b]).transpose(1, 2).contiguous(),
        lambda a, b: torch.cat([a.T, b.T]).chunk(3)[1].float(),
        lambda a, b: torch.stack([a, b], -1).permute(2, 0, 1).split(1)[1].squeeze(0),
    ],
)
@given(data=st.data())
def test_any_box_of_a_lazily_converted_weight_is_read_alone(convert, data):
    tensors = {"a": torch.randn(4, 6), "b": torch.randn(4, 6)}
    source = Counting(tensors)
    whole = convert(**tensors)
    lazy = LazyWeights({"x": convert(**lazy_tensors(source))})
    starts = [data.draw(st.integers(0, size - 1)) for size in whole.shape]
    left = [size - start for size, start in zip(whole.shape, starts, strict=True)]
    piece = ShardPiece(
        tuple(starts), torch.zeros([data.draw(st.integers(1, most)) for most in left])
    )
    lazy.read_into("x", LocalShard(whole.shape, piece.tensor, [piece]))
    assert torch.equal(piece.tensor, piece.view_in(whole))
    assert source.count == piece.tensor.numel()


def test_a_conversion_that_cannot_be_traced_still_gives_its_values():
    def interleaved(weight):
        return weight.reshape(2, 2, 6).transpose(0, 1).reshape(4, 6).neg()

    weight = torch.randn(4, 6)
    lazy = lazy_tensors(TensorWeights({"a": weight}))["a"]
    assert torch.equal(LazyWeights({"x": interleaved(lazy)}).read("x"), interleaved(weight))
