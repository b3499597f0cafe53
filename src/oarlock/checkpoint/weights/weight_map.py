"""Applies a `weight_map`, which converts weights between a file's layout and the model's.

A rule renames, concatenates, splits, stacks or transposes tensors, and works in either direction.
For example, this one fuses three matrices of each layer on loading, and splits them on export:

    file: ["layers.{n}.q.weight", "layers.{n}.k.weight", "layers.{n}.v.weight"]
    model: "blocks.{n}.qkv.weight"

`settings.schema.weight_rules` defines the rules.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from oarlock.checkpoint.weights.sources import WeightSource
from oarlock.distributed.shards import LocalShard, ShardPiece
from oarlock.errors import InputError, join_names, suggest
from oarlock.settings.schema.weight_rules import PLACEHOLDER, WeightRule, placeholders


class MappedWeights(WeightSource):
    """The tensors of another source, converted by a weight map.

    Each name is handled by the first rule that matches it. A name that none matches is left as it
    is. The conversion runs on the meta device at once, so a rule that does not fit fails early.

    Args:
        source: The tensors to convert.
        rules: The weight map.
        to_model: Whether to convert from the file's layout to the model's, or the other way.
    """

    def __init__(self, source: WeightSource, rules: Sequence[WeightRule], to_model: bool) -> None:
        self._source = source
        self.meta_tensors = {}
        self._conversion_by_output: dict[str, _Conversion] = {}
        self._unread_outputs: dict[str, Tensor] = {}

        conversions: dict[tuple[object, ...], _Conversion] = {}
        for name, meta in source.meta_tensors.items():
            match = _find_rule(name, rules, to_model)
            if match is None:
                self._add_output(name, meta)
                continue
            rule_index, values = match
            rule = rules[rule_index]
            # Names that differ only in the `stack` placeholder belong to the same conversion.
            stack_index = values.pop(rule.stack, None) if rule.stack else None
            key = (rule_index, *sorted(values.items()))
            conversion = conversions.setdefault(key, _Conversion(rule, to_model, values))
            if stack_index is not None:
                conversion.stack_indices.add(stack_index)
        if not conversions:
            names = join_names(source.meta_tensors, 3)
            raise InputError(f"No rule of the weight map matches any name, such as {names}.")

        for conversion in conversions.values():
            for name, meta in self._convert_on_meta(conversion, rules).items():
                self._add_output(name, meta)
                self._conversion_by_output[name] = conversion

    def _add_output(self, name: str, meta: Tensor) -> None:
        if name in self.meta_tensors:
            raise InputError(f"The weight map gives two tensors the name '{name}'.")
        self.meta_tensors[name] = meta

    def _convert_on_meta(
        self, conversion: "_Conversion", rules: Sequence[WeightRule]
    ) -> dict[str, Tensor]:
        """Returns a conversion's outputs as meta tensors, or explains why its rule does not fit."""
        inputs = self._source.meta_tensors

        def read_meta(name: str) -> Tensor:
            if name not in inputs:
                # The suggestion loses its last character, because the message below ends it.
                raise ValueError(f"there is no '{name}'. {suggest(name, inputs)[:-1]}")
            return inputs[name]

        try:
            return conversion.run(read_meta)
        except (ValueError, RuntimeError, IndexError, TypeError) as error:
            rule = f"Rule {rules.index(conversion.rule)} of the weight map"
            subject = conversion.values or conversion.rule.file
            raise InputError(f"{rule} fails for {subject}: {error}.") from None

    def read(self, name: str) -> Tensor:
        """Returns a whole tensor, and keeps its conversion's other outputs for the next reads."""
        conversion = self._conversion_by_output.get(name)
        if conversion is None:
            return self._source.read(name)
        if name not in self._unread_outputs:
            self._unread_outputs = {}  # This frees the last conversion's tensors first.
            self._unread_outputs = conversion.run(self._source.read)
        return self._unread_outputs.pop(name).clone(memory_format=torch.contiguous_format)

    def read_into(self, name: str, shard: LocalShard) -> None:
        """Fills a rank's shard. With `to_model`, it reads only the values that the shard needs."""
        conversion = self._conversion_by_output.get(name)
        source = self._source
        if conversion is None:
            source.read_into(name, shard)
        elif not conversion.to_model:
            super().read_into(name, shard)
        else:
            file_pieces: dict[str, list[ShardPiece]] = {}
            for piece in shard.pieces:
                for file_name, located in conversion.locate(name, piece, source.meta_tensors):
                    file_pieces.setdefault(file_name, []).append(located)
            for file_name, pieces in file_pieces.items():
                shape = tuple(source.meta_tensors[file_name].shape)
                source.read_into(file_name, LocalShard(shape, shard.local, pieces))


