"""Filling a gap with a Belief State Transformer, against encoders that keep no cache."""

import itertools
import json
from pathlib import Path

import pytest
import torch
from support import belief
from support.belief import END, seeded
from support.files import write
from support.processes import command, records

import oarlock
from oarlock.recipes.bst import FillTheGap
from oarlock.recipes.bst.generation import Gap, GapDecoder, best_first_search
from oarlock.settings import load_settings
from oarlock.text import Sampler
from oarlock.text.tokenizers import Characters


class Letters(Characters):
    """`.` ends a text, and `a` to `f` are the ids from 1 to 6."""

    def __init__(self):
        super().__init__(".abcdef")
        self.end_of_text = END


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


def ids(text):
    return Letters().encode(text).tolist()


def generated(model, prompt, **options):
    made = list(FillTheGap(Letters()).generate(model, prompt, **options))
    found = [item for item in made if isinstance(item, dict)]
    whole = "".join(record["prompt"] + record["text"] + record["goal"] for record in found)
    assert "".join(item for item in made if isinstance(item, str)) == whole
    return found


def naive_scores(model, prefix, suffix, made, reverse):
    """For the token after those `made`, which are in the order of their making."""
    sides = (prefix, made[::-1] + suffix) if reverse else (prefix + made, suffix)
    return belief.logits(model, *sides)[int(reverse)].log_softmax(-1)


def naive_total(model, prefix, suffix, made, reverse, start=0):
    each = (naive_scores(model, prefix, suffix, made[:n], reverse) for n in range(start, len(made)))
    return sum(float(scores[token]) for scores, token in zip(each, made[start:], strict=True))


def making_order(record, reverse):
    return ids(record["text"][:: -1 if reverse else 1])


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(("prompt", "goal"), [("ab", "fe"), ("", "c"), ("d", "")])
def test_greedy_takes_the_likeliest_token_given_both_sides(prompt, goal, reverse):
    model = seeded()
    sides = (ids("." + prompt), ids(goal + "."))
    made = []
    while len(made) < 4 and END not in made:
        made.append(int(naive_scores(model, *sides, made, reverse).argmax()))
    (found,) = generated(model, prompt, goal=goal, mode="greedy", reverse=reverse, tokens=4)
    assert making_order(found, reverse) + [END] * found["stopped"] == made
    assert found["log_probability"] == pytest.approx(naive_total(model, *sides, made, reverse))


@pytest.mark.parametrize("reverse", [False, True])
def test_samples_follow_the_seed_and_carry_their_scores(reverse):
    model = seeded()
    options = {"goal": "c", "reverse": reverse, "tokens": 3, "samples": 8}
    found = generated(model, "a", **options)
    assert found == generated(model, "a", **options) != generated(model, "a", seed=1, **options)
    assert len({record["text"] for record in found}) > 3
    for record in found:
        made = making_order(record, reverse) + [END] * record["stopped"]
        expected = naive_total(model, ids(".a"), ids("c."), made, reverse)
        assert record["log_probability"] == pytest.approx(expected)


def test_each_token_is_read_once():
    model = seeded()
    lengths = []
    model.prefixes.register_forward_hook(lambda _, x, __: lengths.append(x[0].shape[1]))
    model.suffixes.register_forward_hook(lambda _, x, __: lengths.append(-x[0].shape[1]))
    generated(model, "ab", goal="c", mode="greedy", tokens=4)
    assert lengths == [-2, 3, 1, 1, 1]


@pytest.mark.parametrize("reverse", [False, True])
def test_the_search_visits_the_rollouts_in_order_of_regret(reverse):
    model = seeded()
    sides = (ids(".a"), ids("c."))
    regrets = {}

    def explore(made, regret):
        if len(made) == 3 or END in made:
            regrets[tuple(made)] = regret
            return
        best = naive_scores(model, *sides, made, reverse).topk(3)
        for score, token in zip(*best, strict=True):
            explore([*made, int(token)], regret + float(best.values[0] - score))

    explore([], 0)
    for count in (5, 100):
        found = best_first_search(
            GapDecoder(model, Gap(*sides, 3), reverse, 7), 3, Sampler(1, 3), count, END
        )
        visited = [(*rollout.tokens, *[END] * rollout.stopped) for rollout in found]
        assert visited == sorted(regrets, key=regrets.get)[:count]
    for rollout, made in zip(found[:6], visited, strict=False):
        expected = naive_total(model, *sides, list(made), reverse)
        assert rollout.log_probability == pytest.approx(expected)


