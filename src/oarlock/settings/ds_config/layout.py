"""The batch, the ranks and the precision."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from oarlock.errors import InputError, suggest
from oarlock.settings.ds_config.sheet import AUTO, Amount, Sheet
from oarlock.settings.schema.base import Count, NonNegativeInt
from oarlock.settings.trees import flatten

_TOTAL = "train_batch_size"
_MICRO = "train_micro_batch_size_per_gpu"
_PASSES = "gradient_accumulation_steps"
_ZERO = "zero_optimization"
_Device = Annotated[Literal["none", "cpu", "nvme"], BeforeValidator(lambda x: str(x).lower())]
_DTYPES = {"bfloat16": "bf16", "bf16": "bf16", "float16": "fp16", "fp16": "fp16", "half": "fp16"}


def batch(sheet: Sheet) -> None:
    total, micro, passes = (sheet.take(key, Count) for key in (_TOTAL, _MICRO, _PASSES))
    has_size = sheet.now("batch.size") is not None
    if isinstance(total, int):
        if isinstance(micro, int) and isinstance(passes, int) and total % (micro * passes):
            raise InputError(
                f"ds_config: {_TOTAL} is {total}, but no number of ranks gives that with "
                f"{_MICRO} {micro} and {_PASSES} {passes}."
            )
        sheet.set("batch.size", total, _TOTAL)
    elif not has_size or (isinstance(micro, int) and passes != AUTO and (passes or not total)):
        each = micro if isinstance(micro, int) else sheet.now("batch.micro")
        if not isinstance(each, int):
            raise InputError(f"batch.size is missing, and ds_config gives no {_TOTAL}.")
        each *= passes if isinstance(passes, int) else 1
        if sheet.set("batch.size", each, _MICRO, "for each rank"):
            sheet.result.samples_per_rank = each
            if "${batch.size}" in map(str, flatten(sheet.layers.tree).values()):
                raise InputError(f"${{batch.size}} needs ds_config to give {_TOTAL}.")
    if isinstance(micro, int):
        sheet.set("batch.micro", micro, _MICRO)
    elif isinstance(passes, int) and not sheet.gives_way("batch.micro", _PASSES):
        sheet.result.passes = passes


def zero(sheet: Sheet) -> None:
    source = f"{_ZERO}.stage"
    stage = sheet.given(source, Annotated[NonNegativeInt, Field(le=3)])
    group = sheet.given(f"{_ZERO}.mics_shard_size", int) or 0
    if stage is not None:
        sheet.set("mesh.shard", 1 if not stage else group if group > 0 else "all", source)
    if stage:
        sheet.set("sharding.keep_gathered", stage < 3, source)
    for name, lowest in {"optimizer": 1, "param": 3}.items():
        key = f"{_ZERO}.offload_{name}.device"
        old = f"{_ZERO}.cpu_offload"
        olds = [old] if name == "optimizer" else [f"{old}_param", f"{old}_params"]
        devices = {key: sheet.given(key, _Device)}
        devices |= {each: "cpu" for each in olds if sheet.given(each, bool)}
        for key, device in devices.items():
            if device in ("cpu", "nvme") and (stage or 0) < lowest:
                sheet.unused.append(f"{key} (as at this stage in DeepSpeed)")
            elif device in ("cpu", "nvme"):
                where = ", but to host memory, not NVMe" * (device == "nvme")
                sheet.set("sharding.offload", True, key, key + where)
    axes = {"tensor_parallel.autotp_size": "tensor", "sequence_parallel_size": "context"}
    for key, axis in axes.items():
        if degree := sheet.given(key, NonNegativeInt):
            sheet.set(f"mesh.{axis}", degree, key)


def precision(sheet: Sheet) -> None:
    kinds = ("fp16", "bf16", "amp", "torch_autocast")
    enabled = {kind: sheet.given(f"{kind}.enabled", bool) for kind in kinds}
    chosen = {kind: kind for kind in ("fp16", "bf16") if enabled[kind]}
    if enabled["amp"] and str(sheet.given("amp.opt_level", str)).upper() != "O0":
        chosen["amp"] = "fp16"
    if enabled["torch_autocast"]:
        name = str(sheet.given("torch_autocast.dtype", str) or "fp16").removeprefix("torch.")
        if name not in _DTYPES:
            raise InputError(f"ds_config.torch_autocast.dtype: {suggest(name, _DTYPES)}")
        chosen["torch_autocast"] = _DTYPES[name]
    if len(set(chosen.values())) > 1:
        raise InputError(f"ds_config enables both {' and '.join(chosen)}. Keep one of them.")
    for kind, precision in chosen.items():
        sheet.set("precision", precision, f"{kind}.enabled")
    now = "bf16" if sheet.now("precision") == "auto" else str(sheet.now("precision"))
    if not chosen and enabled.get(now) is False:
        sheet.set("precision", "fp32", f"{now}.enabled")
    if sheet.now("precision") != "fp16" or "fp16" not in sheet.config:
        return
    static = sheet.given("fp16.loss_scale", Amount)
    power = sheet.given("fp16.initial_scale_power", Annotated[NonNegativeInt, Field(le=48)])
    if static:
        why = "fp16.loss_scale, but an overflow halves it"
        sheet.set("loss_scale.initial", static, "fp16.loss_scale", why)
    elif power is not None:
        sheet.set("loss_scale.initial", 2**power, "fp16.initial_scale_power")
    window = sheet.given("fp16.loss_scale_window", Count)
    if static:
        sheet.set("loss_scale.growth_every", 10**9, "fp16.loss_scale")
    else:
        sheet.set("loss_scale.growth_every", window or 1000, "fp16.loss_scale_window")
