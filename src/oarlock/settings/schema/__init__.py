"""Every setting, with its default and its meaning. `Settings`, at the end, is the top level.

The docstring under each field is also that setting's row in the manual's reference, which
`docs/write_tables.py` generates.
"""

from typing import Annotated, Any, Literal

from pydantic import Field, PrivateAttr, model_validator

from oarlock.errors import InputError
from oarlock.settings.environment import Environment
from oarlock.settings.schema.base import (
    DropNulls,
    IntList,
    Name,
    NonNegativeFloat,
    NonNegativeInt,
    NotBool,
    OptimizerField,
    PositiveFloat,
    PositiveInt,
    ScheduleField,
    Section,
    StringList,
    TypeBlockField,
    should_be,
)
from oarlock.settings.schema.data import BatchConfig, DataConfig
from oarlock.settings.schema.monitoring import GuardConfig, LogConfig, ProfileConfig, TimeoutConfig
from oarlock.settings.schema.updates import ParameterGroupConfig, StopConfig, UpdateConfig
from oarlock.settings.schema.weight_rules import WeightRule

Precision = Literal["fp32", "bf16", "fp16", "fp64"]
Proportion = Annotated[float, Field(ge=0, lt=1), NotBool]
FusedParts = Annotated[
    PositiveInt | list[PositiveInt], should_be("a whole number above 0, or a list of them")
]
WeightsKind = Literal["trained", "ema"]


class BatchNormConfig(Section):
    """The `batch_norm` section: which samples batch norm takes its statistics from."""

    group: PositiveInt | None = None
    """Batch norm takes its statistics from each run of this many consecutive samples of the batch.
    The default is the whole batch."""


class TableConfig(Section):
    """An entry of `tables`: how some `oarlock.nn.Table` embeddings are stored and optimized."""

    match: StringList | None = None
    """Patterns of tables, or of the modules that hold them. All by default."""
    optimizer: Literal["sgd", "adagrad", "rowwise_adagrad", "adam"] | None = None
    """The tables' optimizer. The default is the sparse form of the run's optimizer, with the run's
    `lr`, `eps` and `betas`."""
    lr: NonNegativeFloat | None = None
    """As in PyTorch."""
    eps: PositiveFloat | None = None
    """As in PyTorch."""
    betas: tuple[Proportion, Proportion] | None = None
    """As in PyTorch."""
    schedule: ScheduleField | None = None
    """Replaces the run's schedule."""
    precision: Literal["bf16", "fp16"] | None = None
    """Stores the rows in 16 bits."""
    on_host: bool = False
    """Keeps the rows and their optimizer state in host memory."""
    replicate: bool = False
    """Gives every rank all the rows, in place of a range of them."""


class LoraConfig(Section):
    """The `lora` section, which trains low-rank adapters in place of the model's weights."""

    rank: PositiveInt
    """Trains adapters of this rank beside linear layers, and freezes the rest of the model."""
    match: StringList | None = None
    """Patterns of linear layers, or of modules that hold them. The default is all linear layers in
    the model's blocks."""
    alpha: PositiveFloat | None = None
    """An adapter's output is multiplied by `alpha / rank`. The default equals `lora.rank`."""
    dropout: Proportion = 0
    """The dropout rate on an adapter's input."""
    train: StringList = []
    """Patterns of modules or parameters that are trained fully."""


class LossScaleConfig(Section):
    """The `loss_scale` section: dynamic loss scaling for `precision: fp16`."""

    initial: Annotated[PositiveFloat, Field(le=2**64)] = 65536.0
    """The initial loss scale under `fp16`. An overflow halves the scale, and skips the update."""
    growth_every: PositiveInt = 2000
    """The scale doubles after this many steps without an overflow."""


class MeshConfig(Section):
    """The `mesh` section: the number of ranks along each axis of parallelism."""

    replicate: PositiveInt | None = None
    """The number of copies of the model. By default, all spare ranks hold copies."""
    shard: Annotated[
        PositiveInt | Literal["all"], should_be("a whole number above 0, or 'all'")
    ] = 1
    """Ranks that shard the weights, gradients and optimizer state. `all` uses every spare rank."""
    tensor: PositiveInt = 1
    """Ranks that split the matrices of attention, of feed-forward layers and of the vocabulary."""
    pipeline: PositiveInt = 1
    """Ranks that split the model's layers into stages."""
    context: PositiveInt = 1
    """Ranks that split each sequence."""
    expert: PositiveInt = 1
    """Ranks that split each layer's experts."""


