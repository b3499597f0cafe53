"""`init_from`, and the weight map."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file, save_model
from support import models
from support.files import write
from support.models import transformer_settings
from support.traces import traced

import oarlock
from oarlock.checkpoint.weights.sources import SafetensorsWeights
from oarlock.checkpoint.weights.weight_map import MappedWeights
from oarlock.cli import main
from oarlock.settings.schema.weight_rules import WeightRule

STILL = transformer_settings(steps=1, seed=9, **{"optimizer.lr": 0})


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, check_dtype=False)


@pytest.mark.parametrize(
    ("source", "ranks", "layout"),
    [
        ("run", 1, ""),
        ("run", 3, "mesh.shard=3 meta_device=true"),
        ("run/checkpoints", 1, ""),
        ("export", 2, "mesh.shard=2"),
        ("export/model.safetensors.index.json", 1, "meta_device=true"),
    ],
)
def test_from_a_run_or_its_export(source, ranks, layout):
    expected = traced(transformer_settings(), out="run").weights[-1]
    oarlock.export("run", "export", shard_bytes=9000)
    found = traced(STILL, f"init_from={source}", *layout.split(), ranks=ranks)
    assert_equal(found.weights[0], expected)
    assert [record["step"] for record in found.records] == [1]


def test_from_a_file_that_has_a_tied_weight_once_and_in_half_precision():
    model = models.Transformer().bfloat16()
    save_model(model, "weights.safetensors")
    assert len(load_file("weights.safetensors")) == len(model.state_dict()) - 1
    assert_equal(
        traced(STILL | {"init_from": Path("weights.safetensors")}).weights[0], model.state_dict()
    )


def test_quantised_weights_are_refused_and_a_buffer_may_be_of_any_type():
    def model():
        net = torch.nn.Sequential(torch.nn.Linear(2, 2))
        net.register_buffer("mask", torch.zeros(2))
        return net

    weights = model().state_dict() | {"mask": torch.ones(2, dtype=torch.uint8)}
    save_file(weights, "plain.safetensors")
    save_file(weights | {"0.weight": torch.ones(2, 2, dtype=torch.int8)}, "int8.safetensors")
    settings = {"model": model, "task": lambda output, batch: output.mean(), "steps": 1}
    settings |= {"data": {"train": [(torch.ones(2),)]}, "batch": {"size": 1}}
    oarlock.train(None, "init_from=plain.safetensors", out="run", **settings).finish()
    oarlock.export("run", "export")
    assert load_file("export/model.safetensors")["mask"].tolist() == [1, 1]
    with pytest.raises(oarlock.InputError, match=r"whole numbers in 0\.weight\. .*quantised"):
        traced(settings, "init_from=int8.safetensors")
    assert traced(settings, "init_from=int8.safetensors", "init_from.only=[0.bias]").losses


def test_with_and_without_the_optimizers_state():
    settings = transformer_settings(
        optimizer="adamw", checkpoint={"every": 1}, **{"data.train.size": 12}
    )
    expected = traced(settings, out="run").weights[-1]
    start = "init_from=run", "init_from.step=2", "steps=1"
    found = traced(settings, *start, "init_from.optimizer=true", "mesh.shard=2", ranks=2)
    torch.testing.assert_close(found.weights[0], expected, rtol=0, atol=1e-9)
    assert (
        traced(settings, *start).weights[0]["table.weight"] - expected["table.weight"]
    ).abs().max() > 1e-5
    with pytest.raises(oarlock.InputError, match="state of adamw, which sgd cannot use"):
        traced(settings, *start, "init_from.optimizer=true", "optimizer.type=sgd")


def test_a_resume_no_longer_needs_the_source():
    traced(transformer_settings(), out="source")
    settings = transformer_settings(init_from="source")
    expected = traced(settings)
    traced(settings, out="run", last_step=1)
    shutil.rmtree("source")
    assert_equal(traced(settings, out="run").weights, expected.weights[1:])


def test_missing_unexpected_and_misshapen_keys_need_a_pattern():
    weights = models.Transformer(depth=1, tied=False).state_dict()
    weights |= {"pooler.weight": torch.ones(2), "output.weight": torch.ones(3, 16)}
    save_file(weights, "weights.safetensors")
    settings = STILL | {"init_from": "weights.safetensors", "model.tied": False}
    message = (
        r"(?s)output.weight is \[3, 16\] there.*lacks layers.1.first_norm.*has no pooler.weight"
    )
    with pytest.raises(oarlock.InputError, match=message):
        traced(settings)
    allowed = "init_from.missing=[layers.1,output]", "init_from.unexpected=pooler"
    for meta in ("meta_device=false", "meta_device=true"):
        fresh = traced(STILL, "model.tied=false", meta).weights[0]
        taken = {
            name: weights[name] for name in weights if not name.startswith(("pooler", "output"))
        }
        assert_equal(traced(settings, *allowed, meta).weights[0], fresh | taken)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda path: None, "no file or folder"),
        (Path.mkdir, "is not a run, and has neither"),
        (Path.touch, "not a whole safetensors file"),
        (lambda path: torch.save({}, path), "is a pickle"),
        (
            lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"),
            "git lfs pull",
        ),
        (
            lambda path: save_file(models.Transformer(tied=False).state_dict(), path),
            "the model ties",
        ),
    ],
)
def test_a_source_that_is_not_weights_is_named(make, message):
    make(Path("source"))
    with pytest.raises(oarlock.InputError, match=f"init_from: .*{message}"):
        traced(STILL, "init_from=source")


def test_an_index_cannot_name_files_elsewhere():
    write("source/model.safetensors.index.json", json.dumps({"weight_map": {"a": "../other"}}))
    with pytest.raises(oarlock.InputError, match="not an index of safetensors files beside it"):
        traced(STILL, "init_from=source")


MAP = """\
weight_map:
  - file: h.{n}.qkv.weight
    model: ["layers.{n}.query.weight", "layers.{n}.key.weight", "layers.{n}.value.weight"]
    transpose: true
  - {file: widen, model: "layers.{n}.widen.weight", stack: n}
  - {file: "h.{n}.{rest...}", model: "layers.{n}.{rest...}"}
