"""Translates between the native decoder and the `transformers` families that compute the same."""

import math
from collections.abc import Mapping
from typing import Any

import oarlock

_CLASSES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
}
FAMILIES = tuple(_CLASSES)

_SIZES = {
    "vocabulary": "vocab_size",
    "width": "hidden_size",
    "depth": "num_hidden_layers",
    "heads": "num_attention_heads",
    "length": "max_position_embeddings",
}
# The only values that the native decoder computes.
_FIXED: dict[str, tuple[Any, ...]] = {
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
_SCALING = {
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
}
_COUNTS = (
    *_SIZES.values(),
    *("num_key_value_heads", "head_dim", "intermediate_size", "sliding_window"),
    *("moe_intermediate_size", "num_experts", "num_local_experts", "num_experts_per_tok"),
)
_MAY_BE_0 = ("sliding_window", "num_experts", "num_local_experts", "num_experts_per_tok")
_REALS = ("rope_theta", "rms_norm_eps", *_SCALING["llama3"])
_NUMBERS: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(_COUNTS, (int,)),
    **dict.fromkeys(_REALS, (int, float)),
}


def decoder_arguments(config: Mapping[str, Any]) -> dict[str, Any]:
    """The decoder's arguments, from a whole config. What it would not compute is refused."""
    family = config.get("model_type")
    if family not in FAMILIES:
        raise oarlock.InputError(f"model_type is {family!r}, and not one of {', '.join(FAMILIES)}")
    rope_key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    if not isinstance(config.get(rope_key) or {}, dict):
        raise oarlock.InputError(f"{rope_key} is {config[rope_key]!r:.60}")
    rope = dict(config.get(rope_key) or {})
    rope["rope_type"] = rope.get("rope_type", rope.get("type", "default"))
    given = {**config, **rope}
    allowed = _FIXED | {"architectures": ([_CLASSES[family]],)}
    for key, values in allowed.items():
        if given.get(key) is not None and given[key] not in values:
            raise oarlock.InputError(f"{key} is {given[key]!r:.60}")
    given = {key: value for key, value in given.items() if value is not None}
    for key in sorted(given.keys() & _NUMBERS.keys()):
        is_number = type(given[key]) in _NUMBERS[key] and 0 < given[key] < math.inf
        if not is_number and not (key in _MAY_BE_0 and given[key] == 0):
            raise oarlock.InputError(f"{key} is {given[key]!r:.60}")
    try:
        given.setdefault("original_max_position_embeddings", given["max_position_embeddings"])
        return _arguments(family, given)
    except KeyError as error:
        raise oarlock.InputError(f"{error.args[0]} is missing") from None


def _arguments(family: str, given: dict[str, Any]) -> dict[str, Any]:
    sizes = {ours: given[theirs] for ours, theirs in _SIZES.items()}
    # Up to the size of a sliding window, attention is the same without one.
    if given.get("sliding_window") and (family == "mistral" or given.get("use_sliding_window")):
        sizes["length"] = min(sizes["length"], given["sliding_window"])
    has_biases = family not in ("mistral", "qwen2") and bool(given.get("attention_bias"))
    is_mixture = family == "qwen3_moe"
    arguments = sizes | {
        "kv_heads": given.get("num_key_value_heads") or sizes["heads"],
        "head_size": given.get("head_dim") or sizes["width"] // sizes["heads"],
        "hidden": given["moe_intermediate_size" if is_mixture else "intermediate_size"],
        "experts": (given.get("num_local_experts") or given["num_experts"]) if is_mixture else 0,
        "tied": bool(given.get("tie_word_embeddings")),
        "qk_norm": family.startswith("qwen3"),
        "qkv_bias": has_biases or family == "qwen2",
        "out_bias": has_biases,
        "rotary_base": given.get("rope_theta", 10000.0),
        "rotary_scaling": {key: given[key] for key in _SCALING.get(given.get("rope_type", ""), ())}
        or None,
        "eps": given.get("rms_norm_eps", 1e-6),
    }
    if not is_mixture:
        return arguments
    return arguments | {
        "top_k": given["num_experts_per_tok"],
        "scoring": "softmax",
        "normalise": bool(given.get("norm_topk_prob")),
        "shared_expert": False,
        "balance_rate": 0.0,
    }


