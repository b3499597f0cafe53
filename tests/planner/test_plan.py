"""`oarlock plan`, against real runs and against arithmetic."""

import json
import re
import shlex
from pathlib import Path

import pytest
from support.processes import command, on_ranks, records

from acceptance.plan import CASES, MODELS, errors, measured_peak, replicated
from oarlock.errors import InputError
from oarlock.planner.hardware import Hardware, parse_amount

ROOT = Path(__file__).parents[2]
ENCODER = MODELS["encoder"][0]
SMALL = [ENCODER, "model.width=64", "model.depth=2", "data.train.length=12"]
ODD = Path(__file__).parents[1] / "support/hard_to_plan.py"
QUICK = [("encoder", 2, "mesh.pipeline=2")]
long = pytest.mark.long


def plan(*words):
    return json.loads(command("plan", *words, "--json").stdout)


@pytest.mark.parametrize(
    ("model", "ranks", "given"),
    [pytest.param(*case, marks=[] if case in QUICK else long) for case in CASES],
)
def test_planned_memory_is_that_of_a_real_run(model, ranks, given, tmp_path):
    words = [*MODELS[model], *replicated(ranks, given.split())]
    peaks = on_ranks(ranks, measured_peak, tmp_path / "run", *words)
    assert max(map(abs, errors(plan(*words), peaks))) < 0.1


def test_a_model_larger_than_any_memory_agrees_with_arithmetic(tmp_path):
    width = 2**17
    ranks = 64
    made = plan(ENCODER, f"model.width={width}", "model.depth=1", "mesh.shard=64", "batch.size=64")
    count = 12 * width**2 + (13 + 2 + 1000) * width
    assert made["parameters"]["total"] == made["parameters"]["trained"] == count
    (memory,) = made["as_set"]["memory"]
    for part, size in {"weights": 4, "gradients": 4, "optimizer": 8}.items():
        assert memory[part] == pytest.approx(size * count / ranks, rel=1e-4)
    assert made["tokens_per_update"] == 64 * 48
    # Two FLOPs for each weight and token, once forwards and twice back.
    speed = made["hardware"]["flops"] * made["hardware"]["efficiency"]
    assert made["as_set"]["seconds"]["compute"] == pytest.approx(6 * count * 48 / speed, rel=0.01)
    assert "whole model in host memory" in " ".join(made["notes"])
    assert list(tmp_path.iterdir()) == []


def test_the_printed_command_trains_a_model_that_did_not_fit():
    words = [*SMALL, "steps=2", "schedule={type: warmup_cosine, warmup: 1}"]
    text = command("plan", *words, "--devices", 2, "--memory", "4MiB").stdout
    for part in ("width: 64", "164,096 parameters", "16 samples x 12 = 192 tokens", "█"):
        assert part in text
    assert re.search(r"As set.*does not fit.*Best.*it fits.*Estimates.*H100", text, re.DOTALL)
    (line,) = re.findall(r"^  oarlock (train .*)", text, re.MULTILINE)
    command(*shlex.split(line))
    assert records("runs/encoder")[-1]["step"] == 2


@long
def test_every_ranked_layout_fits_when_it_is_run(tmp_path):
    made = plan(ENCODER, "--devices", 4, "--memory", "26MiB", "--hardware", "cpu")
    layouts = made["ranking"]["layouts"]
    assert len(layouts) > 3 and made["as_set"]["fits"] is False
    steps = [layout["seconds"]["step"] for layout in layouts]
    assert steps == sorted(steps)
    for layout in layouts:
        peaks = on_ranks(4, measured_peak, tmp_path / "run", ENCODER, *layout["overrides"])
        assert max(peaks) < 26 << 20
        assert layout["peak"] == pytest.approx(max(peaks), rel=0.1 if layout["memory"] else 0.2)


@long
def test_the_ranking_follows_the_hardware():
    def best(*hardware):
        large = ["model.width=4096", "data.train.length=512", "batch.size=64", "precision=bf16"]
        return plan(ENCODER, *large, "--devices", 2, *hardware)["ranking"]["layouts"][0]

    usual = best()
    assert usual["mesh"]["pipeline"] == 1 and usual["seconds"]["between_hosts"] == 0
    # A pipeline sends the least.
    far_apart = best("--devices-per-host", 1, "--between-hosts", "1Gb/s")
    assert far_apart["mesh"]["pipeline"] == 2
    assert far_apart["seconds"]["bubble"] > 0 and far_apart["seconds"]["within_hosts"] == 0
    assert best("--memory", "8GiB")["peak"] < 8 << 30 < usual["peak"]


