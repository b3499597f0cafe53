"""Renames and reshapes weights between a file's layout and the model's, in either direction."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from oarlock.checkpoint.weights.sources import WeightSource
from oarlock.distributed.shards import LocalShard, ShardPiece
from oarlock.errors import InputError, join_names, suggest
from oarlock.settings.schema.weight_rules import PLACEHOLDER, WeightRule, placeholders


def _match(pattern: str, name: str) -> dict[str, str] | None:
    def as_expression(piece: str) -> str:
        found = PLACEHOLDER.fullmatch(piece)
        return f"(?P<{found[1]}>{'.+' if found[2] else '[^.]+'})" if found else re.escape(piece)

    match = re.fullmatch("".join(map(as_expression, re.split(r"(\{.*?\})", pattern))), name)
    return match.groupdict() if match else None


def _filled(pattern: str, values: dict[str, str]) -> str:
    return PLACEHOLDER.sub(lambda match: values[match[1]], pattern)


@dataclass
class _Group:
    """The tensors that one rule turns into others, for one value of its placeholders."""

    rule: WeightRule
    to_model: bool
    values: dict[str, str]
    numbers: set[str] = field(default_factory=set)

    def convert(self, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        rule = self.rule
        stack = self.rule.stack
        sources, targets = (rule.file, rule.model) if self.to_model else (rule.model, rule.file)
        if stack is None:
            layers = [[read(_filled(source, self.values)) for source in sources]]
        elif stack in placeholders(sources[0]):
            places = [self.values | {stack: str(n)} for n in range(len(self.numbers))]
            layers = [[read(_filled(source, place)) for source in sources] for place in places]
        else:
            stacked = [read(_filled(source, self.values)) for source in sources]
            layers = [list(layer) for layer in zip(*stacked, strict=True)]
        layers = [self._reshaped(layer, len(targets)) for layer in layers]
        if stack is not None and stack not in placeholders(targets[0]):
            layers = [[torch.stack(column) for column in zip(*layers, strict=True)]]
        return {
            _filled(target, self.values | ({stack: str(number)} if stack else {})): tensor
            for number, layer in enumerate(layers)
            for target, tensor in zip(targets, layer, strict=True)
        }

    def boxes(
        self, name: str, piece: ShardPiece, forms: Mapping[str, Tensor]
    ) -> Iterator[tuple[str, ShardPiece]]:
        """Where in the file's tensors a piece of the model's lies. It yields views of the piece."""
        rule = self.rule
        stack = self.rule.stack
        number, values = next(
            (number, values)
            for number, pattern in enumerate(rule.model)
            if (values := _match(pattern, name)) is not None
            and self.values.items() <= values.items()
        )
        is_file_stacked = stack in values
        layers = [(values, piece)]
        if stack is not None and not is_file_stacked:
            first, *rest = piece.offsets
            layers = [
                (values | {stack: str(first + n)}, ShardPiece(tuple(rest), layer))
                for n, layer in enumerate(piece.tensor)
            ]
        for place, layer in layers:
            files = [_filled(pattern, place) for pattern in rule.file]
            shapes = [forms[file][0] if is_file_stacked else forms[file] for file in files]
            shapes = [shape.mT if rule.transpose else shape for shape in shapes]
            for file, (offsets, tensor) in self._cut(
                layer, number, dict(zip(files, shapes, strict=True))
            ):
                if rule.transpose:
                    offsets = (*offsets[:-2], offsets[-1], offsets[-2])
                    tensor = tensor.mT
                if stack is not None and is_file_stacked:
                    offsets = (int(values[stack]), *offsets)
                    tensor = tensor[None]
                yield file, ShardPiece(offsets, tensor)

    def _cut(
        self, piece: ShardPiece, number: int, files: dict[str, Tensor]
    ) -> Iterator[tuple[str, ShardPiece]]:
        """Along `dim`, the files' tensors joined are the model's joined. This is the `number`th."""
        dim = self.rule.dim
        count = len(self.rule.model)
        if count == len(files):
            yield next(iter(files)), piece
            return
        lengths = [form.shape[dim] for form in files.values()]
        before = (self._lengths(lengths[0], count) or [])[:number] if count > 1 else []
        start = sum(before) + piece.offsets[dim]
        offsets = list(piece.offsets)
        for file, length in zip(files, lengths, strict=True):
            low = max(start, 0)
            high = min(start + piece.tensor.shape[dim], length)
            if low < high:
                offsets[dim] = low
                yield (
                    file,
                    ShardPiece(tuple(offsets), piece.tensor.narrow(dim, low - start, high - low)),
                )
            start -= length

    def _reshaped(self, tensors: list[Tensor], count: int) -> list[Tensor]:
        """`dim` is the model's, so a file's tensors are transposed first on the way in."""
        rule = self.rule
        if rule.transpose and self.to_model:
            tensors = [tensor.mT for tensor in tensors]
        if len(tensors) > 1:
            found = [tensor.shape[rule.dim] for tensor in tensors]
            if self._lengths(sum(found), len(found)) != found:
                raise ValueError(f"parts of lengths {found} could not be split again: give 'sizes'")
            tensors = [torch.cat(tensors, rule.dim)]
        elif count > 1:
            if (lengths := self._lengths(tensors[0].shape[rule.dim], count)) is None:
                raise ValueError(f"shape {list(tensors[0].shape)} does not split into such parts")
            tensors = list(tensors[0].split(lengths, rule.dim))
        return (
            [tensor.mT for tensor in tensors] if rule.transpose and not self.to_model else tensors
        )

    def _lengths(self, total: int, count: int) -> list[int] | None:
        sizes = self.rule.sizes or [1] * count
        lengths = [total * size // sum(sizes) for size in sizes]
        return lengths if sum(lengths) == total else None


class MappedWeights(WeightSource):
    """The first rule that matches a name takes it. Other names pass through."""

    def __init__(self, source: WeightSource, rules: Sequence[WeightRule], to_model: bool) -> None:
        self._source = source
        self.meta_tensors = {}
        self._groups: dict[str, _Group] = {}
        self._last: dict[str, Tensor] = {}
        groups: dict[str, _Group] = {}
        for name, form in source.meta_tensors.items():
            if _group_of(name, rules, to_model, groups) is None:
                self._add(name, form)
        if not groups:
            names = join_names(source.meta_tensors, 3)
            raise InputError(f"No rule of the weight map matches any name, such as {names}.")
        for group in groups.values():
            for name, form in self._forms_of(group, rules).items():
                self._add(name, form)
                self._groups[name] = group

    def _add(self, name: str, form: Tensor) -> None:
        if name in self.meta_tensors:
            raise InputError(f"The weight map gives two tensors the name '{name}'.")
        self.meta_tensors[name] = form

    def _forms_of(self, group: _Group, rules: Sequence[WeightRule]) -> dict[str, Tensor]:
        def form(name: str) -> Tensor:
            if name not in self._source.meta_tensors:
                raise ValueError(
                    f"there is no '{name}'. {suggest(name, self._source.meta_tensors)[:-1]}"
                )
            return self._source.meta_tensors[name]

        try:
            return group.convert(form)
        except (ValueError, RuntimeError, IndexError, TypeError) as error:
            rule = f"Rule {rules.index(group.rule)} of the weight map"
            raise InputError(
                f"{rule} fails for {group.values or group.rule.file}: {error}."
            ) from None

    def read(self, name: str) -> Tensor:
        if name not in self._groups:
            return self._source.read(name)
        if name not in self._last:
            self._last = {}  # One group at a time.
            self._last = self._groups[name].convert(self._source.read)
        return self._last.pop(name).clone(memory_format=torch.contiguous_format)

    def read_into(self, name: str, part: LocalShard) -> None:
        """On the way to the model, it reads no more of the source than the part."""
        group = self._groups.get(name)
        source = self._source
        if group is None:
            source.read_into(name, part)
        elif not group.to_model:
            super().read_into(name, part)
        else:
            wanted: dict[str, list[ShardPiece]] = {}
            for piece in part.pieces:
                for file, box in group.boxes(name, piece, source.meta_tensors):
                    wanted.setdefault(file, []).append(box)
            for file, boxes in wanted.items():
                source.read_into(
                    file, LocalShard(tuple(source.meta_tensors[file].shape), part.local, boxes)
                )


def takes_any(rules: Sequence[WeightRule], file: WeightSource) -> bool:
    return any(_group_of(name, rules, True, {}) for name in file.meta_tensors)


def rule_for(name: str, rules: Sequence[WeightRule]) -> WeightRule | None:
    """The one that takes this name of the model's."""
    group = _group_of(name, rules, False, {})
    return group.rule if group else None


def _group_of(
    name: str, rules: Sequence[WeightRule], to_model: bool, groups: dict[str, _Group]
) -> _Group | None:
    for number, rule in enumerate(rules):
        for pattern in rule.file if to_model else rule.model:
            if (values := _match(pattern, name)) is not None:
                place = values.pop(rule.stack or "", None)
                key = repr((number, sorted(values.items())))
                group = groups.setdefault(key, _Group(rule, to_model, values))
                group.numbers |= {place} if place else set()
                return group
    return None
