"""Losses over tokens, and text from a model.

What the tasks of the language recipes share: a tokenizer that has to stay the same.

Next-token prediction, with a sample of text at each evaluation.
"""

import hashlib
import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import oarlock
from oarlock.text.datasets.base import IGNORED, source_losses
from oarlock.text.generation import Sampler, generate_tokens, text_pieces
from oarlock.text.models.auxiliary_loss import AuxiliaryLoss
from oarlock.text.models.causal_lm import CausalLMWithAuxiliary
from oarlock.text.models.export import write_tokenizer
from oarlock.text.models.pretrained import fit_vocabulary
from oarlock.text.tokenizers import Characters, Subwords, Tokenizer, load_tokenizer


class TextTask:
    """A base for tasks. It exports the tokenizer, and refuses a checkpoint of another."""

    def __init__(self, tokenizer: Tokenizer | str | None) -> None:
        self._given = load_tokenizer(tokenizer) if isinstance(tokenizer, str) else tokenizer
        self._learned: str | None = None
        if isinstance(self._given, Characters | Subwords):
            spellings = [self._given.decode([token]) for token in range(self._given.size)]
            self._learned = hashlib.sha256(ascii(spellings).encode()).hexdigest()

    @property
    def has_tokenizer(self) -> bool:
        """Token files can be trained on without one."""
        return self._given is not None

    @property
    def tokenizer(self) -> Tokenizer:
        if self._given is None:
            raise oarlock.InputError("task.tokenizer is not set, so text cannot become tokens.")
        return self._given

    def prepare_model(self, model: nn.Module, facts: Mapping[str, Any]) -> None:
        """Gives a pretrained model a row for each of the tokenizer's tokens."""
        if not hasattr(model, "fingerprint") or not hasattr(model, "vocabulary_layers"):
            return
        if self._given is not None:
            fit_vocabulary(model, self._given)
        rows = len(cast(Any, model).vocabulary_layers()[0].weight)
        if (facts.get("vocabulary") or 0) > rows:
            raise oarlock.InputError(
                f"The data's ids reach {facts['vocabulary'] - 1}, but the model has {rows} rows. "
                "Give the task and the data one tokenizer, in vars.tokenizer."
            )

    def state_dict(self) -> dict[str, str | None]:
        return {"learned_tokenizer": self._learned}

    def load_state_dict(self, state: Mapping[str, str | None]) -> None:
        """Other text gives other ids, though the model's shapes may fit them."""
        if state["learned_tokenizer"] != self._learned:
            raise oarlock.InputError(
                "The tokenizer is not the one that the run was trained with. 'bpe' and "
                "'characters' are made from the training data, so keep data.path. To read other "
                "text, name it in data.train.validation."
            )

    def write_files(self, folder: Path) -> None:
        if self._given is not None:
            write_tokenizer(folder, self._given)


