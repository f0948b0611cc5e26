"""Between text and tokens."""

from collections.abc import Sequence
from pathlib import Path

from ropewalk._models.chat import ChatTemplate
from ropewalk._models.errors import UserError
from ropewalk._models.tokenizer_files import read_tokenizer

_CONTEXT_TOKENS = 8


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        self._tokenizer = read_tokenizer(folder)

    def encode(self, text: str, chat: ChatTemplate | None = None) -> list[int]:
        """The tokens of the text after the tokenizer's start token, or of the text in a chat."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise UserError(f"the prompt is not valid UTF-8 at character {error.start}") from error
        if not text:
            return []
        whole = chat.render(text) if chat else text
        try:  # A template writes its own special tokens.
            encoding = self._tokenizer.encode(whole, add_special_tokens=not chat)
        except Exception as error:  # The library raises nothing narrower.
            raise UserError(f"the tokenizer cannot encode the prompt: {error}") from error
        tokens, is_added = encoding.ids, encoding.special_tokens_mask
        # An end token that the tokenizer appends would make the model start another text.
        while tokens and is_added[len(tokens) - 1]:
            tokens.pop()
        return list(tokens)

    def continuation(self, prompt: Sequence[int], new: Sequence[int]) -> str:
        """What `new` adds to the text. Alone, some tokenizers would drop its leading space."""
        # Start on a whole character, which takes up to four tokens.
        for length in range(_CONTEXT_TOKENS, _CONTEXT_TOKENS + 4):
            context = list(prompt[-length:])
            before: str = self._tokenizer.decode(context)
            if not before.startswith("\ufffd"):
                break
        after: str = self._tokenizer.decode([*context, *new])
        return (
            after[len(before) :] if after.startswith(before) else str(self._tokenizer.decode(new))
        )
