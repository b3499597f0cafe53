"""DeepSpeed configurations. benchmarks/deepspeed_losses.py compares with DeepSpeed itself."""

import json
import math
from pathlib import Path

import pytest
import torch
import yaml
from support.files import MODELS, write
from support.processes import command, records

from oarlock.distributed.layout import Layout
from oarlock.engine.building.settings_checks import check_settings
from oarlock.errors import InputError
from oarlock.optim.lr_scheduler import GroupScheduler
from oarlock.settings import flatten, load_settings, to_data

RUN = f"""\
model: "{MODELS}:perceptron"
task: "{MODELS}:squared_error"
data: {{train: "{MODELS}:Points"}}
steps: 10
log: {{every: 1}}
runtime: {{device: cpu}}
"""
OWN = """\
batch: {size: 24, micro: 2}
optimizer: {type: adamw, lr: 0.5, betas: [0.5, 0.6], weight_decay: 0.3}
schedule: {type: warmup_cosine, warmup: 4}
clip: 7
precision: bf16
"""
AUTO = dict.fromkeys(
    [
        "train_batch_size",
        "train_micro_batch_size_per_gpu",
        "gradient_accumulation_steps",
        "gradient_clipping",
    ],
    "auto",
) | {
    "fp16": {"enabled": "auto", "loss_scale": 0, "initial_scale_power": 12, "hysteresis": 2},
    "bf16": {"enabled": "auto"},
    "optimizer": {
        "type": "AdamW",
        "params": dict.fromkeys(["lr", "betas", "eps", "weight_decay"], "auto"),
    },
    "scheduler": {
        "type": "WarmupDecayLR",
        "params": dict.fromkeys(
            ["warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"], "auto"
        ),
    },
    "zero_optimization": {"stage": 3, "reduce_bucket_size": "auto", "sub_group_size": 1e9},
    "steps_per_print": 2000,
}


def load(config, *overrides, own=OWN, ranks=2):
    write("ds.json", config if isinstance(config, str) else json.dumps(config))
    settings = load_settings(write("run.yaml", RUN + own), ["ds_config=ds.json", *overrides])
    check_settings(settings, ranks)
    return settings


def adam(**params):
    return {"optimizer": {"type": "Adam", "params": params}}


def zero(stage, **more):
    return {"zero_optimization": {"stage": stage, **more}}


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (zero(0), {"mesh.shard": 1, "clip": 7, "precision": "bf16"}),
        (zero(2), {"mesh.shard": "all", "sharding.keep_gathered": True}),
        (zero(3, offload_param={"device": "cpu"}), {"sharding.offload": True}),
        (zero(2, offload_param={"device": "cpu"}), {"sharding.offload": False}),
        (zero(2, cpu_offload=True), {"sharding.offload": True}),
        (zero(3, stage3_param_persitence_threshold=1), {"sharding.keep_gathered": False}),
        (zero(3, mics_shard_size=2), {"mesh.shard": 2}),
        ({"gradient_clipping": 0}, {"clip": None}),
        ({"bf16": {"enabled": False, "loss_scale": 0}}, {"precision": "fp32"}),
        ({"torch_autocast": {"enabled": True, "dtype": "float16"}}, {"precision": "fp16"}),
        (
            {"fp16": {"enabled": "true", "initial_scale_power": 12}},
            {"precision": "fp16", "loss_scale.initial": 4096, "loss_scale.growth_every": 1000},
        ),
        (
            adam(lr="1e-4"),
            {"optimizer.lr": 1e-4, "optimizer.weight_decay": 0, "optimizer.betas": None},
        ),
        (adam(weight_decay=0.1), {"optimizer.type": "adamw", "optimizer.weight_decay": 0.1}),
        (adam(betas=["0.5", "0.75"]), {"optimizer.betas": [0.5, 0.75]}),
        (adam(adam_w_mode=False), {"optimizer.type": "adam"}),
        (adam(torch_adam=True), {"optimizer.type": "adamw", "optimizer.weight_decay": None}),
        ({"optimizer": {"type": "RMSprop"}}, {"optimizer.type": "torch.optim:RMSprop"}),
        ({"curriculum_learning": {"enabled": False, "min_difficulty": 8}}, {}),
        ({"compression_training": {"a": {"shared_parameters": {"enabled": False}, "b": 1}}}, {}),
        ('// A comment.\n{"gradient_clipping": 0.5, # Another.\n}', {"clip": 0.5}),
    ],
)
def test_keys_become_settings(config, expected):
    found = flatten(to_data(load(config)))
    assert {key: found.get(key) for key in expected} == expected


