"""Tells whether a resumed run has the data that it was saved with."""

import dataclasses
import hashlib
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from oarlock.data.digest import differ
from oarlock.data.holdings import Holdings, noting_opened_files
from oarlock.data.sources import Indexed, Source, is_collated
from oarlock.data.transfer import map_tensors
from oarlock.random.seeds import seed_generators
from oarlock.secrets import DISTINCT_LENGTH, placeholders, redacted

_SAMPLES, _MOST_FIELDS = 64, 16
_TOLERANCE_OF_SAMPLES = 1e-5


def fingerprint(source: Source, in_full: bool = True) -> dict[str, Any]:
    """Returns the size, and the dataset's own `fingerprint` or else a digest of some samples.

    `in_full` adds digests of all that it holds, which the samples alone would not cover.
    """
    if source.given_fingerprint is not None:
        return source.given_fingerprint
    found: dict[str, Any] = {"size": source.size}
    holdings = Holdings(source.dataset) if in_full and isinstance(source, Indexed) else None
    opened: set[str] = set()
    own = getattr(source.dataset, "fingerprint", None)
    if own is not None:
        found["own"] = redacted(str(own() if callable(own) else own), placeholders(DISTINCT_LENGTH))
    elif isinstance(source, Indexed):
        last = len(source.dataset) - 1
        indices = sorted({last * n // (_SAMPLES - 1) for n in range(_SAMPLES)})
        with noting_opened_files() as opened:
            # Samples that draw from a generator of their own say nothing of the data.
            if _digest(source, indices[:4]) == _digest(source, indices[:4]):
                found |= _digest(source, indices)
    return found | {"held": holdings.summaries(opened)} if holdings else found


def difference(saved: Mapping[str, Any], now: Mapping[str, Any]) -> str | None:
    if saved["size"] != now["size"]:
        return f"it had {saved['size']} samples, and has {now['size']}"
    both = saved.keys() & now.keys()
    if "own" in both and saved["own"] != now["own"]:
        return "its content differs"
    if "exact" in both and differ(saved, now, _TOLERANCE_OF_SAMPLES):
        return "its content differs"
    for key in sorted(saved["held"].keys() & now["held"].keys()) if "held" in both else ():
        if differ(saved["held"][key], now["held"][key]):
            return f"its content differs, in {key.strip() or 'its samples'}"
    return None


def digests_by_position(positions: range, samples: Any) -> dict[int, str]:
    """Of what a source shows to its observer."""
    if is_collated(samples, len(positions)):
        samples = [_row(samples, number) for number in range(len(positions))]
    return {n: digest_of_sample(sample) for n, sample in zip(positions, samples, strict=False)}


def _row(batch: Any, number: int) -> Any:
    return map_tensors(lambda field: field[number] if field.ndim else field, batch)


def digest_of_sample(sample: Any) -> str:
    """Exact, for comparisons on one machine."""
    digest = hashlib.sha256()
    for leaf in _leaves(sample):
        is_tensor = isinstance(leaf, Tensor)
        digest.update(
            leaf.flatten().contiguous().view(torch.uint8).numpy()
            if is_tensor
            else repr(leaf).encode()
        )
    return digest.hexdigest()


def _digest(source: Indexed, indices: list[int]) -> dict[str, Any]:
    exact, fields = hashlib.sha256(), dict[int, list[float]]()
    weights = torch.Generator().manual_seed(0)
    for index in indices:
        seed_generators(index)
        for number, leaf in enumerate(_leaves(source.sample(index))):
            if not isinstance(leaf, Tensor):
                exact.update(repr(leaf).encode())
                continue
            exact.update(repr(list(leaf.shape)).encode())
            if leaf.is_floating_point():
                values = leaf.double().nan_to_num(0, 0, 0).clamp(-1e100, 1e100)
                factors = values.new_empty(values.shape).uniform_(generator=weights) - 0.5
                # Apart, or a large field would hide a change in a small one.
                sums = fields.setdefault(min(number, _MOST_FIELDS), [0.0, 0.0])
                sums[0] += (values * factors).sum().item()
                sums[1] = math.hypot(sums[1], values.norm().item())
            else:
                exact.update(leaf.numpy().tobytes())
    return {"exact": exact.hexdigest(), "floats": list(fields.values())}


def _leaves(value: Any) -> Iterator[Any]:
    """Text is left out if it is a path, which changes when the data is only moved."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = [getattr(value, field.name) for field in dataclasses.fields(value)]
    if isinstance(value, Mapping):
        value = [value[name] for name in sorted(value, key=str)]
    if isinstance(value, list | tuple):
        for item in value:
            yield from _leaves(item)
    elif isinstance(value, Tensor):
        if value.layout == torch.strided:
            yield value.detach().cpu().resolve_conj()
    elif isinstance(value, float) or hasattr(value, "__array_interface__"):
        array = np.array(value)
        yield (
            torch.from_numpy(array.astype(float))
            if array.dtype.kind == "f"
            else (array.tobytes() if array.dtype.kind != "O" else None)
        )
    elif isinstance(value, int | bytes) or (isinstance(value, str) and value[:1] != "/"):
        yield value