class ShardingConfig(Section):
    """The `sharding` section: the options of fully sharded data parallelism (`mesh.shard`)."""

    keep_gathered: bool = False
    """Keeps weights gathered between forward and backward (like ZeRO-2, not ZeRO-3)."""
    offload: bool = False
    """Keeps weights, gradients and optimizer state in host memory."""
    gather_in: Literal["master", "compute"] = "master"
    """With `compute`, weights are all-gathered in 16 bits under `bf16` or `fp16`. That halves the
    traffic, and norms and embeddings then run in 16 bits too."""


class PlanConfig(Section):
    """The `plan` section, whose patterns override where Oarlock would split the model."""

    blocks: StringList | None = None
    """The modules that are sharded, compiled and recomputed one at a time. By default, Oarlock
    finds the model's repeated layers."""
    columns: StringList | None = None
    """Linear layers to split by their outputs. With no `columns`, `rows` or `vocabulary`, Oarlock
    finds all three."""
    rows: StringList | None = None
    """Linear layers to split by their inputs."""
    parts: dict[str, FusedParts] | None = None
    """For each fused layer in `columns`, the number of its equal parts, or their proportions."""
    vocabulary: StringList | None = None
    """Embeddings and output layers to split by their entries."""
    sequence_parallel: bool | None = None
    """Tensor ranks also split the sequence, wherever in a block they would repeat the same work."""
    chain: StringList | None = None
    """The modules at which a pipeline stage may begin. By default, Oarlock finds them."""
    sequence_fields: StringList | None = None
    """Fields of the batch that `mesh.context` splits at once, and not only at the first block."""


class PipelineConfig(Section):
    """The `pipeline` section: the schedule and the stages of pipeline parallelism."""

    schedule: Literal[
        "gpipe",
        "1f1b",
        "interleaved_1f1b",
        "looped_bfs",
        "interleaved_zero_bubble",
        "zbv",
        "dualpipev",
    ] = "1f1b"
    """The order of forward and backward passes."""
    stages_per_rank: PositiveInt | None = None
    """The stages on each rank, for the interleaved and looped schedules. The default is 2."""
    cuts: StringList | None = None
    """The modules that begin the second and later stages. By default, stages get equal work."""


class EvaluateConfig(Section):
    """The `evaluate` section: when the validation data is evaluated, and with which weights."""

    every: PositiveInt | None = None
    """Steps between evaluations. Only at the last step by default."""
    samples: PositiveInt | None = None
    """Evaluates only this many samples, from the start of the dataset."""
    weights: WeightsKind | None = None
    """Whether the `trained` or the `ema` weights are evaluated, sampled from and exported. The
    default is `ema`, if the run keeps an average."""


class EmaConfig(Section):
    """The `ema` section, which keeps an exponential moving average of the weights."""

    decay: Proportion
    """Turns on an exponential moving average of the weights, with this decay for each step."""
    warmup: bool = False
    """Limits the decay to `step / (9 + step)`, so that the initial weights fade quickly."""


class CheckpointConfig(Section):
    """The `checkpoint` section: when and where checkpoints are saved, and which are kept."""

    every: PositiveInt | None = None
    """Steps between checkpoints."""
    minutes: PositiveFloat | None = 30
    """The most minutes between checkpoints."""
    keep: PositiveInt = 3
    """How many of the newest checkpoints to keep."""
    keep_steps: IntList = []
    """Steps whose checkpoints are saved and never pruned. Step 0 is the state before training."""
    keep_lowest: str | None = None
    """Saves, and keeps as `best`, the step at which this validation metric is lowest."""
    keep_highest: str | None = None
    """Saves, and keeps as `best`, the step at which this validation metric is highest."""
    only_trainable: bool = False
    """Leaves out frozen parameters, and records where they come from."""
    path: str | None = None
    """A folder or fsspec URL for the checkpoints. `checkpoints/` in the run folder by default."""

    @model_validator(mode="after")
    def _check_one_best_metric(self) -> "CheckpointConfig":
        if self.keep_lowest and self.keep_highest:
            raise ValueError("it may have keep_lowest or keep_highest, not both")
        return self


