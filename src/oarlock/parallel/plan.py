"""Reads the tensor plan that a `transformers` model carries, as entries of Oarlock's.

Resolves the plan's patterns against the model, and finds its blocks where the plan is silent.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from pydantic import ValidationError
from torch import nn

from oarlock import compat
from oarlock.distributed.layout import Layout
from oarlock.errors import InputError
from oarlock.settings import patterns, schema
from oarlock.settings.schema.errors import as_input_error

# A layer whose output is gathered again is split as an output layer is.
_ENTRIES = {
    "colwise": "columns",
    "rowwise": "rows",
    "rowwise_split_input": "rows",
    "rowwise_rep": "rows",
    "colwise_gather_output": "vocabulary",
    "colwise_rep": "vocabulary",
    "embedding_rowwise": "vocabulary",
}
# These stay whole, and their gradients are summed as any whole parameter's are.
_WHOLE = ("replicated_with_grad_allreduce", "mla_kv_a_proj")


def _styles(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, str]]:
    """A model's plan includes those of the models inside it."""
    if plan := getattr(module, "tp_plan", None):
        yield from ((prefix + pattern, style) for pattern, style in plan.items())
        return
    for name, child in module.named_children():
        yield from _styles(child, f"{prefix}{name}.")


def _is_plain(module: nn.Module) -> bool:
    return type(module).forward in (nn.Linear.forward, nn.Embedding.forward)


def library_plan(model: nn.Module) -> dict[str, list[str]]:
    """Empty where there is none, or where half of a stretch could not be split."""
    modules = dict(model.named_modules(remove_duplicate=False))
    parameters = [name for name, _ in model.named_parameters()]
    found: dict[str, list[str]] = {"columns": [], "rows": [], "vocabulary": []}
    for pattern, style in _styles(model):
        paths = [path for path in modules if patterns.matches(pattern, path)]
        if style in _WHOLE or ".experts." in f"{pattern}.":  # Experts are a stretch of their own.
            continue
        if any(patterns.matches(pattern, name) for name in parameters):
            return {}
        if paths and style not in _ENTRIES:
            return {}
        for path in paths:
            found[_ENTRIES[style]].append(path)
    if not all(_is_plain(modules[path]) for path in found["columns"] + found["rows"]):
        return {}
    found["vocabulary"] = _with_ties(modules, found["vocabulary"])
    return {entry: paths for entry, paths in found.items() if paths}


def _with_ties(modules: dict[str, nn.Module], paths: list[str]) -> list[str]:
    """Layers that share a weight are split together, or not at all."""
    holders: dict[int, list[str]] = {}
    for path, module in modules.items():
        for parameter in module.parameters(recurse=False):
            holders.setdefault(id(parameter), []).append(path)
    groups = [holders.get(id(getattr(modules[path], "weight", None)), []) for path in paths]
    plain = [group for group in groups if all(_is_plain(modules[path]) for path in group)]
    return list(dict.fromkeys(path for group in plain for path in group))


_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
_PATTERNS = ("blocks", "columns", "rows", "vocabulary", "chain")
_ROW_NAMES = re.compile(r"(^|\.)(o|wo|w2|fc2|(c_|o_|out_|down_)?proj|out(put)?|down)$")


@dataclass(frozen=True)
class ResolvedPlan:
    """Module paths."""

    blocks: list[str]
    units: list[str]
    """What sharding gathers at a time: the blocks, or in a model with none, its layers."""
    columns: list[str]
    rows: list[str]
    vocabulary: list[str]
    chain: list[str]
    parts: dict[str, list[int]]
    sequence_parallel: bool
    sequence_fields: list[str]
    joined_at: tuple[str, ...] = ()
    """Under sequence parallel, modules that get the whole sequence. A trial finds them."""
    within_columns: frozenset[str] = frozenset()
    """The chain's modules whose input is split by columns. A trial finds these too."""
    was_tried: bool = False
    """Whether the trial could run `forward`. If not, only a step shows that the degree fits."""

    def restricted_to_chain(self) -> "ResolvedPlan":
        """A pipeline calls the chain's modules, so nothing around them can be a block."""

        def inner(paths: list[str]) -> list[str]:
            return [p for p in paths if any(f"{p}.".startswith(f"{link}.") for link in self.chain)]

        return replace(self, blocks=inner(self.blocks), units=inner(self.units))


