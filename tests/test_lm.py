"""The `lm` and `shakespeare` recipes."""

import hashlib
import math
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support import models
from support.files import write
from support.processes import command, records
from support.server import serving
from support.traces import assert_same, plain_loop, traced

import oarlock
from oarlock.recipes.lm.model import Decoder
from oarlock.recipes.lm.task import NextToken
from oarlock.recipes.shakespeare import data as shakespeare
from oarlock.settings import load_settings
from oarlock.text.blocks import Rotary
from oarlock.text.corpus import Corpus

SMALL = ["model.width=32", "model.depth=1", "vars.length=16", "task.sample_tokens=30"]
LINE = "row, row, row your boat\n"


def small_decoder():
    return Decoder(models.VOCABULARY, width=16, depth=2, kv_heads=2, tied=True, qk_norm=True)


def test_the_chunked_loss_on_shards_has_the_gradients_of_plain_logits():
    expected = plain_loop(small_decoder, models.Sequences(), models.token_loss)
    settings = models.transformer_settings(model=small_decoder, task=NextToken)
    assert_same(traced(settings, "mesh.shard=3", "batch.micro=3", ranks=3), expected)


def test_a_token_sees_only_those_before_it():
    tokens, model = torch.arange(8)[None], small_decoder()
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


def test_without_a_path_it_reads_the_standard_library():
    assert len(Corpus()) > 10_000
    record = oarlock.train("lm", *SMALL, "steps=1", "evaluate.samples=4").finish()["train"]
    assert record["loss"] == pytest.approx(math.log(256), abs=0.1)


def text_of(path, **arguments):
    """What the windows of both splits score, behind each split's first token."""
    text = []
    for split in ("train", "validation"):
        corpus = Corpus(Path(path), split, length=5, held_out=0.3, **arguments)
        labels = torch.cat([window["labels"] for window in corpus])
        text += [corpus[0]["tokens"][0].item(), *labels[labels != -100].tolist()]
    return corpus.facts["tokenizer"].decode(text)


@pytest.mark.parametrize("tokenizer", ["bytes", "characters"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_text_is_the_same_however_it_was_saved(encoding, tokenizer):
    text = "Un café, s\u2019il vous plaît.\nMerci beaucoup!\n"
    Path("text.txt").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert text_of("text.txt", tokenizer=tokenizer) == text


def test_a_folder_is_read_in_order_without_what_is_not_text():
    for name, text in {"b.md": "second\n", "a/z.txt": "first", ".git/HEAD": "hidden"}.items():
        write(Path("folder", name), text)
    Path("folder/c.png").write_bytes(b"\x89PNG\0\0")
    assert text_of("folder") == "first\nsecond\n"


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "no file or folder"), (b"", "too few"), (b"PK\3\4\0\0", "not text")],
)
def test_what_is_no_text_is_refused(content, message):
    if content is not None:
        Path("text.txt").write_bytes(content)
    with pytest.raises(oarlock.InputError, match=message):
        oarlock.train("lm", "data.path=text.txt").finish()


def test_shakespeare_downloads_its_text(tmp_path, monkeypatch):
    file = write("site/input.txt", LINE * 50)
    monkeypatch.setattr(shakespeare, "SHA256", hashlib.sha256(file.read_bytes()).hexdigest())
    with serving(tmp_path / "site") as site:
        urls = [f"data.{split}.url={site}/input.txt" for split in ("train", "validation")]
        record = oarlock.train("shakespeare", *urls, *SMALL, "steps=2").finish()["validation"]
    assert record["tokens"] == len(LINE) * 5 - 1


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
