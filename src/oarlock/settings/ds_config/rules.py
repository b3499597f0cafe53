"""The rules that turn each part of a DeepSpeed configuration into settings."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from oarlock.errors import InputError, suggest
from oarlock.settings.ds_config import keys
from oarlock.settings.ds_config.translation import AUTO, Translator, unsupported_error
from oarlock.settings.schema.base import NonNegativeFloat, NonNegativeInt, PositiveInt
from oarlock.settings.trees import flatten

_TOTAL = "train_batch_size"
_MICRO = "train_micro_batch_size_per_gpu"
_ACCUMULATION = "gradient_accumulation_steps"
_ZERO = "zero_optimization"
_DTYPES = {"bfloat16": "bf16", "bf16": "bf16", "float16": "fp16", "fp16": "fp16", "half": "fp16"}

_OffloadDevice = Annotated[
    Literal["none", "cpu", "nvme"], BeforeValidator(lambda device: str(device).lower())
]


def translate_batch(translator: Translator) -> None:
    """Sets `batch`. What depends on the number of ranks is left to `fit_batch_to_ranks`."""
    total = translator.read_or_auto(_TOTAL, PositiveInt)
    micro = translator.read_or_auto(_MICRO, PositiveInt)
    accumulation = translator.read_or_auto(_ACCUMULATION, PositiveInt)
    has_micro = isinstance(micro, int)
    has_accumulation = isinstance(accumulation, int)
    # The micro-batch size gives the batch of each rank if the number of accumulation steps is
    # known. That number is 1 by default, unless `train_batch_size` is "auto": it then follows from
    # `batch.size`.
    gives_batch_per_rank = has_micro and (has_accumulation or (accumulation is None and not total))
    if isinstance(total, int):
        if has_micro and has_accumulation and total % (micro * accumulation):
            raise InputError(
                f"ds_config: {_TOTAL} is {total}, but no number of ranks gives that with "
                f"{_MICRO} {micro} and {_ACCUMULATION} {accumulation}."
            )
        translator.write("batch.size", total, _TOTAL)
    elif gives_batch_per_rank or translator.current("batch.size") is None:
        per_rank = micro if has_micro else translator.current("batch.micro")
        if not isinstance(per_rank, int):
            raise InputError(f"batch.size is missing, and ds_config gives no {_TOTAL}.")
        if has_accumulation:
            per_rank *= accumulation
        if translator.write("batch.size", per_rank, _MICRO, "for each rank"):
            translator.result.samples_per_rank = per_rank
            if "${batch.size}" in map(str, flatten(translator.layers.tree).values()):
                raise InputError(f"${{batch.size}} needs ds_config to give {_TOTAL}.")
    if has_micro:
        translator.write("batch.micro", micro, _MICRO)
    elif has_accumulation and not translator.is_overridden("batch.micro", _ACCUMULATION):
        translator.result.accumulation_steps = accumulation


def translate_zero(translator: Translator) -> None:
    """Sets `mesh` and `sharding` from ZeRO's stage and the other kinds of parallelism."""
    stage_key = f"{_ZERO}.stage"
    stage = translator.read(stage_key, Annotated[NonNegativeInt, Field(le=3)])
    shard_size = translator.read(f"{_ZERO}.mics_shard_size", int) or 0
    if stage == 0:
        translator.write("mesh.shard", 1, stage_key)
    elif stage is not None:
        translator.write("mesh.shard", shard_size if shard_size > 0 else "all", stage_key)
        translator.write("sharding.keep_gathered", stage < 3, stage_key)
    stage = stage or 0
    _translate_offload(translator, "offload_optimizer", ["cpu_offload"], has_effect=stage >= 1)
    older_keys = ["cpu_offload_param", "cpu_offload_params"]
    _translate_offload(translator, "offload_param", older_keys, has_effect=stage >= 3)
    axes = {"tensor_parallel.autotp_size": "tensor", "sequence_parallel_size": "context"}
    for key, axis in axes.items():
        degree = translator.read(key, NonNegativeInt)
        if degree:
            translator.write(f"mesh.{axis}", degree, key)


def _translate_offload(
    translator: Translator, name: str, older_names: list[str], has_effect: bool
) -> None:
    """Sets `sharding.offload` from the ZeRO block `name`, such as `offload_optimizer`.

    `older_names` are the deprecated switches that mean the same. `has_effect` says whether
    DeepSpeed does this offloading at the configured stage. If not, the key is listed as unused.
    """
    device_key = f"{_ZERO}.{name}.device"
    devices = {device_key: translator.read(device_key, _OffloadDevice)}
    for older_name in older_names:
        if translator.read(f"{_ZERO}.{older_name}", bool):
            devices[f"{_ZERO}.{older_name}"] = "cpu"
    for key, device in devices.items():
        if device not in ("cpu", "nvme"):
            continue
        if has_effect:
            reason = f"{key}, but to host memory, not NVMe" if device == "nvme" else key
            translator.write("sharding.offload", True, key, reason)
        else:
            translator.unused_keys.append(f"{key} (as at this stage in DeepSpeed)")


