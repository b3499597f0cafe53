"""Tables of DeepSpeed's keys and names: those that are ignored, unsupported or renamed."""

from collections.abc import Iterable
from typing import NamedTuple

from oarlock.settings import patterns

# Patterns of the tuning keys, by section. They change only speed, memory, rounding or DeepSpeed's
# own output, and so are ignored.
_SCALING = "auto_cast loss_scale loss_scale_window initial_scale_power hysteresis min_loss_scale"
_TUNING = {
    "": """
        activation_checkpointing aio autotuning checkpoint comet comment communication_data_type
        comms_logger compile csv_monitor data_types dataloader_drop_last datastates description
        disable_allgather disable_python_gc dump_state flops_profiler fp32_allreduce
        gradient_predivide_factor graph_harvesting hybrid_engine log_level
        managed_gradient_accumulation memory_breakdown nebula pipeline prescale_gradients
        seq_parallel_communication_data_type sparse_gradients steps_per_print tensor_parallel
        tensorboard timers use_data_before_expert_parallelism vocabulary_size wall_clock_breakdown
        wandb zero_allow_untested_optimizer zero_force_ds_cpu_optimizer _* **._comment* **.comment
    """,
    "zero_optimization.": """
        allgather_bucket_size allgather_partitions allgather_sequential compute_grad_norm
        contiguous_gradients cpu_offload_use_pin_memory elastic_checkpoint enable_sanity_checks
        gather_16bit_weights_on_model_save ignore_unused_parameters leaf_module legacy_stage1
        load_from_fp32_weights log_trace_cache_warnings max_live_parameters max_reuse_distance
        memory_efficient_linear mics_hierarchical_params_gather model_persistence_threshold
        module_granularity_threshold offload_optimizer offload_param overlap_comm
        override_module_apply param_persistence_threshold parameter_alignment
        pipeline_loading_checkpoint prefetch_bucket_size reduce_bucket_size reduce_scatter reflow
        retain_gpu_grad_partition_until_step round_robin_gradients
        save_muon_momentum_buffer_in_memory stage3_* sub_group_size use_all_reduce_for_fetch_params
        use_multi_rank_bucket_allreduce zero_hpz_partition_size
    """,
    "fp16.": f"{_SCALING} consecutive_hysteresis fp16_opt_level opt_level",
    "bf16.": f"""
        {_SCALING} consecutive_hysteresis accumulate_grads_via_hooks check_grad_overflow
        check_overflow immediate_grad_update
    """,
    "amp.": "*",
    "torch_autocast.": "dtype lower_precision_safe_modules",
    "optimizer.": "legacy_fusion params.set_grad_none",
}
TUNING = [section + name for section, names in _TUNING.items() for name in names.split()]

_QUANTIZED = "Oarlock does not quantize"
_ALWAYS_FP32 = "Oarlock keeps master weights and optimizer state in fp32"
_CURRICULUM = "a curriculum belongs in the dataset or the task"
# Features that change the mathematics and have no equivalent, each with the reason that its error
# gives. A configuration may have these keys as long as the feature is off.
UNSUPPORTED = {
    "compression_training": "Oarlock does not quantize or prune",
    "curriculum_learning": _CURRICULUM,
    "data_efficiency": _CURRICULUM,
    "eigenvalue": _QUANTIZED,
    "elasticity": "give train_batch_size, which holds on any number of ranks",
    "expert_parallel": "use mesh.expert",
    "progressive_layer_drop": "dropping layers belongs in the model",
    "quantization": _QUANTIZED,
    "quantize_training": _QUANTIZED,
    "sparse_attention": "the kind of attention belongs in the model",
    "weight_quantization": _QUANTIZED,
    "fp16.fp16_master_weights_and_grads": _ALWAYS_FP32,
    "bf16.bf16_master_weights_and_grads": _ALWAYS_FP32,
    "bf16.bf16_optimizer_states": _ALWAYS_FP32,
    "zero_optimization.zenflow": "Oarlock updates every weight at every step",
    "zero_optimization.zero_quantized_gradients": _QUANTIZED,
    "zero_optimization.zero_quantized_nontrainable_weights": _QUANTIZED,
    "zero_optimization.zero_quantized_weights": _QUANTIZED,
    "zero_optimization.zeropp_loco_param": _QUANTIZED,
}

# These optimizers differ from anything in PyTorch.
DEEPSPEED_ONLY_OPTIMIZERS = (
    "lamb",
    "lion",
    "muon",
    "muadam",
    "muadamw",
    "musgd",
    "onebitadam",
    "onebitlamb",
    "zerooneadam",
)


class SchedulerSpec(NamedTuple):
    """How one scheduler is translated."""

    type: str
    """The `type` of the `schedule` block."""
    lr_param: str | None = None
    """The scheduler's parameter that becomes `optimizer.lr`."""
    default_lr: float | None = None
    """DeepSpeed's default for that parameter."""


SCHEDULERS = {
    "WarmupLR": SchedulerSpec("deepspeed_warmup", "warmup_max_lr"),
    "WarmupDecayLR": SchedulerSpec("deepspeed_warmup_decay", "warmup_max_lr", 0.001),
    "WarmupCosineLR": SchedulerSpec("deepspeed_warmup_cosine"),
    "OneCycle": SchedulerSpec("deepspeed_one_cycle", "cycle_max_lr"),
    "LRRangeTest": SchedulerSpec("deepspeed_range_test", "lr_range_test_min_lr", 0.001),
}

# The setting to use in place of each of these ignored sections.
ALTERNATIVES = {
    "activation_checkpointing": "recompute",
    "compile": "compile",
    "csv_monitor": "log.trackers",
    "flops_profiler": "profile",
    "pipeline": "mesh.pipeline",
    "steps_per_print": "log.every",
    "tensorboard": "log.trackers",
    "wandb": "log.trackers",
}


def matching_pattern(key: str, among: Iterable[str]) -> str | None:
    """Returns the first pattern that matches `key` or a section above it."""
    return next((pattern for pattern in among if patterns.matches(pattern, key, below=True)), None)


def is_tuning(key: str) -> bool:
    """Returns whether a key only tunes DeepSpeed, and so can be ignored."""
    return matching_pattern(key, TUNING) is not None
