"""The `dpo` recipe, against TRL's trainer and the closed-form optimum, and on every axis."""

import itertools
import json
from pathlib import Path

import pytest
import torch
from support import chats
from support.marks import long
from support.post_training import PLAIN, assert_as_trl, save_policy, traced, trl_trace
from support.processes import on_ranks, records
from support.texts import save, save_records
from support.traces import assert_same

import oarlock
from oarlock.recipes.dpo import DPO
from oarlock.text import Preferences
from oarlock.text.tokenizers import Characters

TEXTS = [
    {"prompt": "Two and two:", "chosen": " Four", "rejected": " Six, or so"},
    {"prompt": "Three, twice: ", "chosen": "Six", "rejected": "Four"},
    {"prompt": "Hi", "chosen": " there, you", "rejected": "!"},
    {"prompt": "A longer one, é?", "chosen": " Oui", "rejected": " Non"},
]


def turn(role, content):
    return [{"role": role, "content": content}]


MESSAGES = [
    {name: turn("user" if name == "prompt" else "assistant", text) for name, text in record.items()}
    for record in TEXTS
]
WHOLE = [
    {name: each["prompt"] + each[name] for name in ("chosen", "rejected")} for each in MESSAGES
]


def dpo(data, *overrides, family="llama"):
    paths = [
        f"init_from={save_policy(family=family)}",
        f"data.path={save_records('p.jsonl', data)}",
    ]
    return ["dpo", *paths, *PLAIN, "batch.size=4", "task.sample_tokens=0", *overrides]


@pytest.mark.parametrize(
    ("data", "loss_type"),
    [(TEXTS, "sigmoid"), (WHOLE, "ipo"), long(MESSAGES, "sigmoid"), long(MESSAGES, "hinge")],
)
def test_losses_and_gradients_equal_those_of_trl(data, loss_type):
    import trl

    own = ["model.native=false", "batch.micro=3", "task.beta=2", f"task.loss_type={loss_type}"]
    found = traced(*dpo(data, *own))
    config = {"per_device_train_batch_size": 4, "beta": 2.0, "loss_type": [loss_type]}
    assert_as_trl(found, trl_trace(trl.DPOTrainer, trl.DPOConfig, "policy", data, config))


def test_it_reaches_the_closed_form_optimum():
    """For Bradley-Terry pairs, the best policy is the reference times exp(reward / beta)."""
    answers = ["".join(letters) for letters in itertools.product("ab", repeat=2)]
    strengths = dict(zip(answers, [1, 2, 3, 4], strict=True))  # Each is exp(reward).
    pairs = [
        {"prompt": "?", "chosen": chosen, "rejected": rejected}
        for chosen, rejected in itertools.permutations(answers, 2)
        for _ in range(strengths[chosen])
    ]

    class Table(torch.nn.Module):
        """It has logits of its own for each beginning of an answer, and never says `?`."""

        def __init__(self):
            super().__init__()
            self.logits = torch.nn.Parameter(torch.randn(3, 2))

        def forward(self, tokens):
            return torch.nn.functional.pad(self.logits[tokens], (1, 0), value=-1e4)

    def probabilities(logits):
        first, *seconds = logits.softmax(1)
        return (first[:, None] * torch.stack(seconds)).flatten()

    tokenizer = Characters("?ab")
    run = oarlock.train(
        model=Table,
        task=DPO(tokenizer, beta=0.5, sample_tokens=0),
        data={
            "train": Preferences(save_records("p.jsonl", pairs), tokenizer=tokenizer, held_out=0),
            "collate": oarlock.text.collate_groups,
        },
        batch={"size": len(pairs)},
        steps=70,
        precision="fp64",
        optimizer={"type": "sgd", "lr": 8, "momentum": 0.6},
        out="run",
    )
    torch.manual_seed(0)
    best = probabilities(Table().logits.double()) * torch.tensor([1, 2, 3, 4]) ** (1 / 0.5)
    run.finish()
    found = probabilities(run.model.logits)
    torch.testing.assert_close(found, best / best.sum(), rtol=1e-4, atol=0)


def _each(runs):
    return [traced(*run, out=f"ranks-{number}") for number, run in enumerate(runs)]


AXES = ["mesh.shard=2", "mesh.tensor=2", "mesh.pipeline=2", "mesh.context=2"]


@pytest.mark.parametrize(
    ("family", "overrides", "layouts"),
    [
        ("llama", "lora.rank=2", AXES),
        long("llama", "", ["mesh.replicate=2 batch.micro=1", *AXES]),
        long("llama", "model.native=false", AXES),
        long("llama", "model.native=false lora.rank=2", AXES),
        long("gpt2", "", AXES),
        long("mixtral", "", ["mesh.shard=2 mesh.expert=2"]),
    ],
)
def test_every_layout_gives_the_result_of_one_process(family, overrides, layouts):
    run = dpo(TEXTS + TEXTS[:1], *overrides.split(), family=family)
    expected = traced(*run)
    assert expected.losses[0] == pytest.approx(torch.tensor(2).log().item())
    assert expected.losses[2] < expected.losses[0]
    for found in on_ranks(2, _each, [[*run, *layout.split()] for layout in layouts])[0]:
        assert_same(found, expected, 1e-6 if "native" in overrides or family != "llama" else 1e-10)