@pytest.mark.parametrize(
    ("total", "micro", "passes", "batch"),
    [
        (48, 4, 3, (48, 4)),
        (48, None, 3, (48, 8)),
        (None, 4, 5, (40, 4)),
        (None, 4, None, (8, 4)),
        ("auto", 4, 5, (40, 4)),
        ("auto", 4, "auto", (24, 4)),
        ("auto", "auto", 4, (24, 3)),
    ],
)
def test_the_batch_on_two_ranks(total, micro, passes, batch):
    found = load(dict(zip(AUTO, (total, micro, passes), strict=False))).batch
    assert (found.size, found.micro) == batch


def test_auto_leaves_the_settings_as_they_are():
    settings = load(AUTO)
    plain = load_settings("run.yaml")
    for key in ("batch", "clip", "precision", "loss_scale", "optimizer"):
        assert to_data(getattr(settings, key)) == to_data(getattr(plain, key))
    rates = GroupScheduler(settings.schedule, {"lr": 0.5}, 10)
    expected = [0, 0, 0.25, 0.25 * math.log2(3), 0.5, 0.5, 5 / 12, 4 / 12, 3 / 12, 2 / 12]
    assert [rates.options_at(step, {})["lr"] for step in range(1, 11)] == pytest.approx(expected)
    assert load(AUTO, "precision=fp16").loss_scale.initial == 4096
    assert load(AUTO, "schedule.warmup=2").schedule.arguments["warmup_num_steps"] == 2


def test_clipping_is_on_by_default_as_in_deepspeed():
    assert load({"train_batch_size": 8}, own="").clip == 1
    assert load({"train_batch_size": 8}, own="clip: null").clip is None


def test_it_lies_just_below_the_layer_that_names_it():
    config = {"train_batch_size": 8, "gradient_clipping": 0.5, **adam(lr=0.1, betas=[0.1, 0.2])}
    config["scheduler"] = {"type": "WarmupLR", "params": {"warmup_max_lr": 0.2}}
    write("sub/ds.json", json.dumps(config))
    write("sub/base.yaml", RUN + OWN)
    text = "extends: base.yaml\nds_config: ds.json\nclip: 3\nseed: ${batch.size}"
    settings = load_settings(file := write("sub/run.yaml", text))
    assert (settings.clip, settings.seed, settings.optimizer.arguments["lr"]) == (3, 8, 0.2)
    assert "not 0.5 from gradient_clipping" in str(settings.ds_config)
    overrides = ["ds_config.gradient_clipping=2", "optimizer.type=sgd", "optimizer.lr=0.7"]
    settings = load_settings(file, [*overrides, "schedule.warmup_num_steps=2"])
    check_settings(settings, 1)
    assert (settings.clip, settings.optimizer.arguments) == (2, {"lr": 0.7, "weight_decay": 0})
    assert GroupScheduler(settings.schedule, {"lr": 0.7}, 10).options_at(4, {}) == {"lr": 0.7}
    assert load_settings(file, ["schedule=null"]).schedule is None


def test_a_block_works_in_hocon_and_from_python():
    write("base.yaml", RUN)
    text = "extends = base.yaml\nn = 4\nds_config { train_batch_size = ${n}, bf16.enabled = true }"
    settings = load_settings(write("run.conf", text), ["n=6"])
    assert (settings.batch.size, settings.precision) == (6, "bf16")
    keywords = {"optimizer": torch.optim.SGD, "ds_config": {"train_batch_size": 2, **adam(lr=0.5)}}
    optimizer = load_settings("base.yaml", keywords=keywords).optimizer
    assert (optimizer.type, optimizer.arguments["lr"]) == (torch.optim.SGD, 0.5)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"optimizer": {"type": "Lamb"}}, "Oarlock has no 'Lamb'"),
        (adam(bias_correction=False), "bias_correction changes the mathematics"),
        (adam(momentum=0.9), "optimizer.momentum: adamw takes no such argument"),
        (zero(3, zero_quantized_weights=True), "zero_quantized_weights changes the mathematics"),
        (zero(4), "zero_optimization.stage: 4 is not allowed"),
        ({"progressive_layer_drop": {"enabled": True}}, "ds_config.progressive_layer_drop=null"),
        ({"compression_training": {"a": {"shared_parameters": {"enabled": True}}}}, "mathematics"),
        ({"gradient_allreduce_op": "sum"}, "mathematics"),
        ({"gradient_cliping": 1}, "Did you mean 'gradient_clipping'"),
        ({"fp16": {"enabled": True}, "bf16": {"enabled": True}}, "both fp16 and bf16"),
        (dict(zip(AUTO, (10, 2, 3), strict=False)), "no number of ranks gives that"),
        ({"train_batch_size": "$BATCH"}, "train_batch_size: '.BATCH' is not allowed"),
        ({"scheduler": {"type": "WarmUp"}}, "Did you mean 'WarmupLR'"),
        ({"scheduler": {"type": "WarmupLR", "params": {"warmup_type": "cos"}}}, "warmup_type"),
        ('{"gradient_clipping": 1, "gradient_clipping": 2}', "is repeated"),
        ('{"fp16": {"enabled": true}', "ds.json, line 1"),
        ("{ /* Not closed", "ds.json, line 1"),
        ({"bfloat16": True}, "bf16 should be a block"),
        (adam(type="sgd"), "type is no parameter"),
        ("[]", "not a DeepSpeed configuration"),
    ],
)
def test_refusals(config, message):
    with pytest.raises(InputError, match=message):
        load(config)


