"""The `grpo` recipe, against TRL's trainer, on every axis, and through a kill."""

import json
import math
from pathlib import Path

import pytest
import torch
from support import chats
from support.marks import long
from support.post_training import (
    PLAIN,
    assert_as_trl,
    rewards_for,
    save_policy,
    take_seen,
    traced,
    trl_trace,
)
from support.processes import Command, command, on_ranks, records, wait_until
from support.runs import saved_steps
from support.texts import save_records
from support.traces import assert_same

import oarlock
from oarlock.recipes.grpo import exact_answer
from oarlock.text import Prompts, Sampler, language_model, sample_completions
from oarlock.text.generation import generate_tokens

TEXTS = [
    {"prompt": prompt, "scale": scale}
    for scale, prompt in enumerate(["Two and two:", "Hi", "Three, twice: Six", "é?"], 1)
]
MESSAGES = [each | {"prompt": [{"role": "user", "content": each["prompt"]}]} for each in TEXTS]
REWARD = "task.reward.type=support.post_training:varied"


def grpo(data, *overrides, family="llama"):
    paths = [
        f"init_from={save_policy(family=family)}",
        f"data.path={save_records('p.jsonl', data)}",
    ]
    sizes = ["batch.size=4", "task.num_generations=3", "task.max_completion_length=6"]
    return ["grpo", *paths, *PLAIN, *sizes, REWARD, *overrides]


@pytest.mark.parametrize(
    ("data", "options", "iterations"),
    [
        (TEXTS, {"loss_type": "dapo", "beta": 0.3, "epsilon": 0.02, "epsilon_high": 0.03}, 3),
        (MESSAGES, {"loss_type": "grpo", "temperature": 0.8, "beta": 0.3}, 1),
        (TEXTS, {"loss_type": "dr_grpo", "scale_rewards": "none"}, 1),
        long(TEXTS, {"scale_rewards": "batch", "mask_truncated_completions": True}, 1),
    ],
)
def test_losses_and_gradients_equal_those_of_trl(data, options, iterations):
    import trl

    own = [f"task.{name}={value}" for name, value in options.items()]
    own += ["model.native=false", "batch.micro=3"]
    if iterations > 1:
        own += [f"updates.policy.repeat={iterations}", "steps=1"]
    found = traced(*grpo(data, *own))
    seen = take_seen()
    assert {len(ids) < 6 for _, group in seen for ids in group} == {True, False}

    class WithOurRollouts(trl.GRPOTrainer):
        def _generate(self, prompts, *args, **kwargs):
            self.prompts = prompts
            return super()._generate(prompts, *args, **kwargs)

        def _generate_single_turn(self, prompt_ids, images, num_generations):
            of_step = seen[4 * self.state.global_step :][:4]
            groups = [next(g for p, g in of_step if p == prompt) for prompt in self.prompts[::3]]
            return [ids for group in groups for ids in group], None, None

    config = {"per_device_train_batch_size": 12, "num_generations": 3, "max_completion_length": 6}
    config |= options | {"num_iterations": iterations}
    expected = trl_trace(
        WithOurRollouts, trl.GRPOConfig, "policy", data, config, reward_funcs=rewards_for
    )
    if iterations > 1:  # A step reports the gradients of its last update.
        assert records("run", "train")[-1]["clipped"] > 0.1
        expected.gradients = expected.gradients[-1:]
        expected.losses = expected.losses[-1:]
    assert_as_trl(found, expected)


@pytest.mark.parametrize("family", ["llama", "gpt2", long("mamba"), long("mixtral")])
def test_a_batch_samples_what_each_prompt_would_alone(family):
    folder = save_policy(family=family)
    torch.manual_seed(0)
    model = language_model(str(folder)).eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter += 0.2 * torch.randn_like(parameter)
    prompts = [[5, 6, 7], [8], list(range(20, 80)), [9, 9, 9, 9, 9]]
    draws = torch.rand(4, 3, 7)
    stops = set(range(0, 266, 7))
    sampler = Sampler(top_k=50)
    tokens_read = []
    hook = model.register_forward_pre_hook(lambda _, args: tokens_read.append(args[0].shape[1]))
    groups = sample_completions(model, prompts, draws, sampler, stops, 266)
    hook.remove()
    assert set(tokens_read) == {1}  # The cache has the rest.
    for prompt, group, of_prompt in zip(prompts, groups, draws, strict=True):
        for completion, own in zip(group, of_prompt, strict=True):
            room = model.length + 1 - len(prompt)
            expected = []
            for token, _ in generate_tokens(model, prompt, own[:room], sampler, model.length, 266):
                expected.append(token)
                if token in stops:
                    break
            assert completion.ids == expected
            assert completion.has_stopped == (expected[-1] in stops)
            logits = model(torch.tensor([prompt + expected[:-1]]))[0, len(prompt) - 1 :]
            scores = logits.log_softmax(-1)[range(len(expected)), expected]
            assert completion.log_probabilities == pytest.approx(scores.tolist(), abs=1e-4)


def _each(runs):
    results = []
    for number, run in enumerate(runs):
        trace = traced(*run, out=f"ranks-{number}")
        results.append((trace, take_seen() if torch.distributed.get_rank() == 0 else None))
        torch.distributed.barrier()
    return results


VALIDATION = "data.validation.type=oarlock.text:HeldOut data.validation.corpus=${facts.corpus}"
AXES = ["mesh.shard=2", "mesh.tensor=2", "mesh.pipeline=2", "mesh.context=2"]