class ResumeConfig(Section):
    """The `resume` section: which changes to the settings a resumed run accepts."""

    accept: StringList = []
    """Settings, such as `data` or `seed`, that may differ from the checkpoint's at a resume."""


class InitFromConfig(Section):
    """The `init_from` section, which loads a model's initial weights from elsewhere."""

    path: str
    """A safetensors file, an export, a run or a hub name. `init_from: PATH` is short for it."""
    step: Annotated[
        NonNegativeInt | Literal["last", "best"] | None, should_be("a step, last or best")
    ] = None
    """Which checkpoint of the source run to use. The default is the last."""
    weights: WeightsKind | None = None
    """Whether to take a run's `trained` or `ema` weights. The default is those that it
    evaluates."""
    optimizer: bool = False
    """Takes the run's optimizer state too."""
    only: StringList = []
    """Patterns of the only weights to take, such as single tables. Others stay as constructed."""
    missing: StringList = []
    """Patterns of weights that the source may lack, or have in another shape."""
    unexpected: StringList = []
    """Patterns of weights in the source that the model may lack."""


class CompanionConfig(Section):
    """An entry of `companions`: a frozen model that the task can call, such as a teacher."""

    model: TypeBlockField | None = None
    """A frozen model, for `context.companions`. The default is a copy of the main model, with its
    initial weights."""
    init_from: InitFromConfig | None = None
    weight_map: list[WeightRule] = []
    """As for the model."""
    precision: Precision | None = None
    """The type in which it is stored and computes. By default it runs as the model does."""
    meta_device: bool = False
    """As for the model."""
    plan: PlanConfig = PlanConfig()


class CpuConfig(Section):
    """The `runtime.cpu` section, with a switch for each optimization of training on CPUs."""

    keep_freed_memory: bool = True
    """With glibc, reuses freed memory rather than returning it to the system."""
    huge_pages: bool = True
    """Asks Linux for huge pages for the rows of tables."""
    shared_memory: bool = True
    """Ranks of one Linux host exchange tensors through shared memory, not through gloo."""
    widen_products: bool = True
    """Without 16-bit instructions, 16-bit matrix products run in fp32 kernels."""
    onednn_products: bool = True
    """On AMD's CPUs with AVX-512, large fp32 matrix products run in oneDNN, not in MKL."""
    banded_attention: bool = True
    """Compiled `oarlock.nn.Attention` uses matrix products, up to 512 tokens."""
    tiled_loss: bool = True
    """An output layer's cross-entropy works in pieces that fit the caches."""
    direct_adam: bool = True
    """Calls fused Adam's kernel without the Python around it."""
    plain_scalars: bool = True
    """A step's loss, count and norm are Python numbers, not tensors."""


class RuntimeConfig(Section):
    """The `runtime` section: the device, the threads and garbage collection."""

    device: str = "auto"
    """`cpu`, or a kind of accelerator such as `cuda`. `auto` prefers an accelerator."""
    threads: Annotated[PositiveInt, Field(le=4096)] | None = None
    """CPU threads for each rank. By default the ranks share the cores."""
    collect_garbage_every: PositiveInt = 100
    """Steps between runs of Python's garbage collector, which all ranks make together."""
    cpu: CpuConfig = CpuConfig()


