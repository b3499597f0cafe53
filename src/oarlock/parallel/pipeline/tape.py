"""Records the calls that make learned tensors, so that a later stage can replay them for free.

A record has a call's result, and what the call has changed in containers (see `effects`), with
numbers in place of the tensors. Each learned tensor is a *value*. A replay gives the real tensor
for a value that has been sent, and otherwise a `StandIn` of the same shape.

So the shapes are those of this very micro-batch, and a number that `forward` has read from a
learned tensor is the same on every stage. Each stage therefore takes the same branches.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from oarlock import compat, wire
from oarlock.errors import LayoutMismatch
from oarlock.parallel import effects
from oarlock.parallel.effects import Change, Roots, Snapshot
from oarlock.parallel.pipeline.stand_ins import StandIn, Unsendable
from oarlock.wire.classes import class_name, find_class

WRITTEN = "written"
"""The origin of a tensor that was not learned until a call wrote learned numbers into it."""

# An object as plain data: its `wire` encoding, and a reference for each object that was left out of
# that. A reference is a value's number, or a kind and a name. A lone tensor has no encoding.
_Encoded = list[Any]


class ValueSpec(NamedTuple):
    """What a stand-in for a value has to know.

    Attributes:
        origin: Names the call that made the value, in a way that is the same in every pass.
    """

    origin: str
    shape: list[int]
    dtype: torch.dtype
    is_on_host: bool
    requires_grad: bool


class Record(NamedTuple):
    """One call on the tape.

    Attributes:
        name: The path of the link, or the name of the operation.
        result: What the call returned.
        changes: The place, the kind and the encoded content of each of its `Change`s.
        writes: The place and the number of each argument that it has turned into a value.
    """

    name: str
    result: _Encoded
    changes: list[list[Any]]
    writes: list[list[Any]]


class Tape:
    """The records and the values of one pass, as far as this stage has got.

    Args:
        modules: The modules of the whole model, by their paths.
        device: The device of the values that are not on the host.
        on_missing: Is called with a value's origin when its stand-in is used.

    Attributes:
        records: The calls so far, including those of earlier stages that are still to be replayed.
        specs: The description of each value, by its number.
        state: The ids of the buffers that count as learned, as parameters always do.
    """

    def __init__(
        self,
        modules: Mapping[str, nn.Module],
        device: torch.device,
        on_missing: Callable[[str], None],
    ) -> None:
        self.records: list[Record] = []
        self.specs: list[ValueSpec] = []
        self.state: set[int] = set()
        self._modules = modules
        self._device = device
        self._on_missing = on_missing
        self._position = 0
        self._received: dict[int, Tensor] = {}
        self._tensors: dict[int, weakref.ref[Tensor]] = {}
        self._numbers: dict[int, int] = {}  # By the id of the tensor.
        self._has_writes = False
        self._undo = contextlib.ExitStack()

    def to_data(self) -> list[Any]:
        """Returns the records and the specs as plain data."""
        return [list(map(list, self.records)), list(map(list, self.specs))]

    def load(self, data: Sequence[Any], received: Mapping[int, Tensor]) -> None:
        """Takes up an earlier stage's `to_data`, and the values that came with it."""
        records, specs = data
        self.records = list(map(Record._make, records))
        self.specs = list(map(ValueSpec._make, specs))
        self._received = dict(received)

    def close(self) -> None:
        """Takes back what the replay has put into lasting containers, and lets go of the values."""
        self._undo.close()
        self._received = {}

    @property
    def is_replaying(self) -> bool:
        """Whether there are records of earlier stages that `forward` has yet to reach."""
        return self._position < len(self.records)

    @property
    def next_name(self) -> str:
        """The name of the record that is to be replayed next."""
        return self.records[self._position].name

    def number_of(self, tensor: Tensor) -> int | None:
        """Returns a value's number, or None if the tensor is no value."""
        number = self._numbers.get(id(tensor))
        return number if number is not None and self._tensors[number]() is tensor else None

    def is_learned(self, tensor: Tensor) -> bool:
        """Returns whether a tensor is a weight or a value, or shares its memory with a value."""
        if isinstance(tensor, nn.Parameter) or id(tensor) in self.state:
            return True
        if self.number_of(tensor) is not None:
            return True
        return self._has_writes and self.number_of(compat.base_of(tensor)) is not None

    def live_values(self, start: int = 0) -> Iterator[tuple[int, Tensor]]:
        """Yields the values, from this number on, to which something still refers."""
        for number in range(start, len(self.specs)):
            tensor = self._tensors[number]() if number in self._tensors else None
            if tensor is not None:
                yield number, tensor

    def _register(self, number: int, tensor: Tensor) -> None:
        self._tensors[number] = weakref.ref(tensor)
        self._numbers[id(tensor)] = number

    # Recording.

    def record(
        self, name: str, origin: str, call: Callable[[], Any], local: Roots, lasting: Roots
    ) -> Any:
        """Makes a call, records it, and returns its result. The roots are those of `Snapshot`."""
        snapshot = Snapshot(local, lasting)
        unlearned = [tensor for tensor in snapshot.tensors if not self.is_learned(tensor)]
        versions = list(map(compat.version_of, unlearned))
        result = call()
        written = [t for t, v in zip(unlearned, versions, strict=True) if compat.version_of(t) != v]
        self.add_record(name, origin, result, snapshot, written)
        return result

    def add_record(
        self,
        name: str,
        origin: str,
        result: Any,
        snapshot: Snapshot,
        written: Sequence[Tensor] = (),
    ) -> None:
        """Records a call that began at a snapshot, and that has written to some of its tensors."""
        writes = []
        for tensor in written:
            self._has_writes = True
            writes.append(
                [snapshot.places[id(tensor)], self._value(compat.base_of(tensor), WRITTEN)]
            )
        encoded = self._encode(result, origin, snapshot)
        changes = []
        for place, kind, content in snapshot.changes():
            where = ".".join(map(str, place))
            changes.append([place, kind, self._encode(content, f"{origin} {where}", snapshot)])
        self.records.append(Record(name, encoded, changes, writes))
        self._position += 1

    def _value(self, tensor: Tensor, origin: str) -> int:
        """Returns a tensor's number, after making it a value if it is none yet."""
        number = self.number_of(tensor)
        if number is None:
            number = len(self.specs)
            is_on_host = tensor.device.type == "cpu"
            shape = list(tensor.shape)
            self.specs.append(
                ValueSpec(origin, shape, tensor.dtype, is_on_host, tensor.requires_grad)
            )
            self._register(number, tensor)
        return number

    def _encode(self, value: Any, origin: str, snapshot: Snapshot) -> _Encoded:
        def is_left_out(item: object) -> bool:
            return isinstance(item, nn.Module | Unsendable) or id(item) in snapshot.places

        held = [value]
        content = None
        if not isinstance(value, Tensor):
            held = []
            content = wire.to_bytes(value, f"What {origin} has made", held, is_left_out)
        references = [
            self._reference(item, f"{origin} {index}", snapshot) for index, item in enumerate(held)
        ]
        return [content, *references]

    def _reference(self, item: Any, origin: str, snapshot: Snapshot) -> int | list[Any]:
        place = snapshot.places.get(id(item))
        if isinstance(item, Tensor) and (place is None or self.number_of(item) is not None):
            return self._value(item, origin)
        if place is not None:
            return ["place", place]
        if isinstance(item, nn.Module):
            for path, module in self._modules.items():
                if module is item:
                    return ["module", path]
        if isinstance(item, type) and class_name(item):
            return ["class", class_name(item)]
        if item is NotImplemented:
            return ["not implemented", ""]
        return ["unsendable", f"a {type(item).__qualname__} from {origin.rpartition(' ')[0]}"]

    # Replaying.

    def replay(self, name: str, roots: Roots) -> Any:
        """Repeats the effects of the next record, and returns its result."""
        if self.next_name != name:
            raise other_path_error(name, self.next_name)
        record = self.records[self._position]
        self._position += 1
        for place, number in record.writes:
            self._replay_write(compat.base_of(self._find(roots, place)), number)
        # All places are looked up before any container is changed.
        result = self._decode(record.result, roots)
        pending = []
        for place, kind, content in record.changes:
            with contextlib.suppress(LookupError):  # Then no code on this rank can look there.
                target = effects.find(roots, place)
                pending.append((Change(place, kind, self._decode(content, roots)), target))
        for change, target in pending:
            undo = effects.apply(change, target)
            if change.place[0] not in ("args", "kwargs"):
                self._undo.callback(undo)
        return result

    def _replay_write(self, tensor: Tensor, number: int) -> None:
        self._has_writes = True
        received = self._received.get(number)
        if received is not None and isinstance(tensor, StandIn):
            tensor = received
        elif received is not None and received is not tensor:
            if received.shape != tensor.shape:
                raise other_path_error(f"a write to {tensor.shape}", f"one to {received.shape}")
            with torch.set_grad_enabled(received.requires_grad and not tensor.requires_grad):
                tensor.copy_(received)
            self._received[number] = tensor
        self._register(number, tensor)

    def _decode(self, encoded: _Encoded, roots: Roots) -> Any:
        content, *references = encoded
        held = [self._resolve(reference, roots) for reference in references]
        return held[0] if content is None else wire.from_bytes(content, held)

    def _resolve(self, reference: int | list[Any], roots: Roots) -> Any:
        if isinstance(reference, int):
            return self._tensor(reference)
        kind, name = reference
        match kind:
            case "place":
                return self._find(roots, name)
            case "module":
                return self._modules[name]
            case "class":
                return find_class(name)
            case "not implemented":
                return NotImplemented
        return Unsendable(name)

    def _find(self, roots: Roots, place: Sequence[Any]) -> Any:
        try:
            return effects.find(roots, place)
        except LookupError:
            where = ".".join(map(str, place))
            raise other_path_error(f"a call without {where}", "a call with it") from None

    def _tensor(self, number: int) -> Tensor:
        tensor = self._tensors[number]() if number in self._tensors else None
        if tensor is None:
            tensor = self._received.get(number)
        if tensor is None:
            origin, shape, dtype, is_on_host, requires_grad = self.specs[number]
            device = torch.device("cpu") if is_on_host else self._device
            on_use = functools.partial(self._on_missing, origin)
            tensor = StandIn.make(shape, dtype, device, requires_grad, on_use)
        self._register(number, tensor)
        return tensor


def other_path_error(found: str, expected: str) -> LayoutMismatch:
    """Returns the error for a stage whose `forward` has not done what an earlier stage's did."""
    return LayoutMismatch(
        f"mesh.pipeline: forward has taken another path than on an earlier stage. It reached "
        f"{found}, where that stage had {expected}. Each stage runs forward from its start, so a "
        "branch there must not depend on the rank, on the number of earlier calls or on a "
        "generator of the model's own. Use context.step and context.rand, or move the branch into "
        "a block.",
        "forward",
    )
