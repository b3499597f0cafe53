"""The Belief State Transformer's loss and its baselines', against their definitions."""

import functools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from support import belief
from support.belief import END, batch_of, seeded, small
from support.traces import Trace, assert_same, traced

import oarlock
from oarlock.recipes.bst import FillTheGap
from oarlock.recipes.bst import pairs as pairs_module
from oarlock.recipes.bst.base import DecodingState
from oarlock.recipes.bst.pairs import Pairs
from oarlock.recipes.bst.windows import TokenWindows

ROWS = [
    [0, 1, 2, 3, 0, 4, 5, 6, 0],
    [5, 6, 0, 0, 2, 0, 1, 4, 2],
    [2, 4, 1, 6, 5],
    [3, 0, 6, 1, 2, 2, 0],
]
LOOKUPS = {"neighbours": 2, "loops": 3}
# At a gap of 3, the third rank of three has no pair in the first step, and none has in the second.
UNEVEN = [*ROWS, [0, 1, 0, 2, 0, 3, 0], [1, 2], *[[0, 4, 0, 0, 1]] * 6]
rows = st.lists(st.lists(st.integers(0, 3), min_size=2, max_size=9), min_size=1, max_size=3)


def gradients(model, loss):
    names, weights = zip(*model.named_parameters(), strict=True)
    return dict(zip(names, torch.autograd.grad(loss, weights), strict=True))


def close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-11, atol=1e-11)


