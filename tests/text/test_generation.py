"""The cache, sampling, streaming and `oarlock generate`."""

import json
import math
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.files import write
from support.processes import command

import oarlock
from oarlock.cli import main
from oarlock.text import Decoder, Sampler
from oarlock.text.blocks import Cache
from oarlock.text.generation import generate_tokens, text_pieces
from oarlock.text.tokenizers import load_tokenizer

LINE = "rów, 漕 your boat\n"


def decoder(**arguments):
    torch.manual_seed(0)
    return Decoder(11, 12, 16, 2, kv_heads=2, init_std=0.5, **arguments).double().eval()


@pytest.mark.parametrize("arguments", [{}, {"qk_norm": True, "experts": 4}])
def test_a_cache_gives_the_logits_of_the_whole_sequence(arguments):
    model = decoder(**arguments)
    cache = Cache()
    tokens = torch.randint(11, (3, 12))
    logits = [model(run, cache=cache) for run in tokens.split([5, 1, 4, 1, 1], 1)]
    torch.testing.assert_close(torch.cat(logits, 1), model(tokens))
    with pytest.raises(oarlock.InputError, match="length is 12, but got 13"):
        model(tokens[:, :1], cache=cache)


def test_a_copy_of_a_cache_goes_its_own_way():
    model = decoder()
    cache = Cache()
    tokens = torch.randint(11, (2, 6))
    model(tokens[:, :4], cache=cache)
    rows = torch.tensor([1, 1, 0])
    for branch, mine in ((cache.copy(rows), tokens[rows]), (cache.copy(), tokens), (cache, tokens)):
        torch.testing.assert_close(model(mine[:, 4:], cache=branch), model(mine)[:, 4:])


def test_given_positions_are_used():
    model = decoder()
    tokens = torch.randint(11, (1, 6))
    positions = torch.arange(6)[None]
    torch.testing.assert_close(model(tokens, positions=positions), model(tokens))
    assert not torch.allclose(model(tokens, positions=2 * positions), model(tokens))


def test_the_cache_changes_no_token_even_past_the_models_length():
    model = decoder()
    draws = torch.rand(20)
    lengths = []
    model.embed.register_forward_pre_hook(lambda _, given: lengths.append(given[0].shape[1]))
    cached = list(generate_tokens(model, [1, 2, 3], draws, Sampler(), 12, 11))
    assert lengths == [3] + [1] * 9 + [12] * 10
    plain = list(generate_tokens(torch.nn.Sequential(model), [1, 2, 3], draws, Sampler(), 12, 11))
    torch.testing.assert_close(cached, plain)


@pytest.mark.parametrize(
    ("sampler", "weights"),
    [
        (Sampler(), [2, 4, 1, 3]),
        (Sampler(0), [0, 1, 0, 0]),
        (Sampler(0.5), [4, 16, 1, 9]),
        (Sampler(top_k=2), [0, 4, 0, 3]),
        (Sampler(top_k=9, top_p=1), [2, 4, 1, 3]),
        (Sampler(top_p=0.75), [2, 4, 0, 3]),
        (Sampler(top_p=0.01), [0, 1, 0, 0]),
        (Sampler(top_k=3, top_p=0.75), [0, 4, 0, 3]),
    ],
)
def test_tokens_are_chosen_as_often_as_they_should_be(sampler, weights):
    logits = torch.tensor([2.0, 4, 1, 3]).log().expand(1001, 4)
    shares = sampler(logits, torch.linspace(0, 1, 1001)).bincount(minlength=4) / 1001
    assert shares.tolist() == pytest.approx([w / sum(weights) for w in weights], abs=2e-3)
    assert [bool(share) for share in shares] == [bool(weight) for weight in weights]


@pytest.mark.parametrize("how", [{"temperature": math.nan}, {"top_k": 0}, {"top_p": 1.5}])
def test_sampling_refuses_what_means_nothing(how):
    with pytest.raises(oarlock.InputError, match=next(iter(how))):
        Sampler(**how)


@given(st.text(), st.text(st.characters(codec="utf-8", exclude_characters="\ufffd")))
def test_streamed_pieces_are_whole_characters(before, text):
    tokenizer = load_tokenizer("bytes")
    assert list(text_pieces(tokenizer, text.encode(), before.encode())) == list(text)


@given(st.binary())
def test_streaming_loses_nothing_of_bytes_that_are_no_text(data):
    tokenizer = load_tokenizer("bytes")
    assert "".join(text_pieces(tokenizer, data)) == tokenizer.decode(data)


def test_generate_continues_a_prompt_from_a_run(capfd):
    def generate(*words, status=0):
        capfd.readouterr()
        assert main(["generate", *map(str, words)]) == status
        return capfd.readouterr()[bool(status)]

    def texts(lines):
        return [json.loads(line)["text"] for line in lines.removesuffix("\n").split("\n")]

    write("text.txt", LINE * 100)
    small = "model.width=32", "model.depth=2", "vars.length=16", "task.sample_tokens=0"
    oarlock.train("lm", "data.path=text.txt", *small, "steps=60", "optimizer.lr=2e-2").finish()
    start = "runs/lm", "--prompt", "rów", "--tokens", 2 * len(LINE.encode()) - 4
    assert generate(*start, "--temperature", 0) == LINE * 2 + "\n"
    hot = *start, "--with", "temperature=3", "--samples", 2, "--json"
    printed = generate(*hot, "--to", "samples.jsonl")
    assert Path("samples.jsonl").read_text() == printed and len(set(texts(printed))) == 2
    assert texts(command("generate", *hot, "mesh.pipeline=2").stdout) == texts(printed)
    assert texts(generate(*hot, "--seed", 1)) != texts(printed)
    assert "exists" in generate(*hot, "--to", "samples.jsonl", status=2)
    assert "--goal is not an option" in generate(*start, "--goal", "x", status=2)
    assert "has no template" in generate(*start, "--chat", status=2)
    assert "has no weights" in generate("lm", status=2)


@pytest.mark.long
@pytest.mark.parametrize(
    ("layout", "ranks"),
    [
        ("mesh.tensor=2 plan.sequence_parallel=true mesh.shard=2 recompute=true", 4),
        ("mesh.context=2 mesh.expert=2", 2),
        ("mesh.pipeline=2", 2),
    ],
)
def test_a_runs_sample_is_the_same_on_every_layout(layout, ranks):
    write("text.txt", LINE * 20)
    small = "model.width=16", "model.depth=2", "vars.length=16", "task.sample_tokens=24"
    start = "train", "lm-moe", "data.path=text.txt", *small, "steps=2", "precision=fp64"
    command(*start, "model.init_std=0.5", "--out", "one")
    command(*start, "model.init_std=0.5", *layout.split(), "--nproc", ranks, "--out", "many")
    (one,), (many,) = (list(Path(run, "outputs").rglob("*.txt")) for run in ("one", "many"))
    assert one.read_bytes() == many.read_bytes() and len(one.read_bytes()) > 12
