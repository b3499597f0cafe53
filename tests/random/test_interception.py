"""PyTorch's compiler and tables keep working while its functions are patched."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from oarlock.compat import interception
from oarlock.patching import Patch, Patches
from oarlock.random import stateless
from oarlock.random.attention import attention_with_dropout


class Draws:
    """Keyed stand-ins that count their draws, which compiled code does only if it traced them."""

    def __init__(self):
        self.keys = torch.arange(3, dtype=torch.int32)
        self.count = 0

    def patches(self):
        def dropout(x, p=0.5, training=True, inplace=False):
            self.count += 1
            keys = self.keys[:1].expand(x.shape[0]) + self.count
            return x * stateless.keep_mask(keys, x.shape[1:], p)

        def attend(query, key, value, mask, p, is_causal):
            self.count += 1
            keys = self.keys + self.count
            return attention_with_dropout(query, key, value, mask, p, is_causal, None, False, keys)

        interception.prime_function_tables()
        stand_ins = [Patch(F, "dropout", dropout), Patch(F, "scaled_dot_product_attention", attend)]
        return Patches(stand_ins + interception.multi_head_attention_patches())


def assert_compiled_draws_are_eager_ones(function, compiled, x, count):
    draws = Draws()
    patches = draws.patches()
    for _ in range(2):
        draws.keys = draws.keys + 100
        results = []
        for run in function, compiled:
            draws.count = 0
            with patches:
                output = run(x)
            assert draws.count == count
            results.append((output, torch.autograd.grad(output.sin().sum(), x)))
        torch.testing.assert_close(*results)


@pytest.mark.parametrize("need_weights", [False, pytest.param(True, marks=pytest.mark.long)])
def test_the_compiler_traces_the_draws_of_multi_head_attention(need_weights):
    attention = nn.MultiheadAttention(8, 2, dropout=0.3)
    padding = torch.arange(5) > torch.tensor([[4], [2], [3]])

    def attend(x):
        return attention(x, x, x, padding, need_weights)[0]

    x = torch.randn(5, 3, 8, requires_grad=True)
    compiled = torch.compile(attend, backend="aot_eager", fullgraph=True)
    compiled(x)  # What was compiled without the patches must not be used under them.
    assert_compiled_draws_are_eager_ones(attend, compiled, x, count=1)


@pytest.mark.long
def test_the_compiler_traces_the_draws_of_a_transformer():
    model = nn.Transformer(8, 2, 1, 1, 16)
    mask = nn.Transformer.generate_square_subsequent_mask(5)

    def run(x):
        return model(x, x * 2, tgt_mask=mask, tgt_is_causal=True)

    x = torch.randn(5, 3, 8, requires_grad=True)
    compiled = torch.compile(run, backend="aot_eager", fullgraph=True, dynamic=True)
    assert_compiled_draws_are_eager_ones(run, compiled, x, count=10)


def test_a_padding_mask_of_the_wrong_shape_is_still_refused():
    x = torch.randn(5, 3, 8)
    with Draws().patches(), pytest.raises(AssertionError, match=r"\[3, 5\], but has \[5, 3\]"):
        nn.MultiheadAttention(8, 2)(x, x, x, torch.zeros(5, 3, dtype=torch.bool))


def test_the_compiler_is_working_only_in_its_own_calls():
    answers = {}

    def backend(graph, example_inputs):
        answers["backend"] = interception.is_compiler_working()
        return graph

    @torch.compiler.disable
    def after_a_graph_break():
        answers["graph break"] = interception.is_compiler_working()

    def function(x):
        answers["traced"] = interception.is_compiler_working()
        x = x + 1
        after_a_graph_break()
        return x

    torch.compile(function, backend=backend)(torch.ones(2))
    answers["eager"] = interception.is_compiler_working()
    assert answers == {"backend": True, "traced": False, "graph break": False, "eager": False}


@pytest.mark.long
def test_tables_are_right_even_if_the_compiler_is_imported_under_patches():
    script = """
import sys, torch, torch.nn.functional as F
from oarlock.compat import interception
from oarlock.patching import Patch, Patches

calls = []
rand = torch.rand

def dropout(x):
    calls.append(torch.compiler.is_dynamo_compiling())
    return x * 2

patches = Patches([Patch(F, "dropout", dropout), Patch(torch, "rand", lambda n: rand(n))])
interception.prime_function_tables()
assert "torch._dynamo" not in sys.modules
with patches:
    with torch.device("meta"):
        assert torch.rand(2).is_meta
    import torch._dynamo
    interception.prime_function_tables()
interception.prime_function_tables()
with patches:
    torch.compile(lambda x: F.dropout(x), backend="eager", fullgraph=True)(torch.ones(2))
assert calls == [True], calls
torch.compile(lambda n: torch.rand(n) + 1, backend="eager", fullgraph=True)(2)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