def matches_any_file_name(rules: Sequence[WeightRule], weights: WeightSource) -> bool:
    """Returns whether the `file` side of any rule matches any name in `weights`."""
    return any(_find_rule(name, rules, to_model=True) is not None for name in weights.meta_tensors)


def rule_for_model_name(name: str, rules: Sequence[WeightRule]) -> WeightRule | None:
    """Returns the first rule whose `model` side matches a name, or None."""
    match = _find_rule(name, rules, to_model=False)
    if match is None:
        return None
    rule_index, _ = match
    return rules[rule_index]


@dataclass
class _Conversion:
    """One application of a rule, such as to the attention weights of layer 3.

    Attributes:
        rule: The rule.
        to_model: Whether the inputs are the file's tensors and the outputs are the model's.
        values: The value of each of the rule's placeholders, apart from that of `stack`.
        stack_indices: The values that the `stack` placeholder has in the inputs' names, if any.
    """

    rule: WeightRule
    to_model: bool
    values: dict[str, str]
    stack_indices: set[str] = field(default_factory=set)

    def run(self, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        """Reads the inputs with `read`, and returns the outputs by their names."""
        rule = self.rule
        stack = rule.stack
        input_patterns = rule.file if self.to_model else rule.model
        output_patterns = rule.model if self.to_model else rule.file

        def read_inputs(values: dict[str, str]) -> list[Tensor]:
            return [read(_fill_pattern(pattern, values)) for pattern in input_patterns]

        # There is an entry for each index of the stack, such as each expert, or else just one.
        # An entry has a tensor for each pattern.
        if stack is None:
            entries = [read_inputs(self.values)]
        elif stack in placeholders(input_patterns[0]):
            indices = range(len(self.stack_indices))
            entries = [read_inputs(self._values_at(index)) for index in indices]
        else:
            entries = [list(entry) for entry in zip(*read_inputs(self.values), strict=True)]

        entries = [self._convert_entry(entry, len(output_patterns)) for entry in entries]
        if stack is not None and stack not in placeholders(output_patterns[0]):
            entries = [[torch.stack(tensors) for tensors in zip(*entries, strict=True)]]
        return {
            _fill_pattern(pattern, self._values_at(index)): tensor
            for index, entry in enumerate(entries)
            for pattern, tensor in zip(output_patterns, entry, strict=True)
        }

    def _values_at(self, stack_index: int) -> dict[str, str]:
        """Returns the placeholders' values for one index of the stack, if the rule has a stack."""
        if not self.rule.stack:
            return self.values
        return self.values | {self.rule.stack: str(stack_index)}

    def _convert_entry(self, tensors: list[Tensor], output_count: int) -> list[Tensor]:
        """Concatenates, splits and transposes the tensors of one index of the stack.

        The rule's `dim` refers to the model's tensors. So the transpose comes first on the way to
        the model, and last on the way to the file.
        """
        rule = self.rule
        if rule.transpose and self.to_model:
            tensors = [tensor.mT for tensor in tensors]
        if len(tensors) > 1:
            lengths = [tensor.shape[rule.dim] for tensor in tensors]
            if self._split_lengths(sum(lengths), len(lengths)) != lengths:
                raise ValueError(
                    f"parts of lengths {lengths} could not be split again: give 'sizes'"
                )
            tensors = [torch.cat(tensors, rule.dim)]
        elif output_count > 1:
            fused = tensors[0]
            split_lengths = self._split_lengths(fused.shape[rule.dim], output_count)
            if split_lengths is None:
                raise ValueError(f"shape {list(fused.shape)} does not split into such parts")
            tensors = list(fused.split(split_lengths, rule.dim))
        if rule.transpose and not self.to_model:
            tensors = [tensor.mT for tensor in tensors]
        return tensors

    def _split_lengths(self, total: int, count: int) -> list[int] | None:
        """Divides `total` in the proportions of `sizes`, or returns None if that is not exact."""
        sizes = self.rule.sizes or [1] * count
        lengths = [total * size // sum(sizes) for size in sizes]
        return lengths if sum(lengths) == total else None

    def locate(
        self, name: str, piece: ShardPiece, file_tensors: Mapping[str, Tensor]
    ) -> Iterator[tuple[str, ShardPiece]]:
        """Yields where in the file's tensors the values of a piece of a model's tensor lie.

        Each result is a name in the file, and a view of `piece` with its offsets in that tensor. So
        reading the file into those views fills the piece.

        Args:
            name: The name of the model's tensor.
            piece: The part of that tensor to locate.
            file_tensors: The file's tensors, of which only the shapes are used.
        """
        rule = self.rule
        stack = rule.stack
        pattern_index, values = self._match_model_name(name)

        # If the model's names have the `stack` placeholder, the file holds the stacked tensor.
        # Otherwise the model holds it, and each index along the piece's first dimension, such as
        # each expert, comes from different tensors of the file.
        is_file_stacked = stack in values
        entries = [(values, piece)]
        if stack is not None and not is_file_stacked:
            first_index, *entry_offsets = piece.offsets
            entries = [
                (values | {stack: str(index)}, ShardPiece(tuple(entry_offsets), entry))
                for index, entry in enumerate(piece.tensor, start=first_index)
            ]

        for entry_values, entry in entries:
            file_parts = {}
            for pattern in rule.file:
                file_name = _fill_pattern(pattern, entry_values)
                part = file_tensors[file_name][0] if is_file_stacked else file_tensors[file_name]
                file_parts[file_name] = part.mT if rule.transpose else part
            for file_name, located in self._locate_along_dim(entry, pattern_index, file_parts):
                offsets, tensor = located
                if rule.transpose:
                    offsets = (*offsets[:-2], offsets[-1], offsets[-2])
                    tensor = tensor.mT
                if stack is not None and is_file_stacked:
                    offsets = (int(values[stack]), *offsets)
                    tensor = tensor[None]
                yield file_name, ShardPiece(offsets, tensor)

    def _match_model_name(self, name: str) -> tuple[int, dict[str, str]]:
        """Returns the index of the `model` pattern behind a name, and its placeholders' values."""
        for index, pattern in enumerate(self.rule.model):
            values = _match_pattern(pattern, name)
            if values is not None and self.values.items() <= values.items():
                return index, values
        raise KeyError(name)

    def _locate_along_dim(
        self, piece: ShardPiece, pattern_index: int, file_parts: dict[str, Tensor]
    ) -> Iterator[tuple[str, ShardPiece]]:
        """Yields the overlap of a piece with each tensor in `file_parts`, along the rule's `dim`.

        Concatenating the file's tensors along `dim` gives the same result as concatenating the
        model's tensors. `piece` belongs to the model's tensor that `rule.model[pattern_index]`
        names. Each overlap comes with the name of the file's tensor, and has its offsets there.
        """
        dim = self.rule.dim
        model_part_count = len(self.rule.model)
        if model_part_count == len(file_parts):  # Each side has one tensor.
            yield next(iter(file_parts)), piece
            return
        file_lengths = [part.shape[dim] for part in file_parts.values()]
        start = piece.offsets[dim]
        if model_part_count > 1:
            model_lengths = self._split_lengths(file_lengths[0], model_part_count) or []
            start += sum(model_lengths[:pattern_index])
        offsets = list(piece.offsets)
        for file_name, length in zip(file_parts, file_lengths, strict=True):
            # Here `start` is where the piece begins, counted from the beginning of this part.
            low = max(start, 0)
            high = min(start + piece.tensor.shape[dim], length)
            if low < high:
                offsets[dim] = low
                overlap = piece.tensor.narrow(dim, low - start, high - low)
                yield file_name, ShardPiece(tuple(offsets), overlap)
            start -= length


def _find_rule(
    name: str, rules: Sequence[WeightRule], to_model: bool
) -> tuple[int, dict[str, str]] | None:
    """Returns the index of the first rule that takes `name`, and its placeholders' values."""
    for index, rule in enumerate(rules):
        input_patterns = rule.file if to_model else rule.model
        for pattern in input_patterns:
            values = _match_pattern(pattern, name)
            if values is not None:
                return index, values
    return None


def _match_pattern(pattern: str, name: str) -> dict[str, str] | None:
    """Returns the value of each placeholder if the pattern matches the name, or else None."""
    regex = ""
    for text in re.split(r"(\{.*?\})", pattern):
        if placeholder := PLACEHOLDER.fullmatch(text):
            key, ellipsis = placeholder.groups()
            regex += f"(?P<{key}>.+)" if ellipsis else f"(?P<{key}>[^.]+)"
        else:
            regex += re.escape(text)
    match = re.fullmatch(regex, name)
    return match.groupdict() if match else None


def _fill_pattern(pattern: str, values: dict[str, str]) -> str:
    """Returns the name that a pattern gives with these values for its placeholders."""
    return PLACEHOLDER.sub(lambda match: values[match[1]], pattern)
