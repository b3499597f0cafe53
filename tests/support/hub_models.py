"""Tiny random `transformers` models, saved as those on the hub are."""

import torch

from oarlock.text.tokenizers import load_tokenizer

SIZES = {
    "vocab_size": 256,
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 64,
    "bos_token_id": None,
    "eos_token_id": 255,
    "pad_token_id": None,
}
GROUPED = {"intermediate_size": 24, "num_key_value_heads": 2}
LLAMA_3 = {
    "rope_type": "llama3",
    "rope_theta": 100.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
MIXTURE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "head_dim": 8}
NATIVE = {
    "llama-2": (
        "llama",
        {"intermediate_size": 24, "rope_scaling": {"type": "linear", "factor": 2.0}},
    ),
    "llama-3": (
        "llama",
        GROUPED | {"rope_parameters": LLAMA_3, "head_dim": 16, "tie_word_embeddings": True},
    ),
    "llama-biased": ("llama", GROUPED | {"attention_bias": True, "rms_norm_eps": 0.1}),
    "mistral": ("mistral", GROUPED | {"sliding_window": 48}),
    "qwen2": ("qwen2", GROUPED | {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", GROUPED | {"head_dim": 8}),
    "qwen3-moe": ("qwen3_moe", GROUPED | MIXTURE | {"norm_topk_prob": True}),
    "qwen3-moe-raw": ("qwen3_moe", GROUPED | MIXTURE | {"norm_topk_prob": False}),
}
OTHERS = {
    "gpt2": ("gpt2", dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)),
    "gpt-neox": ("gpt_neox", {"intermediate_size": 24}),
    "phi3": ("phi3", GROUPED),
    "gemma2": ("gemma2", GROUPED | {"head_dim": 8, "sliding_window": 4}),
    "mixtral": ("mixtral", GROUPED | {"num_local_experts": 4}),
    "mamba": ("mamba", {"state_size": 4}),
    "mamba2": ("mamba2", {"state_size": 4, "num_heads": 4, "head_dim": 8, "n_groups": 1}),
}


def saved(name, folder, dtype=torch.float32, **how):
    """Returns the model, in fp32. Its norms and biases are random too, so that they matter."""
    import transformers

    family, sizes = (NATIVE | OTHERS)[name]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    for parameter in model.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    model.save_pretrained(folder, **how)
    load_tokenizer("bytes").save(folder)
    return loaded(folder)


def loaded(folder, dtype=torch.float32):
    import transformers

    how = {"dtype": dtype, "output_loading_info": True, "experts_implementation": "eager"}
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, **how)
    assert not any(report.values()), report
    return model
