"""Expert parallelism on the unedited mixtures of experts of `transformers`."""

import functools
import json

import pytest
import torch
from support import hub_models, mixtures
from support.files import write
from support.library_models import DECODER, from_config
from support.mixtures import NormedExperts, mixtral, plain, settings, starved, tied
from support.ordinary import assert_equal_runs
from support.processes import command, on_ranks
from support.traces import _trace_here, assert_same, joined, traced, traced_together
from torch import nn
from torch.nn.utils import parametrize

import oarlock
from oarlock import compat
from oarlock.parallel import expert_parallel

# The library computes its losses, norms and routers' scores in fp32, whatever the weights are.
TOLERANCE = 1e-5
EXPERT = "mesh.expert=2"
SHARDED = f"{EXPERT} mesh.shard=2"


def assert_plain_gradients(ranks, *cases):
    """Returns the traces of cases that each have a model, a layout and a precision."""
    runs = [(settings(model, precision=precision), layout) for model, layout, precision in cases]
    traces = traced_together(runs, ranks)
    for (model, _, precision), found in zip(cases, traces, strict=True):
        if precision == "fp64":
            assert_same(found, plain(model), TOLERANCE)
        else:
            assert_same(found, plain(model, torch.float32), 10 * TOLERANCE)
    return traces


def test_spread_experts_have_a_plain_loops_gradients():
    balanced, *_ = assert_plain_gradients(
        2,
        (mixtral, f"{EXPERT} batch.micro=2", "fp64"),
        (starved, f"{SHARDED} recompute=true", "fp64"),
        (starved, EXPERT, "fp32"),
        (NormedExperts, SHARDED, "fp64"),
    )
    assert_equal_runs(balanced, traced(settings(mixtral)), TOLERANCE)
    assert (
        "Experts 2 of 4 on each rank, in model.layers.*.mlp.experts; they are 79%" in balanced.log
    )
    gradients = plain(starved).gradients[-1]["model.layers.0.mlp.experts.down_proj"]
    assert [bool(expert.abs().max() > 1e-3) for expert in gradients] == [True, True, False, False]


@pytest.mark.long
def test_other_layouts_and_models_on_two_ranks():
    assert_plain_gradients(
        2,
        (starved, EXPERT, "fp64"),
        (tied, EXPERT, "fp64"),
        (NormedExperts, EXPERT, "fp64"),
        (mixtral, f"{EXPERT} mesh.tensor=2", "fp64"),
        (mixtral, f"{EXPERT} sharding.offload=true", "fp32"),
    )


@pytest.mark.long
def test_four_ranks():
    assert_plain_gradients(
        4,
        (starved, "mesh.expert=4", "fp32"),
        (mixtral, EXPERT, "fp64"),
        (starved, f"{EXPERT} mesh.shard=4 recompute=true", "fp64"),
        (mixtral, f"{SHARDED} mesh.replicate=2 batch.micro=1", "fp64"),
        (NormedExperts, f"{EXPERT} mesh.shard=4", "fp64"),
    )


@pytest.mark.long
def test_compiled_blocks():
    (found,) = assert_plain_gradients(
        2, (starved, f"{SHARDED} compile=true recompute=true", "fp32")
    )
    assert "Cannot compile" not in found.log


@pytest.mark.long
def test_settings_that_a_plain_loop_lacks_equal_one_process():
    jittered = functools.partial(mixtral, router_jitter_noise=0.1, attention_dropout=0.1)
    runs = [
        settings(mixtral, meta_device=True),
        settings(mixtral, lora={"rank": 2}),
        settings(jittered),
        settings(mixtral, optimizer={"type": "muon", "lr": 0.01}, clip=0.5),
    ]
    for given, found in zip(runs, traced_together([(r, EXPERT) for r in runs], 2), strict=True):
        assert_equal_runs(found, traced(given), 10 * TOLERANCE)


@pytest.mark.long
def test_bf16_is_as_close_to_a_plain_loop_as_its_rounding():
    given = settings(starved, precision="bf16", steps=1)
    layouts = EXPERT, SHARDED, f"{SHARDED} sharding.gather_in=compute"
    expected = plain(starved).gradients[0]
    for found in traced_together([(given, layout) for layout in layouts], 2):
        for name in (name for name in expected if ".experts." in name):
            assert (found.gradients[0][name] - expected[name]).norm() < 0.1 * expected[name].norm()


def _distil(output, batch, context):
    teacher = context.companions["teacher"](batch["input_ids"], batch["attention_mask"])
    return (output.logits - teacher.logits).square().mean()


@pytest.mark.long
def test_a_companions_experts_are_spread_too():
    given = settings(mixtral, task=_distil, companions={"teacher": {"model": starved}})
    assert_equal_runs(traced(given, *SHARDED.split(), ranks=2), traced(given), TOLERANCE)


def _train_in_parts(given, parts):
    return [_trace_here(given, layout.split(), out, last) for layout, out, last in parts]


@pytest.mark.long
def test_a_run_resumes_on_any_layout():
    given = settings(mixtral, steps=4, optimizer={"type": "sgd", "lr": 0.05, "momentum": 0.9})
    first = traced(given, out="moved", last_step=1)
    parts = [(EXPERT, "moved", 2), (SHARDED, "moved", 3)]
    parts += [(EXPERT, "same", 2), (EXPERT, "same", None), (EXPERT, "unbroken", None)]
    second, third, *halves, unbroken = on_ranks(2, _train_in_parts, given, parts)[0]
    last = traced(given, out="moved")
    assert_same(joined(first, second, third, last), traced(given), TOLERANCE)
    assert_same(joined(*halves), unbroken, tolerance=0)
    assert list(unbroken.weights[-1]) == [name for name, _ in mixtral().named_parameters()]


