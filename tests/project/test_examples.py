"""The examples of objectives, against loops that know nothing of Oarlock."""

import copy
import functools
import runpy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support.marks import long
from support.processes import command, records
from support.traces import assert_same, joined, reference_loop, traced
from torch.utils.data import default_collate

import oarlock

EXAMPLES = Path(__file__).parents[2] / "examples"
FILES = {
    "contrastive": "towers.py",
    "preference": "dpo.py",
    "diffusion": "denoise.py",
    "tagging": "tagger.py",
}
SIZE = 14
STEPS = 3
LAYOUTS = {
    "one rank": (1, []),
    "two with accumulation": (2, ["batch.micro=3"]),
    "three sharded": (3, ["mesh.shard=3"]),
}
NAMES = list(FILES)


@functools.cache
def code_of(name):
    return runpy.run_path(str(EXAMPLES / name / FILES[name]))


@functools.cache
def samples_of(name):
    torch.manual_seed(1)
    kind = {"contrastive": "Squares", "preference": "Pairs", "diffusion": "Ring"}
    dataset = code_of(name)[kind.get(name, "Sentences")](SIZE * STEPS)
    return [dataset[index] for index in range(len(dataset))]


def settings_of(name, **changes):
    return {"extends": str(EXAMPLES / name / "run.yaml"), "data.validation": None, **changes}


def plain_settings(name):
    no_dropout = {"model.dropout": 0} if name in ("contrastive", "tagging") else {}
    words = {"model.words": 19} if name == "contrastive" else {}
    data = {"data.train": samples_of(name), "data.shuffle": False}
    return settings_of(
        name,
        **(no_dropout | words | data),
        batch={"size": SIZE, "micro": None},
        steps=STEPS,
        optimizer={"type": "sgd", "lr": 0.1},
        precision="fp64",
    )


def batches_of(name, collate=default_collate):
    return [collate(samples_of(name)[n * SIZE : (n + 1) * SIZE]) for n in range(STEPS)]


def contrastive_loop():
    def loss(model, batch):
        pictures, captions, scale = model(batch["picture"].double(), batch["caption"])
        total = 0
        for i, caption in enumerate(batch["caption"]):
            matches = [j for j, other in enumerate(batch["caption"]) if other.equal(caption)]
            for scores in (captions @ pictures[i], pictures @ captions[i]):
                total -= (scale * scores).log_softmax(0)[matches].mean()
        return total / (2 * SIZE)

    towers = functools.partial(code_of("contrastive")["Towers"], 19, dropout=0)
    return reference_loop(towers, batches_of("contrastive"), loss)


def preference_loop():
    references = []

    def loss(model, batch):
        references.append(copy.deepcopy(model))
        ours = model(batch["tokens"])
        theirs = references[0](batch["tokens"]).detach()
        gains = torch.stack(
            [(o - t)[:, s].sum(1) for o, t, s in zip(ours, theirs, batch["scored"], strict=True)]
        )
        per_pair = F.softplus(-0.1 * (gains[:, 0] - gains[:, 1])).mean()
        return per_pair - 0.5 * ours[:, 0][batch["scored"]].mean()

    return reference_loop(code_of("preference")["Policy"], batches_of("preference"), loss)


def diffusion_loop():
    """Its noise is data to it: what one pass over each whole batch drew."""
    draws = []

    def note(output, batch):
        draws.append(output[1:])
        return output[0].sum() * 0

    oarlock.train(**plain_settings("diffusion") | {"task": note}, out="draws").finish()

    def loss(model, batch):
        (angle, noise) = draws.pop(0)
        point = batch["point"].double()
        inputs = torch.cat([angle.cos() * point + angle.sin() * noise, angle], 1)
        return (model.layers(inputs) - angle.cos() * noise + angle.sin() * point).square().mean()

    return reference_loop(code_of("diffusion")["Denoiser"], batches_of("diffusion"), loss)


def tagging_loop():
    code = code_of("tagging")
    batches = batches_of("tagging", code["pad"])
    return reference_loop(lambda: code["bert"](dropout=0), batches, lambda m, b: m(**b).loss)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", [long(name) if name == "tagging" else name for name in NAMES])
def test_gradients_are_those_of_a_plain_loop(name, layout):
    ranks, overrides = LAYOUTS[layout]
    expected = globals()[f"{name}_loop"]()
    assert_same(traced(plain_settings(name), *overrides, ranks=ranks), expected)


@pytest.mark.long
@pytest.mark.parametrize("name", NAMES)
def test_a_resume_is_exact(name):
    validation = {"data.validation.size": 7, "evaluate": {"every": 2}, "log": {"every": 2}}
    settings = {"extends": str(EXAMPLES / name / "run.yaml"), "steps": 5, **validation}
    run = functools.partial(
        traced, settings, "batch.size=8", "batch.micro=3", "mesh.shard=2", ranks=2
    )
    unbroken = run()
    parts = [run(out="run", last_step=3), run(out="run")]
    assert_same(joined(*parts), unbroken, tolerance=0)
    assert [r for r in parts[1].records if r["split"] == "validation"] == [
        r for r in unbroken.records if r["split"] == "validation"
    ]


@pytest.mark.parametrize("name", [NAMES[0], *map(long, NAMES[1:])])
def test_check_passes(name):
    done = command(
        "check", EXAMPLES / name / "run.yaml", "mesh.shard=3", "batch.size=14", "batch.micro=3"
    )
    assert "DIFFERENT" not in done.stdout and "resume in one process  same" in done.stdout


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "is_good"),
    [
        ("contrastive", lambda record: record["accuracy"] > 0.95),
        ("preference", lambda record: record["accuracy"] == 1 and record["loss/tokens"] < 0.05),
        ("diffusion", lambda record: record["off_ring"] < 0.15 and record["weights"] == "ema"),
        ("tagging", lambda record: record["loss"] < 0.05),
    ],
)
def test_it_learns(name, is_good):
    command("train", EXAMPLES / name / "run.yaml")
    record = records("runs/run", "validation")[-1]
    assert is_good(record), record