@pytest.mark.parametrize(
    ("family", "overrides", "layouts"),
    [
        ("llama", "task.beta=0.1", AXES),
        long("llama", "batch.size=3", ["mesh.replicate=2", "mesh.shard=2 task.prompts_at_once=1"]),
        long("llama", f"vars.held_out=0.25 {VALIDATION}", ["mesh.shard=2"]),
        long("llama", "lora.rank=2 task.beta=0.1 updates.policy.repeat=2", AXES),
        long("llama", "model.native=false lora.rank=2 task.beta=0.1", AXES),
        long("llama", "model.native=false", ["mesh.shard=2 compile=true recompute=true"]),
        long("gpt2", "", AXES),
        long("mixtral", "", ["mesh.shard=2 mesh.expert=2"]),
    ],
)
def test_every_layout_samples_and_learns_what_one_process_does(family, overrides, layouts):
    run = grpo(TEXTS + TEXTS[:1], *overrides.split(), family=family)
    expected = traced(*run)
    completions = sorted(take_seen())
    assert expected.norms[0] > 0
    for found, seen in on_ranks(2, _each, [[*run, *layout.split()] for layout in layouts])[0]:
        # The trial at the start of a run samples for one validation batch too.
        assert len(seen) == len(completions) + ("held_out" in overrides)
        assert all(group in seen for group in completions)
        assert_same(found, expected, 1e-5 if "native" in overrides or family != "llama" else 1e-10)


@pytest.mark.long
def test_a_killed_run_goes_on_with_the_same_completions_on_another_layout():
    run = grpo(TEXTS + TEXTS[:1], "steps=12", "checkpoint.every=2")
    expected = traced(*run, out="whole")
    completions = take_seen()
    slow = ["task.reward.type=support.post_training:stalling"]
    killed = Command("train", *run, *slow, "mesh.shard=2", "--nproc=2", "--out=run")
    wait_until(lambda: Path("stalled").exists() and 4 in saved_steps())
    killed.kill()
    killed.wait()
    before = take_seen()
    found = traced(*run, *slow, "batch.micro=1")
    assert len(found.losses) == 8
    assert take_seen() == completions[16:]
    assert sorted(before) == sorted(completions[:20])
    torch.testing.assert_close(found.weights[-1], expected.weights[-1], rtol=0, atol=1e-10)


def raises(prompts, completions, **fields):
    return [1 / (prompt != "Hi") for prompt in prompts]


def gives(prompts, completions, value, **fields):
    return [value if prompt == "Hi" else 1 for prompt in prompts]


def too_few(completions, **fields):
    return [1.0]


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        ({"type": raises}, "prompt 'Hi', raises raised ZeroDivisionError"),
        ({"type": gives, "value": "1"}, r"prompt 'Hi', gives gave .* '1', not a number"),
        ({"type": gives, "value": math.nan}, r"prompt 'Hi', gives gave .* nan, not a number"),
        ({"type": gives, "value": None}, "prompt 'Hi', gives gave a completion None"),
        ({"type": too_few}, r"prompt 'Two and two:', too_few returned \[1.0\], not a list of 3"),
        ({"type": exact_answer}, "prompt 'Two and two:', .* has no 'answer' or"),
    ],
)
def test_a_bad_reward_is_named_with_its_prompt(reward, message):
    run = [word for word in grpo(TEXTS) if word != REWARD]
    with pytest.raises(oarlock.InputError, match=message):
        oarlock.train(*run, task={"reward": reward}, out="run").finish()


async def by_step(completions, trainer_state):
    return torch.full([len(completions)], trainer_state.global_step)


def test_several_rewards_are_weighted_and_reported():
    data = [each | {"prompt": f"{n} {each['prompt']}"} for n in range(2) for each in TEXTS[:2]]
    run = grpo([*TEXTS, *data], "vars.held_out=0.25", "task.reward_weights=[2, 10]")
    run = [word for word in run if word not in (REWARD, "data.validation=null")]
    rewards = [{"type": gives, "value": None}, {"type": by_step}]
    oarlock.train(*run, task={"reward": rewards}, out="run").finish()
    first, second, _ = records("run", "train")
    assert (first["reward/gives"], second["reward/by_step"]) == (1, 1)
    assert first["reward"] == pytest.approx(2 * 3 / 4)
    assert records("run", "validation")[-1]["reward"] == 22
    command("report", "run")
    assert "[22]" in Path("run/report.html").read_text()


@pytest.mark.parametrize(
    ("completion", "answer", "reward"),
    [
        (" 7\n", 7, 1),
        ("It is 7", 7, 0),
        ("70", "7", 0),
        ("#### 3\nNo.\n#### 1,000", "Add them.\n#### 1000", 1),
        (r"\boxed{2}, or \boxed{\frac{1}{2}}", r"\frac{1}{2}", 1),
        ("<answer> 2.50 </answer>", 2.5, 1),
        ("1,2", 12, 0),
        ("nan", "nan", 1),
        ([{"role": "assistant", "content": "Paris"}], ["Lutetia", "Paris"], 1),
    ],
)
def test_exact_answer(completion, answer, reward):
    assert exact_answer(["?"], [completion], answer=[answer]) == [reward]


def test_a_question_is_a_message_and_keeps_its_other_fields():
    data = [{"question": "Why <end>?", "answer": "007"}]
    prompts = Prompts(save_records("q.csv", data), tokenizer=chats.tokenizer(), held_out=0)
    sample = prompts[0]
    assert json.loads(sample["record"]) == {
        "prompt": [{"role": "user", "content": "Why <end>?"}],
        "fields": {"answer": "007"},
    }
    [end] = chats.tokenizer().encode("<end>")
    assert sample["tokens"][0].tolist().count(end) == 1  # The one that the user typed stays text.


@pytest.mark.long
def test_the_recipe_lifts_the_reward_of_a_pretrained_model():
    oarlock.train("grpo-sums", out="run").finish()
    assert records("run", "train")[0]["reward"] < 0.2
    assert records("run", "validation")[-1]["reward"] > 0.8
