"""The HOCON configs of torch4x, with the types that chenyaofo/OpenLM registers for fine-tuning."""

from typing import Any, Literal

from oarlock.settings import ds_config
from oarlock.settings.conversion.result import Conversion
from oarlock.settings.conversion.rules import Differs, Group, Key, Only, Rule, Set, Translation
from oarlock.settings.conversion.source import Source
from oarlock.settings.reading.layers import LayerStack
from oarlock.settings.schema.base import (
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

# The type of each optimizer, and its default weight decay.
_OPTIMIZERS = {
    "FusedAdam": ("adamw", 0.0),
    "DeepSpeedCPUAdam": ("adamw", 0.0),
    "AdamW": ("adamw", 0.01),
    "Adam": ("adam", 0.0),
    "Adamax": ("torch.optim:Adamax", 0.0),
}
# This is the prompt of Stanford Alpaca, for a record without an input.
_TEMPLATE = (
    "{{ bos_token or '' }}{% for m in messages %}{% if m.role == 'assistant' %}"
    "{{ m.content + eos_token }}{% else %}Below is an instruction that describes a task. Write a "
    "response that appropriately completes the request.\n\n### Instruction:\n{{ m.content }}\n\n"
    "### Response:{% endif %}{% endfor %}"
)


class _DeepSpeed(Rule):
    """Writes out the settings that the block `ds_config` means."""

    def apply(self, source: Source, result: Conversion) -> None:
        config = dict(source["ds_config"])
        config.pop("train_batch_size", None)  # OpenLM computes it from the number of ranks.
        key = "gradient_accumulation_steps"
        accumulation = source[key] or source[f"ds_config.{key}"]
        config |= {key: accumulation, "train_micro_batch_size_per_gpu": source["data.batch_size"]}
        config.setdefault("gradient_clipping", 0)
        translator = ds_config.run_translator(config, "ds_config", LayerStack([]))
        result.set("precision", "fp32")
        for key, (value, _) in translator.result.rows.items():
            result.set(key, value)
        result.set("batch.size", source["data.batch_size"] * accumulation * source.ranks)
        unused = [*translator.unused_keys, *translator.auto_keys]
        result.unused_keys += [f"ds_config.{key}" for key in unused]


def _schedule(c: Source) -> dict[str, Any]:
    curve = c["lr_scheduler.lr_scheduler_type"]
    warmup = 0 if curve == "constant" else c["lr_scheduler.num_warmup_steps"]
    schedule = {"type": "warmup_decay", "warmup": warmup, "end": 0}
    if curve.startswith("constant"):
        return schedule
    return schedule | {"until": c["lr_scheduler.num_training_steps"], "curve": curve}


# fmt: off
TRANSLATION = Translation(
    "torch4x",
    signs=["max_steps model.type", "max_epochs model.type"],
    types={"model.type": "causallm_model_with_tokenizer", "data.type": "instruct_json_dataset"},
    rules=[
        Key("model.use_lora", bool, False),
        Set("extends", lambda c: "finetune-lora" if c["model.use_lora"] else "finetune"),
        Key("model.model_name_or_path", str),
        Set("init_from", lambda c: c.path_or_hub_name(c["model.model_name_or_path"])),
        Differs("", "Oarlock runs no code from a model's folder, so transformers has to know the "
                "model."),
        Key("data.max_token_length", PositiveInt),
        Set("vars.length", lambda c: c["data.max_token_length"] - 1),
        Set("vars.held_out", 0),
        Key("data.filepath", str),
        Set("data.path", lambda c: c.path(c["data.filepath"])),
        Set("data.train.template", _TEMPLATE),
        Differs("data.filepath", "A record's input follows its instruction in the same prompt, "
                "where OpenLM has a second prompt for it. A text begins with the tokenizer's "
                "bos_token, even if the tokenizer would not add that itself."),
        Set("data.validation", None),
        Set("evaluate", None),
        Group(lambda c: c["model.use_lora"], [
            Key("model.lora_r", PositiveInt, to="lora.rank"),
            Key("model.lora_alpha", PositiveFloat, to="lora.alpha"),
            Key("model.lora_dropout", NonNegativeFloat, 0.0, to="lora.dropout"),
            Differs("model.lora_module_name", "OpenLM adapts the linear layers with this in their "
                    "names, or else peft's choice. Here all linear layers of the blocks have "
                    "adapters, and the output layer has none. lora.match changes that."),
        ]),
        Key("max_steps", PositiveInt),
        Key("max_epochs", PositiveInt | None, None),
        Set("epochs", lambda c: c["max_epochs"], when=lambda c: c["max_epochs"]),
        Group(lambda c: not c["max_epochs"], [
            Set("steps", lambda c: c["max_steps"]),
            Differs("max_steps", "The run ends after this many updates. OpenLM's loop counts "
                    "micro-batches, and does not end by itself."),
        ]),
        Key("optimizer.type", Literal["FusedAdam", "DeepSpeedCPUAdam", "AdamW", "Adam", "Adamax"]),
        Set("optimizer.type", lambda c: _OPTIMIZERS[c["optimizer.type"]][0]),
        Key("optimizer.lr", NonNegativeFloat, to="optimizer.lr"),
        Key("optimizer.betas", list[NonNegativeFloat], [0.9, 0.999], to="optimizer.betas"),
        Key("optimizer.eps", NonNegativeFloat, 1e-8, to="optimizer.eps"),
        Key("optimizer.weight_decay", NonNegativeFloat | None, None),
        Set("optimizer.weight_decay", lambda c: _OPTIMIZERS[c["optimizer.type"]][1]
            if c["optimizer.weight_decay"] is None else c["optimizer.weight_decay"]),
        Set("parameter_groups", []),
        Set("schedule", None),
        Group(lambda c: c.peek("lr_scheduler"), [
            Only("lr_scheduler.type", ["lr_scheduler_from_hf_transformer"], "it is your own code"),
            Only("ds_config.scheduler", [None], "lr_scheduler gives the schedule already"),
            Key("lr_scheduler.lr_scheduler_type",
                Literal["cosine", "linear", "constant", "constant_with_warmup"]),
            Key("lr_scheduler.num_warmup_steps", NonNegativeInt, 0),
            Key("lr_scheduler.num_training_steps", PositiveInt),
            Set("schedule", _schedule),
        ]),
        Key("data.batch_size", PositiveInt),
        Key("gradient_accumulation_steps", PositiveInt | None, None),
        Key("ds_config", dict[str, Any], {}),
        Key("ds_config.gradient_accumulation_steps", PositiveInt, 1),
        Only("ds_config.optimizer", [None], "the block optimizer gives it already"),
        _DeepSpeed(),
        Differs("data.batch_size", lambda c: f"batch.size is the batch of --ranks={c.ranks}, and "
                "stays the same on any number of ranks. Its loss is the mean over all scored "
                "tokens, and not a mean of the micro-batches' means."),
        Differs("", "In 16 bits, DeepSpeed casts the model, and Oarlock uses autocast. An overflow "
                "of fp16 halves the loss scale at once, and does not hold the schedule back.",
                when=lambda c: c.peek("ds_config.fp16.enabled")
                or c.peek("ds_config.bf16.enabled")),
        Key("model.gradient_checkpointing_enable", bool, False, to="recompute"),
        Key("log_interval", PositiveInt, 10, to="log.every"),
        Key("ckpt_interval", PositiveInt | None, None, to="checkpoint.every"),
    ],
    unused="data.num_workers model.lora_module_name",
)
# fmt: on