class Settings(Section):
    """All the settings of a run, as `load_settings` returns them."""

    imports: StringList = []
    """Files or modules to import first, for the names that they register."""
    vars: dict[str, Any] = {}
    """Your own values, for `${vars.name}`."""
    ds_config: Any = None
    """A DeepSpeed file or block, which is [translated](other-tools.md#ds_config) into settings."""
    model: TypeBlockField
    """The model, which is any `nn.Module`."""
    task: TypeBlockField
    """The function `(output, batch) -> loss`."""
    companions: Annotated[dict[str, CompanionConfig], DropNulls] = {}
    data: DataConfig
    batch: BatchConfig
    steps: PositiveInt | None = None
    """The run's length in batches."""
    epochs: Annotated[PositiveFloat, Field(le=10**9)] | None = None
    """The run's length in passes over the data, rounded up to whole steps."""
    seed: Annotated[int, Field(ge=0, lt=2**63), NotBool] = 0
    """Decides the initial weights, the order of samples and all other randomness."""
    optimizer: OptimizerField
    """`adamw` (the default), `adamw_bf16`, `adam`, `sgd`, `adagrad` or any other type."""
    parameter_groups: list[ParameterGroupConfig] = []
    """Parameters with their own optimizer, arguments or schedule. The first that fits wins."""
    updates: Annotated[dict[Name, UpdateConfig], DropNulls] = {}
    """Several updates in each step, by name and in order. By default a step has one update."""
    change_gradients: TypeBlockField | None = None
    """A function of `gradients` that may change them before they are clipped and applied."""
    tables: list[TableConfig] = []
    """Settings for `oarlock.nn.Table` layers. Each table uses the first entry that matches it."""
    freeze: StringList = []
    """Patterns of parameters, or of modules, that are not trained."""
    lora: LoraConfig | None = None
    schedule: ScheduleField | None = None
    """The learning-rate multiplier. Constant by default."""
    clip: PositiveFloat | None = None
    """Clips the gradient to this global norm."""
    ema: EmaConfig | None = None
    layout_independent: bool = True
    """Every layout gives the result of one process with one pass, or is refused. `false` gives that
    up for speed, and each pass then has its own draws and statistics."""
    batch_norm: BatchNormConfig = BatchNormConfig()
    sync_batch_norm: bool = False
    """With `layout_independent: false`, batch norm still takes its statistics from all ranks."""
    precision: Literal[Precision, "auto"] = "fp32"
    """`fp32`, `fp64`, or mixed precision with `bf16` or `fp16`. `auto` is `bf16` on a GPU that
    supports it, and otherwise `fp32`."""
    loss_scale: LossScaleConfig = LossScaleConfig()
    tf32: bool = False
    """Lets a GPU round the inputs of fp32 matrix products and convolutions to TF32."""
    deterministic: bool = False
    """Allows only deterministic kernels, so that a run on GPUs repeats bit for bit."""
    compile: bool = False
    """Compiles each block with `torch.compile`."""
    recompute: Annotated[
        bool | Literal["selective", "auto"], should_be("true, false, selective or auto")
    ] = False
    """Recomputes each block's activations in the backward pass, rather than keeping them.
    `selective` keeps the costly ones, and `auto` recomputes only as many blocks as memory needs."""
    meta_device: bool = False
    """Builds the model without memory, then fills each rank's shards through `reset_parameters`."""
    mesh: MeshConfig = MeshConfig()
    sharding: ShardingConfig = ShardingConfig()
    plan: PlanConfig = PlanConfig()
    pipeline: PipelineConfig = PipelineConfig()
    log: LogConfig = LogConfig()
    profile: ProfileConfig = ProfileConfig()
    evaluate: EvaluateConfig = EvaluateConfig()
    stop: StopConfig | None = None
    checkpoint: CheckpointConfig = CheckpointConfig()
    resume: ResumeConfig = ResumeConfig()
    guard: GuardConfig = GuardConfig()
    timeout: TimeoutConfig = TimeoutConfig()
    init_from: InitFromConfig | None = None
    weight_map: list[WeightRule] = []
    """Rules that turn the names and shapes of `init_from` into the model's."""
    runtime: RuntimeConfig = RuntimeConfig()
    _environment: Environment = PrivateAttr(default_factory=Environment)

    def of_updates(self) -> dict[str, "Settings"]:
        """Returns the settings as each update has them. A run's only update has the name ""."""
        by_name = {}
        for name, update in self.updates.items():
            own = {key: getattr(update, key) for key in ("optimizer", "schedule", "clip")}
            changes = {key: value for key, value in own.items() if value is not None}
            by_name[name] = self.model_copy(update=changes)
        return by_name or {"": self}

    @property
    def main_update(self) -> str:
        """The first update that every step makes. Its loss is the `loss` of the records."""
        always_made = (name for name, each in self.updates.items() if each.every == each.start == 1)
        return next(always_made, "")

    @model_validator(mode="after")
    def _check_every_step_updates(self) -> "Settings":
        if self.updates and not self.main_update:
            raise InputError("updates: one of them has to be made in every step, from the first.")
        return self

    @property
    def environment(self) -> Environment:
        """The environment variables and the files from which these settings were loaded."""
        return self._environment

    @environment.setter
    def environment(self, environment: Environment) -> None:
        self._environment = environment
