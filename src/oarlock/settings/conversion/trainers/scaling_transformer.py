"""The configs of scaling's transformer."""

from typing import Literal

from oarlock.settings.conversion.rules import Differs, Group, Key, Only, Set, Translation
from oarlock.settings.conversion.source import Source
from oarlock.settings.conversion.trainers import scaling
from oarlock.settings.schema.base import NonNegativeFloat, PositiveFloat, PositiveInt

_MODEL = "transformer_architecture"
_BLEND = "data.blended_dataset"
_PRECISIONS = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}
_ADDITIONS = "bitfit_bias_config softprompt_config adapter_config lora_config embedding_head_config"
_FP8_LAYERS = "attention attention_dense_out mlp mlp_dense_out lm_head"


def _main_group(c: Source) -> str:
    """Returns the key of the group that takes the parameters which no other group names."""
    groups = c.entries("training_groups")
    return next((each for each in groups if not c.peek(f"{each}.parameters_include")), groups[0])


def _paths(c: Source, key: str) -> list[str | None]:
    return [c.path(prefix, ".bin") for prefix in c[key] or []]


def _is_chat(c: Source) -> bool:
    return c["data.finetuning_chat_dataset"]


def _is_blend(c: Source) -> bool:
    return len(c["data.data_prefixes"]) > 1


# fmt: off
_ARCHITECTURE = [
    Key(f"{_MODEL}.hidden_size", PositiveInt, to="model.width"),
    Key(f"{_MODEL}.num_layers", PositiveInt, to="model.depth"),
    Key(f"{_MODEL}.num_attention_heads", PositiveInt, to="model.heads"),
    Key(f"{_MODEL}.attention_num_kv_heads", PositiveInt | None, None, to="model.kv_heads"),
    Key(f"{_MODEL}.mlp_factor", PositiveFloat, 4.0),
    Set("model.hidden", lambda c: int(c[f"{_MODEL}.hidden_size"] * c[f"{_MODEL}.mlp_factor"])),
    Key(f"{_MODEL}.weight_tying", bool, True, to="model.tied"),
    Key(f"{_MODEL}.key_query_norm", bool, False, to="model.qk_norm"),
    Key(f"{_MODEL}.attention_bias", bool, True, to="model.qkv_bias"),
    Set("model.out_bias", lambda c: c[f"{_MODEL}.attention_bias"]),
    Key(f"{_MODEL}.rotary_embedding_base", PositiveFloat, 10000, to="model.rotary_base"),
    Key(f"{_MODEL}.layernorm.layernorm_epsilon", PositiveFloat, 1e-5, to="model.eps"),
    Set("model.init_std", lambda c: (2 / (5 * c[f"{_MODEL}.hidden_size"])) ** 0.5),
    Differs("", "The layers that add to the residual stream start smaller than in scaling, by "
            "sqrt(2 * depth)."),
    Key(f"{_MODEL}.dropout_after_attention", NonNegativeFloat, 0.0, to="model.dropout"),
    Key(f"{_MODEL}.dropout_after_mlp", NonNegativeFloat, 0.0),
    Differs(f"{_MODEL}.dropout_after_mlp", "The rate after attention applies here too.",
            when=lambda c: c[f"{_MODEL}.dropout_after_mlp"]
            != c[f"{_MODEL}.dropout_after_attention"]),
    Key(f"{_MODEL}.dropout_embedding", NonNegativeFloat, 0.0),
    Differs(f"{_MODEL}.dropout_embedding", "The decoder has no dropout on its embedding.",
            when=lambda c: c[f"{_MODEL}.dropout_embedding"]),
    Key(f"{_MODEL}.dropout_attention_probs", NonNegativeFloat, 0.0),
    Differs(f"{_MODEL}.dropout_attention_probs", "The decoder has no dropout within attention.",
            when=lambda c: c[f"{_MODEL}.dropout_attention_probs"]),
    Only(f"{_MODEL}.norm_type", ["rms"], "the decoder has RMSNorm", default="layernorm"),
    Only(f"{_MODEL}.mlp_type", ["swiglu"], "the decoder has SwiGLU", default="default"),
    Only(f"{_MODEL}.mlp_bias", [False], "the decoder's SwiGLU has no biases", default=True),
    # The two kinds differ only in the order of a head's features.
    Only(f"{_MODEL}.relative_position_embedding_type", ["rotary", "rotary_complex"],
         "the decoder has rotary positions"),
    Only(f"{_MODEL}.rotary_percentage", [1], "the decoder rotates all of a head"),
    Only(f"{_MODEL}.num_local_attention_heads", [0], "the decoder has no local attention"),
    Only(f"{_MODEL}.masked_softmax.scale", [1], "attention has its usual scale"),
    Only(f"{_MODEL}.causal", [True], "the decoder is causal"),
    Only(f"{_MODEL}.lm_head", [True], "the decoder predicts tokens"),
    Only(f"{_MODEL}.image_encoder", [False], "the decoder reads only text"),
    Only(f"{_MODEL}.umup.enable", [False], "the decoder has no u-muP"),
    Only(f"{_MODEL}.finetunable_token_ids", [[]], "the whole embedding is trained"),
    *(Only(f"{_MODEL}.{name}", [None], "it builds on one of scaling's checkpoints")
      for name in _ADDITIONS.split()),
    *(Only(f"{_MODEL}.fp8_config_{name}", [None], "Oarlock has no fp8")
      for name in _FP8_LAYERS.split()),
]
_TOKEN_FILES = [
    Set("data.train.vocabulary", lambda c: c[f"{_MODEL}.vocab_size"]),
    Key(f"{_MODEL}.reset_attention_mask", bool, True, to="data.train.confine"),
    Key(f"{_MODEL}.reset_position_ids", bool, True),
    Differs(f"{_MODEL}.reset_attention_mask", "scaling ends a document after the token 0, and "
            "scores the next one's first token. Here the index and the tokenizer give the "
            "documents, and nothing is predicted across two.",
            when=lambda c: c[f"{_MODEL}.reset_attention_mask"]),
    Differs(f"{_MODEL}.reset_position_ids", "Positions restart only where attention does.",
            when=lambda c: c[f"{_MODEL}.reset_position_ids"]
            and not c[f"{_MODEL}.reset_attention_mask"]),
    Differs("", "scaling shuffles the documents before it cuts them into windows. Here the windows "
            "are cut from the file as it is, and are then shuffled."),
    Only("data.only_full_sequences", [False], "a window may hold several documents"),
]
_CHAT = [
    Set("data.train.type", "oarlock.text:Chat"),
    Set("model.vocabulary", lambda c: c[f"{_MODEL}.vocab_size"]),
    Differs("", "The loss is the mean over all scored tokens of the batch, and not a mean of the "
            "micro-batches' means."),
]

