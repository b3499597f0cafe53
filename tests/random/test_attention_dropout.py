"""Attention with keyed dropout equals PyTorch's attention under the mask of `keep_mask`."""

import math
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from oarlock.compat.flops import flop_counter
from oarlock.random import stateless
from oarlock.random.attention import attention_with_dropout

P = 0.3


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def keys_for(samples):
    return torch.arange(samples, dtype=torch.int32) * 7919 - 5


def attend(query, key, value, mask=None, *, p=P, is_causal=False, scale=None, enable_gqa=False):
    keys = keys_for(max(x.shape[0] for x in (query, key, value)))
    return attention_with_dropout(query, key, value, mask, p, is_causal, scale, enable_gqa, keys)


def expected(query, key, value, mask=None, *, p=P, **options):
    """Gets the weights from PyTorch's attention, by giving it the identity for its values."""
    identity = torch.eye(key.shape[-2], dtype=key.dtype).expand(*key.shape[:-1], -1)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        weights = F.scaled_dot_product_attention(query, key, identity, mask, **options)
    if options.get("enable_gqa"):
        value = value.repeat_interleave(query.shape[-3] // value.shape[-3], -3)
    keep = stateless.keep_mask(keys_for(len(weights)), weights.shape[1:], p)
    return (weights * keep / (1 - p)) @ value


def randn(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def qkv(*batch, queries=5, keys=7, dtype=torch.float64):
    sizes = (queries, 4), (keys, 4), (keys, 3)
    return [randn(*batch, *size, dtype=dtype) for size in sizes]


def with_gradients(function, inputs, **options):
    output = function(*inputs, **options)
    grad = torch.linspace(-3, 3, output.numel()).sin().view(output.shape).to(output.dtype)
    leaves = [x for x in inputs if type(x) is torch.Tensor and x.requires_grad]
    return output, *torch.autograd.grad(output, leaves, grad)


def assert_same(inputs, function=attend, **options):
    actual = with_gradients(function, inputs, **options)
    torch.testing.assert_close(actual, with_gradients(expected, inputs, **options))


def with_hidden_rows(shape, fill):
    mask = torch.randn(shape, dtype=torch.float64)
    mask[..., 1::3, :] = fill
    return mask.requires_grad_()


CASES = {
    "3 dimensions": lambda: (qkv(3), {}),
    "4 dimensions": lambda: (qkv(3, 2), {"scale": 0.7}),
    "5 dimensions": lambda: ([*qkv(2, 3, 2), randn(2, 1, 2, 5, 7)], {}),
    "fp32": lambda: (qkv(3, 2, dtype=torch.float32), {}),
    "broadcast": lambda: ([randn(1, 2, 5, 4), randn(3, 1, 7, 4), randn(7, 3)[None]], {}),
    "transposed": lambda: ([randn(3, 6, 2, 4).transpose(1, 2) for _ in range(3)], {}),
    "causal, more keys": lambda: (qkv(3, 2), {"is_causal": True}),
    "causal, more queries": lambda: (qkv(3, 2, queries=150, keys=70), {"is_causal": True}),
    "padding": lambda: ([*qkv(3, 2), (torch.rand(3, 1, 1, 7) < 0.6).expand(3, 1, 5, 7)], {}),
    "mostly hidden": lambda: ([*qkv(3, 2), torch.rand(5, 7) < 0.1], {}),
    "rows of -inf": lambda: ([*qkv(3, 2), with_hidden_rows((3, 1, 5, 7), -math.inf)], {}),
    "rows of the minimum": lambda: ([*qkv(3, 2), with_hidden_rows((5, 7), -1e300)], {}),
    "grouped": lambda: (
        [randn(2, 6, 5, 4), randn(2, 2, 7, 4), randn(2, 3, 7, 3)],
        {"enable_gqa": True},
    ),
    "chunks of samples": lambda: ([*qkv(7, 3, queries=130, keys=140), randn(7, 1, 1, 140)], {}),
    "chunks of heads": lambda: ([*qkv(2, 5, queries=300, keys=290), randn(1, 5, 300, 290)], {}),
    "chunks of rows": lambda: (
        [*qkv(2, 2, queries=701, keys=400), with_hidden_rows((2, 1, 701, 400), -math.inf)],
        {},
    ),
    "causal chunks": lambda: (qkv(2, 3, queries=333, keys=333), {"is_causal": True}),
}


@pytest.mark.parametrize("case", CASES)
def test_the_output_and_the_gradients_are_pytorchs(case):
    inputs, options = CASES[case]()
    assert_same(inputs, **options)


@pytest.mark.filterwarnings("ignore:Lower right causal bias")
@pytest.mark.parametrize(("queries", "keys"), [(70, 200), (200, 70)])
def test_a_causal_bias_is_applied(queries, keys):
    from torch.nn.attention.bias import causal_lower_right, causal_upper_left

    for make_bias in causal_lower_right, causal_upper_left:
        assert_same([*qkv(2, 2, queries=queries, keys=keys), make_bias(queries, keys)])


@pytest.mark.parametrize(("samples", "queries", "keys"), [(0, 5, 7), (2, 0, 7), (2, 5, 0)])
def test_empty_inputs_give_zeros(samples, queries, keys):
    inputs = qkv(samples, 2, queries=queries, keys=keys)
    output, *grads = with_gradients(attend, inputs)
    assert output.shape == (samples, 2, queries, 3)
    assert not any(x.any() for x in (output, *grads))


def test_dropping_everything_gives_zeros():
    assert not any(x.any() for x in with_gradients(attend, qkv(2, 2), p=1.0))


def test_a_part_of_the_scores_has_the_mask_that_it_has_in_the_whole():
    query, key, value = qkv(3, 4, queries=6)
    whole = attend(query, key, value, torch.arange(7) < 5)
    inputs = query[1:, :, :4], key[1:, :, :5], value[1:, :, :5]
    part = attention_with_dropout(*inputs, None, P, False, None, False, keys_for(3)[1:])
    torch.testing.assert_close(part, whole[1:, :, :4])


def test_autocast_rounds_only_the_inputs_and_the_results():
    mask = torch.zeros(5, 7)
    mask[2] = torch.finfo(torch.float32).min  # This is -inf in bf16.
    inputs = [*qkv(3, 2, dtype=torch.float32), mask]
    with torch.autocast("cpu", torch.bfloat16):
        actual = with_gradients(attend, inputs)

    def rounded(*inputs):
        return expected(*(x.bfloat16().float() for x in inputs)).bfloat16()

    torch.testing.assert_close(actual, with_gradients(rounded, inputs), rtol=2**-7, atol=1e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda q, k, v: (q.float(), k, v), "same floating-point dtype"),
        (lambda q, k, v: (q, k[:, :6], v), "as long as the value"),
        (lambda q, k, v: (q, k, v, torch.ones(5, 7, dtype=torch.long)), "boolean or floating"),
        (lambda q, k, v: (q, k, v, torch.ones(5, 9, dtype=torch.bool)), "size"),
    ],
)
def test_mistakes_that_pytorch_refuses_are_refused(change, message):
    with pytest.raises(RuntimeError, match=message):
        attend(*change(*qkv(2)))