def translate_precision(translator: Translator) -> None:
    """Sets `precision`, and `loss_scale` under fp16."""
    sections = ("fp16", "bf16", "amp", "torch_autocast")
    enabled = {section: translator.read(f"{section}.enabled", bool) for section in sections}
    # The precision that each enabled section asks for.
    wanted = {section: section for section in ("fp16", "bf16") if enabled[section]}
    if enabled["amp"] and str(translator.read("amp.opt_level", str)).upper() != "O0":
        wanted["amp"] = "fp16"
    if enabled["torch_autocast"]:
        dtype = str(translator.read("torch_autocast.dtype", str) or "fp16").removeprefix("torch.")
        if dtype not in _DTYPES:
            raise InputError(f"ds_config.torch_autocast.dtype: {suggest(dtype, _DTYPES)}")
        wanted["torch_autocast"] = _DTYPES[dtype]
    if len(set(wanted.values())) > 1:
        raise InputError(f"ds_config enables both {' and '.join(wanted)}. Keep one of them.")
    for section, precision in wanted.items():
        translator.write("precision", precision, f"{section}.enabled")
    if not wanted:
        # The configuration may turn off the precision that an earlier layer chose.
        current = str(translator.current("precision"))
        section = "bf16" if current == "auto" else current
        if enabled.get(section) is False:
            translator.write("precision", "fp32", f"{section}.enabled")
    if translator.current("precision") == "fp16" and "fp16" in translator.config:
        _translate_loss_scale(translator)


def _translate_loss_scale(translator: Translator) -> None:
    """Sets `loss_scale`. A static scale becomes a dynamic one that never grows."""
    static = translator.read("fp16.loss_scale", NonNegativeFloat)
    power = translator.read("fp16.initial_scale_power", Annotated[NonNegativeInt, Field(le=48)])
    window = translator.read("fp16.loss_scale_window", PositiveInt)
    if static:
        reason = "fp16.loss_scale, but an overflow halves it"
        translator.write("loss_scale.initial", static, "fp16.loss_scale", reason)
        translator.write("loss_scale.growth_every", 10**9, "fp16.loss_scale")
        return
    if power is not None:
        translator.write("loss_scale.initial", 2**power, "fp16.initial_scale_power")
    translator.write("loss_scale.growth_every", window or 1000, "fp16.loss_scale_window")


def translate_gradients(translator: Translator) -> None:
    """Sets `clip` and `deterministic`, and rejects gradients that are summed over the ranks."""
    clip = translator.read_or_auto("gradient_clipping", NonNegativeFloat)
    if clip is None and not translator.last_layer("clip"):
        reason = "DeepSpeed's default for gradient_clipping. 0 turns it off"
        translator.write("clip", 1.0, "gradient_clipping", reason)
    elif clip not in (None, AUTO):
        translator.write("clip", clip or None, "gradient_clipping")
    if translator.read("gradient_allreduce_op", Literal["mean", "sum"]) == "sum":
        raise unsupported_error("gradient_allreduce_op", "gradients are those of the mean loss")
    if translator.read("deterministic_mode", bool):
        translator.write("deterministic", True, "deterministic_mode")


def translate_optimizer(translator: Translator) -> None:
    """Sets `optimizer` to the PyTorch optimizer that makes the same updates."""
    name = translator.read("optimizer.type", str)
    params = translator.read_params("optimizer")
    if name is None:
        if any(str(value) != AUTO for value in params.values()):
            raise InputError("ds_config.optimizer.type is missing.")
        return
    is_type_overridden = translator.is_overridden("optimizer.type", "optimizer.type")
    is_in_pytorch = name.isidentifier() and name.lower() not in keys.DEEPSPEED_ONLY_OPTIMIZERS
    if not is_in_pytorch and not is_type_overridden:
        raise InputError(
            f"ds_config.optimizer.type: Oarlock has no '{name}'. Name a class in its place, "
            "as in optimizer.type=adamw or optimizer.type=package.module:Name."
        )
    defaults: dict[str, int] = {}
    if name.lower() in ("adam", "adamw"):
        optimizer_type, defaults = _translate_adam(name.lower(), params)
    elif name.lower() in ("sgd", "adagrad"):
        optimizer_type = name.lower()
    else:
        optimizer_type = f"torch.optim:{name}"
    if params.pop("max_grad_norm", None):
        raise unsupported_error("optimizer.params.max_grad_norm", "give it as gradient_clipping")

    # An argument that an earlier layer gave its optimizer stays only where `params` says "auto".
    earlier = translator.current("optimizer")
    if isinstance(earlier, dict):
        for argument in list(earlier):
            is_overridden = translator.is_overridden(f"optimizer.{argument}", "optimizer.type")
            if argument != "type" and params.get(argument) != AUTO and not is_overridden:
                del earlier[argument]

    translator.write("optimizer.type", optimizer_type, "optimizer.type")
    for argument, value in (defaults | params).items():
        if value == AUTO:
            continue
        key = f"optimizer.{argument}"
        reason = None if argument in params else "DeepSpeed's default"
        was_written = translator.write(key, value, f"optimizer.params.{argument}", reason)
        if was_written and is_type_overridden:  # The user's type may not take this argument.
            translator.layers.stale_keys.add(key)


