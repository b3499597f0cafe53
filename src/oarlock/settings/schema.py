"""Every setting, with its default and its meaning."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainValidator, model_validator

from oarlock.settings.blocks import Block


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("it should be a number")
    return value


def _schedule_block(value: Any) -> Block:
    phases = {"type": "phases", "phases": value}
    return Block.parse(phases if isinstance(value, list) else value)


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str | int) else value


Number = BeforeValidator(_not_boolean)
Count = Annotated[int, Field(gt=0), Number]
Whole = Annotated[int, Field(ge=0), Number]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), Number]
Names = Annotated[list[str], BeforeValidator(_as_list)]
TypeBlock = Annotated[Block, PlainValidator(Block.parse)]
ScheduleBlock = Annotated[Block, PlainValidator(_schedule_block)]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", use_attribute_docstrings=True, coerce_numbers_to_str=True
    )

    def type_blocks(self, prefix: str = "") -> Iterator[tuple[str, Block]]:
        """Every `type` block in the section, with its key."""
        for name in type(self).model_fields:
            value = getattr(self, name)
            items = enumerate(value) if isinstance(value, list) else [(None, value)]
            for index, item in items:
                key = prefix + name + ("" if index is None else f".{index}")
                if isinstance(item, Block):
                    yield key, item
                elif isinstance(item, Section):
                    yield from item.type_blocks(key + ".")


class Data(Section):
    train: TypeBlock
    """The training dataset."""
    validation: TypeBlock | None = None
    """The validation dataset."""
    path: str | None = None
    """Where your data is. It goes to each dataset that takes a `path` and was given none."""
    shuffle: bool = True
    """A fresh order each epoch."""
    collate: TypeBlock | None = None
    """Turns a list of samples into a micro-batch. PyTorch's by default."""
    workers: Whole | None = None
    """Background processes that load data for each rank: up to 4 for a GPU, none for a CPU."""
    prefetch: Count = 2
    """Steps that each worker loads ahead."""
    pin_memory: bool = True
    """Page-locks batches, so that their copy to a GPU overlaps with computation."""


class Batch(Section):
    size: Count
    """Samples in one update, over all ranks."""
    micro: Count | None = None
    """Most samples in one forward pass. The rank's share by default."""


class ParameterGroup(Section):
    """Any other key is an argument of the optimizer, such as `lr` or `weight_decay`."""

    model_config = ConfigDict(extra="allow")

    name: str | None = None
    """The group's name in records. Its number by default."""
    match: Names | None = None
    """Patterns of parameters, or of the modules that hold them."""
    ndim: Annotated[list[Whole] | None, BeforeValidator(_as_list)] = None
    """Tensor ranks: `[0, 1]` selects biases and norms."""
    schedule: ScheduleBlock | None = None
    """Replaces the run's schedule."""

    @model_validator(mode="after")
    def _selects(self) -> "ParameterGroup":
        if self.match is None and self.ndim is None:
            raise ValueError("it needs 'match', 'ndim' or both")
        return self


class LossScale(Section):
    initial: Positive = 65536.0
    """The first scale under `fp16`. An overflow halves it, and skips the update."""
    growth_every: Count = 2000
    """The scale doubles after this many steps without an overflow."""


class Mesh(Section):
    replicate: Count | None = None
    """Copies of the model. Spare ranks replicate."""
    shard: Count = 1
    """Ranks that share one copy's weights, gradients and optimizer state."""
    tensor: Count = 1
    """Ranks that split the matrices in `plan.columns` and `plan.rows`."""
    pipeline: Count = 1
    """Ranks that split `plan.chain` into stages."""
    context: Count = 1
    """Ranks that split each sequence."""
    expert: Count = 1
    """Ranks that split each layer's experts."""


class Sharding(Section):
    keep_gathered: bool = False
    """Keeps weights gathered between forward and backward (like ZeRO-2, not ZeRO-3)."""
    offload: bool = False
    """Keeps weights, gradients and optimizer state in host memory."""
    gather_in: Literal["master", "compute"] = "master"
    """`compute` gathers 16-bit weights under `bf16` or `fp16`. It halves that traffic, and norms
    and embeddings then run in 16 bits too."""


class Plan(Section):
    blocks: Names | None = None
    """The modules that are sharded, compiled and recomputed one at a time. Found by default."""
    columns: Names | None = None
    """Linear layers whose outputs can be split."""
    rows: Names | None = None
    """Linear layers whose inputs can be split."""
    chain: Names | None = None
    """The modules that `forward` applies in turn."""


class Log(Section):
    every: Count = 10
    """Steps between training records."""


class Evaluate(Section):
    every: Count | None = None
    """Steps between evaluations. Only at the last step by default."""
    samples: Count | None = None
    """Evaluates only this many samples, from the start of the dataset."""


class Checkpoint(Section):
    every: Count | None = None
    """Steps between checkpoints."""
    keep: Count = 3
    """How many of the newest checkpoints to keep."""


class Runtime(Section):
    device: str = "auto"
    """`cpu`, or a kind of accelerator such as `cuda`. `auto` prefers an accelerator."""
    threads: Count | None = None
    """CPU threads for each rank. By default the ranks share the cores."""
    keep_freed_memory: bool = True
    """On a CPU with glibc, reuses freed memory rather than returning it to the system."""
    collect_garbage_every: Count = 100
    """Steps between runs of Python's garbage collector, which all ranks make together."""


class Settings(Section):
    imports: Names = []
    """Files or modules to import first, for the names that they register."""
    vars: dict[str, Any] = {}
    """Your own values, for `${vars.name}`."""
    model: TypeBlock
    """The `nn.Module`."""
    task: TypeBlock
    """`(output, batch) -> loss`."""
    data: Data
    batch: Batch
    steps: Count | None = None
    """The run's length in batches."""
    epochs: Positive | None = None
    """The run's length in passes over the data, rounded up to whole steps."""
    seed: Annotated[int, Field(ge=0, lt=2**63), Number] = 0
    """Decides the initial weights, the order of samples and all other randomness."""
    optimizer: TypeBlock
    """`adamw` (the default), `adam`, `sgd`, `adagrad` or any type, with PyTorch's arguments."""
    parameter_groups: list[ParameterGroup] = []
    """Parameters with their own optimizer arguments or schedule. The first group that fits wins."""
    freeze: Names = []
    """Patterns of parameters, or of modules, that are not trained."""
    schedule: ScheduleBlock | None = None
    """The learning-rate multiplier. Constant by default."""
    clip: Positive | None = None
    """The largest global gradient norm."""
    precision: Literal["fp32", "bf16", "fp16", "fp64"] = "fp32"
    """`bf16` and `fp16` are mixed, with fp32 master weights. `fp64` covers floating inputs too."""
    loss_scale: LossScale = LossScale()
    tf32: bool = False
    """Lets a GPU round the inputs of fp32 matrix products and convolutions to TF32."""
    deterministic: bool = False
    """Allows only deterministic kernels, so that a run on GPUs repeats bit for bit."""
    compile: bool = False
    """Compiles each block with `torch.compile`."""
    recompute: bool = False
    """Recomputes each block's activations in the backward pass, rather than keeping them."""
    meta_device: bool = False
    """Builds the model without memory, then fills each rank's shards through `reset_parameters`."""
    mesh: Mesh = Mesh()
    sharding: Sharding = Sharding()
    plan: Plan = Plan()
    log: Log = Log()
    evaluate: Evaluate = Evaluate()
    checkpoint: Checkpoint = Checkpoint()
    runtime: Runtime = Runtime()