TRANSLATION = Translation(
    scaling.TRAINER,
    signs=[_MODEL],
    rules=[
        Set("extends", "lm"),
        Key(f"{_MODEL}.sequence_length", PositiveInt, 2048, to="vars.length"),
        Key(f"{_MODEL}.vocab_size", PositiveInt),
        Key(f"{_MODEL}.vocab_file", str | None, None),
        Set("vars.tokenizer", lambda c: c[f"{_MODEL}.vocab_file"]
            and c.path(c[f"{_MODEL}.vocab_file"])),
        Set("vars.held_out", 0),
        *_ARCHITECTURE,
        Key("data.data_prefixes", list[str]),
        Set("data.path", lambda c: _paths(c, "data.data_prefixes")),
        Key("data.finetuning_chat_dataset", bool, False),
        Group(_is_chat, _CHAT),
        Group(lambda c: not _is_chat(c), _TOKEN_FILES),
        Only("data.finetuning_dataset", [False], "give prompts and completions to finetune"),
        Only("data.embedding_dataset", [False], "the recipe predicts the next token"),
        Only("training.loss_function_config.loss_type", ["cross_entropy_loss"],
             "the recipe predicts the next token"),
        Differs(_BLEND, "The sources are mixed in proportion to their sizes. For other "
                "shares, set data.train.weights.", when=_is_blend),
        Key("data.validation_data_prefixes", list[str] | None, None),
        Group(lambda c: not c["data.validation_data_prefixes"], [
            Set("data.validation", None),
            Set("evaluate", None),
        ]),
        Group(lambda c: c["data.validation_data_prefixes"], [
            Set("data.train.validation", lambda c: [
                *_paths(c, "data.validation_data_prefixes"), *[None] * len(c["data.data_prefixes"])
            ][: len(c["data.data_prefixes"])]),
            Differs("data.validation_data_prefixes", "Only as many are used as there are sources "
                    "to train on.", when=lambda c: len(c["data.validation_data_prefixes"])
                    > len(c["data.data_prefixes"])),
            *scaling.EVALUATION,
        ]),
        *scaling.TRAINING,
        Key("training_groups.*.weight_decay", NonNegativeFloat, 1e-4),
        Set("optimizer.weight_decay", lambda c: c[f"{_main_group(c)}.weight_decay"]),
        *scaling.rate_rules("training_groups.*.learning_rate_scheduler",
                            lambda c: f"{_main_group(c)}.learning_rate_scheduler"),
        Set("parameter_groups", []),
        Only("training.allow_missing_params_in_optimizer", [False], "all parameters are trained"),
        Differs("training_groups", lambda c: f"All parameters have the options of {_main_group(c)}"
                ", because the groups select by scaling's own names. Add parameter_groups for the "
                "others.", when=lambda c: len(c.entries("training_groups")) > 1),
        Differs("training_groups", "independent_weight_decay is not applied. The decay is AdamW's, "
                "which is multiplied by the learning rate.",
                when=lambda c: c.take(f"{_main_group(c)}.independent_weight_decay")),
        Key(f"{_MODEL}.precision", Literal["float32", "bfloat16", "float16"], "float32"),
        Set("precision", lambda c: _PRECISIONS[c[f"{_MODEL}.precision"]]),
        Differs(f"{_MODEL}.precision", "scaling casts the model to 16 bits. Oarlock uses autocast, "
                "which rounds less.", when=lambda c: c[f"{_MODEL}.precision"] != "float32"),
        Differs("optimizer.loss_scaler", "The loss is scaled as the setting loss_scale says.",
                when=lambda c: c[f"{_MODEL}.precision"] == "float16"),
        Key("training.use_deterministic_torch_algorithms", bool, False),
        Set("deterministic", True, when=lambda c: c["training.use_deterministic_torch_algorithms"]),
    ],
    unused=f"""
        {scaling.UNUSED} {_BLEND} training_groups.*.group_name training_groups.*.parameters_*
        data.legacy_dataset data.use_mmap data.load_*_to_memory data.*_dataset_memory_map
        data.allow_incomplete_sequences_every_n {_MODEL}.masked_softmax.kernel {_MODEL}.umup
        {_MODEL}.masked_softmax.softmax_in_fp32 {_MODEL}.layernorm.optimization_type
        {_MODEL}.dropout_image_encoder {_MODEL}.attention_qkv_in_one {_MODEL}.attention_use_matmul
        {_MODEL}.local_attention_window_size
    """,
)
# fmt: on
