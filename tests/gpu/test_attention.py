"""Attention on a GPU: right for packed documents, and with no tensor of `length x length`."""

import functools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support import models
from support.matrix import SUBJECTS, decoder
from support.processes import on_ranks
from support.traces import _trace_here, assert_same, plain_loop, traced
from torch.nn.attention.flex_attention import create_block_mask
from torch.overrides import TorchFunctionMode

import oarlock.nn
from oarlock import compat
from oarlock.nn import DocumentMask, document_mask


def packed(length, starts, samples=4):
    """The first rows are one document, lone tokens, and two documents whose tokens are mixed."""
    torch.manual_seed(length)
    documents = (torch.rand(samples, length) < starts / length).cumsum(1)
    documents[0] = 7
    documents[1] = torch.arange(length)
    documents[2] = torch.randint(2, (length,))
    return documents


def allowed_by(documents, causal):
    same = documents[:, :, None] == documents[:, None, :]
    return same.tril() if causal else same


def by_definition(query, key, value, documents, causal):
    key, value = (x.repeat_interleave(2, 1) for x in (key, value))
    scores = query @ key.mT / query.shape[-1] ** 0.5
    return (
        scores.masked_fill(~allowed_by(documents, causal)[:, None], -torch.inf).softmax(-1) @ value
    )


def results(attend, tensors, documents):
    """Returns the output, and the gradients of queries, keys and values."""
    *inputs, gradient = [x.detach().requires_grad_() for x in tensors]
    output = attend(*inputs, documents)
    return [
        x.detach().cpu().double() for x in (output, *torch.autograd.grad(output, inputs, gradient))
    ]


def tensors_for(length, size, samples=4):
    return [
        torch.randn(samples, heads, length, size, dtype=torch.float64) for heads in (4, 2, 2, 4)
    ]


@pytest.fixture
def bands():
    """Counts the calls that take the way without FlexAttention."""
    plain = DocumentMask._attend_in_bands
    with mock.patch.object(
        DocumentMask, "_attend_in_bands", autospec=True, side_effect=plain
    ) as calls:
        yield calls


@pytest.mark.parametrize(
    ("dtype", "size", "causal", "rows", "takes_flex"),
    [
        (torch.float32, 16, True, slice(None), True),
        (torch.float32, 16, False, slice(3, 4), True),
        (torch.float32, 8, False, slice(None), False),
        (torch.float64, 16, True, slice(None), False),
    ],
)
def test_packed_documents_get_the_definition(dtype, size, causal, rows, takes_flex, bands):
    documents = packed(150, 3)[rows]
    tensors = tensors_for(150, size)
    expected = results(functools.partial(by_definition, causal=causal), tensors, documents)
    on_gpu = [x.to("cuda", dtype) for x in tensors]
    found = results(oarlock.nn.Attention(causal), on_gpu, documents.cuda())
    limit = 1e-12 if dtype == torch.float64 else 1e-4
    torch.testing.assert_close(found, expected, rtol=limit, atol=limit)
    assert bands.called != takes_flex


def blocks_of(counts, indices):
    is_listed = torch.arange(indices.shape[-1], device="cuda") < counts[..., None]
    return torch.zeros_like(is_listed).scatter(-1, indices.long(), is_listed)


def listed(mask):
    """Returns the blocks that are computed at all, and those that are computed unmasked."""
    full = blocks_of(mask.full_kv_num_blocks, mask.full_kv_indices)
    partial = blocks_of(mask.kv_num_blocks, mask.kv_indices)
    assert not (full & partial).any()
    assert torch.equal(blocks_of(mask.q_num_blocks, mask.q_indices), partial.mT)
    return full | partial, full


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize(
    ("length", "runs"),
    [
        (640, [slice(0, 640)]),
        (700, [slice(0, 700)]),
        (1024, [slice(256, 512), slice(512, 768)]),
        (800, [slice(0, 200), slice(600, 800)]),
    ],
)
def test_the_listed_blocks_are_those_of_pytorchs_own_mask(length, runs, causal):
    """Only the real kernel reads these lists, so no output on the pretend GPU depends on them."""
    documents = packed(length, 3, samples=6).cuda()
    allowed = torch.cat([allowed_by(documents, causal)[:, run] for run in runs], 1)
    theirs = create_block_mask(lambda b, h, q, k: allowed[b, q, k], 6, None, *allowed.shape[1:])
    needed, unmasked = listed(theirs)
    computed, full = listed(DocumentMask(documents, runs, causal).blocks)
    assert (computed >= needed).all()
    assert torch.equal(full, unmasked)
    if length % 128 == 0:  # No block lies across two runs.
        assert torch.equal(computed, needed)


