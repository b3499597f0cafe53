"""Resolves a model's *plan*, which names the parts of the model that each axis acts on.

A plan lists the blocks to shard, compile and recompute, the layers to split for tensor parallelism,
the chain of modules to cut into pipeline stages, and the batch's sequence fields. It comes from the
settings and from the model's own `plan` attribute, as patterns such as `blocks.*`. This module
turns those into module paths. Where the plan is silent, it finds the blocks itself, and reads the
tensor-parallel plan that a `transformers` model carries.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from pydantic import ValidationError
from torch import nn

from oarlock import compat
from oarlock.distributed.layout import Layout
from oarlock.errors import InputError, LayoutMismatch
from oarlock.settings import patterns, schema
from oarlock.settings.schema.errors import as_input_error

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
_PATTERN_ENTRIES = ("blocks", "columns", "rows", "vocabulary", "chain")
# The usual names of the layer that ends an attention or a feed-forward network.
_ROW_LAYER_NAME = re.compile(r"(^|\.)(o|wo|w2|fc2|(c_|o_|out_|down_)?proj|out(put)?|down)$")

# For each style in the `tp_plan` of a `transformers` model, the list of Oarlock's plan that takes
# the layer. A layer whose split output is all-gathered again goes under `vocabulary`.
_ENTRY_OF_STYLE = {
    "colwise": "columns",
    "rowwise": "rows",
    "rowwise_split_input": "rows",
    "rowwise_rep": "rows",
    "colwise_gather_output": "vocabulary",
    "colwise_rep": "vocabulary",
    "embedding_rowwise": "vocabulary",
}
# Layers of these styles are not split. Their gradients are summed over the tensor ranks as usual.
_UNSPLIT_STYLES = ("replicated_with_grad_allreduce", "mla_kv_a_proj")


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
        sequence_fields: The fields of the batch that context parallelism splits.
        joined_at: Under sequence parallelism, the modules that are given the whole sequence.
        within_columns: The modules of the chain whose input is split by a `columns` layer.
        was_tried: Whether the trial of tensor parallelism could run `forward`. If it could not,
            only a real step shows whether the model works with this `mesh.tensor`.
        mismatch: Why the model would compute something else with this `mesh.tensor`, if it would.

    The last four are filled in by `parallel.trial`.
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
    joined_at: tuple[str, ...] = ()
    within_columns: frozenset[str] = frozenset()
    was_tried: bool = False
    mismatch: LayoutMismatch | None = None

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
    if config.columns is None and config.rows is None:
        for entry, layers in _read_transformers_plan(model).items():
            if getattr(config, entry) is None:
                selected[entry] = layers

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


def check_plan_covers_layout(model: nn.Module, plan: ResolvedPlan, layout: Layout) -> None:
    """Raises if the plan lacks an entry that the layout needs, such as `columns`.

    The error includes a guess at the lines to add to the plan.
    """
    needs: list[str] = []
    guesses: dict[str, list[str]] = {}
    if layout.tensor > 1 and not (plan.columns or plan.rows or plan.vocabulary):
        needs.append(
            "mesh.tensor needs the linear layers to split: columns open a stretch, such as "
            "attention, and rows close it."
        )
        guesses |= _guess_columns_and_rows(model, plan.blocks)
    if needs:
        lines = ["plan:"]
        for entry, paths in guesses.items():
            distinct_patterns = dict.fromkeys(map(patterns.wildcard_indices, paths))
            lines.append(f"  {entry}: [{', '.join(distinct_patterns)}]")
        raise InputError(f"{' '.join(needs)} Add something like:\n" + "\n".join(lines))
    if layout.tensor > 1 and plan.sequence_parallel and not plan.blocks:
        raise InputError(
            "plan.sequence_parallel splits the input of plan.blocks, and there are none."
        )


def _guess_columns_and_rows(model: nn.Module, blocks: list[str]) -> dict[str, list[str]]:
    """Guesses a tensor-parallel plan from the names of the linear layers, or else their order."""
    linears = [path for path, module in model.named_modules() if isinstance(module, nn.Linear)]
    block_prefixes = tuple(f"{block}." for block in blocks)
    linears = [path for path in linears if path.startswith(block_prefixes)] or linears
    rows = [path for path in linears if _ROW_LAYER_NAME.search(path)] or linears[1::2]
    return {"columns": [path for path in linears if path not in rows], "rows": rows}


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


def _read_transformers_plan(model: nn.Module) -> dict[str, list[str]]:
    """Translates the `tp_plan` of a `transformers` model into `columns`, `rows` and `vocabulary`.

    The result is empty if there is no such plan, or if it has a layer that Oarlock cannot split.
    Using the rest of the plan would split only half of a pair of `columns` and `rows` layers.
    """
    modules = dict(model.named_modules(remove_duplicate=False))
    parameters = [name for name, _ in model.named_parameters()]
    found: dict[str, list[str]] = {"columns": [], "rows": [], "vocabulary": []}
    for pattern, style in _transformers_styles(model):
        # Experts can stay unsplit, because an expert has both its `columns` and its `rows` layers.
        if style in _UNSPLIT_STYLES or ".experts." in f"{pattern}.":
            continue
        if any(patterns.matches(pattern, name) for name in parameters):
            return {}
        paths = [path for path in modules if patterns.matches(pattern, path)]
        if paths:
            if style not in _ENTRY_OF_STYLE:
                return {}
            found[_ENTRY_OF_STYLE[style]] += paths
    if not all(_is_plain_layer(modules[path]) for path in found["columns"] + found["rows"]):
        return {}
    found["vocabulary"] = _with_tied_layers(modules, found["vocabulary"])
    return {entry: paths for entry, paths in found.items() if paths}


def _transformers_styles(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, str]]:
    """Yields each pattern and style in the `tp_plan` of the outermost models within a module.

    A model's plan already includes the plans of the models inside it.
    """
    tp_plan = getattr(module, "tp_plan", None)
    if tp_plan:
        for pattern, style in tp_plan.items():
            yield prefix + pattern, style
        return
    for name, child in module.named_children():
        yield from _transformers_styles(child, f"{prefix}{name}.")


def _is_plain_layer(module: nn.Module) -> bool:
    return type(module).forward in (nn.Linear.forward, nn.Embedding.forward)


def _with_tied_layers(modules: dict[str, nn.Module], paths: list[str]) -> list[str]:
    """Adds the layers that share a weight with one of `paths`, since they must be split together.

    If any of the layers that share a weight cannot be split, they are all left out.
    """
    holders: dict[int, list[str]] = {}
    for path, module in modules.items():
        for parameter in module.parameters(recurse=False):
            holders.setdefault(id(parameter), []).append(path)
    result = []
    for path in paths:
        tied = holders.get(id(getattr(modules[path], "weight", None)), [])
        if all(_is_plain_layer(modules[other]) for other in tied):
            result += tied
    return list(dict.fromkeys(result))
