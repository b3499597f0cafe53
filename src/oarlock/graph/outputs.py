"""What the model `Embeddings` hands to the task `PredictLinks`."""

from typing import TypedDict

from torch import Tensor


class EdgeOutput(TypedDict):
    """What `Embeddings` returns for a batch of edges.

    `lhs` and `rhs` each hold what is needed to predict that end, as tensors with a row per edge:

        id, type           The true entity's row in its table, and the index of its type.
        answer             The true entity's vector.
        query, bias        The vector and the scalar with which candidates for this end are scored.
                           See `oarlock.graph.scoring`.
        score              The true entity's score, with the bias.
        drawn_ids, drawn   With uniform negatives: their rows, and their vectors.
        normaliser         With `negatives="all"`: the log of the softmax's denominator.
        mean_score         With `negatives="all"`: the mean score of all entities, without the bias.
        rivals, wins       In evaluation: the number of false candidates that the true entity is
                           ranked against, and how many of those it outscores.
        shifts, rel        The dot product of the target with every relation's vector, and the
                           edge's relation. Only `lhs` has these, and only if the task is to score
                           the in-batch negatives of both ends with one matrix product.

    Attributes:
        is_distance: Whether candidates are scored by distance, and not by a dot product.
        sizes: The number of rows of each entity type.
        penalties: Each edge's regularisation terms, by the names under which they are logged.
    """

    lhs: dict[str, Tensor]
    rhs: dict[str, Tensor]
    is_distance: bool
    sizes: dict[str, int]
    penalties: dict[str, Tensor]


class QuestionOutput(TypedDict):
    """What `Embeddings` returns for a batch of questions, in K-vs-all training.

    Attributes:
        asked: Tensors with a row per question. `bias`, `normaliser` and `mean_score` are as in
            `EdgeOutput`. `answer_count` is the number of its answers, and `score` their mean score.
        penalties: As in `EdgeOutput`, but each is the mean over the question's answers.
    """

    asked: dict[str, Tensor]
    penalties: dict[str, Tensor]
