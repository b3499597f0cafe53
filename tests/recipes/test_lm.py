"""The `lm` and `shakespeare` recipes."""

import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support import models
from support.files import write
from support.processes import command, records
from support.traces import assert_same, plain_loop, traced

from oarlock.engine.building.settings_checks import check_settings
from oarlock.settings import load_settings
from oarlock.text import Decoder, NextToken
from oarlock.text.blocks import Rotary
from oarlock.text.tokenizers import load_tokenizer

SMALL = ["model.width=32", "model.depth=1", "vars.length=16", "task.sample_tokens=30"]
LINE = "row, row, row your boat\n"


def small_decoder():
    return Decoder(models.VOCABULARY, width=16, depth=2, kv_heads=2, tied=True, qk_norm=True)


def test_the_chunked_loss_on_shards_has_the_gradients_of_plain_logits():
    expected = plain_loop(small_decoder, models.Sequences(), models.token_loss)
    settings = models.transformer_settings(model=small_decoder, task=NextToken)
    assert_same(traced(settings, "mesh.shard=3", "batch.micro=3", ranks=3), expected)


def test_a_token_sees_only_those_before_it():
    tokens = torch.arange(8)[None]
    model = small_decoder()
    changes = model(tokens) != model(tokens.masked_fill(tokens == 5, 0))
    assert changes.any(-1)[0].tolist() == [False] * 5 + [True] * 3


def test_rotary_scores_depend_on_distance_alone():
    torch.manual_seed(0)
    query, key = (Rotary(8, 9, 100)(torch.randn(8).expand(1, 9, 1, 8))[0, :, 0] for _ in range(2))
    scores = query @ key.T
    torch.testing.assert_close(scores[1:, 1:], scores[:-1, :-1])
    assert len(scores[0].round(decimals=3).unique()) == 9


def test_it_learns_a_text_and_samples_from_it():
    write("text.txt", LINE * 100)
    overrides = ["steps=80", "optimizer.lr=2e-2", "task.temperature=0", "mesh.shard=2"]
    done = command("train", "lm", "data.path=text.txt", *SMALL, *overrides)
    assert records("runs/lm", "validation")[-1]["loss"] < 0.3
    assert records("runs/lm", "train")[-1]["tokens_per_second"] > 0
    assert LINE in done.stdout


def test_shakespeare_keeps_to_nanogpts_budget():
    settings = load_settings("shakespeare")
    model = settings.model.build(facts={"vocabulary": 65})
    assert sum(parameter.numel() for parameter in model.parameters()) <= 804_096
    assert settings.steps * settings.batch.size * settings.vars["length"] <= 2000 * 12 * 64


def test_the_task_also_serves_a_model_that_gives_logits():
    batch = {"labels": torch.tensor([[1, -100, 2]])}
    logits = torch.randn(1, 3, 4)
    loss = NextToken()(logits, batch)["loss"]
    torch.testing.assert_close(
        loss.total / loss.count, F.cross_entropy(logits[0], batch["labels"][0])
    )


@pytest.mark.parametrize("tokenizer", ["characters", "bpe:260"])
def test_a_learned_tokenizer_stays_with_the_run_and_no_other_is_taken(tokenizer):
    write("text.txt", LINE * 20)
    write("other.txt", LINE.upper() * 20)
    command("train", "lm", "data.path=text.txt", f"vars.tokenizer={tokenizer}", *SMALL, "steps=1")
    done = command("eval", "runs/lm", "data.path=other.txt", status=2)
    assert "not the one that the run was trained with" in done.stderr
    Path("text.txt").unlink()
    assert command("generate", "runs/lm", "--prompt", "row").stdout.startswith("row")
    command("export", "runs/lm", "--to", "export")
    assert '"w"' in Path("export/tokenizer.json").read_text()


def test_data_path_may_list_several():
    paths = [write(name, LINE * 50) for name in ("a.txt", "b.txt")]
    command("train", "lm", f"data.path=[{paths[0]},{paths[1]}]", *SMALL, "steps=1")
    assert {"loss/a", "loss/b"} < records("runs/lm")[-1].keys()


def test_a_path_in_a_variable_starts_from_where_it_was_written(tmp_path):
    load_tokenizer("bytes").save("saved")
    settings = load_settings("lm", ["vars.tokenizer=./saved"])
    check_settings(settings, 1)
    assert str(settings.data.train.arguments["tokenizer"]) == str(tmp_path / "saved")


def test_predictions_add_up_to_the_validation_loss():
    write("text.txt", LINE * 100)
    command("train", "lm", "data.path=text.txt", *SMALL, "steps=1")
    command("predict", "runs/lm", "--to", "losses.jsonl")
    rows = [json.loads(line) for line in Path("losses.jsonl").read_text().splitlines()]
    mean = sum(row["loss"] * row["tokens"] for row in rows) / sum(row["tokens"] for row in rows)
    assert len(rows) > 1 and mean == pytest.approx(records("runs/lm")[-1]["loss"], rel=1e-5)
