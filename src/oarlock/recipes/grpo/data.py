"""The prompts of the `grpo` recipe, and their batches."""

import itertools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import oarlock
from oarlock import text


class Questions(text.Prompts):
    """A dataset of prompts that asks for the sums of two digits unless it is given a `path`."""

    def default_path(self) -> Path:
        """Writes the questions and their answers into the cache, and returns the file."""

        def build(folder: Path, advance: Callable[[int], None]) -> None:
            forms = ("What is {} + {}?", "Calculate {} + {}.", "Add {} and {}.")
            records = [
                {"prompt": f"{form.format(a, b)}\n{a} + {b} = ", "answer": a + b}
                for a, b, form in itertools.product(range(10), range(10), forms)
            ]
            lines = "".join(f"{json.dumps(record)}\n" for record in records)
            (folder / "sums.jsonl").write_text(lines, "utf-8")

        return oarlock.cached("Writing questions", "grpo sums", [], build) / "sums.jsonl"


def collate(
    samples: list[dict[str, Any]], num_generations: int, max_completion_length: int, length: int
) -> dict[str, Tensor]:
    """Returns a batch with a row for each completion.

    Oarlock also collates prompts that have no completions yet, to trace the model and to plan a
    run. Those get stand-ins of the greatest length that a completion can have.
    """

    def with_stand_ins(prompt: list[int]) -> dict[str, Tensor]:
        completion = prompt[:1] * min(max_completion_length, length - len(prompt))
        group = text.group_of(prompt, [completion] * num_generations)
        zeros = torch.zeros(group["tokens"].shape, device="cpu")
        per_token = dict.fromkeys(("sampled", "reference"), zeros)
        per_row = dict.fromkeys(("advantages", "stopped"), zeros[:, 0])
        return group | per_token | per_row

    return text.collate_groups(
        [
            each if "targets" in each else with_stand_ins(each["tokens"][0].tolist())
            for each in samples
        ]
    )
