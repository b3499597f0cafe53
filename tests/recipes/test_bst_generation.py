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
@pytest.mark.parametrize("layers", [{}, {"neighbours": 2, "loops": 3, "depth": 2}])
def test_samples_follow_the_seed_and_carry_their_scores(reverse, layers):
    model = seeded(**layers)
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


@pytest.mark.parametrize(
    ("prompt", "reverse", "context"),
    [("ab", False, 0), ("", False, 0), ("ab", True, 0), ("abe", True, 1)],
)
def test_the_infill_score_predicts_each_far_token_from_all_the_others(prompt, reverse, context):
    model = seeded(context_length=context)
    options = {"goal": "cd", "reverse": reverse, "tokens": 2, "samples": 5, "goal_score": "infill"}
    found = generated(model, prompt, **options)
    scores = [record["infill_log_probability"] for record in found]
    assert scores == sorted(set(scores), reverse=True)
    for record, score in zip(found, scores, strict=True):
        text = ids(f".{prompt}{record['text']}cd.")
        places = range(1 + context, 1 + len(prompt)) if reverse else [len(text) - 3, len(text) - 2]
        each = [naive_scores(model, text[:n], text[n + 1 :], [], reverse)[text[n]] for n in places]
        assert score == pytest.approx(float(sum(each) / len(each)))


def test_the_infill_score_needs_a_model_that_learned_a_gap_of_two():
    task = FillTheGap(
        Letters(), prompt="a", goal="b", mode="plan", sample_tokens=2, goal_score="infill"
    )
    assert "infill_log_probability" in list(task.generate(seeded(), "abc" * 7, "fed" * 7))[-1]
    assert task.sample(seeded(kind="forward"))["sample"].endswith("b")
    with pytest.raises(oarlock.InputError, match="predicts at a gap of 2"):
        task.sample(seeded(min_gap=3))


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
        ("belief", {"mode": "search", "goal_score": "infill"}, "goal_score has no effect"),
        ("fim", {"goal": "a", "goal_score": "infill"}, "Only model.kind=belief can use"),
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


def test_the_papers_variant_has_the_authors_settings():
    settings = load_settings("bst-paper")
    with torch.device("meta"):
        model = settings.model.build(facts={"vocabulary": 1000, "end_of_text": 0})
    assert (len(model.prefixes.blocks), len(model.suffixes.blocks)) == (8, 8)
    assert model.head.down.weight.shape == (2 * 768, 16 * 768 // 3)
    assert (model.shape.length + 1, settings.batch.size, settings.steps) == (256, 256, 100_000)
    assert (model.loss_mean, model.pair_rate, model.shape.qk_norm) == ("sequences", 1, False)
