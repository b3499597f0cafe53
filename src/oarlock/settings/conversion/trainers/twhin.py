"""The configs of TwHIN, in `projects/twhin` of twitter/the-algorithm-ml."""

from typing import Annotated, Any, Literal

from pydantic import Field

from oarlock.errors import InputError
from oarlock.settings.conversion.rules import Differs, Key, Only, Set, Translation
from oarlock.settings.conversion.source import Source
from oarlock.settings.schema.base import NonNegativeFloat, NonNegativeInt, PositiveInt

_TABLES = "model.embeddings.tables"
# The arguments of each optimizer, besides `lr`, with their defaults.
_OPTIMIZERS: dict[str, dict[str, Any]] = {
    "adam": {"betas": [0.9, 0.999], "eps": 1e-7},
    "sgd": {"momentum": 0.0},
    "adagrad": {"eps": 0.0},
}


def _optimizer_keys(block: str) -> list[Key]:
    return [
        Key(
            f"{block}.{kind}.{name}", list[float] if name == "betas" else NonNegativeFloat, *default
        )
        for kind, defaults in _OPTIMIZERS.items()
        for name, *default in [("lr",), *defaults.items()]
    ]


def _optimizer(c: Source, block: str) -> dict[str, Any]:
    kinds = [kind for kind in _OPTIMIZERS if c.peek(f"{block}.{kind}")]
    if len(kinds) != 1:
        raise InputError(f"{block} should have one of adam, sgd and adagrad.")
    (kind,) = kinds
    arguments = {name: c[f"{block}.{kind}.{name}"] for name in ("lr", *_OPTIMIZERS[kind])}
    return {"type": kind} | {name: each for name, each in arguments.items() if each or name == "lr"}


def _table(c: Source, table: str) -> dict[str, Any]:
    options = _optimizer(c, f"{table}.optimizer")
    if options.pop("momentum", 0):
        raise InputError(
            f"{table}.optimizer.sgd.momentum has no counterpart: a table's SGD has no momentum. "
            f"To convert the rest, add {table}.optimizer.sgd.momentum=0"
        )
    entry = {"match": f"entities.{c[f'{table}.name']}", "optimizer": options.pop("type"), **options}
    return entry | ({"precision": "fp16"} if c[f"{table}.data_type"] == "fp16" else {})


def _has_adagrad_without_eps(c: Source) -> bool:
    blocks = ["model.translation_optimizer", *(f"{each}.optimizer" for each in c.entries(_TABLES))]
    optimizers = [_optimizer(c, block) for block in blocks]
    return any(each["type"] == "adagrad" and "eps" not in each for each in optimizers)


def _width(c: Source) -> int:
    widths = {c[f"{table}.embedding_dim"] for table in c.entries(_TABLES)}
    if len(widths) > 1:
        raise InputError(f"{_TABLES}: all tables should have the same embedding_dim.")
    return widths.pop()


def _chunk(c: Source) -> int:
    """Returns the divisor of the batch that comes nearest to TwHIN's number of negatives."""
    size = c["train_data.per_replica_batch_size"]
    divisors = [each for each in range(2, size + 1) if size % each == 0]
    return min(divisors, key=lambda each: abs(each - 1 - c["train_data.in_batch_negatives"]))


