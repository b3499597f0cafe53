"""Batches of any ordinary shape arrive as they left."""

import collections
import dataclasses
import datetime
import decimal
import enum
import json
import sys
import types
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from support.files import write

from oarlock import InputError, wire
from oarlock.readers.identity import DataIdentity
from oarlock.settings import load_settings


class Pair(NamedTuple):
    left: object
    right: object


class Kind(enum.IntEnum):
    CAT = 3


@dataclasses.dataclass(frozen=True, slots=True)
class Slotted:
    inner: object


@dataclasses.dataclass
class Doubling:
    value: int

    def __post_init__(self):
        self.value = 2 * self.value
        self.extra = "made"


class Dotted(dict):
    __getattr__ = dict.get


class Encoded(collections.UserDict):
    def __init__(self, data, native):
        super().__init__(data)
        self._native = [torch.ones(3), native]


class Boxes(torch.Tensor):
    pass


def sent(value, piece=7):
    whole = memoryview(b"".join(wire.encode(value)))
    return wire.WireDecoder(whole[n : n + piece] for n in range(0, len(whole), piece)).decode_next()


def assert_same(found, expected):
    assert type(found) is type(expected)
    if isinstance(expected, torch.Tensor):
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        assert (found.layout, found.requires_grad) == (expected.layout, expected.requires_grad)
        assert torch.equal(found.to_dense(), expected.to_dense())
    elif isinstance(expected, np.ndarray) and expected.dtype.kind in "OT":
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        assert_same(list(found.flat), list(expected.flat))
    elif isinstance(expected, np.ndarray | np.generic):
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        assert found.tobytes() == expected.tobytes()
    elif isinstance(expected, dict):
        assert_same(list(found.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, set | frozenset):
        assert found == expected
    else:
        assert repr(found) == repr(expected)


DTYPES = {
    item
    for item in vars(torch).values()
    if isinstance(item, torch.dtype) and not str(item).startswith("torch.q")
}


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_every_dtype_keeps_its_bits():
    assert {torch.bfloat16, torch.float8_e4m3fn, torch.uint64, torch.complex128} < DTYPES
    for dtype in DTYPES:
        bits = torch.randint(2 if dtype is torch.bool else 256, (3, 32), dtype=torch.uint8)
        found = sent(bits.view(dtype))
        assert found.dtype == dtype
        assert torch.equal(found.view(torch.uint8), bits)


@pytest.mark.filterwarnings("ignore:Sparse")
def test_ordinary_shapes():
    grid = torch.arange(24.0).view(2, 3, 4)
    batch = {
        "tensors": [torch.tensor(2.5), torch.empty(0, 3), grid[:, ::2, 1], grid[0, 0, 1:2]],
        "views": [grid[0, :1].expand(3, 4), grid.cfloat().mul(1j).conj(), grid[:1, 0, 0]],
        "learns": torch.ones(2, requires_grad=True),
        "sparse": [grid.to_sparse(), grid[0].to_sparse_csr(), grid[0].to_sparse_csc()],
        ("any", 1): Pair([[1], [], [2, [3.5, None]]], ("né", "\ud800", b"\xff", b"", True)),
        7: [float("nan"), -0.0, float("inf"), 2**80, 1 - 2j, bytearray(b"a"), {"tensor": [1]}],
        "numpy": [np.float32(0.1), np.str_("é"), np.bool_(True), np.arange(6)[::-2], np.ones(())],
        "objects": np.array([np.ones(2), [1], "a", None], object).reshape(2, 2),
        "texts": np.array(["a", "bc"], "T" if hasattr(np.dtypes, "StringDType") else "U"),
        "classes": [Slotted(Pair(1, 2)), Doubling(2), Kind.CAT, types.SimpleNamespace(a=1)],
        "mappings": [collections.OrderedDict(b=1, a=grid), Dotted(a=1), collections.Counter("aab")],
        "others": [{1, (2, 3)}, frozenset("a"), grid.shape, range(1, 9, 2), slice(None, 3)],
        "values": [Path("a/b"), datetime.datetime(2020, 1, 2, 3), decimal.Decimal("1.10")],
        "packed": torch.nn.utils.rnn.pack_sequence([torch.ones(3), torch.ones(2)]),
    }
    found = sent(batch)
    assert_same(found, batch)
    assert vars(found["classes"][1]) == {"value": 4, "extra": "made"}
    assert found["mappings"][1].a == 1
    assert sent(collections.defaultdict(list, a=[1]))["b"] == []
    assert sent(types.MappingProxyType({"a": 1})) == {"a": 1}
    assert sent(collections.namedtuple("Local", "x y")(1, 2)).y == 2


@pytest.mark.long
@given(
    arrays.arrays(arrays.nested_dtypes(max_leaves=3), arrays.array_shapes(min_dims=0, min_side=0))
)
def test_any_array(array):
    assert_same(sent(array), array)
    assert sent(array).flags.writeable


@given(st.permutations(range(4)))
def test_the_order_in_memory_is_kept(order):
    tensor = torch.randn(2, 3, 4, 5).permute(order)
    assert_same(sent(tensor), tensor)
    assert sent(tensor).stride() == tensor.stride()
    assert sent(tensor.numpy()).strides == tensor.numpy().strides


def test_a_large_tensor_in_large_pieces():
    tensor = torch.randn(300_000)
    assert_same(sent([tensor, tensor], piece=100_003), [tensor, tensor])


def test_a_tensor_keeps_its_class_and_attributes():
    boxes = torch.rand(3, 4).as_subclass(Boxes)
    boxes.canvas = (32, 48)
    assert_same(sent(boxes), boxes)
    assert sent(boxes).canvas == (32, 48)


def test_a_mapping_leaves_behind_private_objects():
    found = sent([Encoded({"ids": torch.arange(3)}, object()), torch.zeros(2)])
    assert (type(found[0]), found[0]._native) == (Encoded, None)
    assert_same([found[0]["ids"], found[1]], [torch.arange(3), torch.zeros(2)])


def test_what_cannot_travel_is_located():
    @dataclasses.dataclass
    class Local:
        pass

    loop = []
    loop.append(loop)
    cases = {
        r"batch\['a'\]\[1\].inner is a builtins.object, which": {"a": [0, Slotted(object())]},
        r"batch\[0\] is a .*Local, whose class is not at the top": (Local(),),
        "batch is a nested": torch.nested.nested_tensor([torch.ones(1)], layout=torch.jagged),
        "batch is a meta tensor": torch.empty(1, device="meta"),
        "batch is a numpy.ma.*MaskedArray": np.ma.array([1]),
        "batch holds itself": loop,
    }
    for message, batch in cases.items():
        with pytest.raises(InputError, match=message):
            wire.encode(batch)


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ({"object": ["subprocess:Popen", [], {}]}, "sends no such"),
        ({"member": ["pathlib:Path", "a"]}, "sends no such"),
        ({"object": ["colorsys:Color", [], {}]}, "has not imported. List .* under imports"),
        ({"array": ["|O", [1], []]}, "cannot be filled"),
    ],
)
def test_only_containers_are_made_and_no_package_is_imported(node, message, monkeypatch):
    monkeypatch.delitem(sys.modules, "colorsys", raising=False)
    text = json.dumps(node).encode()
    with pytest.raises((ValueError, InputError), match=message):
        wire.WireDecoder(
            [memoryview(len(text).to_bytes(8, "little") + text + bytes(8))]
        ).decode_next()
    assert "colorsys" not in sys.modules


def test_a_module_from_which_only_a_constant_is_taken_is_compared_too():
    write("only_constants.py", "LENGTH = 3\n")
    write("uses_them.py", "from only_constants import LENGTH\n\ndef data():\n    return [LENGTH]\n")
    settings = load_settings(write("run.yaml"), ["data.train.type=uses_them.py:data"])
    assert "The module only_constants" in DataIdentity.from_settings(settings).code