def resolve_plan(model: nn.Module, given: schema.PlanConfig) -> ResolvedPlan:
    """Each entry of the settings replaces that of the model's own `plan`."""
    own = getattr(model, "plan", None)
    try:
        plan = schema.PlanConfig.model_validate(own if isinstance(own, Mapping) else {})
    except ValidationError as error:
        raise as_input_error(error, schema.PlanConfig, f"{type(model).__name__}.plan") from None
    plan = plan.model_copy(update={name: entry for name, entry in given if entry is not None})
    paths = [path for path, _ in model.named_modules(remove_duplicate=False) if path]
    found: dict[str, Any] = {
        name: patterns.select(getattr(plan, name) or [], paths, f"plan.{name}")
        for name in _PATTERNS
    }
    if plan.columns is None and plan.rows is None:
        found |= {k: v for k, v in library_plan(model).items() if getattr(plan, k) is None}
    parts = {
        path: [1] * sizes if isinstance(sizes, int) else sizes
        for pattern, sizes in (plan.parts or {}).items()
        for path in patterns.select([pattern], paths, "plan.parts")
    }
    if plan.blocks is not None:
        found["blocks"] = found["units"] = _checked(model, found["blocks"], "blocks")
    else:
        found["blocks"] = _distinct(
            model, list(_find_blocks(model, "", compat.no_split_module_names(model)))
        )
        found["units"] = found["blocks"] or _layers(model)
    # A module that forward calls twice is listed twice.
    found["chain"] = [p for link in plan.chain or [] for p in patterns.select([link], paths, "")]
    _checked(model, found["chain"], "chain")
    sequences = plan.sequence_fields or []
    return ResolvedPlan(
        **found,
        parts=parts,
        sequence_parallel=bool(plan.sequence_parallel),
        sequence_fields=sequences,
    )


def check_plan_covers_layout(model: nn.Module, plan: ResolvedPlan, layout: Layout) -> None:
    """An axis that the plan has nothing for is refused, with a guess at the lines to add."""
    needs: list[str] = []
    guess: dict[str, list[str]] = {}
    if layout.tensor > 1 and not (plan.columns or plan.rows or plan.vocabulary):
        needs.append(
            "mesh.tensor needs the linear layers to split: columns open a stretch, such as "
            "attention, and rows close it."
        )
        guess |= _guessed_stretches(model, plan.blocks)
    if layout.pipeline > 1 and not plan.chain:
        needs.append("mesh.pipeline needs the modules that forward applies in turn.")
        guess["chain"] = [
            f"{name}.*" if isinstance(child, nn.ModuleList | nn.Sequential) else name
            for name, child in model.named_children()
        ]
    if needs:
        lines = (
            f"\n  {key}: [{', '.join(dict.fromkeys(map(patterns.wildcard_indices, paths)))}]"
            for key, paths in guess.items()
        )
        raise InputError(f"{' '.join(needs)} Add something like:\nplan:{''.join(lines)}")
    if layout.tensor > 1 and plan.sequence_parallel and not plan.blocks:
        raise InputError(
            "plan.sequence_parallel splits the input of plan.blocks, and there are none."
        )
    for path, module in model.named_modules() if layout.pipeline > 1 else ():
        is_around = any(link.startswith(f"{path}.".lstrip(".")) for link in plan.chain)
        if is_around and compat.has_forward_hooks(module):
            raise InputError(
                f"mesh.pipeline: {path or 'the model'} has a forward hook, but no rank runs all of "
                "it. Put the hook on a module of plan.chain."
            )


def _guessed_stretches(model: nn.Module, blocks: list[str]) -> dict[str, list[str]]:
    linears = [path for path, module in model.named_modules() if isinstance(module, nn.Linear)]
    linears = [p for p in linears if any(p.startswith(f"{b}.") for b in blocks)] or linears
    rows = [path for path in linears if _ROW_NAMES.search(path)] or linears[1::2]
    return {"columns": [path for path in linears if path not in rows], "rows": rows}


def _has_parameters(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _is_callable(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def _find_blocks(module: nn.Module, prefix: str, classes: list[str]) -> Iterator[str]:
    """The outermost modules that have layers inside, and stand in a list with others like them."""
    children = {n: child for n, child in module.named_children() if _has_parameters(child)}
    alike = [type(child) for child in children.values()]
    for name, child in children.items():
        layers = [inner for inner in child.children() if _has_parameters(inner)]
        in_list = isinstance(module, nn.ModuleList) or (
            isinstance(module, _CONTAINERS) and alike.count(type(child)) > 1
        )
        is_block = type(child).__name__ in classes if classes else in_list and layers
        if is_block and _is_callable(child):
            yield prefix + name
        else:
            yield from _find_blocks(child, f"{prefix}{name}.", classes)


def _layers(model: nn.Module) -> list[str]:
    """The matrices that an `nn.Sequential` applies: nothing but their `forward` reads them."""
    layers = [
        f"{path}.{name}".lstrip(".")
        for path, module in model.named_modules()
        if type(module) is nn.Sequential or type(module).forward is nn.Sequential.forward
        for name, child in module.named_children()
        if any(parameter.ndim > 1 for parameter in child.parameters(recurse=False))
    ]
    return [a for a in _distinct(model, layers) if not any(a.startswith(b + ".") for b in layers)]


def _distinct(model: nn.Module, paths: list[str]) -> list[str]:
    """A module that stands in the model twice counts under its first path."""
    first_paths = {path for path, _ in model.named_modules()}
    return [path for path in paths if path in first_paths]


def _checked(model: nn.Module, paths: list[str], entry: str) -> list[str]:
    for path in paths:
        if not _is_callable(model.get_submodule(path)):
            raise InputError(f"plan.{entry}: '{path}' has no forward. Did you mean '{path}.*'?")
        if outer := next((other for other in paths if path.startswith(other + ".")), None):
            raise InputError(f"plan.{entry}: '{path}' is inside '{outer}'. They cannot nest.")
    return _distinct(model, paths)