def _tokens():
    rows = torch.randint(4, 200, (4, 9), generator=torch.Generator().manual_seed(0))
    return [{"tokens": row[:-1], "labels": row[1:]} for row in rows]


def _tune_pretrained():
    (step,) = oarlock.train(
        None,
        EXPERT,
        out="run",
        model={"type": "oarlock.text:language_model", "source": "source"},
        task="oarlock.text:NextToken",
        data={"train": {"type": _tokens}},
        init_from="source",
        meta_device=True,
        batch={"size": 4},
        steps=1,
        optimizer={"type": "sgd", "lr": 0.5},
        precision="fp64",
    )
    with pytest.raises(oarlock.InputError, match="is split between ranks"):
        step.model.inner.save_pretrained("half")
    experts = step.model.inner.model.layers[0].mlp.experts
    return compat.local_tensor(experts.down_proj).detach()


@pytest.mark.long
def test_a_pretrained_model_is_read_by_expert_and_exported_whole():
    hub_models.saved("mixtral", "source")
    held = on_ranks(2, _tune_pretrained)
    expected = hub_models.loaded("source", torch.float64)
    batch = torch.utils.data.default_collate(_tokens())
    logits = expected(batch["tokens"]).logits
    nn.functional.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten()).backward()
    torch.optim.SGD(expected.parameters(), 0.5).step()
    close = functools.partial(torch.testing.assert_close, rtol=TOLERANCE, atol=TOLERANCE)
    close(held, list(expected.model.layers[0].mlp.experts.down_proj.chunk(2)))
    oarlock.export("run", "export")
    close(hub_models.loaded("export", torch.float64).state_dict(), expected.state_dict())


RUN = """
model: {type: "support.mixtures:mixtral", hidden_size: 64, intermediate_size: 512}
task: {type: own_loss, labels: labels}
data: {train: {type: "data.py:samples"}}
batch: {size: 8}
steps: 2
"""
DATA = """
from support.library_models import Samples, text


def samples():
    return Samples(text)
"""


@pytest.mark.long
def test_check_and_plan_need_no_plan():
    write("data.py", DATA)
    write("run.yaml", RUN)
    assert " same" in command("check", "run.yaml", EXPERT).stdout
    made = json.loads(command("plan", "run.yaml", EXPERT, "--json").stdout)
    (memory,) = made["as_set"]["memory"]
    in_experts = 2 * 4 * 3 * 64 * 512
    held = made["parameters"]["total"] - in_experts // 2
    assert memory["weights"] == pytest.approx(4 * held, rel=0.01)


def listed():
    experts = nn.ModuleList(nn.Linear(2, 2) for _ in range(4))
    return nn.ModuleDict({"router": nn.Linear(2, 4), "experts": experts})


def llama4():
    sizes = {**mixtures.SIZES, "intermediate_size_mlp": 8, "head_dim": 4}
    return from_config("Llama4ForCausalLM", **sizes)


def parametrized():
    model = mixtral()
    parametrize.register_parametrization(model.model.layers[1].mlp.experts, "down_proj", nn.Tanh())
    return model


def adapted_by_peft():
    import peft

    config = peft.LoraConfig(r=2, target_modules=[], target_parameters=["mlp.experts.down_proj"])
    return peft.get_peft_model(mixtral(), config)


@pytest.mark.parametrize(
    ("model", "degree", "message"),
    [
        (mixtral, 3, r"does not divide 4 experts.*degrees: 1, 2, 4\."),
        (functools.partial(from_config, "LlamaForCausalLM", **DECODER), 2, "no experts to spread"),
        (listed, 2, "experts of experts, because .* one by one.*mesh.shard=2"),
        (llama4, 2, "how a Llama4TextExperts takes its tokens"),
        (parametrized, 2, "layers.1.mlp.experts: its weights are computed"),
        pytest.param(adapted_by_peft, 2, "as by an adapter", marks=pytest.mark.long),
        (functools.partial(NormedExperts, width=4), 2, "post_expert_norm.weight has as many"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_experts_that_cannot_be_spread_are_refused(model, degree, message):
    module = model()
    with pytest.raises(oarlock.InputError, match=message):
        expert_parallel.require_experts(module, degree)
        expert_parallel.check_expert_parallel(module, degree)


@pytest.mark.long
def test_tied_experts_are_not_sharded():
    with pytest.raises(oarlock.OarlockError, match=r"several blocks share .*experts\.down_proj"):
        traced(settings(tied), *SHARDED.split(), ranks=2)


class Forked(nn.Module):
    """Sends a pass through one of two mixtures, and the two ranks through different ones."""

    def __init__(self):
        super().__init__()
        self.branches = nn.ModuleList(oarlock.nn.MixtureOfExperts(4, 4, 2) for _ in range(2))

    def forward(self, x):
        return self.branches[int(x[0, 0])](x)


@pytest.mark.long
def test_ranks_that_reach_different_experts_get_an_error():
    data = {"train": [torch.zeros(4), torch.ones(4)], "shuffle": False}
    given = {"model": Forked, "task": _mean_output, "data": data, "batch": {"size": 2}, "steps": 1}
    with pytest.raises(oarlock.OarlockError, match=r"this one reached branches.\d.experts"):
        traced(given, EXPERT, "layout_independent=false", ranks=2)


def _mean_output(output, batch):
    return output.mean()
