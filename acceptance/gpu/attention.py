"""`oarlock.nn.Attention` on the device, against attention by its definition, in fp64."""

import functools
import itertools

import torch

import oarlock.nn
from acceptance.gpu.findings import TOLERANCE, Finding, difference
from acceptance.gpu.host import on_ranks
from oarlock.distributed.devices import DTYPES

_HEADS = 8
_KEY_HEADS = 2
_HEAD_SIZE = 64


def _masked(query, key, value, documents):
    key, value = (x.repeat_interleave(_HEADS // _KEY_HEADS, 1) for x in (key, value))
    allowed = (documents[:, :, None] == documents[:, None, :]).tril()
    scores = (query @ key.mT / _HEAD_SIZE**0.5).masked_fill(~allowed[:, None], -torch.inf)
    return scores.softmax(-1) @ value


def _results(attend, tensors, documents):
    """The output, and the gradients of queries, keys and values."""
    *inputs, gradient = tensors
    output = attend(*[x.requires_grad_() for x in inputs], documents)
    return [output.detach(), *torch.autograd.grad(output, inputs, gradient)]


def _worst_difference(kind, precision, lengths, is_compiled):
    torch.manual_seed(0)
    layer = oarlock.nn.Attention()
    worst = []
    attend = torch.compile(layer) if is_compiled else layer
    for length, starts in itertools.product(lengths, (1, 5, 40)):
        # Besides the random ones, a row of one document, and one where each token is alone.
        documents = (torch.rand(4, length) < starts / length).cumsum(1)
        documents[0] = 0
        documents[1] = torch.arange(length)
        shapes = [(4, n, length, _HEAD_SIZE) for n in (_HEADS, _KEY_HEADS, _KEY_HEADS, _HEADS)]
        tensors = [torch.randn(shape).to(DTYPES[precision]) for shape in shapes]
        expected = _results(_masked, [x.double() for x in tensors], documents)
        found = _results(attend, [x.to(kind) for x in tensors], documents.to(kind))
        worst += map(difference, found, expected)
    return max(worst)


def packed_documents(trial, precision, is_compiled):
    host = trial.host
    # The second is no multiple of any kernel's tile.
    lengths = (16, 21) if host.is_rehearsal else (1024, 333)
    work = functools.partial(_worst_difference, host.kind, precision, lengths, is_compiled)
    (worst,) = on_ranks(work, 1, host.kind)
    yield Finding.within("output and gradients", worst, TOLERANCE[precision])
