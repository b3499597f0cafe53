"""The tasks of language models. A task turns a model's output into a loss and metrics.

`TextTask` looks after the tokenizer, for any task over text. `NextToken` adds the loss of
next-token prediction, and generates text for evaluations and for `oarlock generate`.
"""

import hashlib
import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import oarlock
from oarlock.text.datasets.base import IGNORED, source_losses
from oarlock.text.generation import Sampler, generate_tokens, text_pieces
from oarlock.text.models.auxiliary_loss import AuxiliaryLoss
from oarlock.text.models.causal_lm import CausalLMWithAuxiliary
from oarlock.text.models.export import write_tokenizer
from oarlock.text.models.pretrained import fit_vocabulary, is_pretrained
from oarlock.text.tokenizers import Characters, Subwords, Tokenizer, load_tokenizer

_DEFAULT_GENERATED_TOKENS = 200
_DEFAULT_MODEL_LENGTH = 256


class TextTask:
    """A base class for tasks over text, which keeps the model and its tokenizer together.

    It fits a pretrained model's vocabulary to the tokenizer, writes the tokenizer into exports, and
    refuses a checkpoint whose tokenizer was trained on other text.
    """

    def __init__(self, tokenizer: Tokenizer | str | None) -> None:
        self._tokenizer = load_tokenizer(tokenizer) if isinstance(tokenizer, str) else tokenizer
        # Only these two kinds are made from the training data, and so can change along with it.
        self._vocabulary_hash: str | None = None
        if isinstance(self._tokenizer, Characters | Subwords):
            spellings = [self._tokenizer.decode([token]) for token in range(self._tokenizer.size)]
            self._vocabulary_hash = hashlib.sha256(ascii(spellings).encode()).hexdigest()

    @property
    def has_tokenizer(self) -> bool:
        """Whether there is a tokenizer. Token files can be trained on without one."""
        return self._tokenizer is not None

    @property
    def tokenizer(self) -> Tokenizer:
        """The tokenizer. It is an `InputError` to ask for it if there is none."""
        if self._tokenizer is None:
            raise oarlock.InputError("task.tokenizer is not set, so text cannot become tokens.")
        return self._tokenizer

    def prepare_model(self, model: nn.Module, facts: Mapping[str, Any]) -> None:
        """Grows a pretrained model's embedding and head, if the tokenizer has more tokens."""
        if not is_pretrained(model):
            return
        if self._tokenizer is not None:
            fit_vocabulary(model, self._tokenizer)
        rows = len(model.vocabulary_layers()[0].weight)
        if (facts.get("vocabulary") or 0) > rows:
            raise oarlock.InputError(
                f"The data's ids reach {facts['vocabulary'] - 1}, but the model has {rows} rows. "
                "Give the task and the data one tokenizer, in vars.tokenizer."
            )

    def stop_tokens(self, model: nn.Module) -> set[int]:
        """Returns the stop tokens of the tokenizer and of a pretrained model's config."""
        return self.tokenizer.stops | getattr(model, "stops", set())

    def state_dict(self) -> dict[str, str | None]:
        """Returns a hash of the tokenizer's vocabulary, if that was made from the training data."""
        return {"learned_tokenizer": self._vocabulary_hash}

    def load_state_dict(self, state: Mapping[str, str | None]) -> None:
        """Raises if the vocabulary has changed, which the model's shapes alone may not show."""
        if state["learned_tokenizer"] != self._vocabulary_hash:
            raise oarlock.InputError(
                "The tokenizer is not the one that the run was trained with. 'bpe' and "
                "'characters' are made from the training data, so keep data.path. To read other "
                "text, name it in data.train.validation."
            )

    def write_files(self, folder: Path) -> None:
        """Writes the tokenizer into the folder of an export."""
        if self._tokenizer is not None:
            write_tokenizer(folder, self._tokenizer)


