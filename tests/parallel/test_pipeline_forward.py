"""Every stage runs the user's own `forward`, with no plan."""

import functools
import random
import tempfile
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support import forwards, library_models, models
from support.costs import Costs
from support.files import write
from support.forwards import Base
from support.library_models import SUBJECTS, Samples
from support.marks import long
from support.processes import command, on_ranks
from support.traces import (
    _trace_here,
    assert_same,
    batches_in_order,
    reference_loop,
    traced,
    traced_together,
)
from torch import nn

import oarlock
from oarlock.errors import LayoutMismatch

TWO = "mesh.pipeline=2"
# These libraries compute their losses and norms in fp32, whatever the weights are.
TOLERANCE = 1e-5


def trace_each(all_settings, layout, ranks):
    return traced_together([(settings, layout) for settings in all_settings], ranks)


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (2, f"{TWO} batch.micro=4"),
        long(4, "mesh.pipeline=4 batch.micro=3"),
        long(2, f"{TWO} pipeline.schedule=zbv batch.micro=2"),
        long(2, f"{TWO} pipeline.schedule=interleaved_1f1b batch.micro=2"),
        long(4, f"{TWO} mesh.shard=2 batch.micro=2"),
    ],
)
def test_what_forward_does_between_its_blocks_is_followed(ranks, layout):
    found = trace_each([forwards.settings(model=m) for m in forwards.FOLLOWED], layout, ranks)
    for model, trace in zip(forwards.FOLLOWED, found, strict=True):
        print(model.__name__)
        assert_same(trace, forwards.plain(model))


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (2, f"{TWO} pipeline.schedule=looped_bfs"),
        long(3, "mesh.pipeline=3 recompute=true"),
    ],
)
def test_draws_and_dropped_layers_are_those_of_one_process(ranks, layout):
    settings = forwards.settings(model=forwards.Random, steps=5)
    found = traced(settings, *layout.split(), "batch.micro=4", ranks=ranks)
    expected = traced(settings)
    assert any(gradient is None for step in expected.gradients for gradient in step.values())
    assert_same(found, expected)
    assert found.records[-1] == pytest.approx(expected.records[-1], abs=1e-12)


class Echo(forwards.Random):
    """Returns the difference between the noise as the first stage and the last stage saw it."""

    def forward(self, inputs):
        noise = torch.randn_like(inputs) + random.random()
        carried = noise + 0 * self.stem(inputs)[:, :5]
        return 0 * super().forward(inputs) + (carried - noise)[:, :2]


def size_of_output(output, batch):
    return output.abs().sum()


@pytest.mark.long
def test_the_stages_agree_on_draws_that_are_not_keyed():
    settings = forwards.settings(model=Echo, task=size_of_output, layout_independent=False)
    assert traced(settings, "mesh.pipeline=3", ranks=3).losses == [0, 0, 0]


class KeepsPenalty:
    def prepare_model(self, model, facts):
        self.model = model

    def __call__(self, output, batch):
        return F.mse_loss(output, batch[1]) + self.model.blocks[0].penalty.mean()


@pytest.mark.long
def test_the_task_reads_what_a_block_of_another_stage_has_kept():
    task = KeepsPenalty()

    def prepared():
        task.prepare_model(Base(), {})
        return task.model

    found = traced(forwards.settings(model=Base, task=KeepsPenalty), TWO, ranks=2)
    assert_same(found, forwards.plain(prepared, task))


class Counting(Base):
    """The last stage changes a buffer that lies outside the blocks."""

    def __init__(self):
        super().__init__()
        self.register_buffer("steps", torch.zeros(()))

    def forward(self, x):
        output = super().forward(x)
        self.steps += self.training
        return output * self.steps


@pytest.mark.long
def test_a_buffer_that_a_later_stage_changes_is_exported_as_that_stage_has_it():
    from safetensors.torch import load_file

    found = traced(forwards.settings(model=Counting), TWO, ranks=2, out="run")
    assert_same(found, forwards.plain(Counting))
    oarlock.export("run", "export")
    assert load_file("export/model.safetensors")["steps"] == 3


HIDDEN = None


class Hiding(forwards.Block):
    def forward(self, x):
        global HIDDEN
        HIDDEN = self.linear(x)
        return super().forward(x)


class Unsound(Base):
    def __init__(self, how: str):
        super().__init__()
        self.how = how
        if how == "global":
            self.blocks[0] = Hiding()
        if how == "state":
            self.register_buffer("centre", torch.zeros(2))
        if how == "memory":
            self.centre = torch.zeros(2)

    def forward(self, inputs, context):
        how = self.how
        is_later = context.step > 1
        if how == "forces":
            inputs.requires_grad_()
        x = self.stem(inputs + self.centre.sum() if hasattr(self, "centre") else inputs)
        view = x[:, :2]
        first = x
        for _ in range(2 if how == "loop" else 1):
            for block in self.blocks:
                x = block(x.detach() if how == "alias" else x)
        if how == "order" and is_later:
            x = self.blocks[0](x)
        if how == "weight" and is_later:
            x = x + self.stem.bias
        if how == "unsent" and is_later:
            x = x + first
        if how == "alias":
            x = x + first.mul_(2)[:, :1] + view[:, :1]
        if how == "global":
            x = x + HIDDEN
        output = self.head(x)
        if hasattr(self, "centre"):
            self.centre = output.detach().mean(0)
        if how == "forces":
            return torch.autograd.grad(output.sum(), inputs, create_graph=True)[0][:, :2]
        return output