class Largest(compat.TorchDispatchMode):
    """Finds the most numbers that a tensor has in its last two dimensions."""

    area = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        for tensor in compat.tree_leaves(result):
            if isinstance(tensor, torch.Tensor):
                self.area = max(self.area, tensor.shape[-2:].numel())
        return result


def test_without_a_compiler_nothing_is_length_by_length():
    length = 512
    tensors = [x.to("cuda", torch.float32) for x in tensors_for(length, 16)]
    documents = packed(length, 5).cuda()
    with Largest() as largest, torch.compiler.set_stance("force_eager"):
        results(oarlock.nn.Attention(), tensors, documents)
    assert largest.area <= length * length / 4


def test_documents_that_are_changed_in_place_get_a_new_mask():
    layer = oarlock.nn.Attention()
    documents = packed(20, 2).cuda()
    first = layer.mask(documents)
    assert oarlock.nn.Attention().mask(documents) is first
    documents.zero_()
    assert not layer.mask(documents).documents.any()
    with pytest.raises(ValueError, match="causal=True"):
        oarlock.nn.Attention(causal=False)(*[torch.ones(4, 1, 20, 8).cuda()] * 3, first)


class Calls(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is F.scaled_dot_product_attention:
            self.key_heads = args[1].shape[1]
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("is_mixed", [False, True])
def test_groups_go_only_to_the_kernel_that_takes_them(is_mixed):
    query, key, value, _ = (x.to("cuda", torch.float32) for x in tensors_for(8, 16))
    with Calls() as calls, torch.autocast("cuda", torch.bfloat16, enabled=is_mixed):
        oarlock.nn.Attention()(query, key, value)
    has_flash = is_mixed and torch.cuda.get_device_capability() >= (8, 0)
    assert calls.key_heads == (2 if has_flash else 4)


def counting_masks(settings, overrides, out):
    torch._dynamo.config.error_on_recompile = True
    torch._dynamo.utils.counters.clear()
    masks = []
    block_mask = document_mask._block_mask
    in_bands = DocumentMask._attend_in_bands
    kernel = document_mask._compiled_flex_attention

    def counted(*args):
        masks.append(not kernel.is_suspended)
        return block_mask(*args)

    def only_in_the_trial(*args):
        assert kernel.is_suspended
        return in_bands(*args)

    with (
        mock.patch.object(document_mask, "_block_mask", counted),
        mock.patch.object(DocumentMask, "_attend_in_bands", only_in_the_trial),
    ):
        trace = _trace_here(settings, overrides, out, None)
    return trace, sum(masks), dict(torch._dynamo.utils.counters["graph_break"])


@pytest.mark.parametrize(
    ("ranks", "overrides"),
    [(1, "compile=true recompute=true"), (2, "mesh.context=2")],
)
def test_a_decoder_describes_a_batch_once_for_flex_attention(ranks, overrides, tmp_path):
    model = functools.partial(decoder, head_size=16, heads=2, kv_heads=1)
    subject = SUBJECTS["lm"]._replace(model=model)
    expected = plain_loop(model, subject.data(), subject.plain_task, 16, clip=0.5)
    words = ["precision=fp32", *overrides.split()]
    for trace, masks, breaks in on_ranks(
        ranks, counting_masks, subject.settings(), words, tmp_path
    ):
        assert_same(trace, expected, 1e-4)
        assert (masks, breaks) == (len(trace.losses), {})


@pytest.mark.long
def test_compiled_context_ranks_need_no_documents():
    model = functools.partial(decoder, head_size=16, heads=2, kv_heads=1, depth=1)
    subject = SUBJECTS["lm"]._replace(model=model, data=Unpacked)
    expected = plain_loop(model, subject.data(), subject.plain_task, 16, clip=0.5)
    found = traced(subject.settings(), "precision=fp32", "mesh.context=2", "compile=true", ranks=2)
    assert_same(found, expected, 1e-4)


class Unpacked(SUBJECTS["lm"].data):
    __getitem__ = models.Sequences.__getitem__
