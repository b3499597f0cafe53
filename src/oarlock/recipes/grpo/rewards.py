"""Calls the user's reward functions, which have TRL's signature, and has one for exact answers."""

import asyncio
import copy
import functools
import inspect
import math
import numbers
import re
import types
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from typing import Any

import torch
from torch import Tensor

import oarlock

Reward = Callable[..., Any]

_ANSWER_FIELDS = ("answer", "solution", "ground_truth")
_MARKED_ANSWERS = (
    re.compile(r"<answer>(.*?)</answer>", re.DOTALL),
    re.compile(r"\\boxed\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*)\}"),
    re.compile(r"####([^\n]*)"),
)
_GROUPED_NUMBER = re.compile(r"[-+]?\d{1,3}(,\d{3})+(\.\d+)?")
_PLAIN_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)")


def exact_answer(
    prompts: Sequence[Any], completions: Sequence[Any], field: str | None = None, **fields: Any
) -> list[float]:
    r"""Returns 1 for each completion whose final answer is the record's, and otherwise 0.

    A text's final answer is its last `<answer>...</answer>`, `\boxed{...}` or line after `####`,
    or else all of it. Numbers are compared by value, so `1,000` equals `1000.0`.

    Args:
        prompts: The prompts.
        completions: The completions, as texts or as lists of one message.
        field: The field with the right answer, or with a list of answers that are all right. The
            default is the first of `answer`, `solution` and `ground_truth` that there is.
        fields: The records' fields.
    """
    names = [field] if field else _ANSWER_FIELDS
    answers = next((fields[name] for name in names if name in fields), [None])
    if None in answers:
        raise oarlock.InputError(
            f"the record has no {' or '.join(map(repr, names))}. Name the field with its answer "
            "in task.reward.field"
        )
    rewards = []
    for completion, answer in zip(completions, answers, strict=True):
        given = completion if isinstance(completion, str) else completion[-1]["content"]
        accepted = answer if isinstance(answer, list) else [answer]
        rewards.append(float(_final_answer(given) in map(_final_answer, map(str, accepted))))
    return rewards


def _final_answer(text: str) -> str | Decimal:
    for pattern in _MARKED_ANSWERS:
        if found := pattern.findall(text):
            text = found[-1]
    text = text.strip()
    if _GROUPED_NUMBER.fullmatch(text):
        text = text.replace(",", "")
    return Decimal(text) if _PLAIN_NUMBER.fullmatch(text) else text


class Rewards:
    """The reward functions of a run, and their weights.

    Attributes:
        names: A different name for each function.
    """

    def __init__(self, functions: Reward | Sequence[Reward], weights: list[float] | None) -> None:
        self._functions: list[Any] = (
            list(functions) if isinstance(functions, list | tuple) else [functions]
        )
        if not self._functions or not all(map(callable, self._functions)):
            raise ValueError(
                f"reward is {functions!r:.60}. It should be a block such as "
                "{type: 'rewards.py:my_reward'}, or a list of such blocks"
            )
        if weights is not None and len(weights) != len(self._functions):
            raise ValueError(f"{len(weights)} reward_weights for {len(self._functions)} rewards")
        self._weights = weights or [1.0] * len(self._functions)
        names = list(map(_name_of, self._functions))
        self.names = [
            f"{name}-{number}" if names.count(name) > 1 else name
            for number, name in enumerate(names, 1)
        ]

    def of_group(
        self,
        record: Mapping[str, Any],
        texts: list[str],
        ids: list[list[int]],
        context: oarlock.Context,
    ) -> Tensor:
        """Returns `[completions, functions]` rewards for one prompt, with NaN for a None."""
        prompt = record["prompt"]
        completions: list[Any] = texts
        if not isinstance(prompt, str):
            completions = [[{"role": "assistant", "content": each}] for each in texts]
        arguments = {name: [value] * len(texts) for name, value in record["fields"].items()}
        arguments |= {"prompts": [prompt] * len(texts), "completions": completions}
        state = types.SimpleNamespace(global_step=context.step - 1, max_steps=context.steps)
        on_request = {"completion_ids": ids, "trainer_state": state}
        shown = prompt if isinstance(prompt, str) else prompt[-1]["content"]

        def error(name: str, cause: str) -> oarlock.InputError:
            return oarlock.InputError(
                f"task.reward: for the prompt {shown!r:.300}, {name} {cause}."
            )

        columns = []
        for name, function in zip(self.names, self._functions, strict=True):
            try:
                returned = _call(function, copy.deepcopy(arguments), copy.deepcopy(on_request))
            except Exception as cause:
                raise error(name, f"raised {type(cause).__name__}: {cause}") from cause
            values = returned.tolist() if hasattr(returned, "tolist") else returned
            if not isinstance(values, list | tuple) or len(values) != len(texts):
                raise error(name, f"returned {returned!r:.60}, not a list of {len(texts)} numbers")
            values = [value.tolist() if hasattr(value, "tolist") else value for value in values]
            for value, completion in zip(values, texts, strict=True):
                is_number = isinstance(value, numbers.Real | Decimal) and math.isfinite(value)
                if not is_number and value is not None:
                    raise error(name, f"gave {completion!r:.100} {value!r:.60}, not a number")
            columns.append([math.nan if value is None else float(value) for value in values])
        rewards = torch.tensor(columns, dtype=torch.float64, device="cpu").T
        if rewards.isnan().all(1).any():
            raise error(" and ".join(self.names), "gave a completion None, not a number")
        return rewards

    def total(self, rewards: Tensor) -> Tensor:
        """Returns the weighted sum over the functions, without those that gave None."""
        return (rewards * rewards.new_tensor(self._weights)).nansum(-1)


def _call(function: Reward, arguments: dict[str, Any], on_request: Mapping[str, Any]) -> Any:
    """Calls a function with the `arguments` that it takes, and those `on_request` that it names."""
    parameters = inspect.signature(function).parameters
    if not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        arguments = {name: value for name, value in arguments.items() if name in parameters}
    arguments |= {name: value for name, value in on_request.items() if name in parameters}
    # A record's field must not replace an argument from the settings.
    bound = function.keywords if isinstance(function, functools.partial) else {}
    result = function(**{name: value for name, value in arguments.items() if name not in bound})
    return asyncio.run(result) if inspect.iscoroutine(result) else result


def _name_of(function: Reward) -> str:
    function = function.func if isinstance(function, functools.partial) else function
    return getattr(function, "__name__", type(function).__name__)