@long
def test_a_model_with_no_plan_is_offered_the_tensor_and_context_axes():
    # So small a batch leaves only these axes.
    made = plan(*SMALL, f"model={ODD}:Checked", "plan.chain=[]", "batch.size=1", "--devices", 2)
    axes = {
        axis for layout in made["ranking"]["layouts"] for axis, n in layout["mesh"].items() if n > 1
    }
    assert axes >= {"tensor", "context"}


def test_code_that_reads_values_gets_stand_ins():
    made = plan(ENCODER, f"model={ODD}:Routed")
    assert made["as_set"]["memory"][0]["activations"] > 768 * 1024 * 4
    assert re.search(r"reads values .*hard_to_plan.py:\d+", made["notes"][0])


@pytest.mark.parametrize(
    ("model", "cause"),
    [("Broken", "cannot be multiplied"), pytest.param("Endless", "a loop", marks=long)],
)
def test_a_step_that_cannot_be_followed_leaves_the_rest(model, cause):
    made = plan(ENCODER, f"model={ODD}:{model}", "--devices", 1)
    (memory,) = made["as_set"]["memory"]
    assert memory["activations"] is None and made["as_set"]["fits"] is None
    assert memory["optimizer"] == pytest.approx(8 * made["parameters"]["total"], rel=1e-3)
    assert re.search(rf"at hard_to_plan.py:\d+, .*{cause}", made["notes"][0])


@long
def test_adapters_companions_averages_and_offloading_are_counted():
    extras = ["lora.rank=4", "ema.decay=0.9", "companions.teacher={precision: bf16}"]
    made = plan(ENCODER, *extras, "--hardware", "a100")
    counts = made["parameters"]
    (memory,) = made["as_set"]["memory"]
    assert counts["trained"] == 4 * 4 * 18 * 192
    assert memory["weights"] == 4 * counts["total"] + 2 * counts["companions"]["teacher"]
    assert memory["gradients"] == 4 * counts["trained"]
    assert memory["optimizer"] == pytest.approx(12 * counts["trained"], rel=1e-3)
    made = plan(ENCODER, "sharding.offload=true", "--hardware", "a100")
    (memory,) = made["as_set"]["memory"]
    assert memory["weights"] == memory["optimizer"] == 0
    assert memory["on_host"] == pytest.approx(16 * made["parameters"]["total"], rel=0.01)


@long
def test_a_table_of_half_a_terabyte_is_shared_out():
    tables = "tables=[{optimizer: rowwise_adagrad}]"
    made = plan(ENCODER, f"model={ODD}:Looked", tables, "mesh.replicate=16")
    (memory,) = made["as_set"]["memory"]
    assert memory["weights"] == pytest.approx(2e9 * 64 * 4 / 16, rel=1e-3)
    assert memory["optimizer"] == pytest.approx(2e9 * 4 / 16, rel=0.01)


@long
@pytest.mark.parametrize(
    "words",
    [
        ["lm-moe", "mesh.expert=2"],
        ["lm-125m", "mesh.pipeline=2", "pipeline.schedule=dualpipev", "compile=false"],
        ["bst"],
        ["stargraph", "mesh.shard=2"],
        ["twhin"],
        *([path] for path in sorted(ROOT.glob("examples/*/run.yaml"))),
    ],
    ids=lambda words: str(words[0]).removeprefix(f"{ROOT}/"),
)
def test_recipes_and_examples_are_planned(words):
    made = plan(*words, "--devices", 2)
    assert all(stage["activations"] > 0 for stage in made["as_set"]["memory"])
    assert made["ranking"]["layouts"][0]["fits"]


def test_packed_documents_take_no_mask_on_a_gpu():
    Path("text.txt").write_text("The oar rests in its lock. " * 4000)
    words = "lm", "data.path=text.txt", "vars.length=4096", "batch.size=1", "model.depth=1"
    plain, packed = (
        plan(*words, f"data.train.confine={confine}", "--hardware=H100")["as_set"]["memory"][0]
        for confine in (False, True)
    )
    assert packed["activations"] < plain["activations"] + 4096**2 / 4


