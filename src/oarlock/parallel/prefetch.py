"""Starts to gather sharded experts a block ahead of their use.

FSDP alone gathers a unit in the forward pass when the host reaches it, and counts on the host being
ahead of the device. Routing makes the host wait just before the experts, so there it never is. In
the backward pass FSDP looks one unit ahead, and a block needs its experts almost at once.
"""

from collections.abc import Mapping
from typing import Any

from oarlock import compat


class ExpertPrefetch:
    """It follows the order in which blocks really run, which is the same on all sharded ranks."""

    def __init__(
        self, root: Any, blocks: Mapping[str, Any], experts: Mapping[str, Any], keep_gathered: bool
    ) -> None:
        """All are FSDP units. Experts outside any block are left to FSDP."""
        self._keep_gathered = keep_gathered
        self._inside: dict[Any, list[Any]] = {block: [] for block in blocks.values()}
        self._unused: set[Any] = set()
        self._previous: list[Any] = []
        for path, unit in experts.items():
            if around := [outer for outer in blocks if path.startswith(f"{outer}.")]:
                self._inside[blocks[max(around, key=len)]].append(unit)
                unit.register_forward_pre_hook(self._enter_experts)
        for block, inside in self._inside.items():
            block.set_modules_to_forward_prefetch(inside)
            block.register_forward_pre_hook(self._enter_block)
            block.register_forward_hook(self._leave_block)
        root.register_forward_hook(self._leave_root)

    def _enter_block(self, block: Any, *_: Any) -> None:
        self._unused.update(self._inside[block])

    @compat.never_compiled
    def _enter_experts(self, unit: Any, *_: Any) -> None:
        self._unused.discard(unit)

    def _leave_block(self, block: Any, *_: Any) -> None:
        inside = self._inside[block]
        for unit in inside:
            if unit in self._unused:
                # FSDP would keep the unfinished gather, and use it after the weights had changed.
                self._unused.remove(unit)
                unit.unshard()
                if not self._keep_gathered:
                    unit.reshard()
        if not compat.is_in_backward():  # A recomputation is no part of the order.
            block.set_modules_to_backward_prefetch(inside[::-1] + self._previous)
            self._previous = [block, *inside[::-1]]

    def _leave_root(self, root: Any, *_: Any) -> None:
        root.set_modules_to_backward_prefetch(self._previous)
        self._previous = []
