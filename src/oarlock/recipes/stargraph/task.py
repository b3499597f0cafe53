"""`path_accuracy`, and paths from prompts in the notation of the data."""

from typing import Any

from torch import Tensor

import oarlock
from oarlock.recipes.bst.base import Scores
from oarlock.recipes.bst.task import FillTheGap, Mode, Sides
from oarlock.recipes.stargraph.notation import GraphLine, Notation, parse_nodes


class FindThePath(FillTheGap):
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
    ) -> None:
        """`example` is a line of the data: the default prompt, and the size of any other."""
        self._example = GraphLine.parse(example)
        self._example_text = example
        super().__init__(
            tokenizer,
            prompt=prompt or example,
            goal=goal,
            mode=mode,
            reverse=reverse,
            temperature=temperature,
        )

    def __call__(self, output: Scores, batch: dict[str, Tensor]) -> dict[str, Any]:
        metrics = super().__call__(output, batch)
        if "next_all_right" in output:
            # Greedy decoding gives the whole path just if each node is the likeliest after the
            # right ones before it. So one pass over the answer decides that.
            metrics["path_accuracy"] = oarlock.Mean(*output["next_all_right"])
        return metrics

    def _sides(
        self, prompt: str, goal: str, tokens: int | None, mode: Mode, reverse: bool
    ) -> Sides:
        """A prompt may give the first nodes, and a goal the last. A whole answer is ignored."""
        try:
            line = GraphLine.parse(prompt)
            last = parse_nodes(goal, "the goal")
        except oarlock.InputError as error:
            raise oarlock.InputError(f"Cannot read the prompt or its goal: {error}.") from None
        edges = len(self._example.edges)
        nodes = len(self._example.path)
        if len(line.edges) != edges or len(line.path) != nodes:
            raise oarlock.InputError(
                f"The prompt has {len(line.edges)} edges and a path of {len(line.path)} nodes, but "
                f"the model's graphs have {edges} and {nodes}, like {self._example_text}"
            )
        first = line.answer if len(line.answer) != nodes else []
        if mode == "plan":  # The line itself says where the path ends, and where it starts.
            first, last = (
                (first or line.path[:1], last) if reverse else (first, last or line.path[-1:])
            )
        if (missing := nodes - len(first) - len(last)) < 1:
            raise oarlock.InputError(f"A path has {nodes} nodes, so none is left to generate.")
        before = prompt.partition("=")[0] + "=" + ",".join(map(str, first))
        most = min(missing, tokens or missing)
        return super()._sides(before, ",".join(map(str, last)), most, mode, reverse)

    def _verdict(self, tokens: list[int]) -> dict[str, Any]:
        question, _, path = self.tokenizer.decode(tokens).partition("=")
        return {"path": path, "correct": path == ",".join(map(str, GraphLine.parse(question).path))}