# fmt: off
TRANSLATION = Translation(
    "TwHIN",
    signs=["model.translation_optimizer", _TABLES],
    rules=[
        Set("extends", "twhin"),
        Key(f"{_TABLES}.*.name", str),
        Key(f"{_TABLES}.*.num_embeddings", PositiveInt),
        Key(f"{_TABLES}.*.embedding_dim", PositiveInt),
        Key(f"{_TABLES}.*.data_type", Literal["fp32", "fp16"], "fp32"),
        *_optimizer_keys(f"{_TABLES}.*.optimizer"),
        *_optimizer_keys("model.translation_optimizer"),
        *(Key(f"model.relations.*.{name}", str) for name in ("name", "lhs", "rhs")),
        Key("model.relations.*.operator", Literal["translation"], "translation"),
        Set("model.width", _width),
        Set("model.scoring", lambda c: {
            c[f"{relation}.operator"] for relation in c.entries("model.relations")}.pop()),
        Set("model.negatives", "batch"),
        Key("train_data.in_batch_negatives", PositiveInt),
        Set("task.chunk", _chunk),
        Key("train_data.data_root", str),
        Set("data.path", lambda c: c.path(c["train_data.data_root"])),
        Set("data.train.entities", lambda c: {
            c[f"{table}.name"]: c[f"{table}.num_embeddings"] for table in c.entries(_TABLES)}),
        Set("data.train.relations", lambda c: [
            {name: c[f"{relation}.{name}"] for name in ("name", "lhs", "rhs")}
            for relation in c.entries("model.relations")]),
        Key("train_data.per_replica_batch_size", Annotated[PositiveInt, Field(ge=2, le=10**7)]),
        Set("batch.size", lambda c: c["train_data.per_replica_batch_size"] * c.ranks),
        Key("training.num_train_steps", PositiveInt, 10_000, to="steps"),
        Set("optimizer", lambda c: _optimizer(c, "model.translation_optimizer")),
        Set("tables", lambda c: [_table(c, table) for table in c.entries(_TABLES)]),
        Key("training.train_log_every_n", PositiveInt, 1000, to="log.every"),
        Key("training.checkpoint_every_n", PositiveInt, 1000, to="checkpoint.every"),
        Key("training.checkpoint_max_to_keep", PositiveInt | None, None),
        Set("checkpoint.keep", lambda c: c["training.checkpoint_max_to_keep"],
            when=lambda c: c["training.checkpoint_max_to_keep"]),
        Only("training.initial_checkpoint_dir", [None], "TorchRec's checkpoints cannot be read"),
        Only("training.gradient_accumulation", [None, 1], "tables are updated once in a step"),
        Differs("train_data.per_replica_batch_size", lambda c: "batch.size is the batch of "
                f"--ranks={c.ranks}, and stays the same on any number of ranks."),
        Differs("train_data.in_batch_negatives", lambda c: "TwHIN draws them from the batch's "
                "edges of the same relation, and scores them without the translation. Here they "
                f"come from {_chunk(c) - 1} neighbouring edges, and are scored with it."),
        Key("train_data.global_negatives", NonNegativeInt, 0),
        Differs("train_data.global_negatives", "TwHIN's code draws none, and neither do these "
                "settings. For some, set model.negatives=both and model.draws.",
                when=lambda c: c["train_data.global_negatives"]),
        Differs("", "TwHIN's published code labels its negatives as true edges, and never trains "
                "its translations. Here negatives are false, and translations are trained."),
        Differs("", "TwHIN adds the translation to the target, and Oarlock adds it to the source. "
                "All vectors start from a normal distribution here, and from uniform ones there."),
        Differs("", lambda c: "TwHIN divides its loss by the number of all scores. So the loss "
                f"here is {c['train_data.in_batch_negatives'] + 0.5} times as large, and so is a "
                "step of SGD at the same rate."),
        Differs("", "An eps of 0 for Adagrad becomes 1e-10.", when=_has_adagrad_without_eps),
        Differs("validation_data", "TwHIN's code never validates. Here the edges are shuffled, and "
                "2% of them, or at most 10,000, are held out."),
    ],
    # TwHIN's code reads none of these but `save_dir`. It never applies a `learning_rate` block.
    unused="""
        runtime.enable_amp runtime.enable_tensorfloat32 runtime.wandb training.save_dir
        training.num_eval_steps training.eval_timeout_in_s training.eval_log_every_n
        training.num_epochs train_data.limit train_data.offset model.**.learning_rate
    """,
)
# fmt: on
