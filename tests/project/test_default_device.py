"""Users may call `torch.set_default_device`, so Oarlock says where each of its tensors belongs."""

import ast
from pathlib import Path

import oarlock

PACKAGE = Path(oarlock.__file__).parent
FACTORIES = {
    *("arange", "as_tensor", "empty", "empty_strided", "eye", "full", "linspace", "ones"),
    *("rand", "randint", "randn", "randperm", "tensor", "zeros"),
}


def is_a_layer(node):
    bases = map(ast.unparse, node.bases) if isinstance(node, ast.ClassDef) else ()
    return "nn.Module" in bases


def calls_without_a_device(node):
    """A layer's constructor follows the default, as PyTorch's own do."""
    for child in ast.iter_child_nodes(node):
        if is_a_layer(node) and getattr(child, "name", None) == "__init__":
            continue
        if isinstance(child, ast.Call):
            module, _, name = ast.unparse(child.func).rpartition(".")
            may_have_one = {keyword.arg for keyword in child.keywords} & {"device", None}
            if module == "torch" and name in FACTORIES and not may_have_one:
                yield child.lineno
        yield from calls_without_a_device(child)


def test_the_search_finds_such_a_call():
    code = "torch.ones(2, device=d)\nx = [torch.zeros(2)]"
    assert list(calls_without_a_device(ast.parse(code))) == [2]


def test_every_new_tensor_is_given_a_device():
    """The planner is a command of its own, which uses no device."""
    files = (file for file in PACKAGE.rglob("*.py") if file.parent.name != "planner")
    found = [
        f"{file.relative_to(PACKAGE)}:{line}"
        for file in files
        for line in calls_without_a_device(ast.parse(file.read_text()))
    ]
    assert found == []
