"""Translates between the native decoder and the `transformers` families that compute the same.

A family is a `model_type`, such as `llama`. To load a pretrained model, `decoder_arguments` turns
its config into the arguments of `Decoder`. To export one, `family_of` and `transformers_config` go
the other way. `weight_map` renames the weights in both directions.
"""

import math
from collections.abc import Mapping
from typing import Any

import oarlock

_ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
}
FAMILIES = tuple(_ARCHITECTURES)

# Arguments of the decoder, each with the key that it has in a config.
_SIZE_KEYS = {
    "vocabulary": "vocab_size",
    "width": "hidden_size",
    "depth": "num_hidden_layers",
    "heads": "num_attention_heads",
    "length": "max_position_embeddings",
}
# For these keys, the native decoder supports only the values listed here, and None.
_SUPPORTED_VALUES: dict[str, tuple[object, ...]] = {
    "hidden_act": ("silu", "swish"),
    "mlp_bias": (False,),
    "attention_dropout": (0,),
    "partial_rotary_factor": (1,),
    "is_causal": (True,),
    "quantization_config": (),
    "output_router_logits": (False,),
    "mlp_only_layers": ([],),
    "decoder_sparse_step": (1,),
    "rope_type": ("default", "linear", "llama3"),
}
_ROPE_SCALING_KEYS = {
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
}
_INTEGER_KEYS = (
    *_SIZE_KEYS.values(),
    *("num_key_value_heads", "head_dim", "intermediate_size", "sliding_window"),
    *("moe_intermediate_size", "num_experts", "num_local_experts", "num_experts_per_tok"),
)
_REAL_KEYS = ("rope_theta", "rms_norm_eps", *_ROPE_SCALING_KEYS["llama3"])
_NUMBER_TYPES: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(_INTEGER_KEYS, (int,)),
    **dict.fromkeys(_REAL_KEYS, (int, float)),
}
# These entries may be 0. Every other entry of `_NUMBER_TYPES` must be above 0.
_MAY_BE_ZERO = ("sliding_window", "num_experts", "num_local_experts", "num_experts_per_tok")