class NextToken(TextTask):
    """The task of predicting the next token, with samples and generation.

    For a model that gives logits, or that takes `labels` and gives their summed loss.

    With `chat`, a prompt is a user's message, and goes through the tokenizer's template. That is
    the default where the tokenizer has one.
    """

    def __init__(
        self,
        tokenizer: Tokenizer | str | None = None,
        *,
        length: int | None = None,
        prompt: str | None = None,
        sample_tokens: int = 200,
        temperature: float = 0.8,
        chat: bool | None = None,
    ) -> None:
        if sample_tokens < 0 or temperature < 0:
            raise ValueError("sample_tokens and temperature cannot be negative")
        super().__init__(tokenizer)
        self._auxiliary: AuxiliaryLoss | None = None
        self._length = length
        self._chat = chat
        self._sample_tokens = sample_tokens
        self._temperature = temperature
        is_chat = tokenizer is not None and self._is_chat(chat) and bool(prompt)
        self._prompt = [] if tokenizer is None else self._encoded(prompt or "", is_chat)

    def prepare_model(self, model: nn.Module, facts: Mapping[str, Any]) -> None:
        super().prepare_model(model, facts)
        if isinstance(model, CausalLMWithAuxiliary):
            model.gives_sums = True
            self._auxiliary = model.auxiliary
            self.coupled = "all"

    def __call__(self, output: Any, batch: dict[str, Tensor]) -> dict[str, Any]:
        if self._auxiliary is not None:
            count = output["count"].sum()
            extra = self._auxiliary.extra_loss(output) * count
            loss = oarlock.Mean(output["loss"].sum() + extra, count)
            figures = {"auxiliary_loss": oarlock.Mean(extra, count), **source_losses(loss, batch)}
            return {"loss": loss, **figures, "tokens": oarlock.Sum(count, rate=True)}
        labels = batch["labels"]
        if output.ndim:
            output = F.cross_entropy(output.flatten(0, 1), labels.flatten(), reduction="sum")
        count = (labels != IGNORED).sum()
        loss = oarlock.Mean(output, count)
        return {"loss": loss, **source_losses(loss, batch), "tokens": oarlock.Sum(count, rate=True)}

    def predict(self, model: nn.Module, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        """Each sample's mean loss, and the number of tokens that it is over."""
        inputs = {name: batch[name] for name in ("documents", "positions") if name in batch}
        logits = model(batch["tokens"], **inputs)
        labels = batch["labels"]
        losses = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none")
        counts = (labels != IGNORED).sum(1)
        return {"loss": losses.view_as(labels).sum(1) / counts, "tokens": counts}

    def sample(self, model: nn.Module, context: oarlock.Context) -> dict[str, str]:
        if not self.has_tokenizer or not self._sample_tokens:
            return {}
        draws = context.rand(self._sample_tokens)[0]
        sampler = Sampler(self._temperature)
        # To the last draw: were ranks ever to choose differently, none would wait for another.
        made = [token for token, _ in self._continuation(model, self._prompt, draws, sampler)]
        stops = self._stops(model)
        kept = itertools.takewhile(lambda token: token not in stops, made)
        return {"sample": self.tokenizer.decode([*self._prompt, *kept])}

    def generate(
        self,
        model: nn.Module,
        prompt: str,
        tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int = 0,
        samples: int = 1,
        chat: bool | None = None,
        system: str | None = None,
    ) -> Iterator[str | dict[str, Any]]:
        sampler = Sampler(self._temperature if temperature is None else temperature, top_k, top_p)
        chat = self._is_chat(self._chat if chat is None else chat)
        if system is not None and not chat:
            raise oarlock.InputError("--system is for chats, and this prompt is plain text.")
        ids = self._encoded(prompt, chat, system)
        device = next(model.parameters()).device
        generator = torch.Generator().manual_seed(seed % 2**64)
        for _ in range(samples):
            draws = torch.rand(
                tokens or self._sample_tokens or 200, generator=generator, device="cpu"
            )
            yield from [] if chat else [prompt]
            made = self._continuation(model, ids, draws.to(device), sampler)
            yield from self._streamed(made, self._stops(model), prompt, ids, len(draws))

    def _stops(self, model: nn.Module) -> set[int]:
        return self.tokenizer.stops | getattr(model, "stops", set())

    def _streamed(
        self,
        made: Iterator[tuple[int, float]],
        stops: set[int],
        prompt: str,
        ids: list[int],
        most: int,
    ) -> Iterator[str | dict[str, Any]]:
        scores = []
        text = ""

        def until_stop() -> Iterator[int]:
            for token, score in made:
                if token in stops:
                    return
                scores.append(score)
                yield token

        for piece in text_pieces(self.tokenizer, until_stop(), ids):
            text += piece
            yield piece
        figures = {"tokens": len(scores), "log_probability": sum(scores)}
        yield {"prompt": prompt, "text": text, **figures, "stopped": len(scores) < most}

    def _continuation(
        self, model: nn.Module, ids: list[int], draws: Tensor, sampler: Sampler
    ) -> Iterator[tuple[int, float]]:
        length = self._length or getattr(model, "length", 256)
        return generate_tokens(model, ids, draws, sampler, length, self.tokenizer.size)

    def _is_chat(self, asked: bool | None) -> bool:
        if asked and not self.tokenizer.has_chat_template:
            raise oarlock.InputError("This prompt cannot be a chat: the tokenizer has no template.")
        return self.tokenizer.has_chat_template if asked is None else asked

    def _encoded(self, prompt: str, chat: bool, system: str | None = None) -> list[int]:
        tokenizer = self.tokenizer
        if chat:
            turns = [("system", system), ("user", prompt)]
            messages = [{"role": role, "content": text} for role, text in turns if text is not None]
            return [int(token) for token in tokenizer.chat_prompt(messages)]
        start = [] if tokenizer.start is None else [tokenizer.start]
        if prompt or start:
            return start + tokenizer.encode(prompt).tolist()
        try:  # Without a prompt, start a new line, if the tokenizer knows of such a thing.
            return tokenizer.encode("\n").tolist()
        except oarlock.InputError:
            return [0]