class NextToken(TextTask):
    """The task of predicting the next token, with samples and generation.

    The model may return logits, or take `labels` and return their summed loss.

    Args:
        tokenizer: The tokenizer or its name. Without one, the task cannot generate text.
        length: The most tokens that the model sees as it generates. By default it is the model's
            `length`.
        prompt: The prompt of the sample that each evaluation logs.
        sample_tokens: The number of tokens in that sample. With 0 there is no sample.
        temperature: The temperature of that sample, and the default for `generate`.
        chat: Whether a prompt is a user's message, which goes through the tokenizer's chat
            template. That is the default if the tokenizer has a template.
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
        self._prompt_ids: list[int] = []
        if tokenizer is not None:
            is_chat = self._resolve_chat(chat) and bool(prompt)
            self._prompt_ids = self._encode_prompt(prompt or "", is_chat)

    def prepare_model(self, model: nn.Module, facts: Mapping[str, Any]) -> None:
        """Fits the model's vocabulary to the tokenizer.

        If the model has an auxiliary loss, such as the load balancing of experts, the task will
        compute it from per-sample sums that the model returns in place of logits.
        """
        super().prepare_model(model, facts)
        if isinstance(model, CausalLMWithAuxiliary):
            model.returns_sums = True
            self._auxiliary = model.auxiliary
            # That loss is not a sum over samples, so the task must see the whole batch at once.
            self.coupled = "all"

    def __call__(self, output: Any, batch: dict[str, Tensor]) -> dict[str, Any]:
        """Returns the loss per token that has a label, and the throughput in such tokens."""
        if self._auxiliary is not None:
            return _metrics_with_auxiliary_loss(self._auxiliary, output, batch)
        labels = batch["labels"]
        if output.ndim:  # The model has returned logits, and not a loss.
            output = F.cross_entropy(output.flatten(0, 1), labels.flatten(), reduction="sum")
        count = (labels != IGNORED).sum()
        loss = oarlock.Mean(output, count)
        return {"loss": loss, **source_losses(loss, batch), "tokens": oarlock.Sum(count, rate=True)}

    def predict(self, model: nn.Module, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        """Returns each sample's mean loss, and its number of tokens that have a label."""
        inputs = {name: batch[name] for name in ("documents", "positions") if name in batch}
        logits = model(batch["tokens"], **inputs)
        labels = batch["labels"]
        losses = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none")
        counts = (labels != IGNORED).sum(1)
        return {"loss": losses.view_as(labels).sum(1) / counts, "tokens": counts}

    def sample(self, model: nn.Module, context: oarlock.Context) -> dict[str, str]:
        """Returns the prompt and the model's continuation of it, for an evaluation to log."""
        if not self.has_tokenizer or not self._sample_tokens:
            return {}
        draws = context.rand(self._sample_tokens)[0]
        sampler = Sampler(self._temperature)
        # Generation goes on past a stop token. If ranks ever chose different tokens and one rank
        # stopped early, the other ranks would wait for it in a collective.
        tokens = [token for token, _ in self._continue(model, self._prompt_ids, draws, sampler)]
        stops = self.stop_tokens(model)
        kept = itertools.takewhile(lambda token: token not in stops, tokens)
        return {"sample": self.tokenizer.decode([*self._prompt_ids, *kept])}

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
        """Continues a prompt `samples` times, for `oarlock generate`.

        For each sample it yields pieces of text as they are generated, and then a dict that sums
        the sample up. The first piece is the prompt itself, unless the prompt is a chat message.
        """
        sampler = Sampler(self._temperature if temperature is None else temperature, top_k, top_p)
        chat = self._resolve_chat(self._chat if chat is None else chat)
        if system is not None and not chat:
            raise oarlock.InputError("--system is for chats, and this prompt is plain text.")
        prompt_ids = self._encode_prompt(prompt, chat, system)
        device = next(model.parameters()).device
        max_tokens = tokens or self._sample_tokens or _DEFAULT_GENERATED_TOKENS
        generator = torch.Generator().manual_seed(seed % 2**64)
        for _ in range(samples):
            draws = torch.rand(max_tokens, generator=generator, device="cpu")
            if not chat:
                yield prompt
            generated = self._continue(model, prompt_ids, draws.to(device), sampler)
            stops = self.stop_tokens(model)
            yield from self._stream(generated, stops, prompt, prompt_ids, max_tokens)

    def _stream(
        self,
        generated: Iterator[tuple[int, float]],
        stops: set[int],
        prompt: str,
        prompt_ids: list[int],
        max_tokens: int,
    ) -> Iterator[str | dict[str, Any]]:
        """Yields the text of the tokens up to the first stop token, and then a summary."""
        log_probabilities = []
        text = ""

        def until_stop() -> Iterator[int]:
            for token, log_probability in generated:
                if token in stops:
                    return
                log_probabilities.append(log_probability)
                yield token

        for piece in text_pieces(self.tokenizer, until_stop(), prompt_ids):
            text += piece
            yield piece
        yield {
            "prompt": prompt,
            "text": text,
            "tokens": len(log_probabilities),
            "log_probability": sum(log_probabilities),
            "stopped": len(log_probabilities) < max_tokens,
        }

    def _continue(
        self, model: nn.Module, prompt_ids: list[int], draws: Tensor, sampler: Sampler
    ) -> Iterator[tuple[int, float]]:
        length = self._length or getattr(model, "length", _DEFAULT_MODEL_LENGTH)
        return generate_tokens(model, prompt_ids, draws, sampler, length, self.tokenizer.size)

    def _resolve_chat(self, requested: bool | None) -> bool:
        """Returns whether to treat a prompt as a chat message.

        If `requested` is None, the answer is whether the tokenizer has a chat template.
        """
        if requested and not self.tokenizer.has_chat_template:
            raise oarlock.InputError("This prompt cannot be a chat: the tokenizer has no template.")
        return self.tokenizer.has_chat_template if requested is None else requested

    def _encode_prompt(self, prompt: str, chat: bool, system: str | None = None) -> list[int]:
        tokenizer = self.tokenizer
        if chat:
            messages = [] if system is None else [{"role": "system", "content": system}]
            messages.append({"role": "user", "content": prompt})
            return [int(token) for token in tokenizer.chat_prompt(messages)]
        start = [] if tokenizer.start is None else [tokenizer.start]
        if prompt or start:
            return start + tokenizer.encode(prompt).tolist()
        # The model needs at least one token, so it gets a line break if the tokenizer has one.
        try:
            return tokenizer.encode("\n").tolist()
        except oarlock.InputError:
            return [0]


def _metrics_with_auxiliary_loss(
    auxiliary: AuxiliaryLoss, sums: Mapping[str, Tensor], batch: dict[str, Tensor]
) -> dict[str, oarlock.Mean | oarlock.Sum]:
    """Computes the loss of a whole batch from the sums that the model gave for each sample."""
    count = sums["count"].sum()
    # The auxiliary loss is multiplied by the count, because `Mean` divides by the count again.
    extra = auxiliary.compute(sums) * count
    loss = oarlock.Mean(sums["loss"].sum() + extra, count)
    return {
        "loss": loss,
        "auxiliary_loss": oarlock.Mean(extra, count),
        **source_losses(loss, batch),
        "tokens": oarlock.Sum(count, rate=True),
    }