@pytest.mark.parametrize("reverse", [False, True])
def test_planning_ranks_the_same_rollouts_by_the_far_side(reverse):
    model = seeded()
    options = {"goal": "cd", "reverse": reverse, "tokens": 2, "rollouts": 6}
    searched, planned = (
        generated(model, "ab", mode=mode, samples=6, top_p=0.95, **options)
        for mode in ("search", "plan")
    )
    assert {r["text"] for r in searched} == {r["text"] for r in planned}
    for found, name in ((searched, "mean_log_probability"), (planned, "goal_log_probability")):
        assert all(a[name] >= b[name] for a, b in itertools.pairwise(found))
    sides, far = ((".", "cd."), "ba") if reverse else ((".ab", "."), "cd")
    for record in planned:
        made = making_order(record, reverse)
        expected = naive_total(model, *map(ids, sides), made + ids(far), reverse, len(made))
        assert record["goal_log_probability"] == pytest.approx(expected)
    assert generated(model, "ab", mode="plan", **options) == planned[:1]


@pytest.mark.parametrize(("context", "window"), [(0, "defa"), (2, ".abfa")])
def test_a_full_window_keeps_the_context_and_its_newer_half(context, window):
    model = seeded(context_length=context)
    reader = GapDecoder(model, Gap(ids(".abcdefa"), [END], 0), False, 7)
    expected = naive_scores(model, ids(".abcdefa"), [END], [], False)[2]
    expected += naive_scores(model, ids(window), [END], [2], False)[3]
    assert reader.read([2, 3]) == pytest.approx(float(expected))


@pytest.mark.parametrize("kind", ["belief", "forward", "fim"])
def test_texts_may_be_longer_than_the_model(kind):
    model = seeded(kind=kind)
    (found,) = generated(model, "abc" * 7, goal="fed" * 7, mode="plan", tokens=20, rollouts=2)
    assert -200 < found["goal_log_probability"] < -10


@pytest.mark.parametrize("kind", ["belief", "forward", "fim"])
def test_a_prompt_may_be_shorter_than_the_context(kind):
    (found,) = generated(seeded(kind=kind, context_length=4), "a", goal="bc", mode="plan", tokens=5)
    assert found["goal_log_probability"] < 0


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("belief", {"mode": "plan"}, "needs a goal"),
        ("belief", {"mode": "greedy", "top_p": 0.5}, "top_p has no effect in the mode greedy"),
        ("belief", {"mode": "search", "rollouts": 0}, "1 or more"),
        ("belief", {"goal": "x"}, "no character 'x'"),
        ("forward", {"goal": "a"}, "cannot read a goal"),
        ("fim", {"reverse": True}, "Only model.kind=belief"),
    ],
)
def test_what_cannot_be_done_is_refused(kind, options, message):
    with pytest.raises(oarlock.InputError, match=message):
        generated(seeded(kind=kind), "a", **options)


def test_the_recipe_learns_to_write_the_story_that_fits_its_ending():
    write("stories.txt", "<|endoftext|>".join(["a red hen", "a big cow"] * 200))
    sizes = ["model.width=32", "model.depth=1", "vars.length=19", "model.pair_rate=0.5"]
    sample = ["task.prompt=a", "task.goal=w", "task.mode=greedy", "task.sample_tokens=12"]
    run = ["data.path=stories.txt", "steps=120", "batch.size=4", "optimizer.lr=1e-2"]
    with torch.enable_grad():
        oarlock.train("bst", *sizes, *sample, *run, out="run").finish()
    assert {"loss", "next_loss", "previous_loss"} <= records("run", "validation")[-1].keys()
    assert [file.read_text().strip() for file in Path("run/outputs").rglob("*.txt")] == [
        "a big cow"
    ]
    options = ["--goal", "hen", "--mode", "plan", "--reverse", "--with", "rollouts=3"]
    done = command("generate", "run", "--prompt", "a ", *options, "--to", "found.jsonl")
    assert done.stdout == "a red hen\n"
    assert json.loads(Path("found.jsonl").read_text())["goal_log_probability"] > -1


def test_the_papers_variant_has_the_authors_sizes():
    settings = load_settings("bst-paper")
    with torch.device("meta"):
        model = settings.model.build(facts={"vocabulary": 1000, "end_of_text": 0})
    assert (len(model.prefixes.blocks), len(model.suffixes.blocks)) == (8, 8)
    assert model.head.down.weight.shape == (2 * 768, 16 * 768 // 3)
    assert (model.shape.length, settings.batch.size) == (256, 256)