def test_second_derivatives_are_right_when_the_inputs_are_one_tensor():
    def penalty(function):
        def compute(x, mask):
            output = function(x, x, x * 2, mask)
            grads = torch.autograd.grad(output.square().sum(), [x, mask], create_graph=True)
            return torch.stack([grad.square().sum() for grad in grads])

        return compute

    inputs = [randn(2, 2, 5, 4), with_hidden_rows((5, 5), -math.inf)]
    actual = with_gradients(penalty(attend), inputs)
    torch.testing.assert_close(actual, with_gradients(penalty(expected), inputs))


def test_function_transforms_work():
    query, key, value = qkv(2, 2)
    queries = randn(3, *query.shape)

    def transformed(function):
        def loss(query):
            return function(query, key, value, is_causal=True).square().sum()

        grads = torch.func.vmap(torch.func.grad(loss))(queries)
        return grads, torch.func.jacfwd(loss)(query)

    torch.testing.assert_close(transformed(attend), transformed(expected))


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_it_can_be_recomputed(use_reentrant):
    inputs = qkv(2, 2)
    checkpoint(attend, *inputs, use_reentrant=use_reentrant).sum().backward()
    grads = torch.autograd.grad(expected(*inputs).sum(), inputs)
    torch.testing.assert_close([x.grad for x in inputs], list(grads))


def test_it_compiles_to_one_operator_for_all_lengths():
    graphs = []

    def backend(graph, example_inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, example_inputs)

    compiled = torch.compile(attend, backend=backend, fullgraph=True, dynamic=True)
    for length, stance in (9, "default"), (600, "fail_on_recompile"):
        inputs = [*qkv(2, 5, queries=length, keys=length), randn(5, length, length)]
        with torch.compiler.set_stance(stance):
            assert_same(inputs, compiled)
    assert "oarlock.attention_with_dropout" in graphs[-1].code


def test_it_needs_no_values_and_counts_its_flops():
    inputs = [torch.empty(2, 3, 10**6, 8, device="meta", requires_grad=True) for _ in range(3)]
    keys = keys_for(2).to("meta")
    with flop_counter() as counter:
        attention_with_dropout(*inputs, None, P, False, None, False, keys).sum().backward()
    assert all(x.grad.shape == x.shape for x in inputs)
    assert counter.get_total_flops() == 7 * 2 * (2 * 3 * 10**12 * 8)


def test_no_tensor_is_quadratic_in_the_length():
    length = 2048
    inputs = qkv(1, 1, queries=length, keys=length, dtype=torch.float32)
    mask = (torch.arange(length) < 2000).expand(1, 1, length, length)
    saved = []
    with (
        torch.profiler.profile(profile_memory=True) as profile,
        torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x),
    ):
        attend(*inputs, mask).sum().backward()
    assert 2**19 <= max(event.self_cpu_memory_usage for event in profile.events()) <= 2**21
    assert sum(x.untyped_storage().nbytes() for x in saved) < 64 * length


def test_the_accelerators_chunks_and_16_bit_products_agree_with_the_cpus(monkeypatch):
    inputs = [*qkv(2, 3, queries=600, keys=600, dtype=torch.bfloat16), randn(600, 600).float()]
    on_cpu = with_gradients(attend, inputs, is_causal=True)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    actual = with_gradients(attend, inputs, is_causal=True)
    assert not torch.equal(actual[0], on_cpu[0])
    torch.testing.assert_close(actual, on_cpu, rtol=0.03, atol=0.05)


def test_eager_attention_does_not_import_the_compiler():
    script = """
import sys, torch
from oarlock.random.attention import attention_with_dropout
x = torch.randn(2, 2, 5, 4, requires_grad=True)
keys = torch.arange(2).int()
attention_with_dropout(x, x, x, x[0, 0, :, :1], 0.1, False, None, True, keys).sum().backward()
assert not {"torch._dynamo", "sympy"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