class ByRank(Base):
    def forward(self, x):
        x = self.stem(x)
        x = x.cos() if torch.distributed.is_initialized() and torch.distributed.get_rank() else x
        return self.head(self.through(x))


class CallsModel(KeepsPenalty):
    def __call__(self, output, batch):
        return F.mse_loss(output, self.model(batch[0]))


def unsound(how):
    return {"model": {"type": Unsound, "how": how}}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (unsound("order"), "calls blocks.0 in stage 1, but the module is on stage 0"),
        long(unsound("weight"), "forward uses stem.bias on a stage that does not hold it"),
        long(unsound("unsent") | {"layout_independent": False}, "a result of stem is used on a"),
        long(unsound("alias"), "writes in place to the result of stem"),
        long({"model": ByRank}, "reached cos, where that stage had blocks.0"),
        long({"model": Base, "task": CallsModel}, "the task calls the model"),
    ],
)
def test_what_a_pipeline_cannot_follow_is_a_named_error(changes, message):
    with pytest.raises(oarlock.OarlockError, match=message):
        traced(forwards.settings(**changes), TWO, ranks=2)


def _refusals(cases):
    messages = []
    for number, (changes, layout) in enumerate(cases):
        settings = forwards.settings(**changes)
        with pytest.raises(oarlock.InputError) as caught:
            _trace_here(settings, [TWO, *layout.split()], Path(str(number)), None)
        assert not isinstance(caught.value, LayoutMismatch)
        messages.append(str(caught.value))
    return messages


def test_a_model_that_cannot_be_cut_is_refused_with_the_cause():
    cases = {
        "forward calls no submodule": ({"model": functools.partial(nn.Linear, 5, 2)}, ""),
        "forward itself calls autograd": (unsound("forces"), ""),
        "forward changes centre": (unsound("state"), ""),
        "the next pass uses what forward keeps from head": (unsound("memory"), ""),
        "forward calls blocks.": (unsound("loop"), "pipeline.cuts=blocks.2"),
        "blocks.0 hands a result on": (unsound("global"), "pipeline.cuts=blocks.2"),
    }
    messages = on_ranks(2, _refusals, list(cases.values()))[0]
    for cause, message in zip(cases, messages, strict=True):
        assert cause in message


def library_settings(name, **changes):
    subject = SUBJECTS[name]
    norm = {"batch_norm": {"group": 2}} if subject.has_batch_norm else {}
    return subject.settings(**norm, **changes)


def without_dropout(name):
    model = SUBJECTS[name].model()
    if hasattr(model, "set_experts_implementation"):
        model.set_experts_implementation("eager")
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        elif isinstance(vars(module).get("dropout"), float):
            module.dropout = 0.0
    return model


def plain_library_loop(name):
    subject = SUBJECTS[name]

    def loss_of(model, batch):
        batch = {key: x.double() if x.is_floating_point() else x for key, x in batch.items()}
        output = model(**batch)
        return output.loss if "loss" in output else subject.task(output, batch)

    return reference_loop(
        functools.partial(without_dropout, name),
        batches_in_order(Samples(subject.sample), 8),
        loss_of,
        optimizer=lambda model: torch.optim.SGD(model.parameters(), lr=0.05),
    )


@pytest.mark.parametrize(
    ("names", "ranks"),
    [
        (["mixtral, own_loss", "t5"], 2),
        long(["gpt2", "llama", "gemma3", "bert", "vit", "whisper", "unet"], 3),
    ],
)
def test_an_unedited_library_model_has_the_plain_loops_gradients(names, ranks):
    all_settings = [
        library_settings(name, model=functools.partial(without_dropout, name)) for name in names
    ]
    layout = f"mesh.pipeline={ranks} batch.micro=4 data.shuffle=false data.validation=null"
    for name, found in zip(names, trace_each(all_settings, layout, ranks), strict=True):
        print(name)
        assert_same(found, plain_library_loop(name), TOLERANCE)