def test_with_lora_the_reference_is_the_model_without_adapters():
    run = dpo(TEXTS, "lora.rank=2", "optimizer.lr=5")
    with_copy = traced(*run, "companions.reference={}", out="copy")
    assert_same(traced(*run), with_copy)
    assert "Frozen  reference" in Path("copy/train.log").read_text()
    assert "Frozen  reference" not in Path("run/train.log").read_text()
    # A weight that is trained fully would move that reference, so then there is a copy.
    traced(*run, "lora.train=[norm]", out="more")
    assert "Frozen  reference" in Path("more/train.log").read_text()


def test_the_recipe_validates_resumes_and_exports():
    data = [each | {"prompt": f"{n} {each['prompt']}"} for n in range(4) for each in TEXTS]
    run = [word for word in dpo(data, "vars.held_out=0.25") if word != "data.validation=null"]
    run += ["task.sample_tokens=4", "task.prompt=Hi", "checkpoint.every=1"]
    expected = traced(*run, out="whole")
    for step in oarlock.train(*run, out="run"):
        if step.number == 2:
            break
    resumed = traced(*run)
    torch.testing.assert_close(resumed.weights[-1], expected.weights[-1], rtol=0, atol=0)
    validation = records("run", "validation")[-1]
    assert validation["margin"] == pytest.approx(
        validation["reward/chosen"] - validation["reward/rejected"]
    )
    assert validation["accuracy"] > 0.5


def pairs_of(data, name="p.jsonl", **arguments):
    arguments = {"tokenizer": chats.tokenizer(), "held_out": 0} | arguments
    pairs = Preferences(save_records(name, data), **arguments)
    return [pairs.describe(pairs[index]) for index in range(len(pairs))]


def test_every_spelling_of_a_pair_gives_the_same_sample():
    expected = pairs_of(MESSAGES)
    assert expected[2] == (
        "<go>user\nHi<end>\n<go>assistant\n\nchosen: [[ there, you<end>\n]]\nrejected: [[!<end>\n]]"
    )
    repeated = [
        whole | {"prompt": text["prompt"]} for whole, text in zip(WHOLE, TEXTS, strict=True)
    ]
    questions = [{"question" if n == "prompt" else n: v for n, v in each.items()} for each in TEXTS]
    in_a_table = [{name: json.dumps(value) for name, value in each.items()} for each in MESSAGES]
    assert pairs_of(WHOLE, "whole.parquet") == expected
    assert pairs_of(repeated, "repeated.json") == expected
    assert pairs_of(questions, "questions.csv") == expected
    assert pairs_of(in_a_table, "messages.csv") == expected
    assert pairs_of(TEXTS, "texts.jsonl", chat=True) == expected
    assert pairs_of(TEXTS)[2] == "<|endoftext|>Hi\nchosen: [[ there, you</s>]]\nrejected: [[!</s>]]"


def test_pairs_that_teach_nothing_are_left_out_and_counted(caplog):
    same = {"prompt": "Hi", "chosen": "!", "rejected": "!"}
    assert len(pairs_of([same, *TEXTS], length=15)) == 3
    assert "two equal answers were left out: 1. The first is" in caplog.text
    assert "1 of 4 records are left out and 2 are truncated" in caplog.text


def test_the_pairs_of_one_prompt_are_held_out_together():
    data = [{"prompt": f"{n % 4}", "chosen": f" a{n}", "rejected": " b"} for n in range(12)]
    pairs = Preferences(save_records("p.jsonl", data), tokenizer="bytes", held_out=0.25)
    held = oarlock.text.HeldOut(pairs)
    assert [held.describe(held[index])[0] for index in range(len(held))] == ["3"] * 3


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"prompt": "a", "chosen": "b"}, "no field 'prompt' with 'chosen' with 'rejected'"),
        ({"prompt": "a", "chosen": None, "rejected": "b"}, "line 1: 'chosen' is null"),
        ({"query": "Why so?", "chosen": "A b", "rejected": "A c"}, "add data.train.prompt_field=q"),
        ({"prompt": "", "chosen": "a", "rejected": "b"}, "only records with an empty prompt"),
        (MESSAGES[0] | {"chosen": "b"}, "line 1: one of 'chosen' and 'rejected' is a text"),
        (WHOLE[0] | {"prompt": "Another"}, "a user's turn that is not its prompt"),
        ({name: repr(value) for name, value in MESSAGES[0].items()}, "not a list in JSON"),
    ],
)
def test_a_bad_record_is_named(record, message):
    with pytest.raises(oarlock.InputError, match=message):
        Preferences(save("p.jsonl", json.dumps(record)), tokenizer=chats.tokenizer(), held_out=0)