def listed(pairs, size):
    return [(i // 9, i % 9, j % 9) for chunk in pairs.chunks(size) for i, j in chunk.tolist()]


@given(rows, st.integers(0, 4), st.integers(1, 3), st.none() | st.integers(3, 6), st.integers(1, 9))
def test_the_pairs_are_those_of_the_definition(rows, context, min_gap, max_gap, size):
    bounds = min_gap, max_gap
    expected = [
        (n, i, j)
        for n, row in enumerate(rows)
        for _, i, j, _ in belief.pairs(row, context, *bounds)
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pairs_module, "_CANDIDATES_PER_BLOCK", 20)
        pairs = Pairs(TokenWindows.from_batch(*batch_of(rows).values(), END, context), *bounds)
        assert listed(pairs, size) == expected
        assert all(len(chunk) == size for chunk in list(pairs.chunks(size))[:-1])
        count, used = pairs.count_and_usage()
    assert count == len(expected)
    for side, marks in enumerate(used, 1):
        assert set(marks.nonzero()[:, 0].tolist()) == {9 * p[0] + p[side] for p in expected}


@pytest.mark.parametrize(
    "bounds",
    [
        {},
        {"min_gap": 2, "max_gap": 3},
        {"context_length": 3, "min_gap": 2},
        {"context_length": 2, **LOOKUPS},
    ],
)
def test_loss_and_gradients_are_those_of_a_loop_over_pairs_for_any_chunk(bounds):
    model = seeded(depth=2 if bounds else 1, **bounds)
    losses = list(belief.pair_losses(model, ROWS))
    expected = gradients(model, sum(losses))
    for model.chunk in (1, 7, len(losses), None):
        total, count = model(**batch_of(ROWS))["loss"]
        assert count == len(losses)
        close(total, sum(losses))
        close(gradients(model, total), expected)


def test_a_closed_gap_may_predict_the_tokens_on_its_other_side():
    model = seeded(closed_gap="next_token", max_gap=1)
    row = [0, 1, 2, 0]
    both = [belief.logits(model, row[: i + 1], row[i + 1 :]) for i in range(3)]
    targets = torch.tensor([[1, 0], [2, 1], [0, 2]])
    expected = sum(map(F.cross_entropy, both, targets))
    total, count = model(**batch_of([row]))["loss"]
    assert count == 3
    close(gradients(model, total), gradients(model, expected))


@pytest.mark.parametrize("rate", [1, 0.4])
def test_the_mean_over_sequences_weighs_alike_all_that_have_a_pair(rate):
    rows = [*ROWS, [1, 2], ROWS[0], ROWS[0]]
    model = seeded(loss_mean="sequences", min_gap=2, pair_rate=rate)
    windows = TokenWindows.from_batch(*batch_of(rows).values(), END, 0)
    torch.manual_seed(1)
    kept = listed(Pairs(windows, 2, None, rate, windows.draw_uniforms(None)), 100)
    means = []
    for sample in sorted({pair[0] for pair in kept}):
        own = [pair for pair in kept if pair[0] == sample]
        losses = belief.pair_losses(model, rows, lambda *pair, own=own: pair in own)
        means.append(sum(losses) / len(own))
    expected = gradients(model, sum(means))
    for model.chunk in (4, None):
        torch.manual_seed(1)
        metrics = FillTheGap()(model(**batch_of(rows)), {})
        assert metrics["loss"].count == len(means) == len(rows) - 1
        assert metrics["targets"].total == len(kept)
        close(metrics["loss"].total, sum(means))
        close(gradients(model, metrics["loss"].total), expected)


def test_a_looped_block_repeats_a_plain_blocks_queries_on_fixed_keys_and_values():
    stack = seeded(loops=3).prefixes
    looped = stack.looped
    x = torch.randn(2, 5, 8, dtype=torch.float64)

    def heads(tensor):
        return tensor.view(2, 5, 2, 4)

    key, value = map(heads, looped.key_value(looped.input_norm(x)).chunk(2, -1))
    key = looped.rotary(looped.key_norm(key))
    expected = x
    for _ in range(3):
        query = heads(looped.query(looped.attention_norm(expected)))
        scores = torch.einsum("bqhc,bkhc->bhqk", looped.rotary(looped.query_norm(query)), key) / 2
        weights = (scores + torch.full((5, 5), -torch.inf).triu(1)).softmax(-1)
        expected = expected + looped.out(torch.einsum("bhqk,bkhc->bqhc", weights, value).flatten(2))
        expected = expected + looped.feed_forward(looped.feed_forward_norm(expected))
    lengths = []
    looped.query.register_forward_hook(lambda _, inputs, __: lengths.append(inputs[0].shape[1]))
    close(stack(x, skip=3), stack.norm(expected[:, 3:]))
    assert lengths == [2, 2, 2]


def test_neighbours_are_the_tokens_just_before():
    mixer = seeded(neighbours=2).prefixes.mixer
    x = torch.randn(1, 6, 8, dtype=torch.float64)
    jacobian = torch.autograd.functional.jacobian(lambda x: mixer(x, None, None)[0, 4].sum(), x)
    assert jacobian[0].any(1).tolist() == [False, False, True, True, True, False]


@pytest.mark.parametrize("layers", [{}, LOOKUPS])
def test_whole_documents_need_no_masks(layers):
    rows = [[0, 1, 2, 3, 4, 5, 6, 1, 0], [0, 6, 6, 2, 1, 3, 4, 5, 0]]
    model = seeded(packed=False, context_length=4, min_gap=2, **layers)
    close(model(**batch_of(rows))["loss"][0], sum(belief.pair_losses(model, rows)))


def test_a_long_context_is_neither_read_backward_nor_projected():
    model = seeded(context_length=5, min_gap=2)
    seen = {}
    for name in ("suffixes", "head.from_prefix", "head.from_suffix"):
        model.get_submodule(name).register_forward_hook(
            lambda _, inputs, __, name=name: seen.update({name: inputs[0].shape[:-1]})
        )
    model(**batch_of([[0, 1, 2, 3, 4, 5, 6, 1, 0], [1, 2, 3]]))
    assert seen == {"suffixes": (2, 2), "head.from_prefix": (2,), "head.from_suffix": (2,)}


def test_subsampling_keeps_its_share_and_every_pair_at_an_end():
    torch.manual_seed(0)
    row = [1, 2, 0, 3, 4, 5, 6, 1, 2]
    windows = TokenWindows.from_batch(*batch_of([row] * 2000).values(), END, 0)
    kept = listed(Pairs(windows, 1, None, 0.3, windows.draw_uniforms(None)), 100)
    for _, i, j, _ in belief.pairs(row):
        share = sum(pair[1:] == (i, j) for pair in kept) / 2000
        assert share == (1 if 2 in (i, j) else pytest.approx(0.3, abs=0.04))


def test_a_subsample_has_the_loss_of_its_own_pairs():
    model = seeded(pair_rate=0.4)
    windows = TokenWindows.from_batch(*batch_of(ROWS).values(), END, 0)
    torch.manual_seed(1)
    kept = listed(Pairs(windows, 1, None, 0.4, windows.draw_uniforms(None)), 100)
    expected = sum(belief.pair_losses(model, ROWS, lambda *pair: pair in kept))
    torch.manual_seed(1)
    total, count = model(**batch_of(ROWS))["loss"]
    assert count == len(kept) < sum(1 for row in ROWS for _ in belief.pairs(row))
    close(gradients(model, total), gradients(model, expected))


@pytest.mark.parametrize(("context", "min_gap"), [(0, 1), (0, 2), (2, 1), (2, 2)])
def test_validation_scores_each_side_with_the_other_empty(context, min_gap):
    model = seeded(context_length=context, min_gap=min_gap).eval()
    losses = ([], [])
    for row in ROWS:
        for first, last in belief.documents(row):
            start = max(first, context)
            opening = row[first : context + 1] if first < context else [END]
            for i in range(start, last):
                if min_gap == 1 or row[i + 1] != END:
                    both = belief.logits(model, row[first : i + 1], [END])
                    losses[0].append(F.cross_entropy(both[0], torch.tensor(row[i + 1])))
                # Nothing is known of what stands before the first scored token.
                if i > context and (min_gap == 1 or row[i] != END):
                    both = belief.logits(model, opening, row[i + 1 : last + 1])
                    losses[1].append(F.cross_entropy(both[1], torch.tensor(row[i])))
    with torch.no_grad():
        scores = model(**batch_of(ROWS))
    for name, expected in zip(("next_loss", "previous_loss"), losses, strict=True):
        assert scores[name][1] == len(expected)
        close(scores[name][0], sum(expected))


class Rows:
    def __init__(self, rows):
        self.batch = batch_of(rows)

    def __len__(self):
        return len(self.batch["tokens"])

    def __getitem__(self, index):
        return {name: field[index] for name, field in self.batch.items()}


def run_settings(rows=UNEVEN, **changes):
    return {
        "model": functools.partial(small, **changes),
        "task": FillTheGap,
        "data": {"train": Rows(rows), "validation": Rows(ROWS), "shuffle": False},
        "batch": {"size": 6},
        "steps": 3,
        "optimizer": {"type": "sgd", "lr": 0.1},
        "precision": "fp64",
    }


@functools.cache
def naive_run():
    model = seeded(min_gap=3)
    trace = Trace()
    weights = dict(model.named_parameters())
    for rows in (UNEVEN[:6], UNEVEN[6:], UNEVEN[:6]):
        losses = list(belief.pair_losses(model, rows))
        loss = torch.tensor(torch.nan)
        found = {n: 0 * w.detach() for n, w in weights.items()}
        if losses:
            loss = sum(losses) / len(losses)
            found = gradients(model, loss)
        for name, weight in weights.items():
            weight.data -= 0.1 * found[name]
        norm = torch.cat([gradient.flatten() for gradient in found.values()]).norm()
        trace.add(loss.item(), norm.item(), 0.1, weights, found, {name: name for name in weights})
    return trace


@pytest.mark.parametrize(
    ("ranks", "overrides"),
    [
        (1, ["batch.micro=4", "recompute=true"]),
        (2, ["batch.micro=1"]),
        (3, ["mesh.shard=3"]),
        pytest.param(3, [], marks=pytest.mark.long),
        pytest.param(2, ["mesh.shard=2", "batch.micro=1"], marks=pytest.mark.long),
        pytest.param(2, ["mesh.shard=2", "compile=true"], marks=pytest.mark.long),
    ],
)
def test_any_layout_has_the_naive_gradients_though_ranks_have_few_pairs_or_none(ranks, overrides):
    found = traced(run_settings(min_gap=3, chunk=5), *overrides, ranks=ranks)
    expected = naive_run()
    assert [loss != loss for loss in found.losses] == [False, True, False]
    close(found.losses[::2], expected.losses[::2])
    close(found.gradients, expected.gradients)


@pytest.mark.parametrize(
    "changes",
    [
        {"pair_rate": 0.5, "dropout": 0.2},
        {"kind": "fim"},
        {"pair_rate": 0.5, "loss_mean": "sequences", "depth": 2, **LOOKUPS},
    ],
)
def test_draws_and_validation_are_the_same_on_any_layout(changes):
    settings = run_settings([*ROWS, *ROWS[::-1]], **changes)
    found = traced(settings, "mesh.shard=2", "batch.micro=2", ranks=2)
    expected = traced(settings)
    assert_same(found, expected)
    assert found.records[-1] == pytest.approx(expected.records[-1])
    assert "next_loss" in found.records[-1]


@pytest.mark.parametrize(
    ("ranks", "overrides"),
    [
        (1, []),
        pytest.param(2, ["mesh.shard=2", "sharding.gather_in=compute"], marks=pytest.mark.long),
        pytest.param(1, ["compile=true"], marks=pytest.mark.long),
    ],
)
def test_bf16_has_nearly_the_same_gradients(ranks, overrides):
    settings = run_settings(min_gap=3, chunk=5) | {"precision": "bf16", "steps": 1}
    found = traced(settings, *overrides, ranks=ranks).gradients[0]
    for name, expected in naive_run().gradients[0].items():
        assert 0 < (found[name] - expected).norm() < 0.1 * expected.norm(), name


def test_frozen_parts_of_the_head_get_no_gradient():
    found = traced(run_settings(min_gap=3), "freeze=[head.down, suffixes]", "steps=1").gradients[0]
    for name, expected in naive_run().gradients[0].items():
        close(found[name], None if name.startswith(("head.down", "suffixes")) else expected)


@pytest.mark.parametrize(("context", "min_gap"), [(0, 1), (2, 2)])
def test_the_baselines_are_scored_on_the_same_tokens(context, min_gap):
    scores = {
        kind: seeded(kind=kind, context_length=context, min_gap=min_gap).eval()(**batch_of(ROWS))
        for kind in ("belief", "forward", "fim")
    }
    counts = [scores["belief"]["next_loss"][1]]
    counts += [scores[k][n][1] for k in ("forward", "fim") for n in ("loss", "next_loss")]
    assert counts == [counts[0]] * 5


@pytest.mark.parametrize("kind", ["forward", "fim"])
def test_a_baseline_reads_packed_documents_as_it_reads_each_alone(kind):
    model = seeded(kind=kind).eval()
    expected = 0
    for row in ROWS:
        for first, last in belief.documents(row):
            logits = model(torch.tensor([row[first:last]]))[0]
            targets = torch.tensor(row[first + 1 : last + 1])
            expected += F.cross_entropy(logits, targets, reduction="sum")
    close(model(**batch_of(ROWS))["next_loss"][0], expected)


def test_fill_in_the_middle_moves_a_suffix_between_the_context_and_the_rest():
    model = seeded(kind="fim", fim_rate=0.8, context_length=2)
    row = [0, 6, 5, 1, 2, 3, 0]
    seen = []
    model.embed.register_forward_hook(lambda _, inputs, __: seen.append(inputs[0].tolist()))
    model(**batch_of([row] * 50))
    marker = belief.VOCABULARY
    orders = [(marker, 1, 2, 3, 0), (3, marker, 1, 2, 0), (2, 3, marker, 1, 0)]
    assert {tuple(tokens[:8]) for tokens in seen[0]} == {(0, 6, 5, *order) for order in orders}
    model(torch.tensor([row[:4]]), decoding=DecodingState(torch.tensor([[2, 3, 0]])))
    assert seen[1] == [[0, 6, 5, 2, 3, marker, 1]]


def test_memory_does_not_grow_with_the_pairs():
    def kept_for_backward(length):
        sizes = []
        model = small(length, chunk=100)
        total, _ = model(**batch_of([[1] * (length + 1)], length))["loss"]
        nodes = [total.grad_fn]
        seen = set()
        while nodes:
            node = nodes.pop()
            sizes += [tensor.numel() for tensor in getattr(node, "saved_tensors", ())]
            fresh = {other for other, _ in node.next_functions if other} - seen
            nodes = nodes + list(fresh)
            seen = seen | fresh
        return sum(sizes), len(seen)

    (short, nodes) = kept_for_backward(32)
    (long, more_nodes) = kept_for_backward(64)
    assert short < long <= 2 * short
    assert nodes == more_nodes


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"min_gap": 3, "max_gap": 2}, "max_gap should be"),
        ({"context_length": 8}, "leave no pair"),
        ({"pair_rate": 1.5}, "pair_rate"),
        ({"chunk": 0}, "chunk should be above 0"),
        ({"end_of_text": None}, "data.train.end_of_text"),
        ({"loops": 0}, "loops should be above 0"),
        ({"neighbours": -1}, "neighbours cannot be negative"),
        ({"heads": 3}, "multiple of heads"),
    ],
)
def test_impossible_sizes_are_refused(changes, message):
    with pytest.raises(oarlock.InputError, match=message):
        small(**changes)