@pytest.mark.long
@pytest.mark.parametrize(
    ("names", "ranks", "layout"),
    [
        (list(SUBJECTS), 2, TWO),
        (["t5", "wav2vec2", "dit"], 2, f"{TWO} pipeline.schedule=zbv recompute=true"),
        (["mixtral"], 4, f"{TWO} mesh.shard=2 mesh.expert=2 recompute=true"),
        (["t5", "dit"], 4, f"{TWO} mesh.shard=2"),
        (["llama"], 2, f"{TWO} compile=true"),
    ],
)
def test_a_library_model_with_its_default_config_equals_one_process(names, ranks, layout):
    all_settings = [library_settings(name, steps=2) for name in names]
    found = trace_each(all_settings, f"{layout} batch.micro=2", ranks)
    for name, settings, trace in zip(names, all_settings, found, strict=True):
        print(name)
        assert_same(trace, traced(settings), TOLERANCE)


@pytest.mark.long
def test_a_library_model_on_the_meta_device_resumes_without_a_pipeline():
    settings = library_settings("mixtral", meta_device=True)
    expected = traced(settings)
    traced(settings, TWO, ranks=2, out="run", last_step=2)
    resumed = traced(settings, out="run")
    torch.testing.assert_close(resumed.weights, expected.weights[2:], atol=1e-6, rtol=0)


def _llama(layers=4):
    sizes = library_models.DECODER | {"num_hidden_layers": layers, "pad_token_id": 0}
    return library_models.from_config("LlamaForCausalLM", **sizes)


def _generate(model):
    prompts = torch.tensor([[0, 0, 5, 6], [7, 8, 9, 10]])
    options = {"max_new_tokens": 5, "output_logits": True, "return_dict_in_generate": True}
    result = model.eval().generate(prompts, attention_mask=prompts.ne(0).long(), **options)
    return torch.stack(result.logits)


def _use_llama(layout):
    """Returns this rank's share of the weights, what a step sends, and the logits of a sample."""
    settings = SUBJECTS["llama"].settings(model=_llama, log={"origin": False})
    del settings["data"]["validation"]
    with tempfile.TemporaryDirectory() as folder:
        out = "run" if layout else folder
        steps = iter(oarlock.train(None, "runtime.device=cpu", *layout, out=out, **settings))
        next(steps)
        with Costs().counting() as costs:
            step = next(steps)
        held = sum(parameter.numel() for parameter in step.model.parameters())
        logits = _generate(step.model)
        steps.close()
    return held / _llama().num_parameters(), costs.traffic, logits


@pytest.mark.long
@pytest.mark.parametrize(("schedule", "cuts"), [("1f1b", 1), ("interleaved_1f1b", 3)])
def test_a_rank_holds_half_of_a_llama_sends_only_the_hidden_state_and_generates(schedule, cuts):
    _, _, expected = _use_llama([])
    hidden_bytes = library_models.LENGTH * 16 * 8
    key_bytes = hidden_bytes // 2
    for share, traffic, logits in on_ranks(2, _use_llama, [TWO, f"pipeline.schedule={schedule}"]):
        assert share < 0.6
        # At each cut, each of 8 passes sends its hidden state or its gradient, after a header that
        # happens to have the same size.
        assert traffic["send", hidden_bytes] == 2 * 8 * cuts
        assert not traffic["send", key_bytes]
        torch.testing.assert_close(logits, expected)


class Taught(Base):
    def forward(self, x, context):
        hint = context.companions["teacher"](x)
        return super().forward(x) + hint


def judged(output, batch, context):
    padded = F.pad(output, (0, 3))
    return F.mse_loss(context.companions["teacher"](padded), batch[1])


@pytest.mark.parametrize(
    ("ranks", "layout"), [(2, TWO), long(4, f"{TWO} mesh.shard=2 pipeline.schedule=gpipe")]
)
def test_forward_and_the_task_call_a_companion(ranks, layout):
    def loss_of(model, batch):
        torch.manual_seed(0)
        teacher = Base().double().requires_grad_(False)
        context = type("Context", (), {"companions": {"teacher": teacher}})
        inputs, targets = (item.double() for item in batch)
        return judged(model(inputs, context), (inputs, targets), context)

    expected = reference_loop(Taught, batches_in_order(models.Points(), 8), loss_of, forwards.CLIP)
    companions = {"teacher": {"model": Base}}
    settings = forwards.settings(model=Taught, task=judged, companions=companions)
    assert_same(traced(settings, *layout.split(), "batch.micro=2", ranks=ranks), expected)


LIBRARY_RUN = """
model: {type: "llama.py:model"}
task: {type: own_loss, labels: labels}
data: {train: {type: "llama.py:data"}}
batch: {size: 8}
steps: 3
"""
LLAMA = """
from support import library_models

def model():
    return library_models.SUBJECTS["llama"].model()

def data():
    return library_models.Samples(library_models.text)
"""


@pytest.mark.long
def test_check_and_plan_need_no_plan():
    write("llama.py", LLAMA)
    file = write("run.yaml", LIBRARY_RUN)
    assert command("check", file, TWO).stdout.count(" same") == 7
    planned = command("plan", file, TWO, "--devices", 2).stdout
    assert "model.embed_tokens to model.layers.0 | model.layers.1 to lm_head" in planned
    assert "could not be followed" not in planned
