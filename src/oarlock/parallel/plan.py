"""Resolves a model's *plan*, which names the parts of the model that each axis acts on.

A plan lists the blocks to shard, compile and recompute, the layers to split for tensor parallelism,
the modules at which a pipeline may be cut, and the batch's sequence fields. It comes from the
settings and from the model's own `plan` attribute, as patterns such as `blocks.*`. This module
turns those into module paths. Where the plan is silent, it finds the blocks itself, and the axes
find the rest by trying the model.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from pydantic import ValidationError
from torch import nn

from oarlock import compat
from oarlock.errors import InputError
from oarlock.settings import patterns, schema
from oarlock.settings.schema.errors import as_input_error

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
_PATTERN_ENTRIES = ("blocks", "columns", "rows", "vocabulary", "chain")


@dataclass(frozen=True)
class ResolvedPlan:
    """A plan whose patterns have been replaced with the paths of modules.

    Attributes:
        blocks: The modules that are compiled and recomputed one at a time.
        units: The modules that FSDP gathers one at a time. They are the blocks or, in a model
            without blocks, the layers of its `nn.Sequential`s.
        columns: The linear layers that are split by their output features.
        rows: The linear layers that are split by their input features.
        vocabulary: The embeddings and output layers that are split along the vocabulary.
        chain: The modules at whose calls a pipeline stage may begin. Under a pipeline, the trace
            of `forward` replaces them with all the calls that it has seen, in order.
        parts: For each fused layer, the relative sizes of its parts, such as [1, 1, 1] for a
            projection of queries, keys and values.
        sequence_parallel: Whether the tensor-parallel ranks also split the sequence.
        sequence_fields: The fields of the batch that context parallelism splits from the start.
    """

    blocks: list[str]
    units: list[str]
    columns: list[str]
    rows: list[str]
    vocabulary: list[str]
    chain: list[str]
    parts: dict[str, list[int]]
    sequence_parallel: bool
    sequence_fields: list[str]

    def restricted_to_chain(self) -> "ResolvedPlan":
        """Returns the plan with only the blocks and units that are in a module of the chain.

        A pipeline stage runs only a part of a module that contains one of those.
        """
        prefixes = tuple(f"{path}." for path in self.chain)

        def in_chain(paths: list[str]) -> list[str]:
            return [path for path in paths if f"{path}.".startswith(prefixes)]

        return replace(self, blocks=in_chain(self.blocks), units=in_chain(self.units))


def resolve_plan(model: nn.Module, given: schema.PlanConfig) -> ResolvedPlan:
    """Returns the model's plan as module paths.

    `given` is the plan in the settings. Each entry that it has, such as `blocks`, replaces the same
    entry in the model's own `plan` attribute.
    """
    config = _merge_with_models_plan(model, given)
    paths = [path for path, _ in model.named_modules(remove_duplicate=False) if path]
    selected = {
        entry: patterns.select(getattr(config, entry) or [], paths, f"plan.{entry}")
        for entry in _PATTERN_ENTRIES
    }

    parts = {}
    for pattern, sizes in (config.parts or {}).items():
        for path in patterns.select([pattern], paths, "plan.parts"):
            parts[path] = [1] * sizes if isinstance(sizes, int) else sizes

    if config.blocks is not None:
        _check_callable_and_disjoint(model, selected["blocks"], "blocks")
        blocks = _without_aliases(model, selected["blocks"])
        units = blocks
    else:
        found = _find_blocks(model, "", compat.no_split_module_names(model))
        blocks = _without_aliases(model, list(found))
        units = blocks or _sequential_layers(model)

    # The patterns are matched one by one, which keeps them in the order that they were given in.
    chain = []
    for pattern in config.chain or []:
        chain += patterns.select([pattern], paths, "")
    _check_callable_and_disjoint(model, chain, "chain")

    return ResolvedPlan(
        blocks=blocks,
        units=units,
        columns=selected["columns"],
        rows=selected["rows"],
        vocabulary=selected["vocabulary"],
        chain=chain,
        parts=parts,
        sequence_parallel=bool(config.sequence_parallel),
        sequence_fields=config.sequence_fields or [],
    )


def _merge_with_models_plan(model: nn.Module, given: schema.PlanConfig) -> schema.PlanConfig:
    declared = getattr(model, "plan", None)
    try:
        config = schema.PlanConfig.model_validate(declared if isinstance(declared, Mapping) else {})
    except ValidationError as error:
        raise as_input_error(error, schema.PlanConfig, f"{type(model).__name__}.plan") from None
    return config.model_copy(update={entry: value for entry, value in given if value is not None})


def _has_parameters(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def _find_blocks(module: nn.Module, prefix: str, block_classes: list[str]) -> Iterator[str]:
    """Yields the paths of the outermost modules that look like the model's repeated blocks.

    If the model names the classes of its blocks, as `transformers` models do, those are the blocks.
    Otherwise a block is a module with a child that has parameters. It must also be in an
    `nn.ModuleList`, or in an `nn.Sequential` or `nn.ModuleDict` with a sibling of the same class.
    """
    children = {name: child for name, child in module.named_children() if _has_parameters(child)}
    classes = [type(child) for child in children.values()]
    for name, child in children.items():
        if block_classes:
            is_block = type(child).__name__ in block_classes
        else:
            is_repeated = isinstance(module, _CONTAINERS) and classes.count(type(child)) > 1
            is_in_list = isinstance(module, nn.ModuleList) or is_repeated
            is_block = is_in_list and any(map(_has_parameters, child.children()))
        if is_block and _has_forward(child):
            yield prefix + name
        else:
            yield from _find_blocks(child, f"{prefix}{name}.", block_classes)


def _sequential_layers(model: nn.Module) -> list[str]:
    """Returns the outermost layers that hold a matrix and that an `nn.Sequential` calls.

    They are safe as FSDP units, because nothing but their own `forward` reads their weights.
    """
    layers = []
    for path, module in model.named_modules():
        if type(module) is nn.Sequential or type(module).forward is nn.Sequential.forward:
            for name, child in module.named_children():
                if any(parameter.ndim > 1 for parameter in child.parameters(recurse=False)):
                    layers.append(f"{path}.{name}".lstrip("."))
    prefixes = tuple(f"{path}." for path in layers)
    return [path for path in _without_aliases(model, layers) if not path.startswith(prefixes)]


def _without_aliases(model: nn.Module, paths: list[str]) -> list[str]:
    """Returns `paths` without the second and later paths of a module that has several."""
    first_paths = {path for path, _ in model.named_modules()}
    return [path for path in paths if path in first_paths]


def _check_callable_and_disjoint(model: nn.Module, paths: list[str], entry: str) -> None:
    """Raises if one of the modules has no `forward`, or is inside another of them."""
    for path in paths:
        if not _has_forward(model.get_submodule(path)):
            raise InputError(f"plan.{entry}: '{path}' has no forward. Did you mean '{path}.*'?")
        for outer in paths:
            if path.startswith(f"{outer}."):
                raise InputError(f"plan.{entry}: '{path}' is inside '{outer}'. They cannot nest.")