def family_of(arguments: Mapping[str, Any]) -> str | None:
    """The family that computes the same as a decoder with these arguments, if there is one."""
    biases = arguments["qkv_bias"], arguments["out_bias"]
    is_even = arguments["qk_norm"] and biases[0] == biases[1]
    if arguments["experts"]:
        extras = arguments["shared_expert"] or arguments["balance_rate"]
        return "qwen3_moe" if is_even and arguments["scoring"] == "softmax" and not extras else None
    if arguments["qk_norm"]:
        return "qwen3" if is_even else None
    if biases[0] != biases[1]:
        return "qwen2" if biases[0] else None
    return "llama" if arguments["width"] % arguments["heads"] == 0 else None


def transformers_config(family: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """A config.json, in the spelling that both older and newer libraries read."""
    scaling = arguments["rotary_scaling"]
    kind = "llama3" if scaling and "low_freq_factor" in scaling else "linear"
    config = {
        "architectures": [_CLASSES[family]],
        "model_type": family,
        **{theirs: arguments[ours] for ours, theirs in _SIZES.items()},
        "num_key_value_heads": arguments["kv_heads"],
        "head_dim": arguments["head_size"],
        "intermediate_size": arguments["hidden"],
        "hidden_act": "silu",
        "attention_bias": arguments["out_bias"],
        "tie_word_embeddings": arguments["tied"],
        "rope_theta": float(arguments["rotary_base"]),
        "rope_scaling": scaling and {"rope_type": kind, **scaling},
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


def legacy_entries(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the entries without which version 4 of the library would take its defaults."""
    rotary = dict(config.get("rope_parameters") or {})
    older: dict[str, Any] = {"architectures": [_CLASSES[config["model_type"]]]}
    older |= {"rope_theta": rotary.pop("rope_theta")} if "rope_theta" in rotary else {}
    older |= {"rope_scaling": rotary} if rotary.get("rope_type", "default") != "default" else {}
    experts = config.get("num_local_experts")
    return older | ({"num_experts": experts} if experts else {})


def weight_map(group: int) -> list[dict[str, Any]]:
    """The same for every family. `group` is the number of query heads for each key head."""

    def layer(theirs: list[str], ours: str, **how: Any) -> dict[str, Any]:
        files = [f"model.layers.{{n}}.{name}" for name in theirs]
        return {"file": files, "model": f"blocks.{{n}}.{ours}", **how}

    qkv = [f"self_attn.{name}_proj.{{kind}}" for name in "qkv"]
    gate_up = ["gate_proj.{kind}", "up_proj.{kind}"]
    experts = [f"mlp.experts.{{e}}.{name}_proj.weight" for name in ("gate", "up", "down")]
    return [
        {"file": "model.embed_tokens.weight", "model": "embed.weight"},
        layer(["input_layernorm.weight"], "attention_norm.weight"),
        layer(qkv, "attention.qkv.{kind}", sizes=[group, 1, 1]),
        layer(["self_attn.o_proj.{kind}"], "attention.out.{kind}"),
        layer(["self_attn.q_norm.weight"], "attention.query_norm.weight"),
        layer(["self_attn.k_norm.weight"], "attention.key_norm.weight"),
        layer(["post_attention_layernorm.weight"], "feed_forward_norm.weight"),
        layer([f"mlp.{name}" for name in gate_up], "feed_forward.gate_up.{kind}"),
        layer(["mlp.down_proj.{kind}"], "feed_forward.down.{kind}"),
        layer(["mlp.gate.weight"], "feed_forward.router.weight"),
        layer(experts[:2], "feed_forward.experts.gate_up", stack="e"),
        layer(experts[2:], "feed_forward.experts.down", stack="e"),
        {"file": "model.norm.weight", "model": "norm.weight"},
        {"file": "lm_head.weight", "model": "head.weight"},
    ]
