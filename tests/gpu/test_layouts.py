"""Every axis, tables and resuming on the device, against plain loops on the CPU."""

import pytest
import torch
from support import forwards, mixtures, models, ragged, recommender
from support.marks import long
from support.matrix import SCHEDULES, SEQUENCE_PARALLEL, SUBJECTS
from support.traces import assert_same, batches_in_order, joined, plain_loop, reference_loop, traced

import oarlock

MIXTURE = SUBJECTS["lm-moe"]


def unplanned():
    model = models.Transformer()
    model.plan = {}
    return model


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (1, "batch.micro=6 recompute=true"),
        (1, "sharding.offload=true"),
        (2, "mesh.replicate=2"),
        (2, "mesh.shard=2"),
        (2, "mesh.tensor=2"),
        (2, "mesh.pipeline=2"),
        (2, "mesh.context=2"),
        (2, "mesh.expert=2"),
        long(4, f"mesh.tensor=2 mesh.pipeline=2 {SEQUENCE_PARALLEL}"),
        long(4, "mesh.shard=2 mesh.pipeline=2 mesh.expert=2"),
        long(4, "mesh.shard=2 mesh.context=2 sharding.offload=true"),
        long(8, "mesh.shard=2 mesh.tensor=2 mesh.pipeline=2 mesh.expert=2"),
        *(long(2, f"mesh.pipeline=2 pipeline.schedule={schedule}") for schedule in SCHEDULES),
    ],
)
def test_a_layout_has_the_plain_loops_gradients(ranks, layout):
    expected = plain_loop(MIXTURE.model, MIXTURE.data(), MIXTURE.plain_task, size=16, clip=0.5)
    found = traced(MIXTURE.settings(), *layout.split(), ranks=ranks)
    assert " on cuda" in found.log
    assert_same(found, expected, 1e-10)


def test_a_pipeline_with_no_plan_follows_the_models_own_forward():
    settings = forwards.settings(model=forwards.Arithmetic)
    found = traced(settings, "mesh.pipeline=2", "batch.micro=4", ranks=2)
    assert " on cuda" in found.log
    assert_same(found, forwards.plain(forwards.Arithmetic), 1e-10)


@pytest.mark.parametrize("axis", ["tensor", "context"])
def test_a_plain_model_is_split_with_no_plan(axis):
    settings = models.transformer_settings(model=unplanned)
    found = traced(settings, f"mesh.{axis}=2", ranks=2)
    assert " on cuda" in found.log
    assert_same(found, plain_loop(unplanned, models.Sequences(), models.token_loss), 1e-10)


@pytest.mark.long
def test_the_experts_of_an_unedited_library_model_are_spread():
    pytest.importorskip("transformers.integrations.moe")
    settings = mixtures.settings(mixtures.starved)
    found = traced(settings, "mesh.expert=2", "mesh.shard=2", ranks=2)
    assert " on cuda" in found.log
    assert_same(found, mixtures.plain(mixtures.starved), 1e-5)


def test_the_meta_device_gives_the_cpus_initial_weights():
    settings = MIXTURE.settings(meta_device=True, steps=1, **{"optimizer.lr": 0})
    expected = traced(settings, "runtime.device=cpu").weights
    found = traced(settings, "mesh.shard=2", ranks=2).weights
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("precision", ["bf16", long("fp16"), long("fp32")])
@pytest.mark.parametrize(("ranks", "layout"), [(1, "ema.decay=0.9"), (2, "mesh.shard=2")])
def test_a_resumed_run_is_bit_identical(ranks, layout, precision):
    given = models.FULL, layout, f"precision={precision}"
    first = traced(*given, ranks=ranks, out="run", last_step=3)
    second = traced(*given, ranks=ranks, out="run")
    assert_same(joined(first, second), traced(*given, ranks=ranks), tolerance=0)


@pytest.mark.long
def test_a_run_moves_between_layouts_and_devices():
    layouts = [(2, "mesh.tensor=2"), (1, "runtime.device=cpu"), (2, "mesh.pipeline=2")]
    parts = [
        traced(models.FULL, layout, ranks=ranks, out="run", last_step=last_step)
        for (ranks, layout), last_step in zip(layouts, (2, 5, None), strict=True)
    ]
    assert_same(joined(*parts), traced(models.FULL, "runtime.device=cpu"), 1e-7)


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (1, "batch.micro=3"),
        (1, "tables=[{on_host:true}]"),
        (2, "mesh.shard=2"),
        long(2, "tables=[{on_host:true}]"),
        long(2, "tables=[{replicate:true}]"),
        long(2, "mesh.pipeline=2"),
    ],
)
def test_tables_have_the_gradients_of_dense_embeddings(ranks, layout):
    batches = batches_in_order(recommender.Clicks(), 8)
    expected = reference_loop(recommender.Recommender, batches, recommender.dense_loss, clip=0.1)
    found = traced(recommender.settings_with(clip=0.1), layout.replace(":", ": "), ranks=ranks)
    assert_same(found, expected, 1e-10)


@pytest.mark.parametrize("stray", [-1, 7])
def test_an_id_outside_a_table_is_named_and_the_device_still_works(stray):
    clicks = recommender.Clicks()
    clicks.users[11] = stray
    settings = recommender.settings_with(**{"data.train": clicks})
    with pytest.raises(oarlock.InputError, match=f"lookups.users has 7 rows, but got id {stray}"):
        traced(settings)
    assert torch.ones(2, device="cuda").sum() == 2


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (1, "batch.micro=auto recompute=auto"),
        (2, "mesh.shard=2 batch.micro=4 recompute=selective data.workers=1"),
        long(2, "mesh.tensor=2 batch.micro=4"),
    ],
)
def test_regrouped_batches_and_chunked_logits_have_the_plain_loops_gradients(ranks, layout):
    assert_same(traced(ragged.settings(), *layout.split(), ranks=ranks), ragged.plain(), 1e-10)
