"""The sections that all configs of Aleph Alpha's scaling have, whatever their model."""

from collections.abc import Callable
from typing import Any, Literal

from oarlock.settings.conversion.rules import Differs, Group, Key, Only, Rule, Set
from oarlock.settings.conversion.source import Source
from oarlock.settings.schema.base import (
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

TRAINER = "scaling"
UNUSED = """
    runner logger profiler version determined_* topology.global_rank topology.local_slot
    topology.world_size topology.pipe_partition_* topology.sequence_parallel
    optimizer.allreduce_bucket_size optimizer.zero_save_static optimizer.debug_log
    optimizer.loss_scaler trainer.save_dir trainer.load_* trainer.assert_checkpoint_loaded
    trainer.*_in_checkpoint trainer.delete_past_optimizer_states trainer.dataloader_*
    trainer.separate_file_for_parameters trainer.tensor_statistics_recorder_config
    trainer.merge_lora_after_loading_checkpoint
"""


def _data_ranks(c: Source) -> int:
    copy = c["topology.model_parallel_size"] * c["topology.pipe_parallel_size"]
    return c["topology.data_parallel_size"] or max(1, c.ranks // copy)


def _batch_size(c: Source) -> int:
    accumulation = c["topology.gradient_accumulation_steps"] or 1
    per_rank = (c["topology.micro_batch_size"] or 1) * accumulation
    data_ranks = _data_ranks(c)
    return c["topology.global_batch_size"] or per_rank * data_ranks


def _schedule(c: Source, rate: str) -> dict[str, Any]:
    schedule = {"type": "warmup_decay", "warmup": c[f"{rate}_warmup_steps"], "count_from": 1}
    if c[f"{rate}_warmup_delay_steps"]:
        schedule["delay"] = c[f"{rate}_warmup_delay_steps"]
    if c[f"{rate}_decay_style"] == "constant":
        return schedule
    end = c[f"{rate}_minimum"] / c[rate]
    return schedule | {
        "until": c[f"{rate}_decay_iters"],
        "end": end,
        "curve": c[f"{rate}_decay_style"],
    }


# fmt: off
def rate_rules(declared: str, chosen: Callable[[Source], str]) -> list[Rule]:
    """Returns the rules of a scheduler's block, given its key's pattern and a way to find it."""
    rate = f"{declared}.learning_rate"
    return [
        Key(rate, PositiveFloat),
        Key(f"{rate}_minimum", NonNegativeFloat, 0.0),
        Key(f"{rate}_decay_style", Literal["constant", "linear", "cosine"], "cosine"),
        Key(f"{rate}_decay_iters", NonNegativeInt, 0),
        Key(f"{rate}_warmup_steps", NonNegativeInt, 0),
        Key(f"{rate}_warmup_delay_steps", NonNegativeInt, 0),
        Set("optimizer.lr", lambda c: c[f"{chosen(c)}.learning_rate"]),
        Set("schedule", lambda c: _schedule(c, f"{chosen(c)}.learning_rate")),
    ]


EVALUATION = [
    Key("trainer.eval_interval", PositiveInt | None, None, to="evaluate.every"),
    Key("trainer.eval_iterations", PositiveInt, 1),
    Set("evaluate.samples", lambda c: c["trainer.eval_iterations"] * _batch_size(c)),
]
TRAINING = [
    Key("topology.global_batch_size", PositiveInt | None, None),
    Key("topology.gradient_accumulation_steps", PositiveInt | None, None),
    Key("topology.data_parallel_size", PositiveInt | None, None),
    Set("batch.size", _batch_size),
    Key("topology.micro_batch_size", PositiveInt | None, None, to="batch.micro"),
    Differs("topology.data_parallel_size", lambda c: "It is not given, so batch.size is the batch "
            f"of --ranks={c.ranks}.", when=lambda c: not c["topology.data_parallel_size"]
            and not c["topology.global_batch_size"]),
    Key("trainer.train_iterations", PositiveInt, to="steps"),
    Key("trainer.seed", NonNegativeInt, 42, to="seed"),
    Only("optimizer.method", ["adamw"], "scaling itself has only AdamW"),
    Key("optimizer.beta1", NonNegativeFloat, 0.9),
    Key("optimizer.beta2", NonNegativeFloat, 0.95),
    Set("optimizer.betas", lambda c: [c["optimizer.beta1"], c["optimizer.beta2"]]),
    Key("optimizer.eps", NonNegativeFloat, 1e-8, to="optimizer.eps"),
    Key("optimizer.gradient_clipping", NonNegativeFloat, 1.0),
    Set("clip", lambda c: c["optimizer.gradient_clipping"] or None),
    Key("topology.model_parallel_size", PositiveInt, 1),
    Set("mesh.tensor", lambda c: c["topology.model_parallel_size"],
        when=lambda c: c["topology.model_parallel_size"] > 1),
    Key("topology.pipe_parallel_size", PositiveInt, 1),
    Set("mesh.pipeline", lambda c: c["topology.pipe_parallel_size"],
        when=lambda c: c["topology.pipe_parallel_size"] > 1),
    Key("optimizer.zero", bool, False),
    Group(lambda c: _data_ranks(c) > 1 and c["optimizer.zero"], [
        Set("mesh.shard", "all"),
        Set("sharding.keep_gathered", True),
    ]),
    Key("topology.activation_checkpointing_type", str, "disabled"),
    Set("recompute", True,
        when=lambda c: c["topology.activation_checkpointing_type"] != "disabled"),
    Key("logger.use_tensorboard", bool, False),
    Key("logger.use_wandb", bool, False),
    Set("log.trackers", lambda c: ["tensorboard"] * c["logger.use_tensorboard"]
        + ["wandb"] * c["logger.use_wandb"],
        when=lambda c: c["logger.use_tensorboard"] | c["logger.use_wandb"]),
    Key("trainer.save_interval", PositiveInt | None, None, to="checkpoint.every"),
    Differs("trainer.load_dir", "scaling's checkpoints cannot be read, so the run starts from new "
            "weights.", when=lambda c: c.peek("trainer.load_dir")),
]
# fmt: on
