"""Reads the tensor plan that a `transformers` model carries, as entries of Oarlock's."""

from collections.abc import Iterator

from torch import nn

from oarlock.settings import patterns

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