"""


def test_one_map_serves_import_and_export():
    ours = models.Transformer().state_dict()
    theirs = {name.replace("layers.", "h."): weight.clone() for name, weight in ours.items()}
    for n in (0, 1):
        parts = [theirs.pop(f"h.{n}.{part}.weight") for part in ("query", "key", "value")]
        theirs[f"h.{n}.qkv.weight"] = torch.cat(parts).T.contiguous()
    theirs["widen"] = torch.stack([theirs.pop(f"h.{n}.widen.weight") for n in (0, 1)])
    save_file(theirs, "theirs.safetensors")
    settings = STILL | {"extends": write("map.yaml", MAP), "init_from": "theirs.safetensors"}
    assert_equal(traced(settings, "mesh.shard=2", ranks=2, out="run").weights[0], ours)
    assert main(["export", "run", "--to", "export", "--map", "run/config.yaml"]) == 0
    assert_equal(load_file("export/model.safetensors"), theirs)


def mapped(tensors, rule, to_model):
    save_file(tensors, "weights.safetensors")
    weights = MappedWeights(
        SafetensorsWeights(Path("weights.safetensors")), [WeightRule(**rule)], to_model
    )
    found = {name: weights.read(name) for name in weights.meta_tensors}
    assert {n: t.shape for n, t in found.items()} == {
        n: t.shape for n, t in weights.meta_tensors.items()
    }
    return found


def test_unequal_parts_of_eleven_experts_are_joined_and_stacked():
    rule = {"file": ["e.{e}.a", "e.{e}.b"], "model": "all", "stack": "e", "dim": 1, "sizes": [2, 1]}
    theirs = {
        f"e.{e}.{n}": torch.randn(3, size) for e in range(11) for n, size in (("a", 4), ("b", 2))
    }
    ours = mapped(theirs, rule, to_model=True)
    assert_equal(ours["all"][10], torch.cat([theirs["e.10.a"], theirs["e.10.b"]], 1))
    assert_equal(mapped(ours, rule, to_model=False), theirs)


@pytest.mark.parametrize(
    ("names", "rule", "message"),
    [
        (["a"], {"file": ["a", "b"], "model": "c"}, "there is no 'b'"),
        (
            ["a", "b"],
            {"file": ["a", "b"], "model": "c", "sizes": [3, 1]},
            "could not be split again",
        ),
        (["a"], {"file": "a", "model": ["b", "c", "d"]}, "does not split"),
        (["a.0", "a.2"], {"file": "a.{n}", "model": "b", "stack": "n"}, "there is no 'a.1'"),
        (["a", "b"], {"file": "a", "model": "b"}, "two tensors the name 'b'"),
    ],
)
def test_a_map_that_does_not_fit_is_named(names, rule, message):
    with pytest.raises(oarlock.InputError, match=message):
        mapped({name: torch.ones(4) for name in names}, rule, to_model=True)


def test_a_rule_that_could_not_be_reversed_is_refused():
    with pytest.raises(oarlock.InputError, match=r"weight_map\.0.*same placeholders"):
        oarlock.train(**STILL, weight_map=[{"file": "a.{n}", "model": "b"}])
