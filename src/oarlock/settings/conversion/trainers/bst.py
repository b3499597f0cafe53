"""The configs of the Belief State Transformer (microsoft/BST), which lie over its defaults.yaml."""

import math
from typing import Any, Literal

from oarlock.settings.conversion.rules import Differs, Group, Key, Only, Set, Translation
from oarlock.settings.conversion.source import Source
from oarlock.settings.schema.base import (
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

_Files = list[str | tuple[str, PositiveFloat]]
_MODES = {"AR": "greedy", "beam": "search", "goal_cond_plan": "plan"}
_Mode = Literal[
    "AR", "beam", "goal_cond_plan", "reverse_AR", "reverse_beam", "reverse_goal_cond_plan"
]


def _is_graph(c: Source) -> bool:
    return c["data.dataset"] == "stargraph"


def _swiglu_width(width: int) -> int:
    return 128 * round(8 * width / 3 / 128)


def _files(c: Source, split: str) -> list[str]:
    entries = c[f"data.pretokenized_{split}_data"]
    folder = c["data.pretokenized_data_path"].removesuffix("/") or "."
    names = [entry if isinstance(entry, str) else entry[0] for entry in entries]
    return [c.path(name if name.startswith("/") else f"{folder}/{name}") for name in names]


def _repeats(c: Source, split: str) -> list[float]:
    entries = c[f"data.pretokenized_{split}_data"]
    return [1 if isinstance(entry, str) else entry[1] for entry in entries]


def _schedule(c: Source) -> dict[str, Any] | None:
    if not c["lr_scheduler.decay_lr"]:
        return None
    return {
        "type": "warmup_decay",
        "warmup": c["lr_scheduler.warmup_iters"],
        "until": c["lr_scheduler.lr_decay_iters"],
        "end": c["lr_scheduler.min_lr"] / c["optimizer.learning_rate"],
    }


def _trackers(c: Source) -> list[object]:
    wandb = {"type": "wandb", "project": c["trainer.wandb_project"] or None}
    return ["csv"] * c["trainer.log_to_file"] + [wandb] * c["trainer.log_to_wandb"]


# fmt: off
_BELIEF = [
    Set("model.head_hidden", lambda c: _swiglu_width(2 * c["model.n_embd"])),
    Key("model.bst_pair_minimum_gap", PositiveInt, 1, to="model.min_gap"),
    Key("model.bst_pair_maximum_gap", int, -1),  # It is exclusive, and `max_gap` is inclusive.
    Set("model.max_gap", lambda c: c["model.bst_pair_maximum_gap"] - 1,
        when=lambda c: c["model.bst_pair_maximum_gap"] > 0),
    Key("model.bst_pair_subsample_rate", NonNegativeFloat, 1.0, to="model.pair_rate"),
    Key("model.bst_single_gap_prediction_mode", Literal["eos", "next_token"], "eos"),
    Set("model.closed_gap", "next_token",
        when=lambda c: c["model.bst_single_gap_prediction_mode"] == "next_token"),
    Key("data.pair_batch_size", PositiveInt, 32768),
    Differs("data.pair_batch_size", "BST averages the means of chunks of this many pairs. Here all "
            "the pairs of a sequence weigh the same.",
            when=lambda c: c["data.pair_batch_size"] < (
                100 if _is_graph(c) else math.comb(c["model.block_size"], 2))),
    Differs("optimizer.grad_clip", "BST clips the encoders and the head separately, and Oarlock "
            "clips one global norm.", when=lambda c: c["optimizer.grad_clip"]),
]
_BASELINE = [
    Key("model.gpt_mode", Literal["next_token", "fim"], "next_token"),
    Set("model.kind", lambda c: "fim" if c["model.gpt_mode"] == "fim" else "forward"),
    Set("model.min_gap", 1),
    Differs("data.goal_range", "BST gives every document a suffix of such a length. Here half of "
            "them get one, which starts anywhere.", when=lambda c: c["model.gpt_mode"] == "fim"),
    Differs("", "BST's next-token model is also scored on the graph. Here only the path is.",
            when=_is_graph),
]
_GRAPHS = [
    Key("data.stargraph_data_path", str, ""),
    Set("data.path", lambda c: c.path(c["data.stargraph_data_path"]),
        when=lambda c: c["data.stargraph_data_path"]),
    Set("data.validation.count", None, when=lambda c: c["data.stargraph_data_path"]),
    Set("parameter_groups", [{"name": "norms", "ndim": [0, 1], "weight_decay": 0}],
        when=lambda c: c["optimizer.weight_decay"]),
    Differs("", "The config names no file, so random graphs of the recipe's size are generated.",
            when=lambda c: not c["data.stargraph_data_path"]),
    Differs("data.stargraph_max_nodes", "The vocabulary has the labels that occur in the graphs. "
            "A tenth of the graphs is held out, as in BST, but not the same tenth."),
]
_TEXT = [
    Key("model.block_size", PositiveInt, 256, to="data.train.stride"),
    Set("vars.length", lambda c: c["model.block_size"] - 1),  # A window has `length + 1` tokens.
    Key("model.vocab_size", PositiveInt, 1000, to="data.train.vocabulary"),
    Key("model.context_length", NonNegativeInt, 0),
    Set("model.context_length", lambda c: c["model.context_length"],
        when=lambda c: c["use_bst"] and c["model.context_length"]),
    Key("trainer.print_samples", bool, False),
    Key("trainer.sampling_mode", _Mode, "AR"),
    Set("task.sample_tokens", 0, when=lambda c: not c["trainer.print_samples"]),
    Group(lambda c: c["trainer.print_samples"], [
        Set("task.mode", lambda c: _MODES[c["trainer.sampling_mode"].removeprefix("reverse_")]),
        Set("task.reverse", lambda c: c["trainer.sampling_mode"].startswith("reverse_")),
    ]),
]
_STORIES = [
    Set("data.path", "hf://cyrilzhang/TinyStories2-ascii"),
    Set("vars.tokenizer", lambda c: c.path("data/tinystories/tokenizer.json")),
]
_TOKEN_FILES = [
    Key("data.pretokenized_data_path", str, ""),
    Key("data.pretokenized_train_data", _Files),
    Key("data.pretokenized_val_data", _Files, []),
    Set("data.path", lambda c: _files(c, "train")),
    Set("data.train.repeats", lambda c: _repeats(c, "train"),
        when=lambda c: len(set(_repeats(c, "train"))) > 1),
    Set("data.train.validation", lambda c: [
        *_files(c, "val"), *[None] * len(_files(c, "train"))][: len(_files(c, "train"))]),
    Differs("data.pretokenized_val_data", "Each training file is validated on the file at the same "
            "place in this list, without a weight, or else on its own last 2%.",
            when=lambda c: _repeats(c, "val") != [1] * len(_repeats(c, "train"))),
    Differs("data.pretokenized_train_data", "For a fraction of a repeat, BST takes the start of "
            "the file, and Oarlock draws from all of it.",
            when=lambda c: any(repeat % 1 for repeat in _repeats(c, "train"))),
    Key("data.tokenizer_name_or_path", str, ""),
    Set("vars.tokenizer", lambda c: (c["data.tokenizer_name_or_path"]
        and c.path_or_hub_name(c["data.tokenizer_name_or_path"])) or None),
    Key("data.tokenizer_eos_id", NonNegativeInt),
    Set("data.train.end_of_text", lambda c: c["data.tokenizer_eos_id"],
        when=lambda c: not c["data.tokenizer_name_or_path"]),
]

TRANSLATION = Translation(
    "BST",
    signs=["use_bst", "trainer.train_batches", "data.effective_batch_size"],
    rules=[
        Key("use_bst", bool, True),
        Key("data.dataset", Literal["tinystories", "stargraph", "pretokenized"], "tinystories"),
        Set("extends", lambda c: "stargraph-paper" if _is_graph(c) else "bst-paper"),
        Key("model.n_embd", PositiveInt, 768, to="model.width"),
        Key("model.n_layer", PositiveInt, 8, to="model.depth"),
        Set("model.backward_depth", None, when=_is_graph),
        Key("model.n_head", PositiveInt, 8, to="model.heads"),
        Set("model.hidden", lambda c: _swiglu_width(c["model.n_embd"])),
        Key("model.dropout", NonNegativeFloat, 0.0, to="model.dropout"),
        Differs("model.dropout", "BST also drops attention's weights and the head's hidden units.",
                when=lambda c: c["model.dropout"]),
        Only("model.bias", [False], "the model has no biases and no LayerNorm"),
        Group(lambda c: c["use_bst"], _BELIEF),
        Group(lambda c: not c["use_bst"], _BASELINE),
        Group(_is_graph, _GRAPHS),
        Group(lambda c: not _is_graph(c), _TEXT),
        Group(lambda c: c["data.dataset"] == "tinystories", _STORIES),
        Group(lambda c: c["data.dataset"] == "pretokenized", _TOKEN_FILES),
        Key("data.effective_batch_size", PositiveInt, 256, to="batch.size"),
        Key("data.gradient_accum_steps", PositiveInt, 1),
        Set("batch.micro", lambda c: math.ceil(
            c["data.effective_batch_size"] / c["data.gradient_accum_steps"] / c.ranks),
            when=lambda c: c["data.gradient_accum_steps"] > 1),
        Key("trainer.train_batches", PositiveInt, 600_000, to="steps"),
        Differs("trainer.train_batches", "BST makes one update more than this."),
        Key("optimizer.learning_rate", PositiveFloat, 3e-4, to="optimizer.lr"),
        Key("optimizer.beta1", NonNegativeFloat, 0.9),
        Key("optimizer.beta2", NonNegativeFloat, 0.95),
        Set("optimizer.betas", lambda c: [c["optimizer.beta1"], c["optimizer.beta2"]]),
        Key("optimizer.weight_decay", NonNegativeFloat, 0.1, to="optimizer.weight_decay"),
        Key("optimizer.grad_clip", PositiveFloat | None, 1.0, to="clip"),
        Key("lr_scheduler.decay_lr", bool, True),
        Key("lr_scheduler.warmup_iters", NonNegativeInt, 1),
        Key("lr_scheduler.lr_decay_iters", NonNegativeInt, 600_000),
        Key("lr_scheduler.min_lr", NonNegativeFloat, 2e-4),
        Set("schedule", _schedule),
        Set("precision", "auto"),
        Differs("", "BST takes its precision from the command line. Here it is bf16 on a GPU."),
        Key("trainer.compile", bool, True, to="compile"),
        Only("trainer.val_only", [False], "oarlock eval evaluates a run"),
        Only("trainer.init_from", ["scratch", "resume"], "the model cannot load GPT-2's weights"),
        Differs("trainer.init_from", "Oarlock resumes its own runs, and not BST's checkpoints.",
                when=lambda c: c.peek("trainer.init_from") == "resume"),
        Key("trainer.log_interval", PositiveInt, 10, to="log.every"),
        Key("trainer.log_to_file", bool, False),
        Key("trainer.log_to_wandb", bool, False),
        Key("trainer.wandb_project", str, "bst-tinystories"),
        Set("log.trackers", _trackers, when=_trackers),
        Key("trainer.val_interval", PositiveInt, 2000, to="evaluate.every"),
        Key("trainer.val_batches", int, 128),
        Set("evaluate.samples", lambda c: c["trainer.val_batches"] // c.ranks
            * c["data.effective_batch_size"] if c["trainer.val_batches"] >= c.ranks else None),
        Key("trainer.save_recovery_checkpoint", int, -1),
        Set("checkpoint.every", lambda c: max(c["trainer.save_recovery_checkpoint"], 0)
            or c["trainer.val_interval"]),
        Key("trainer.save_best_checkpoint", bool, True),
        Set("checkpoint.keep_lowest", "loss", when=lambda c: c["trainer.save_best_checkpoint"]),
        Key("trainer.always_save_checkpoint", bool, False),
        Set("checkpoint.keep", lambda c: c["trainer.train_batches"],
            when=lambda c: c["trainer.always_save_checkpoint"]),
        Key("trainer.keep_checkpoint_steps", list[NonNegativeInt], []),
        Set("checkpoint.keep_steps", lambda c: c["trainer.keep_checkpoint_steps"],
            when=lambda c: c["trainer.keep_checkpoint_steps"]),
    ],
    unused="""
        trainer.out_dir trainer.save_last_checkpoint trainer.use_fused_kernels trainer.wandb_log
        trainer.garbage_collect trainer.experiment_name data.num_workers data.pair_accum_steps
        data.goal_range data.stargraph_max_nodes data.device_batch_size data.micro_batch_size
    """,
)
# fmt: on
