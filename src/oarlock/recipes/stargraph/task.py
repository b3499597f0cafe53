"""The task of the `stargraph` recipe, which adds `path_accuracy` to the task of `bst`."""

from torch import Tensor

import oarlock
from oarlock.recipes.bst.base import Scores
from oarlock.recipes.bst.task import EncodedRequest, FillTheGap, GoalScore, Metrics, Mode
from oarlock.recipes.stargraph.notation import GraphLine, Notation, format_nodes, parse_nodes


class FindThePath(FillTheGap):
    """Measures how many paths are right, and generates the path for a graph that is the prompt.

    Args:
        tokenizer: The data's tokenizer.
        example: A line of the data. It is the default prompt, and any other prompt must be a graph
            of the same size.

    The other arguments are those of `FillTheGap`.
    """

    def __init__(
        self,
        tokenizer: Notation,
        example: str,
        *,
        prompt: str | None = None,
        goal: str | None = None,
        mode: Mode = "greedy",
        reverse: bool = False,
        temperature: float = 1.0,
        goal_score: GoalScore = "continuation",
    ) -> None:
        self._example = GraphLine.parse(example)
        self._example_text = example
        super().__init__(
            tokenizer,
            prompt=prompt or example,
            goal=goal,
            mode=mode,
            reverse=reverse,
            temperature=temperature,
            goal_score=goal_score,
        )

    def __call__(self, output: Scores, batch: dict[str, Tensor]) -> Metrics:
        """Returns the metrics of `FillTheGap`, and in validation also `path_accuracy`."""
        metrics = super().__call__(output, batch)
        if "next_all_right" in output:
            # Greedy decoding gives the right path exactly if each node is the likeliest one after
            # the right nodes before it. So one forward pass over the answer can replace decoding.
            metrics["path_accuracy"] = oarlock.Mean(*output["next_all_right"])
        return metrics

    def _encode_request(
        self, prompt: str, goal: str, tokens: int | None, mode: Mode, reverse: bool
    ) -> EncodedRequest:
        """Checks that the prompt is a graph, and limits the gap to the missing nodes of its path.

        The prompt may give the first nodes of the path after its `=`, and the goal may give the
        last nodes. If the prompt has a whole path, that path is ignored.
        """
        try:
            line = GraphLine.parse(prompt)
            last_nodes = parse_nodes(goal, "the goal")
        except oarlock.InputError as error:
            raise oarlock.InputError(f"Cannot read the prompt or its goal: {error}.") from None
        edges = len(self._example.edges)
        nodes = len(self._example.path)
        if len(line.edges) != edges or len(line.path) != nodes:
            raise oarlock.InputError(
                f"The prompt has {len(line.edges)} edges and a path of {len(line.path)} nodes, but "
                f"the model's graphs have {edges} and {nodes}, like {self._example_text}"
            )
        first_nodes = line.answer if len(line.answer) != nodes else []
        if mode == "plan":
            # Planning needs known nodes to aim for. If the user gave none, it aims for the graph's
            # goal node, or in reverse for its source.
            if reverse:
                first_nodes = first_nodes or line.path[:1]
            else:
                last_nodes = last_nodes or line.path[-1:]
        missing = nodes - len(first_nodes) - len(last_nodes)
        if missing < 1:
            raise oarlock.InputError(f"A path has {nodes} nodes, so none is left to generate.")
        question, _, _ = prompt.partition("=")
        before = f"{question}={format_nodes(first_nodes)}"
        max_tokens = min(missing, tokens or missing)
        return super()._encode_request(before, format_nodes(last_nodes), max_tokens, mode, reverse)

    def _extra_fields(self, tokens: list[int]) -> dict[str, object]:
        """Returns the generated `path`, and whether it is `correct`."""
        question, _, path = self.tokenizer.decode(tokens).partition("=")
        right_path = GraphLine.parse(question).path
        return {"path": path, "correct": path == format_nodes(right_path)}
