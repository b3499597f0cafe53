"""Recurrent layers call `F.dropout` between their layers, on the batch as the caller ordered it."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.parametrizations import weight_norm
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from oarlock import compat
from oarlock.patching import Patches, patch
from oarlock.random import stateless
from oarlock.random.recurrent import recurrent_patches

LAYERS = {
    "lstm": (nn.LSTM, {}),
    "projected lstm": (nn.LSTM, {"proj_size": 2, "bidirectional": True, "batch_first": True}),
    "gru": (nn.GRU, {"bidirectional": True, "bias": False}),
    "tanh": (nn.RNN, {"batch_first": True}),
    "relu": (nn.RNN, {"nonlinearity": "relu"}),
}
LENGTHS = [3, 6, 2, 5]


def make(name, layers=3, dropout=0.4):
    torch.manual_seed(0)
    cls, options = LAYERS[name]
    return cls(3, 5, num_layers=layers, dropout=dropout, dtype=torch.float64, **options)


def keyed(samples):
    """Returns a context in which the rows of `F.dropout`'s input are taken to be these samples."""
    keys = torch.tensor(samples, dtype=torch.int32)

    def dropout(x, p, training):
        return x * stateless.keep_mask(keys, x.shape[1:], p) / (1 - p)

    return patch(F, dropout=dropout)


def one_sample(rnn, sample, x, state):
    """Runs an unbatched sequence through a module for each layer, with dropout in between."""
    cls, options = next(pair for name, pair in LAYERS.items() if name == rnn.name)
    final_states = []
    for index in range(rnn.num_layers):
        if index:
            with keyed([sample]):
                x = F.dropout(x[None], rnn.dropout, True)[0]
        layer = cls(x.shape[-1], 5, dtype=torch.float64, **options)
        names = dict(layer.named_parameters())
        weights = {name: getattr(rnn, name.replace("_l0", f"_l{index}")) for name in names}
        own = compat.tree_map(lambda part, index=index: part.chunk(rnn.num_layers)[index], state)
        x, final_state = torch.func.functional_call(layer, weights, (x, own))
        final_states.append(final_state)
    return x, compat.tree_map(lambda *parts: torch.cat(parts), *final_states)


def run_batch(rnn, form, x, state, lengths):
    if form == "padded":
        output, state = rnn(x if rnn.batch_first else x.transpose(0, 1), state)
        return output if rnn.batch_first else output.transpose(0, 1), state
    packed = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=form == "sorted")
    output, state = rnn(packed, state)
    return pad_packed_sequence(output, batch_first=True)[0], state


def with_gradients(results, leaves):
    loss = sum(x.sin().sum() for x in compat.tree_leaves(results))
    return results, torch.autograd.grad(loss, leaves)


@pytest.mark.parametrize("form", ["padded", "packed", "sorted", "unbatched"])
@pytest.mark.parametrize("name", LAYERS)
def test_a_batch_equals_its_samples_run_through_one_layer_at_a_time(name, form):
    rnn = weight_norm(make(name), "weight_hh_l1")
    rnn.name = name
    lengths = {"padded": [6] * 4, "sorted": sorted(LENGTHS, reverse=True)}.get(form, LENGTHS)
    x = torch.randn(4, 6, 3, dtype=torch.float64, requires_grad=True)
    with torch.no_grad():
        state = compat.tree_map(torch.randn_like, run_batch(rnn, "padded", x, None, None)[1])
    leaves = [x, *rnn.parameters(), *(part.requires_grad_() for part in compat.tree_leaves(state))]

    def pick(state, sample):
        return compat.tree_map(lambda part: part[:, sample], state)

    def run_alone(sample, length):
        with keyed([sample]):
            return rnn(x[sample, :length], pick(state, sample))

    with Patches(recurrent_patches()), keyed(range(4)):
        if form == "unbatched":
            actual = [run_alone(*pair) for pair in enumerate(lengths)]
        else:
            output, final = run_batch(rnn, form, x, state, lengths)
            actual = [(output[i, :length], pick(final, i)) for i, length in enumerate(lengths)]
    expected = [one_sample(rnn, i, x[i, :n], pick(state, i)) for i, n in enumerate(lengths)]
    torch.testing.assert_close(with_gradients(actual, leaves), with_gradients(expected, leaves))


def test_a_forward_that_was_bound_earlier_is_keyed_and_compiles_nothing():
    rnn = make("lstm")
    x = torch.randn(4, 6, 3, dtype=torch.float64)
    packed = pack_padded_sequence(x, LENGTHS, batch_first=True, enforce_sorted=False)
    forward = rnn.forward
    graphs = []

    def backend(graph, example_inputs):
        graphs.append(graph)
        return graph

    with Patches(recurrent_patches()), keyed(range(4)):
        expected = rnn(packed)[1]
        torch.testing.assert_close(forward(packed)[1], expected)
        compiled = torch.compile(lambda packed: rnn(packed)[1], backend=backend)
        torch.testing.assert_close(compiled(packed), expected)
    assert not graphs


def test_without_dropout_the_kernel_is_called_once():
    x = torch.randn(4, 6, 3, dtype=torch.float64)
    for rnn in make("gru").eval(), make("gru", dropout=0.0):
        expected = copy.deepcopy(rnn)(x)
        with Patches(recurrent_patches()), torch.profiler.profile() as profile:
            torch.testing.assert_close(rnn(x), expected, rtol=0, atol=0)
        assert [event.name for event in profile.events()].count("aten::gru") == 1
