"""The `bst` recipe: the Belief State Transformer (Hu et al., arXiv 2410.23506) and two baselines.

A next-token model reads only the start of a text. The Belief State Transformer reads a prefix and a
suffix that have a gap between them, and predicts the tokens at both ends of the gap:

    x[0] ... x[i]     x[i+1]  ...  x[j-1]     x[j] ... x[T]
    --- prefix -->    ------- gap -------     <-- suffix ---

A forward encoder turns the prefix into a vector `f_i`, and a backward encoder turns the suffix into
a vector `b_j`. From `f_i` and `b_j`, a small head predicts the next token `x[i+1]` and the previous
token `x[j-1]`. The loss is the mean over all pairs `i < j` of a document. To predict `x[j-1]`
across a long gap, `f_i` has to describe the far future of the text, and not only its next token.
That lets the model learn to plan where a next-token model does not (see the `stargraph` recipe),
and to write towards a given ending.

Besides separating documents, the end-of-text token has two jobs. Alone, it stands for an empty
prefix or suffix. And it is the target of a pair with `j = i + 1`, which is how the model learns to
say that a gap is closed.

With `model.context_length` set, each window starts with a *leading context*: tokens that every
prefix includes and that are never predicted, such as the question before an answer.

The modules, in a good order to read them:

    model.py        `network`, which checks the settings and builds one of the three models.
    base.py         What the three models share.
    lookups.py      Two optional layers that make chains of lookups quick to learn.
    windows.py      A batch of packed documents, with the masks that both directions need.
    pairs.py        Lists the pairs `(i, j)` of a batch.
    belief.py       The Belief State Transformer and its loss.
    baselines.py    A next-token model and a fill-in-the-middle model, to compare with.
    generation.py   Fills a gap by sampling, by search or by planning.
    task.py         `FillTheGap`, which reports the metrics and serves `oarlock generate`.
"""

from oarlock.recipes.bst.model import network
from oarlock.recipes.bst.task import FillTheGap

__all__ = ["FillTheGap", "network"]