def decoder_arguments(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the arguments with which `Decoder` computes the model that a config describes.

    The config must have all its entries, including those that the library would fill with defaults.

    Raises:
        InputError: If the decoder cannot compute that model. The message is a phrase such as
            "hidden_act is 'gelu'", for the caller to put in a sentence.
    """
    family = config.get("model_type")
    if family not in FAMILIES:
        raise oarlock.InputError(f"model_type is {family!r}, and not one of {', '.join(FAMILIES)}")
    entries = {key: value for key, value in _flatten_rope(config).items() if value is not None}
    _check_supported(family, entries)
    try:
        entries.setdefault("original_max_position_embeddings", entries["max_position_embeddings"])
        return _translate(family, entries)
    except KeyError as error:
        raise oarlock.InputError(f"{error.args[0]} is missing") from None


def _flatten_rope(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the config with its rotary settings at the top level, however they were spelled."""
    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    rope = config.get(key) or {}
    if not isinstance(rope, dict):
        raise oarlock.InputError(f"{key} is {rope!r:.60}")
    return {**config, **rope, "rope_type": rope.get("rope_type", rope.get("type", "default"))}


def _check_supported(family: str, entries: Mapping[str, Any]) -> None:
    supported = _SUPPORTED_VALUES | {"architectures": ([_ARCHITECTURES[family]],)}
    for key, values in supported.items():
        if key in entries and entries[key] not in values:
            raise oarlock.InputError(f"{key} is {entries[key]!r:.60}")
    for key in sorted(entries.keys() & _NUMBER_TYPES.keys()):
        value = entries[key]
        is_positive = type(value) in _NUMBER_TYPES[key] and 0 < value < math.inf
        if not is_positive and not (key in _MAY_BE_ZERO and value == 0):
            raise oarlock.InputError(f"{key} is {value!r:.60}")


def _translate(family: str, entries: Mapping[str, Any]) -> dict[str, Any]:
    sizes = {argument: entries[key] for argument, key in _SIZE_KEYS.items()}
    # The decoder has no sliding window, but up to the window's size that makes no difference.
    uses_window = family == "mistral" or entries.get("use_sliding_window")
    if uses_window and entries.get("sliding_window"):
        sizes["length"] = min(sizes["length"], entries["sliding_window"])
    is_mixture = family == "qwen3_moe"
    hidden = entries["moe_intermediate_size" if is_mixture else "intermediate_size"]
    experts = 0
    if is_mixture:
        experts = entries.get("num_local_experts") or entries["num_experts"]
    # Mistral and Qwen2 do not read `attention_bias`.
    has_biases = family not in ("mistral", "qwen2") and bool(entries.get("attention_bias"))
    scaling_keys = _ROPE_SCALING_KEYS.get(entries.get("rope_type", ""), ())
    scaling = {key: entries[key] for key in scaling_keys}
    arguments = sizes | {
        "kv_heads": entries.get("num_key_value_heads") or sizes["heads"],
        "head_size": entries.get("head_dim") or sizes["width"] // sizes["heads"],
        "hidden": hidden,
        "experts": experts,
        "tied": bool(entries.get("tie_word_embeddings")),
        "qk_norm": family.startswith("qwen3"),
        "qkv_bias": has_biases or family == "qwen2",
        "out_bias": has_biases,
        "rotary_base": entries.get("rope_theta", 10000.0),
        "rotary_scaling": scaling or None,
        "eps": entries.get("rms_norm_eps", 1e-6),
    }
    if not is_mixture:
        return arguments
    return arguments | {
        "top_k": entries["num_experts_per_tok"],
        "scoring": "softmax",
        "normalise": bool(entries.get("norm_topk_prob")),
        "shared_expert": False,
        "balance_rate": 0.0,
    }


def family_of(arguments: Mapping[str, Any]) -> str | None:
    """Returns the family that computes the same as a decoder with these arguments, or None."""
    biases_agree = arguments["qkv_bias"] == arguments["out_bias"]
    has_qwen3_attention = arguments["qk_norm"] and biases_agree
    if arguments["experts"]:
        has_extras = arguments["shared_expert"] or arguments["balance_rate"]
        has_qwen3_experts = arguments["scoring"] == "softmax" and not has_extras
        return "qwen3_moe" if has_qwen3_attention and has_qwen3_experts else None
    if arguments["qk_norm"]:
        return "qwen3" if has_qwen3_attention else None
    if not biases_agree:
        return "qwen2" if arguments["qkv_bias"] else None
    return "llama" if arguments["width"] % arguments["heads"] == 0 else None


def transformers_config(family: str, arguments: Mapping[str, Any]) -> dict[str, object]:
    """Returns a decoder's `config.json`, in a form that both `transformers` 4 and 5 read."""
    scaling = arguments["rotary_scaling"]
    if scaling:
        scaling = {"rope_type": "llama3" if "low_freq_factor" in scaling else "linear", **scaling}
    config = {
        "architectures": [_ARCHITECTURES[family]],
        "model_type": family,
        **{key: arguments[argument] for argument, key in _SIZE_KEYS.items()},
        "num_key_value_heads": arguments["kv_heads"],
        "head_dim": arguments["head_size"],
        "intermediate_size": arguments["hidden"],
        "hidden_act": "silu",
        "attention_bias": arguments["out_bias"],
        "tie_word_embeddings": arguments["tied"],
        "rope_theta": float(arguments["rotary_base"]),
        "rope_scaling": scaling,
        "rms_norm_eps": arguments["eps"],
        "bos_token_id": None,
        "eos_token_id": None,
    }
    if not arguments["experts"]:
        return config
    return config | {
        "num_experts": arguments["experts"],
        "num_experts_per_tok": arguments["top_k"],
        "moe_intermediate_size": arguments["hidden"],
        "norm_topk_prob": arguments["normalise"],
    }


def legacy_entries(config: Mapping[str, Any]) -> dict[str, object]:
    """Returns the entries to add to a config so that version 4 of `transformers` can read it.

    Version 5 of `transformers` has renamed entries such as `rope_theta`. Without the older names,
    version 4 would silently use its defaults.
    """
    entries: dict[str, object] = {"architectures": [_ARCHITECTURES[config["model_type"]]]}
    rope = dict(config.get("rope_parameters") or {})
    if "rope_theta" in rope:
        entries["rope_theta"] = rope.pop("rope_theta")
    if rope.get("rope_type", "default") != "default":
        entries["rope_scaling"] = rope
    if config.get("num_local_experts"):
        entries["num_experts"] = config["num_local_experts"]
    return entries


def weight_map(group: int) -> list[dict[str, object]]:
    """Returns the rules that map the library's weights to the decoder's, for any of the families.

    They have the form of the setting `weight_map`. `group` is the number of query heads for each
    key head.
    """

    def layer(theirs: list[str], ours: str, **options: object) -> dict[str, object]:
        files = [f"model.layers.{{n}}.{name}" for name in theirs]
        return {"file": files, "model": f"blocks.{{n}}.{ours}", **options}

    qkv = [f"self_attn.{name}_proj.{{kind}}" for name in "qkv"]
    gate_up = ["mlp.gate_proj.{kind}", "mlp.up_proj.{kind}"]
    expert_gate_up = ["mlp.experts.{e}.gate_proj.weight", "mlp.experts.{e}.up_proj.weight"]
    return [
        {"file": "model.embed_tokens.weight", "model": "embed.weight"},
        layer(["input_layernorm.weight"], "attention_norm.weight"),
        layer(qkv, "attention.qkv.{kind}", sizes=[group, 1, 1]),
        layer(["self_attn.o_proj.{kind}"], "attention.out.{kind}"),
        layer(["self_attn.q_norm.weight"], "attention.query_norm.weight"),
        layer(["self_attn.k_norm.weight"], "attention.key_norm.weight"),
        layer(["post_attention_layernorm.weight"], "feed_forward_norm.weight"),
        layer(gate_up, "feed_forward.gate_up.{kind}"),
        layer(["mlp.down_proj.{kind}"], "feed_forward.down.{kind}"),
        layer(["mlp.gate.weight"], "feed_forward.router.weight"),
        layer(expert_gate_up, "feed_forward.experts.gate_up", stack="e"),
        layer(["mlp.experts.{e}.down_proj.weight"], "feed_forward.experts.down", stack="e"),
        {"file": "model.norm.weight", "model": "norm.weight"},
        {"file": "lm_head.weight", "model": "head.weight"},
    ]
