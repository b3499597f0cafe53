"""What a rank has to save."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from oarlock import compat
from oarlock.checkpoint import trees
from oarlock.mesh.parts import Part, part_of


@dataclass
class Snapshot:
    """It refers to live tensors. Nothing is copied until it is staged."""

    run: dict[str, Any]
    shared: dict[str, Part] = field(default_factory=dict)
    """Tensors of which all ranks that hold a piece hold the same. One of them writes it."""
    own: dict[str, Tensor] = field(default_factory=dict)
    """Whole tensors that may differ between ranks. Those that do are written for each."""
    trees: dict[str, Any] = field(default_factory=dict)

    def add_tensor(self, key: str, tensor: Tensor) -> None:
        if compat.local(tensor) is tensor:
            self.own[key] = tensor.detach()
        else:
            self.shared[key] = part_of(tensor)

    def add_tree(self, key: str, state: Any) -> None:
        self.trees[key] = trees.encode(state, key, self.add_tensor)
