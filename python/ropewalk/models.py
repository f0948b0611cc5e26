"""Generate text with the bundled decoder, as the `ropewalk generate` command does."""

import logging
import operator
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from ._models.chat import ChatTemplate
from ._models.devices import open_device
from ._models.errors import UserError
from ._models.hub import find_model
from ._models.model import check_prompts
from ._models.sampling import checked_sampling
from ._models.source import open_source
from ._models.target import DTYPES
from ._models.text import Tokenizer

__all__ = ["Completion", "Model", "UserError"]

_logger = logging.getLogger(__name__)

Prompt = str | Sequence[int]


@dataclass(frozen=True)
class Completion:
    text: str  # without the prompt or an end-of-text token
    token_ids: list[int]  # the new tokens, with an end-of-text token


class Model:
    """A Hugging Face name, a checkpoint's folder, or a folder that `ropewalk compile` wrote.

    `device` and `dtype` are those of the command, and so are the keywords of the methods. What the
    caller can mend raises `UserError`. A model serves one thread at a time.
    """

    def __init__(
        self, name: str | os.PathLike[str], *, device: str | None = None, dtype: str | None = None
    ) -> None:
        for key, value, known in (("device", device, ("cpu", "cuda")), ("dtype", dtype, DTYPES)):
            if value not in (None, *known):
                raise UserError(f"{key} is {value!r}, but must be one of {', '.join(known)}")
        open_device(device or "cpu")
        self._name = os.fspath(name)
        folder = find_model(self._name, _logger.info)
        source = open_source(folder, device, dtype)
        self._tokenizer = Tokenizer(folder)
        self._model = source.load(_logger.info)

    def generate(
        self,
        prompts: str | Sequence[Prompt],
        max_new_tokens: int = 32,
        *,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        chat: bool = False,
    ) -> list[Completion]:
        """Continues each prompt, which is text or token ids. The batch changes no result."""
        encoded = self._encode(prompts, chat)
        outputs: list[list[int]] = [[] for _ in encoded]
        for tokens in self.stream(
            encoded, max_new_tokens, temperature=temperature, top_k=top_k, top_p=top_p, seed=seed
        ):
            for index, token in tokens.items():
                outputs[index].append(token)
        return [
            Completion(self._tokenizer.continuation(prompt, output), output)
            for prompt, output in zip(encoded, outputs, strict=True)
        ]

    def stream(
        self,
        prompts: str | Sequence[Prompt],
        max_new_tokens: int = 32,
        *,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        chat: bool = False,
    ) -> Iterator[dict[int, int]]:
        """For each step, the new token of every prompt that has not ended, by its index."""
        if operator.index(max_new_tokens) < 0:
            raise UserError(f"max_new_tokens is {max_new_tokens}, but must be 0 or more")
        sampling = checked_sampling(temperature, top_k, top_p, seed)
        return self._model.generate(self._encode(prompts, chat), max_new_tokens, sampling)

    @cached_property
    def _chat(self) -> ChatTemplate:
        return ChatTemplate(find_model(self._name, _logger.info, chat=True))

    def _encode(self, prompts: str | Sequence[Prompt], chat: bool) -> list[list[int]]:
        batch = [prompts] if isinstance(prompts, str) else list(prompts)
        if any(
            isinstance(each, bytes | bytearray) or not isinstance(each, Iterable) for each in batch
        ):
            raise UserError(
                "prompts must be a string, or a list of strings or of lists of token ids"
            )
        if chat and not all(isinstance(each, str) for each in batch):
            raise UserError("with chat, each prompt must be a string")
        template = self._chat if chat else None
        encoded = [
            self._tokenizer.encode(each, template)
            if isinstance(each, str)
            else [*map(operator.index, each)]
            for each in batch
        ]
        check_prompts(encoded, self._model.manifest)
        return encoded