def test_a_refusal_can_be_overridden_as_it_says():
    config = {"progressive_layer_drop": {"enabled": True}, "optimizer": {"type": "Lamb"}}
    settings = load(config, "ds_config.progressive_layer_drop=null", "optimizer.type=sgd")
    assert settings.optimizer.type == "sgd"
    with pytest.raises(InputError, match=r"ds_config=ds_config\.json"):
        load_settings(write("ds.json", json.dumps(AUTO)))


@pytest.mark.parametrize(
    ("name", "params", "rates"),
    [
        ("WarmupLR", {"warmup_num_steps": 2, "warmup_type": "linear"}, [0, 0, 4, 8, 8, 8]),
        (
            "WarmupCosineLR",
            {
                "warmup_num_steps": 2,
                "warmup_min_ratio": 0.5,
                "cos_min_ratio": 0.25,
                "total_num_steps": 4,
            },
            [0, 4, 8, 5, 2, 2],
        ),
        (
            "OneCycle",
            {
                "cycle_min_lr": 2,
                "cycle_max_lr": 6,
                "cycle_first_step_size": 2,
                "decay_step_size": 1,
                "decay_lr_rate": 1,
            },
            [2, 4, 6, 4, 2, 1],
        ),
        (
            "LRRangeTest",
            {"lr_range_test_min_lr": 2, "lr_range_test_step_size": 2},
            [2, 3, 4, 5, 6, 7],
        ),
        ("StepLR", {"step_size": 2, "gamma": 0.5}, [8, 8, 4, 4, 2, 2]),
    ],
)
def test_schedulers(name, params, rates):
    settings = load(adam(lr=8) | {"scheduler": {"type": name, "params": params}})
    assert settings.schedule.type.startswith(("deepspeed_", "torch."))  # It goes into config.yaml.
    found = GroupScheduler(settings.schedule, settings.optimizer.arguments, 10)
    assert [found.options_at(step, {})["lr"] for step in range(1, 7)] == pytest.approx(rates)


def test_all_shards_over_the_ranks_that_other_axes_leave():
    mesh = load(zero(3), "mesh.replicate=2").mesh
    assert Layout.fit(mesh, 6) == Layout(replicate=2, shard=3)


def test_a_batch_for_each_rank_survives_a_resume_and_is_in_the_saved_settings():
    config = {"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 3}
    config |= zero(2, overlap_comm=True) | adam(lr=0.01)
    config["scheduler"] = {"type": "OneCycle", "params": {"cycle_min_lr": 0, "cycle_max_lr": 9}}
    write("ds.json", json.dumps(config))
    write("run.yaml", RUN + "ds_config: ds.json")
    shown = command("train", "run.yaml", "steps=3", "--nproc", "2").stdout
    assert "origin" not in shown
    for part in ("batch.size=12", "2 ranks (shard 2)", "Unused: zero_optimization.overlap_comm"):
        assert shown.count(part) == 1
    assert "batch.size stays 12" in command("train", "run.yaml", "steps=6").stdout
    assert yaml.safe_load(Path("runs/run/config.yaml").read_text())["batch"]["size"] == 12
    Path("ds.json").unlink()
    command("train", "runs/run/config.yaml", "--out", "again")
    resumed, whole = ([record["loss"] for record in records(f)] for f in ("runs/run", "again"))
    assert len(whole) == 6
    assert resumed == pytest.approx(whole, rel=1e-5)


def test_check_compares_the_sharded_layout_and_keeps_its_json_clean():
    write("ds.json", json.dumps({"train_micro_batch_size_per_gpu": 3} | zero(3)))
    done = command("check", write("run.yaml", RUN), "ds_config=ds.json", "--json")
    verdict = json.loads(done.stdout)
    assert verdict["ok"]
    assert verdict["layout"].startswith("2 ranks (shard 2): 6 samples")
    assert verdict["reference"].startswith("6 samples")
    assert "ds.json is translated" in done.stderr
