"""Builds the Belief State Transformer, or one of its baselines, from the `model` settings."""

import math
from typing import Literal

import oarlock
from oarlock.recipes.bst.base import ModelShape, Network
from oarlock.recipes.bst.baselines import FillInTheMiddle, ForwardOnly
from oarlock.recipes.bst.belief import BeliefStateTransformer, ClosedGap, LossMean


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
    closed_gap: ClosedGap = "end_of_text",
    loss_mean: LossMean = "pairs",
    pair_rate: float = 1.0,
    fim_rate: float = 0.5,
    chunk: int | None = None,
    width: int = 128,
    depth: int = 2,
    backward_depth: int | None = None,
    heads: int = 4,
    hidden: int | None = None,
    head_hidden: int | None = None,
    neighbours: int = 0,
    loops: int = 1,
    qk_norm: bool = True,
    dropout: float = 0.0,
    rotary_base: float = 10000.0,
    init_std: float = 0.02,
    embedding_std: float | None = None,
) -> Network:
    """Checks the model's settings, and returns the model.

    A pair `(i, j)` is a prefix that ends at position `i` and a suffix that starts at position `j`.

    Args:
        vocabulary: The number of tokens.
        end_of_text: The token between documents. It also stands for an empty prefix or suffix.
        kind: `belief` for the Belief State Transformer, `forward` for a next-token model, or `fim`
            for a fill-in-the-middle model.
        length: The number of tokens in a window.
        context_length: The number of tokens, after a window's first, that are never predicted.
            Every prefix includes this leading context, and the backward encoder does not read it.
        packed: Whether a window may hold several documents. If not, each sample must be one whole
            document, and attention needs no mask.
        min_gap: The smallest `j - i` of a pair. Above 1, the model never learns to end a text.
        max_gap: The largest `j - i` of a pair, or None for no limit. Pairs with exactly this gap
            are included.
        closed_gap: What a pair with `j - i = 1` predicts. With `end_of_text`, both targets are that
            token. With `next_token`, they are `x[i+1]` and `x[j-1]`, as for any other pair.
        loss_mean: With `pairs`, the loss is the mean over all pairs of the batch. With `sequences`,
            it is the mean over the samples of each sample's own mean.
        pair_rate: The fraction of the pairs to train on.
        fim_rate: For `fim`, the fraction of the documents that get a suffix.
        chunk: The number of pairs in the head at one time. It changes only memory and speed.
        width: The size of the embeddings and the encodings.
        depth: The number of blocks in the forward encoder.
        backward_depth: The number of blocks in the backward encoder. The default is `depth`.
        heads: The number of attention heads.
        hidden: The width of each block's feed-forward layer. The default is `3 * width`.
        head_hidden: The hidden width of the head. The default is about 16/3 of `width`.
        neighbours: The number of adjacent tokens, on the side that an encoder has read, whose
            embeddings are mixed into each token's before the first block.
        loops: How often the forward encoder applies its last block, to the same keys and values.
        qk_norm: Whether attention normalises its queries and keys.
        dropout: The dropout rate in the blocks.
        rotary_base: The base of the rotary position embedding.
        init_std: The standard deviation of the initial weight matrices.
        embedding_std: The same for the token embedding. The default is `init_std`.
    """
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
        "loops": loops,
    }
    for name, size in sizes.items():
        _require(size is None or size >= 1, f"{name} should be above 0")
    _require(width % (2 * heads) == 0, f"width should be an even multiple of heads ({heads})")
    _require(0 <= end_of_text < vocabulary, f"end_of_text should be a token, below {vocabulary}")
    _require(context_length >= 0, "context_length cannot be negative")
    _require(neighbours >= 0, "neighbours cannot be negative")
    _require(
        context_length + min_gap <= length,
        f"context_length ({context_length}) and min_gap ({min_gap}) leave no pair in a length of "
        f"{length}",
    )
    _require(
        max_gap is None or max_gap >= min_gap, f"max_gap should be min_gap ({min_gap}) or more"
    )
    _require(0 <= pair_rate <= 1, "pair_rate should be from 0 to 1")
    _require(0 <= fim_rate <= 1, "fim_rate should be from 0 to 1")

    shape = ModelShape(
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
        neighbours=neighbours,
        loops=loops,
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
    if head_hidden is None:
        head_hidden = 8 * math.ceil(2 * width / 3)  # 16/3 of the width, up to a multiple of 8.
    return BeliefStateTransformer(
        shape,
        backward_depth or depth,
        head_hidden,
        max_gap,
        pair_rate,
        chunk,
        closed_gap,
        loss_mean,
    )


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise oarlock.InputError(f"{problem}.")
