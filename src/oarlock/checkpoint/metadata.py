"""The plain facts that a checkpoint records about its run, under `run` in `manifest.json`.

Each stateful part of a run contributes one of the dictionaries below, and `RunMetadata` is their
union. The keys are part of the stored format, so they must not be renamed. A key that is marked
`NotRequired` is either written only when it applies, or missing from older checkpoints.
"""

from typing import Any, Literal, NotRequired, TypedDict

from oarlock.settings.schema import WeightsKind


class CutMetadata(TypedDict):
    """What training, or validation, does so that its result does not depend on the cut.

    Attributes:
        split: How the batch is cut. A run that cuts it in another way decides anew.
        collates_whole: Whether the micro-batches are taken out of the whole collated batch.
        gathers_outputs: Whether the task is called on the whole batch.
        counts_in_advance: Whether the counts of the loss's means are summed before backward.
        count_unit: What those counts are divided by.
        summed: The metrics, or the loss, that are sums over the batch.
        merge_rules: The rules that fit each tensor that a forward pass changes.
        regroups: Whether the samples of a training batch are regrouped by their lengths.
    """

    split: str
    collates_whole: bool
    gathers_outputs: bool
    counts_in_advance: bool
    count_unit: float
    summed: list[str]
    merge_rules: dict[str, list[str]]
    regroups: NotRequired[bool]


class PassLimitsMetadata(TypedDict):
    """What `batch.micro: auto` and `recompute: auto` have decided.

    Attributes:
        fitted_to: The layout and the batch. A run with others decides anew.
        limits: For each decision, its first step, the most samples and the most tokens in a pass,
            and the number of recomputed blocks.
    """

    fitted_to: str
    limits: list[list[Any]]


class EarlyEnd(TypedDict):
    """Why a run has finished before its last step.

    Attributes:
        by: `stop` for that setting, or `finish` for a call of `Step.finish`.
        planned_steps: The length that the run would have had.
    """

    by: Literal["stop", "finish"]
    planned_steps: int


class TrainerMetadata(TypedDict):
    """How far the run has come, and what it was built with.

    Attributes:
        step: The number of finished steps.
        steps: The length of the run.
        position: The number of samples that the run has consumed.
        layout: The degree of each parallel axis.
        optimizer: The name of the optimizer's type.
        rates: The learning rates at this step, so that a resume can warn if they jump.
        evaluated_weights: Whether the run evaluates its `ema` or its `trained` weights, if it has
            both.
        companions: A checksum of each companion's weights, which are not saved.
        prepared: Whether the task's `prepare_model` has run.
        pins: The values that `oarlock.pinned` has fixed for the life of the run.
        stream: For an iterable dataset, a position and a digest of the samples before it, with
            which a resume checks that the dataset still gives the same samples.
        resets_in_tiles: Whether weights on the meta device were initialized tile by tile.
        cut: The remedies that trials have chosen, for `train` and for `validation`. Those of a
            later update or a named validation set have its name in front, as in `critic/train`.
        ended_early: Why this step is the last, if the settings gave the run more.
        pass_limits: The limits that keep the passes within the memory.
    """

    step: int
    steps: int
    position: int
    layout: dict[str, int]
    optimizer: str
    rates: dict[str, float]
    evaluated_weights: WeightsKind | None
    companions: dict[str, int]
    prepared: NotRequired[bool]
    pins: NotRequired[dict[str, str]]
    stream: NotRequired[list[Any]]
    resets_in_tiles: NotRequired[bool]
    cut: NotRequired[dict[str, CutMetadata]]
    ended_early: NotRequired[EarlyEnd]
    pass_limits: NotRequired[PassLimitsMetadata]


class LoraMetadata(TypedDict):
    """What an export needs to know about a model's LoRA adapters.

    Attributes:
        base: The path or hub name of the starting weights.
        layers: The rank, scale and dropout of each adapter, by the name of the weight it adapts.
        is_trained: Whether each parameter is trained.
        rows: The trained rows of weights that are otherwise frozen, such as those of new tokens.
    """

    base: str | None
    layers: dict[str, dict[str, Any]]
    is_trained: dict[str, bool]
    rows: NotRequired[dict[str, list[int]]]


class ModelMetadata(TypedDict):
    """What the model is, apart from the values of its tensors.

    Attributes:
        names: Each `state_dict` key, with the key under which its tensor is stored. The two differ
            for tied weights.
        model_fingerprint: The model's own `fingerprint` attribute.
        structure: The class and the plain arguments of each module, by its path.
        portable: Whether the model has a file format of its own for exports, as a `transformers`
            model does.
        library: The class and the config of a `transformers` model.
        lora: The adapters, if the run uses LoRA.
        notes: The model's own `checkpoint_notes` attribute.
        row_ids: The names of the embedding tables that the model's `row_ids` method lists.
    """

    names: dict[str, str]
    model_fingerprint: str | None
    structure: NotRequired[dict[str, dict[str, str]]]
    portable: bool
    library: NotRequired[dict[str, Any]]
    lora: LoraMetadata | None
    notes: Any
    row_ids: list[str]


class BestStep(TypedDict):
    """The step with the best value of a validation metric so far."""

    metric: str
    is_lowest: bool
    step: int
    value: float


class RetentionMetadata(TypedDict):
    """The earlier checkpoints that must not be deleted: the best one, and those kept for good."""

    best: BestStep | None
    kept_steps: list[int]


class GuardMetadata(TypedDict):
    """What the guard against divergence has counted and decided.

    Attributes:
        in_a_row: The number of updates that were skipped since the last good one.
        rollbacks: The number of rollbacks so far.
        decided: The steps that the guard chose to skip, for a spike in the gradient norm or in a
            rollback.
        rolled_over: The steps that are skipped because of a rollback.
        skips: The numbers of `all` skipped updates, and of those due to `overflow` in fp16.
    """

    in_a_row: int
    rollbacks: int
    decided: list[int]
    rolled_over: list[int]
    skips: NotRequired[dict[str, int]]


class LeftOutWeights(TypedDict):
    """Where the frozen weights that a checkpoint omits came from, and a checksum of each."""

    source: str
    checksums: dict[str, int]


class TableMetadata(TypedDict):
    """The kind of an embedding table's optimizer, and the number of updates that it has made."""

    optimizer: str
    updates: int


class SettingsMetadata(TypedDict):
    """What the run was started with.

    Attributes:
        settings: The settings, with references in place of text from the environment.
        environment: A digest of each value that `settings` holds only as a reference.
        versions: The versions of Oarlock and PyTorch.
    """

    settings: dict[str, Any]
    environment: NotRequired[dict[str, str]]
    versions: dict[str, str]


class RunMetadata(SettingsMetadata, TrainerMetadata, ModelMetadata, RetentionMetadata):
    """Everything that a checkpoint records about its run.

    Attributes:
        data_fingerprint: What identifies the training data.
        guard: The state of the guard against divergence.
        tables: The state of each embedding table's optimizer, apart from its tensors.
        recorded: For each split, the step of its last line in `metrics.jsonl`.
        left_out: The frozen weights that are omitted under `checkpoint.only_trainable`.
        evaluation_failed: Whether this step's evaluation failed or was cut short, so that a resume
            has to repeat it.
    """

    data_fingerprint: dict[str, Any]
    guard: GuardMetadata
    tables: dict[str, TableMetadata]
    recorded: dict[str, int]
    left_out: LeftOutWeights | None
    evaluation_failed: bool
