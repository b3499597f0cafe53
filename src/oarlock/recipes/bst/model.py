"""The recipe's model settings. `kind` chooses the Belief State Transformer or a baseline."""

from typing import Literal

import oarlock
from oarlock.recipes.bst.base import Network, Shape
from oarlock.recipes.bst.baselines import FillInTheMiddle, ForwardOnly
from oarlock.recipes.bst.belief import BeliefStateTransformer


def network(
    vocabulary: int,
    *,
    end_of_text: int | None,
    kind: Literal["belief", "forward", "fim"] = "belief",
    length: int = 256,
    context_length: int = 0,
    packed: bool = True,
    min_gap: int = 1,
    max_gap: int | None = None,
    pair_rate: float = 1.0,
    fim_rate: float = 0.5,
    chunk: int | None = None,
    width: int = 128,
    depth: int = 2,
    backward_depth: int | None = None,
    heads: int = 4,
    hidden: int | None = None,
    head_hidden: int | None = None,
    qk_norm: bool = True,
    dropout: float = 0.0,
    rotary_base: float = 10000.0,
    init_std: float = 0.02,
    embedding_std: float | None = None,
) -> Network:
    """Without `packed`, each sample must be one whole document, and attention needs no mask."""
    if end_of_text is None:
        raise oarlock.InputError(
            "the data has no end-of-text token, which stands for an empty prefix or suffix. Use a "
            "tokenizer that has one, or for token files give its id in data.train.end_of_text."
        )
    sizes = {
        "vocabulary": vocabulary,
        "length": length,
        "min_gap": min_gap,
        "chunk": chunk,
        "width": width,
        "depth": depth,
        "backward_depth": backward_depth,
        "heads": heads,
        "hidden": hidden,
        "head_hidden": head_hidden,
    }
    problems = {f"{name} should be above 0": n is not None and n < 1 for name, n in sizes.items()}
    problems |= {
        f"width should be an even multiple of heads ({heads})": width % max(2 * heads, 1) != 0,
        f"end_of_text should be a token, below {vocabulary}": not 0 <= end_of_text < vocabulary,
        "context_length cannot be negative": context_length < 0,
        f"context_length ({context_length}) and min_gap ({min_gap}) leave no pair in a length of "
        f"{length}": context_length + min_gap > length,
        f"max_gap should be min_gap ({min_gap}) or more": max_gap is not None and max_gap < min_gap,
        "pair_rate should be from 0 to 1": not 0 <= pair_rate <= 1,
        "fim_rate should be from 0 to 1": not 0 <= fim_rate <= 1,
    }
    if problem := next((text for text, is_found in problems.items() if is_found), None):
        raise oarlock.InputError(f"{problem}.")
    shape = Shape(
        vocabulary=vocabulary,
        end_of_text=end_of_text,
        length=length,
        context_length=context_length,
        min_gap=min_gap,
        packed=packed,
        width=width,
        depth=depth,
        heads=heads,
        hidden=hidden or 3 * width,
        qk_norm=qk_norm,
        dropout=dropout,
        rotary_base=rotary_base,
        init_std=init_std,
        embedding_std=init_std if embedding_std is None else embedding_std,
    )
    if kind == "forward":
        return ForwardOnly(shape)
    if kind == "fim":
        return FillInTheMiddle(shape, fim_rate)
    head_hidden = head_hidden or 8 * -(-2 * width // 3)  # 16/3 of the width, in eights.
    return BeliefStateTransformer(
        shape, backward_depth or depth, head_hidden, max_gap, pair_rate, chunk
    )
