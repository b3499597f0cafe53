"""Unedited models equal one process on the axes that split them, with no plan."""

import functools

import pytest
import torch
import torch.nn.functional as F
from support import library_models
from support.library_models import DECODER, SUBJECTS, VOCABULARY, Samples, Subject, text
from support.marks import long
from support.ordinary import assert_equal_runs
from support.processes import on_ranks
from support.traces import (
    assert_same,
    batches_in_order,
    joined,
    reference_loop,
    traced,
    traced_together,
)
from torch import nn

import oarlock
from benchmarks import axes

# These libraries compute their losses and norms in fp32, whatever the weights are.
TOLERANCE = 1e-5
TOLERANCES = {"wav2vec2 for CTC": 1e-4}  # Its loss adds up long products of probabilities.


class Damped(torch.autograd.Function):
    """Its backward pass is not linear, so a rank's share of the gradient will not do."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient - gradient.abs() / 4


class NanoBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(16) for _ in range(2))
        self.qkv = nn.Linear(16, 48)
        self.out = nn.Linear(16, 16)
        self.mlp = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 16), nn.Dropout(0.1))

    def forward(self, x):
        samples, length, width = x.shape
        parts = self.qkv(self.norms[0](x)).split(width, 2)
        heads = [part.view(samples, length, 4, width // 4).transpose(1, 2) for part in parts]
        mixed = F.scaled_dot_product_attention(*heads, None, 0.1 * self.training, True)
        x = x + self.out(mixed.transpose(1, 2).contiguous().view(samples, length, width))
        return x + self.mlp(Damped.apply(self.norms[1](x)))


class Nano(nn.Module):
    """A model in the style of nanoGPT, with its own shifted loss."""

    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, 16)
        self.places = nn.Embedding(library_models.LENGTH, 16)
        self.blocks = nn.ModuleList(NanoBlock() for _ in range(2))
        self.head = nn.Linear(16, VOCABULARY, bias=False)
        self.head.weight = self.tokens.weight

    def forward(self, input_ids, labels):
        x = self.tokens(input_ids) + self.places(torch.arange(input_ids.size(1)))
        for block in self.blocks:
            x = block(x)
        logits = self.head(F.layer_norm(x, (16,)))[:, :-1]
        return F.cross_entropy(logits.reshape(-1, VOCABULARY), labels[:, 1:].reshape(-1))


def output_itself(output, batch):
    return output


def causal(class_name, sample=text, **sizes):
    return Subject(functools.partial(library_models.from_config, class_name, **sizes), sample)


def with_peft():
    import peft

    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(SUBJECTS["llama"].model(), config)


def packed(generator):
    """Two documents of 3 and 5 tokens, which their positions tell apart."""
    tokens = text(generator)["input_ids"]
    return {
        "input_ids": tokens,
        "labels": tokens,
        "position_ids": torch.tensor([0, 1, 2, *range(5)]),
    }


def unpadded(generator):
    return {name: field[:7] for name, field in packed(generator).items() if name != "position_ids"}


WITHOUT_DRAWS = {
    "llama": causal("LlamaForCausalLM", **DECODER),
    "odd length": causal("LlamaForCausalLM", unpadded, **DECODER),
    "packed": causal("LlamaForCausalLM", packed, **DECODER, use_cache=False),
    "one key head": causal("LlamaForCausalLM", **DECODER | {"num_key_value_heads": 1}),
    "eager attention": causal("LlamaForCausalLM", **DECODER, attn_implementation="eager"),
    "sliding window": causal("MistralForCausalLM", **DECODER, sliding_window=3),
    "interleaved qkv": causal("GPTNeoXForCausalLM", **DECODER),
    "mamba": causal(
        "MambaForCausalLM", vocab_size=VOCABULARY, hidden_size=16, num_hidden_layers=2, state_size=4
    ),
    "peft": Subject(with_peft, text),
}
MODELS = {**SUBJECTS, **WITHOUT_DRAWS, "nano": Subject(Nano, text, output_itself)}
del MODELS["resnet"]  # Neither axis applies to it.


@functools.cache
def one_process(name):
    return traced(MODELS[name].settings(steps=2))


@pytest.mark.parametrize(
    "name", [name if name in ("nano", "gpt2") else long(name) for name in MODELS]
)
def test_each_axis_gives_the_result_of_one_process(name):
    settings = MODELS[name].settings(steps=2)
    # The tests of the pipeline have the other models.
    names = ["tensor", "context"] + ["pipeline"] * (name not in SUBJECTS)
    for found in traced_together([(settings, f"mesh.{axis}=2") for axis in names], 2):
        assert_equal_runs(found, one_process(name), TOLERANCES.get(name, TOLERANCE))


@pytest.mark.parametrize(
    "name", [name if name == "packed" else long(name) for name in WITHOUT_DRAWS]
)
def test_both_axes_give_the_gradients_of_a_plain_loop(name):
    subject = WITHOUT_DRAWS[name]
    expected = reference_loop(
        subject.model,
        batches_in_order(Samples(subject.sample), 8, steps=2),
        lambda model, batch: model(**batch).loss,
        optimizer=lambda model: torch.optim.SGD(model.parameters(), lr=0.05),
    )
    layout = "mesh.tensor=2", "mesh.context=2", "data.shuffle=false"
    assert_same(traced(subject.settings(steps=2), *layout, ranks=4), expected, TOLERANCE)


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("llama", "mesh.tensor=2 mesh.pipeline=2 mesh.context=2"),
        ("gpt2", "mesh.tensor=2 mesh.shard=2 mesh.context=2"),
        ("nano", "mesh.tensor=2 mesh.pipeline=2 mesh.shard=2 plan.sequence_parallel=true"),
        ("mixtral", "mesh.tensor=2 mesh.context=2 mesh.expert=2"),
        ("bert", "mesh.shard=2 mesh.pipeline=2 mesh.context=2"),
    ],
)
def test_three_axes_with_compile_and_recompute(name, layout):
    ranks = 4 if "expert" in layout else 8
    settings = MODELS[name].settings(steps=2, compile=True, recompute=True)
    found = traced(settings, *layout.split(), ranks=ranks)
    assert "Cannot compile" not in found.log
    assert_equal_runs(found, one_process(name), TOLERANCE)


def _compiled_without_kernels(settings, out, layout):
    """Traces the backward pass as Inductor would, and runs the graphs as they are."""
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compile = torch.compile
    torch.compile = lambda function, backend=backend, **_: compile(function, backend=backend)
    overrides = *layout.split(), "compile=true", "runtime.device=cpu"
    gradients = [step.gradients() for step in oarlock.train(None, *overrides, out=out, **settings)]
    return gradients, len(graphs)


@pytest.mark.long
@pytest.mark.parametrize(
    ("ranks", "layout"), [(2, "mesh.tensor=2"), (4, "mesh.tensor=2 mesh.shard=2")]
)
def test_split_blocks_share_one_compiled_graph(ranks, layout, tmp_path):
    settings = MODELS["nano"].settings(steps=2)
    (gradients, graphs), *_ = on_ranks(ranks, _compiled_without_kernels, settings, tmp_path, layout)
    assert graphs == 1
    for found, expected in zip(gradients, one_process("nano").gradients, strict=True):
        torch.testing.assert_close(found, {name: expected[name] for name in found})


@pytest.mark.long
def test_a_run_resumes_with_its_fused_weights_split_in_another_way():
    settings = MODELS["gpt2"].settings(
        steps=2, optimizer={"type": "adamw", "lr": 0.01, "eps": 1e-3}
    )
    first = traced(settings, "mesh.tensor=2", "mesh.shard=2", ranks=4, out="run", last_step=1)
    assert_same(joined(first, traced(settings, out="run")), traced(settings), TOLERANCE)


@pytest.mark.long
def test_a_rank_holds_little_more_than_half_of_a_llama():
    sizes = axes.SMALL | {"vocabulary": 256, "width": 64, "hidden": 192}
    shares = axes.held_shares(sizes, batch=2, length=64, start="forkserver")
    assert all(0.5 <= share <= 0.6 for share in shares.values()), shares
