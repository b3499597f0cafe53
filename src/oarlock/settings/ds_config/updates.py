"""Clipping, the optimizer and its schedule."""

from typing import Any, Literal

from oarlock.errors import InputError, suggest
from oarlock.settings.ds_config import keys
from oarlock.settings.ds_config.sheet import AUTO, Amount, Sheet, refusal


def gradients(sheet: Sheet) -> None:
    clip = sheet.take("gradient_clipping", Amount)
    if clip is None and not sheet.level("clip"):
        why = "DeepSpeed's default for gradient_clipping. 0 turns it off"
        sheet.set("clip", 1.0, "gradient_clipping", why)
    elif clip not in (None, AUTO):
        sheet.set("clip", clip or None, "gradient_clipping")
    if sheet.given("gradient_allreduce_op", Literal["mean", "sum"]) == "sum":
        raise refusal("gradient_allreduce_op", "gradients are those of the mean loss")
    if sheet.given("deterministic_mode", bool):
        sheet.set("deterministic", True, "deterministic_mode")


def optimizer(sheet: Sheet) -> None:
    name = sheet.given("optimizer.type", str)
    given = sheet.parameters("optimizer")
    if name is None:
        if set(map(str, given.values())) - {AUTO}:
            raise InputError("ds_config.optimizer.type is missing.")
        return
    kind = name.lower() if name.lower() in ("adam", "adamw", "sgd", "adagrad") else None
    is_replaced = sheet.gives_way("optimizer.type", "optimizer.type")
    if not is_replaced and (name.lower() in keys.OWN_OPTIMIZERS or not name.isidentifier()):
        raise InputError(
            f"ds_config.optimizer.type: Oarlock has no '{name}'. Name a class in its place, "
            "as in optimizer.type=adamw or optimizer.type=package.module:Name."
        )
    defaults: dict[str, Any] = {}
    if kind in ("adam", "adamw"):
        is_decoupled = given.pop("adam_w_mode", True) or kind == "adamw"
        is_torchs = given.pop("torch_adam", False) is True
        kind = "adamw" if is_decoupled else "adam"
        defaults = {} if is_torchs else {"weight_decay": 0}
        for switch in ("bias_correction", "fp32_optimizer_states"):
            if not given.pop(switch, True):
                raise refusal(f"optimizer.params.{switch}", "in PyTorch it is always on")
    if given.pop("max_grad_norm", None):
        raise refusal("optimizer.params.max_grad_norm", "give it as gradient_clipping")
    # What earlier layers gave their optimizer stays only where this one says "auto".
    earlier = sheet.now("optimizer")
    for argument in list(earlier) if isinstance(earlier, dict) else ():
        is_kept = sheet.gives_way(f"optimizer.{argument}", "optimizer.type")
        if argument != "type" and given.get(argument) != AUTO and not is_kept:
            del earlier[argument]
    sheet.set("optimizer.type", kind or f"torch.optim:{name}", "optimizer.type")
    for argument, value in (defaults | given).items():
        key = f"optimizer.{argument}"
        source = f"optimizer.params.{argument}"
        why = None if argument in given else "DeepSpeed's default"
        if value != AUTO and sheet.set(key, value, source, why) and is_replaced:
            sheet.layers.leftovers.add(key)


def scheduler(sheet: Sheet) -> None:
    name = sheet.given("scheduler.type", str)
    given = sheet.parameters("scheduler")
    if name is None and given:
        raise InputError("ds_config.scheduler.type is missing.")
    if name is None:
        return
    if sheet.gives_way("schedule.type", "scheduler.type"):
        sheet.unused.append("scheduler (the settings have a schedule)")
        return
    if given.pop("last_batch_iteration", -1) != -1:
        raise refusal("scheduler.params.last_batch_iteration", "a resumed run finds its place")
    name = next((own for own in keys.SCHEDULERS if own.lower() == name.lower()), name)
    is_own = name in keys.SCHEDULERS
    if not is_own and (name.lower().startswith("warmup") or not name.isidentifier()):
        hint = suggest(name, keys.SCHEDULERS)
        raise InputError(f"ds_config.scheduler.type: '{name}' is not a scheduler. {hint}")
    kind, peak, default = keys.SCHEDULERS.get(
        name, (f"torch.optim.lr_scheduler:{name}", None, None)
    )
    used = ["warmup"] if given.get("warmup_num_steps") == AUTO else []
    if used:
        has_warmup = str(sheet.now("schedule.type")).startswith("warmup_")
        warmup = sheet.now("schedule.warmup")
        given["warmup_num_steps"] = 0.05 * has_warmup if warmup is None else warmup
    earlier = sheet.now("schedule") if isinstance(sheet.now("schedule"), dict) else {}
    sheet.layers.tree["schedule"] = {
        key: value
        for key, value in earlier.items()
        if key not in used and sheet.gives_way(f"schedule.{key}", "scheduler.type")
    }
    sheet.set("schedule.type", kind, "scheduler.type")
    # As the optimizer's, so that optimizer.lr=... still has its effect.
    if peak and (rate := given.pop(peak, default)) not in (None, AUTO):
        if isinstance(rate, list):
            raise refusal(f"scheduler.params.{peak}", "give groups' rates in parameter_groups")
        sheet.set("optimizer.lr", rate, f"scheduler.params.{peak}")
    for argument, value in given.items():
        if value != AUTO:
            sheet.set(f"schedule.{argument}", value, f"scheduler.params.{argument}")