def _translate_adam(name: str, params: dict[str, Any]) -> tuple[str, dict[str, int]]:
    """Removes the switches of DeepSpeed's Adam from `params`.

    Returns:
        The built-in type that matches them, and DeepSpeed's defaults where PyTorch's differ.
    """
    is_decoupled = params.pop("adam_w_mode", True) or name == "adamw"
    uses_torch_adam = params.pop("torch_adam", False) is True
    for switch in ("bias_correction", "fp32_optimizer_states"):
        if not params.pop(switch, True):
            raise unsupported_error(f"optimizer.params.{switch}", "in PyTorch it is always on")
    defaults = {} if uses_torch_adam else {"weight_decay": 0}
    return "adamw" if is_decoupled else "adam", defaults


def translate_scheduler(translator: Translator) -> None:
    """Sets `schedule` to a port of DeepSpeed's scheduler, or to PyTorch's of that name."""
    name = translator.read("scheduler.type", str)
    params = translator.read_params("scheduler")
    if name is None:
        if params:
            raise InputError("ds_config.scheduler.type is missing.")
        return
    if translator.is_overridden("schedule.type", "scheduler.type"):
        translator.unused_keys.append("scheduler (the settings have a schedule)")
        return
    if params.pop("last_batch_iteration", -1) != -1:
        key = "scheduler.params.last_batch_iteration"
        raise unsupported_error(key, "a resumed run finds its place")
    scheduler = _find_scheduler(name)

    takes_earlier_warmup = params.get("warmup_num_steps") == AUTO
    if takes_earlier_warmup:
        warmup = translator.current("schedule.warmup")
        if warmup is None:  # The built-in `warmup_*` schedules warm up for 5% by default.
            has_warmup = str(translator.current("schedule.type")).startswith("warmup_")
            warmup = 0.05 if has_warmup else 0.0
        params["warmup_num_steps"] = warmup

    # Keep only those arguments of the existing `schedule` block that take precedence over
    # DeepSpeed's scheduler, because they were set in the same layer or in a later one.
    earlier = translator.current("schedule")
    kept = {}
    if isinstance(earlier, dict):
        for argument, value in earlier.items():
            is_taken = takes_earlier_warmup and argument == "warmup"
            if not is_taken and translator.is_overridden(f"schedule.{argument}", "scheduler.type"):
                kept[argument] = value
    translator.layers.tree["schedule"] = kept
    translator.write("schedule.type", scheduler.type, "scheduler.type")

    # The scheduler's rate becomes the optimizer's, so that `optimizer.lr=...` still has an effect.
    if scheduler.lr_param:
        source = f"scheduler.params.{scheduler.lr_param}"
        lr = params.pop(scheduler.lr_param, scheduler.default_lr)
        if isinstance(lr, list):
            raise unsupported_error(source, "give groups' rates in parameter_groups")
        if lr not in (None, AUTO):
            translator.write("optimizer.lr", lr, source)
    for argument, value in params.items():
        if value != AUTO:
            translator.write(f"schedule.{argument}", value, f"scheduler.params.{argument}")


def _find_scheduler(name: str) -> keys.SchedulerSpec:
    """Returns DeepSpeed's scheduler of that name, in any letter case, or else PyTorch's."""
    for known_name, scheduler in keys.SCHEDULERS.items():
        if known_name.lower() == name.lower():
            return scheduler
    if name.lower().startswith("warmup") or not name.isidentifier():
        hint = suggest(name, keys.SCHEDULERS)
        raise InputError(f"ds_config.scheduler.type: '{name}' is not a scheduler. {hint}")
    return keys.SchedulerSpec(f"torch.optim.lr_scheduler:{name}")