@long
def test_the_8b_model_on_512_devices():
    made = plan("lm-8b", "model.vocabulary=128256", "--devices", 512, "--memory", "80GiB")
    count = made["parameters"]["total"]
    best = made["ranking"]["layouts"][0]
    assert count == 8_030_261_248 + 32 * 2 * 128  # Llama 3.1's, and norms on queries and keys.
    state = sum(s["weights"] + s["gradients"] + s["optimizer"] for s in best["memory"])
    parts = best["mesh"]["shard"] * best["mesh"]["tensor"]
    assert state == pytest.approx(16 * count / parts, rel=0.01)


@long
def test_a_deepspeed_batch_is_the_same_in_every_layout(tmp_path):
    config = {"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 3}
    (tmp_path / "ds.json").write_text(json.dumps(config))
    text = Path(ENCODER).read_text().replace("batch: {size: 16}", "ds_config: ds.json")
    (tmp_path / "run.yaml").write_text(text.replace("plain_", f"{ROOT}/acceptance/plain_"))
    made = plan("run.yaml", *SMALL[1:], "--devices", 2)
    assert made["samples_per_update"] == 12
    assert all("batch.size=12" in layout["overrides"] for layout in made["ranking"]["layouts"])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--memory", "80"], "such as 80GiB"),
        (["--efficiency", "50"], "such as 0.4"),
        (["--hardware", "abacus"], "--flops"),
        (["--hardware", "RTX 4090", "--devices", 2], "--memory"),
        pytest.param(["mesh.expert=2"], "no experts to spread", marks=long),
        pytest.param([f"model={ODD}:Unfilled", "meta_device=true"], "reset_parameters", marks=long),
    ],
)
def test_mistakes_are_refused(words, message):
    assert message in command("plan", *SMALL, *words, status=2).stderr


@pytest.mark.parametrize(
    ("text", "unit", "expected"),
    [
        *((text, "B", 80 * 2**30) for text in ("80GiB", "80 gib", "80Gi")),
        *((text, "B", 80e9) for text in ("80GB", "80G", "80Gb", "8e10")),
        *((text, "B/s", 50e9) for text in ("50GB/s", "50gb/s", "400Gb/s", "400Gbps", "400gbit/s")),
        *((text, "FLOP/s", 1.5e15) for text in ("1.5P", "1500 TFLOPS", "1500TFLOP/s", "1.5e15")),
    ],
)
def test_amounts_are_read_as_people_write_them(text, unit, expected):
    assert parse_amount(text, unit) == expected


@pytest.mark.parametrize("text", ["", "0GiB", "-1GiB", "80", "GiB", "80XB", "nan", "1e999GB"])
def test_what_is_no_amount_is_refused(text):
    with pytest.raises(ValueError):
        parse_amount(text, "B")


def test_a_name_gives_the_usual_figures():
    hardware = Hardware.of("NVIDIA A100-PCIE-40GB", "bf16")
    assert (hardware.memory, hardware.flops, hardware.within_host) == (40 << 30, 312e12, 25e9)
    with pytest.raises(InputError, match="bf16 speed"):
        Hardware.of("V100", "bf16")


RAGGED = """
model: {type: "support.ragged:Model", depth: 8}
task: "support.ragged:next_token"
data: {train: {type: "support.ragged:sequences", count: 512}, collate: "support.ragged:pad"}
batch: {size: 64}
steps: 9
"""


@pytest.mark.long
def test_the_plan_knows_regrouping_and_the_kinds_of_recomputation():
    Path("run.yaml").write_text(RAGGED)
    none, selective, full = (
        plan("run.yaml", f"recompute={kind}")["as_set"] for kind in (False, "selective", True)
    )
    assert full["peak"] < selective["peak"] < none["peak"]
    assert none["seconds"]["step"] < selective["seconds"]["step"] < full["seconds"]["step"]

    room = "--memory", int(none["peak"] * 0.8)
    some = plan("run.yaml", "recompute=auto", *room)["as_set"]
    assert some["fits"] and re.fullmatch("[1-7] of 8 blocks", some["recompute"])
    fitted = plan("run.yaml", "batch.micro=auto", *room)["as_set"]
    assert fitted["fits"] and 16 <= fitted["micro"] < 64

    slow = "batch.micro=8", "--flops", "1M"
    regrouped, padded = (
        plan("run.yaml", f"layout_independent={is_on}", *slow)["as_set"] for is_on in (True, False)
    )
    assert 0.35 < regrouped["seconds"]["compute"] / padded["seconds"]["compute"] < 0.55
