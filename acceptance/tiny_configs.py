"""Small configs for the causal families of `transformers`, made by shrinking their defaults."""

import contextlib
import copy
import re

import torch
import transformers

MOST_PARAMETERS = 40_000_000
SIZES = {
    r"(unpadded_)?vocab_size.*|ngram_vocab_size_base|encoder_hash_byte_group_vocab": 256,
    r"hidden_size|n_embd|d_model|emb_dim|embedding_size": 32,
    r"embedding_dim|word_embed_proj_dim|lru_width|hidden_size_global|adapter_in_dim": 32,
    r"attention_hidden_size|input_embedding_size|output_embedding_size|audio_hidden_size": 32,
    r"num_attention_heads|n_heads?|num_heads|(de|en)coder_attention_heads": 4,
    r"num_decoder_attention_heads|swa_num_key_value_heads|swa_num_attention_heads": 4,
    r"num_key_value_heads|num_kv_heads|kv_n_heads|num_global_key_value_heads": 4,
    r".*intermediate_size.*|.*ffn_dim|.*ffn_hidden_size|n_inner|d_inner|dff|d_ff|dim_ff": 32,
    r"head_dim|d_head|dim_head|global_head_dim|v_head_dim|kv_channels": 8,
    r"attention_head_dim|swa_head_dim|qk_rope_head_dim|rotary_dim": 8,
    r"qk_nope_head_dim|.*lora_rank|hidden_size_per_layer_input|laurel_rank|index_head_dim": 16,
    r"num_experts|num_local_experts|n_routed_experts|moe_num_experts|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|moe_top_?k|moe_k|top_k_experts": 2,
    r"n_groups?|num_expert_group|n_shared_experts|topk_group|mamba_n_groups": 1,
    r"first_k_dense_replace": 1,
    r"mamba_n_heads|mamba_num_heads|n_mamba_heads|linear_num_(key|value)_heads|index_n_heads": 4,
    r"mamba_d_state|state_size|ssm_state_size|(mamba_)?chunk_size|linear_(key|value)_head_dim": 8,
    r"mamba_d_head|mamba_head_dim|mamba_headdim": 16,
    r"mamba_d_ssm": 64,
    r"max_position_embeddings|n_positions|max_seq_len|max_target_positions|context_length": 64,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
}
DEPTHS = r"num_hidden_layers|n_layers?|num_layers|(de|en)coder_layers|num_(de|en)coder_layers|depth"
ROTARY = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
INDEXER = {
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 8,
    "indexer_budget": 8,
    "indexer_compress_ratio": 2,
}
# What shrinking alone gets wrong.
OWN = {
    "mamba2": {"num_heads": 8},
    "gpt_neo": {
        "attention_types": [[["global", "local"], 1]],
        "attention_layers": ["global", "local"],
    },
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "longcat_flash": {"qk_head_dim": 24},
    "zaya": {"num_experts_per_tok": 1},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "kv_n_heads": 4, "clip_qkv": 8.0}},
    "cohere_compass_text": {"rope_parameters": {"full_attention": ROTARY}},
    "qwen4_exp_text": INDEXER,
    "qwen4_exp": INDEXER,
    "xlm": {"causal": True},
    "xmod": {"default_language": "en_XX"},
    "reformer": {
        "attn_layers": ["local", "local"],
        "axial_pos_embds": False,
        "local_attn_chunk_length": 4,
    },
}


def shrunk(entries, depth):
    layers = next((value for key, value in entries.items() if re.fullmatch(DEPTHS, str(key))), None)
    small = {}
    for key, value in entries.items():
        size = next((size for names, size in SIZES.items() if re.fullmatch(names, str(key))), None)
        if key == "per_layer_config" and value:
            value = {depth - 1: shrunk(value[max(value)], depth)}
        elif isinstance(value, dict):
            value = shrunk(value, depth)
        elif isinstance(value, list) and len(value) == layers:
            # The last ones have the kinds of layer that the first lack.
            value = [size] * depth if size else [*value[: depth - 1], value[-1]]
        elif re.fullmatch(DEPTHS, str(key)) and type(value) is int:
            value = depth
        elif size is not None and (type(value) is int or re.search("expert|value_heads", key)):
            value = size
        elif re.search(r"drop(?!_tok)|jitter|noise", str(key)) and type(value) is float:
            value = 0.0
        elif re.search(r"token_(id|index)$", str(key)) and value is not None:
            value = value if type(value) is int and value < 4 else 1 if "pad" in key else 255
        elif key in ("is_decoder", "output_router_logits"):
            value = True
        small[key] = value
    return small


def tiny_configs(family, **changes):
    """Yields several, because which sizes go together differs between families."""
    kind = transformers.CONFIG_MAPPING[family]
    for depth in (2, 4, 6):
        for more in ({}, {"output_router_logits": False}, {"head_dim": 16, "hidden_size": 64}):
            with contextlib.suppress(Exception):
                entries = shrunk(kind().to_dict(), depth)
                (entries.get("text_config") or entries).update(OWN.get(family, {}), **changes)
                for part in (entries, entries.get("text_config") or {}):
                    part.update({key: value for key, value in more.items() if key in part})
                yield kind.from_dict(entries)


def meta_model(config):
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config))


def random_model(config):
    if meta_model(config).num_parameters() > MOST_PARAMETERS:
        raise ValueError("its config is still too large")
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    for parameter in model.parameters():  # So that norms and biases matter too.
        parameter.data += 0.05 * torch.randn_like(parameter)
    return model
